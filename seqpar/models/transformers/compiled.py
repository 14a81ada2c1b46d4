"""One layer of a parallelized transformers model as one compiled graph."""

from dataclasses import replace
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

from seqpar._compat.torch import pytree
from seqpar._runtime.handles import handle_for
from seqpar.models.transformers import saving
from seqpar.models.transformers.interface import Ticket
from seqpar.models.transformers.pattern import Pattern
from seqpar.models.transformers.tokens import SplitTokens, Tokens
from seqpar.parallel.compiled import attention_body, opaque_attention
from seqpar.parallel.options import Options


class _Attend:
    """All that differs between batches stays behind the handle, where the compiler does not look."""

    def __init__(self, ticket: Ticket) -> None:
        self._handle = handle_for(ticket)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, options: Options) -> Tensor:
        return opaque_attention(
            "a layer's attention",
            q,
            k,
            v,
            ticket=self,
            causal=options.causal,
            window=options.window,
            scale=options.scale,
            dropout_p=options.dropout_p,
            softcap=options.softcap,
            alibi_slopes=options.alibi_slopes,
            sinks=options.sinks,
            attn_mask=options.attn_mask,
        )[0]


@attention_body("a layer's attention")
def _attend(q: Tensor, k: Tensor, v: Tensor, ticket: Any, **options: Any) -> Tensor:
    asked = replace(ticket.how, **options, rule=ticket.pattern.rule)
    return ticket.attend(q, k, v, ticket.pattern, asked)


class CompiledLayer:
    """It replaces only `forward`, so checkpointing and FSDP2's hooks stay outside the graph and work as ever."""

    def __init__(self, layer: nn.Module, options: dict[str, Any]) -> None:
        # What saves memory stays outside the graph too, whether it was set up before this or is later.
        inner = saving.forward_inside(layer)
        self.own_forward, self.options = inner or layer.forward, options
        self._compiled: Any = None
        layer.forward = update_wrapper(partial(self.forward), layer.forward, updated=())
        if inner is not None:
            layer.forward = saving.entered(layer)
        vars(layer)["_seqpar_compiled"] = self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compiled": None}

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        tickets = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Ticket)]
        # Generation has no ticket, and trial runs and tiles have stand-ins for attention that cannot be traced.
        if not tickets or any(type(getattr(t.attend, "__self__", None)) not in (Tokens, SplitTokens) for t in tickets):
            return self.own_forward(*args, **kwargs)
        if self._compiled is None:
            self._compiled = torch.compile(self.own_forward, **self.options)
        return self._compiled(*map(_traceable, args), **{name: _traceable(x) for name, x in kwargs.items()})


def _traceable(value: Any) -> Any:
    def convert(ticket: Ticket) -> Ticket:
        return Ticket(Pattern(causal=ticket.pattern.causal, window=ticket.pattern.window), Options(), _Attend(ticket))

    # Containers with no ticket are passed as they are, because layers may share state through them.
    holds_ticket = any(isinstance(leaf, Ticket) for leaf in pytree.tree_leaves(value))
    return pytree.tree_map_only(Ticket, convert, value) if holds_ticket else value
