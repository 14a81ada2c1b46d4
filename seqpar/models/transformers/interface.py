"""The attention and mask functions that transformers calls, and the state of the forward pass that they are in."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function, eager_mask, sdpa_mask

from seqpar.errors import SeqparError
from seqpar.models.transformers.pattern import Pattern, padding_of, read
from seqpar.models.transformers.tokens import Tokens
from seqpar.parallel.options import Options

NAME = "seqpar"
Attend = Callable[[Tensor, Tensor, Tensor, Pattern, Options], Tensor]

# Models hand these on to attention, where they mean nothing or repeat what the mask says.
_NOT_FOR_ATTENTION = frozenset(
    """position_ids cache_position position_embeddings use_cache sliding_window output_attentions output_hidden_states
    output_router_logits return_dict num_items_in_batch shift_labels ignore_index labels logits_to_keep seq_idx
    cu_seq_lens_q cu_seq_lens_k max_length_q max_length_k deterministic token_type_ids mm_token_type_ids""".split()
)


class Ticket:
    """Takes the mask's place among a layer's arguments, so it also reaches attention when a checkpoint recomputes.

    It is no dataclass, because FSDP2 rebuilds those.
    """

    def __init__(self, pattern: Pattern, how: Options, attend: Attend | None = None) -> None:
        self.pattern, self.how, self.attend = pattern, how, attend

    def __repr__(self) -> str:
        return "seqpar's description of the mask"


@dataclass
class Call:
    """What the parts of one forward pass tell each other. Nothing in the backward pass reads it."""

    how: Options
    spread: Callable[[int, int], Tokens]
    # Documents that the caller named in cu_seq_lens.
    starts: Tensor | None = None
    # The head wants this rank's tokens from the trunk; the caller wants this rank's tokens of every output.
    local_head: bool = False
    local_outputs: bool = False
    tokens: Tokens | None = None
    # While the trunk runs on sharded inputs: the documents and padding that it was not shown.
    withheld: Pattern | None = None
    on_shard: bool = False
    made_ticket: bool = False
    spare_pattern: Pattern | None = None

    def spare_ticket(self, attend: Attend) -> Ticket:
        """For a model that asks transformers for no mask."""
        self.spare_pattern = self.spare_pattern or Pattern(starts=self.starts)
        return Ticket(self.spare_pattern, self.how, attend)

    def spread_once(self, batch: int, length: int) -> Tokens:
        if self.tokens is None or (self.tokens.batch, self.tokens.length) != (batch, length):
            self.tokens = self.spread(batch, length)
        return self.tokens


current: ContextVar[Call | None] = ContextVar("seqpar_call", default=None)


@contextmanager
def calling(call: Call | None) -> Iterator[None]:
    token = current.set(call)
    try:
        yield
    finally:
        current.reset(token)


def describe_mask(**arguments: Any) -> Ticket | Tensor | None:
    call = current.get()
    if call is None:  # a model that was built from the config of a parallelized one
        return eager_mask(**arguments)
    length = arguments["q_length"]
    pattern = read(arguments.get("mask_function", causal_mask_function), length)
    call.made_ticket = True
    if call.withheld is not None and call.tokens is not None:
        if pattern is None or pattern.chunked:
            raise SeqparError("The model's mask cannot be made from a shard of the inputs.")
        pattern.starts, pattern.padding = call.withheld.starts, call.withheld.padding
        return Ticket(pattern, call.how, call.tokens.attend)
    pattern = pattern or Pattern(rule=partial(_evaluate, arguments))
    pattern.padding = padding_of(arguments.get("attention_mask"))
    pattern.add_starts(call.starts)
    return Ticket(pattern, call.how)


def _evaluate(arguments: dict[str, Any], q: range, k: range) -> Tensor:
    """One tile of a mask that no description fits."""
    tile = {"q_length": len(q), "kv_length": len(k), "q_offset": q.start, "kv_offset": k.start, "attention_mask": None}
    built: dict[str, Any] = arguments | tile | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return cast(Tensor, sdpa_mask(**built))


def attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    ticket = kwargs.pop("seqpar_ticket", None)
    described = isinstance(attention_mask, Ticket)
    if described:
        ticket = attention_mask
    if ticket is None or ticket.attend is None:
        call = current.get()
        eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
        if described or eager is None or (call is not None and call.on_shard):
            raise SeqparError(
                f"{type(module).__name__} was not reached through the arguments of the model's layers, so it cannot "
                "know where its tokens stand. Call the model that seqpar.parallelize returned."
            )
        return eager(module, query, key, value, attention_mask, **kwargs)

    causal, explicit = ticket.pattern.causal, None
    is_causal = kwargs.pop("is_causal", None)
    if not described:
        explicit = attention_mask
        causal = explicit is None and (getattr(module, "is_causal", True) if is_causal is None else is_causal)
    bias = kwargs.pop("position_bias", None)
    if bias is not None and explicit is not None:
        bias = bias.masked_fill(~explicit, -torch.inf) if explicit.dtype == torch.bool else bias + explicit
    options = replace(
        ticket.how,
        causal=causal,
        window=ticket.pattern.window,
        scale=kwargs.pop("scaling", None),
        dropout_p=kwargs.pop("dropout", None) or 0.0,
        softcap=kwargs.pop("softcap", None) or None,
        sinks=kwargs.pop("s_aux", None),
        attn_mask=explicit if bias is None else bias,
        rule=ticket.pattern.rule,
    )
    unknown = sorted(name for name, value in kwargs.items() if value is not None and name not in _NOT_FOR_ATTENTION)
    if unknown:
        raise SeqparError(
            f"{type(module).__name__} got {', '.join(unknown)}, which seqpar's attention does not know and will not "
            "ignore. If you passed that to the model, leave it out."
        )
    return ticket.attend(query, key, value, ticket.pattern, options).transpose(1, 2).contiguous(), None


AttentionInterface.register(NAME, attend)
# Without a mask function under the same name, transformers drops padding silently.
AttentionMaskInterface.register(NAME, describe_mask)
