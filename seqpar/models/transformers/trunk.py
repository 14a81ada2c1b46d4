"""The two ways to split a trunk: cut its inputs once, or cut around each of its layers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from seqpar._compat.torch import pytree
from seqpar.errors import SeqparError
from seqpar.models.transformers.anatomy import Anatomy, reads_longest_position
from seqpar.models.transformers.batch import main_input
from seqpar.models.transformers.interface import Call
from seqpar.models.transformers.layers import TokenDims, run_layer
from seqpar.models.transformers.pattern import Pattern, padding_of, starts_of
from seqpar.models.transformers.tokens import gather_per_token, is_per_token

_PER_TOKEN = "input_ids", "inputs_embeds", "token_type_ids", "position_ids"
_FOR_DOCUMENTS = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"
_FOR_LOSS = "num_items_in_batch", "shift_labels", "labels"


def can_cut_inputs(kwargs: dict[str, Any]) -> bool:
    """Whether this call has only arguments whose meaning is known."""
    main = main_input(kwargs)

    def known(name: str, value: Any) -> bool:
        if name in (*_PER_TOKEN, "attention_mask") and value is not None:
            ndim = 3 if name == "inputs_embeds" else 2
            return (
                isinstance(value, Tensor)
                and value.ndim == ndim
                and main is not None
                and value.shape[1] == main.shape[1]
            )
        return name in _FOR_DOCUMENTS + _FOR_LOSS or isinstance(value, int | float | str | list | None)

    return main is not None and main.ndim > 1 and all(known(name, value) for name, value in kwargs.items())


def run_on_cut_inputs(
    call: Call, anatomy: Anatomy, forward: Callable[..., Any], kwargs: dict[str, Any], packs: bool
) -> Any:
    """Nothing in the trunk ever holds the whole sequence. `packs`: the model reads documents from position_ids."""
    main = main_input(kwargs)
    assert main is not None
    tokens = call.spread_once(*main.shape[:2])
    kwargs = {name: value for name, value in kwargs.items() if name not in _FOR_DOCUMENTS + _FOR_LOSS}
    mask = kwargs.pop("attention_mask", None)
    withheld = Pattern(padding=padding_of(mask), starts=call.starts)
    if kwargs.get("position_ids") is None:
        kwargs["position_ids"] = torch.arange(tokens.length, device=main.device)[None]
    elif packs and mask is None:
        withheld.add_starts(starts_of(kwargs["position_ids"].expand(tokens.batch, -1), step=1))
    longest = kwargs["position_ids"].max()
    kwargs |= {name: tokens.shard(kwargs[name]) for name in _PER_TOKEN if kwargs.get(name) is not None}
    call.withheld, call.on_shard = withheld, True
    try:
        with _rotary_sees(longest, anatomy), tokens.own_randomness(main.device):
            return forward(**kwargs)
    finally:
        call.withheld, call.on_shard = None, False


def run_with_cut_layers(
    call: Call, anatomy: Anatomy, forward: Callable[..., Any], kwargs: dict[str, Any], dims: Sequence[TokenDims | None]
) -> Any:
    """Embeddings, masks and whatever lies between the layers see the whole sequence, as they were written to."""
    with anatomy.layers_run_by(lambda index, layer, args, kwargs: run_layer(call, layer, args, kwargs, dims[index])):
        return forward(**kwargs)


def finish(call: Call, output: Any, *, local: bool) -> Any:
    """Bring the trunk's outputs to the extent that the head wants. `local`: its last hidden state is a shard."""
    tokens = call.tokens
    if tokens is None or tokens.local_len == tokens.length:
        return output

    def convert(name: str, x: Tensor) -> Tensor:
        # Routers' scores always go whole, because a balancing loss is not a mean over shards.
        wanted_local = (
            call.local_head if name == "last_hidden_state" else call.local_outputs and name == "hidden_states"
        )
        recorded = name in ("hidden_states", "router_logits")
        is_local = is_per_token(x, tokens.batch, tokens.local_len) if recorded else local
        if recorded and not is_local and not is_per_token(x, tokens.batch, tokens.length):
            raise SeqparError(
                f"The model's {name} have the shape {list(x.shape)}, which cannot be gathered. Do not ask for them."
            )
        if is_local == wanted_local:
            return x
        return gather_per_token(tokens, x) if is_local else tokens.shard(x)

    for name, value in list(output.items()):
        output[name] = pytree.tree_map_only(Tensor, lambda x, name=name: convert(name, x), value)  # type: ignore[misc]
    return output


@contextmanager
def _rotary_sees(longest: Tensor, anatomy: Anatomy) -> Iterator[None]:
    """Length-dependent RoPE reads the largest position, so each rank's rotary embedding gets it as one more token."""

    def extend(positions: Tensor) -> Tensor:
        return torch.cat([positions, longest.expand(*positions.shape[:-1], 1)], dim=-1)

    def before(module: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        if "position_ids" in kwargs:
            return args, kwargs | {"position_ids": extend(kwargs["position_ids"])}
        return (args[0], extend(args[1]), *args[2:]), kwargs

    def after(module: nn.Module, args: tuple, output: Any) -> Any:
        return pytree.tree_map_only(Tensor, lambda x: x[:, :-1], output)

    with ExitStack() as hooks:
        for module in filter(reads_longest_position, anatomy.trunk.children()):
            hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(after))
        yield
