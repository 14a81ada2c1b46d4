"""Running one layer on this rank's tokens while the code around it keeps the whole sequence."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from seqpar._compat.torch import pytree
from seqpar.errors import SeqparWarning
from seqpar.models.transformers.interface import Attend, Call, Ticket
from seqpar.models.transformers.tokens import Tokens, gather_per_token

# The token dim of each tensor among a layer's arguments, by its path; None for those that stay whole.
TokenDims = Mapping[str, int | None]
ALWAYS_PER_TOKEN = {"[1]['seq_idx']": 1, "[1]['position_ids']": -1}


def leaves(tree: Any) -> dict[str, Any]:
    return {pytree.keystr(path): leaf for path, leaf in pytree.tree_leaves_with_path(tree)}


def hidden_of(args: tuple, kwargs: dict) -> Tensor:
    return args[0] if args else kwargs["hidden_states"]


def token_dims(arguments: Any, batch: int, length: int) -> dict[str, int | None]:
    """Tell token dims by their size, which is safe at the length that the probe chooses."""

    def find(x: Tensor) -> int | None:
        dims = [dim for dim, size in enumerate(x.shape) if size == length]
        return dims[0] if len(dims) == 1 else 1 if x.ndim == 3 and x.shape[:2] == (batch, length) else None

    return {path: find(leaf) for path, leaf in leaves(arguments).items() if isinstance(leaf, Tensor)}


def rebuilt(args: tuple, kwargs: dict, convert: Callable[[str, Any], Any]) -> tuple[tuple, dict]:
    """A layer's arguments with `convert(path, leaf)` for each leaf."""

    def replaced(index: int, key: Any, value: Any) -> Any:
        # Containers that need no change are passed as they are, because layers may share state through them.
        prefix: tuple = pytree.SequenceKey(index), pytree.MappingKey(key) if index else pytree.SequenceKey(key)
        new = pytree.tree_map_with_path(lambda path, leaf: convert(pytree.keystr((*prefix, *path)), leaf), value)
        same = all(a is b for a, b in zip(pytree.tree_leaves(new), pytree.tree_leaves(value), strict=True))
        return value if same else new

    args = tuple(replaced(0, index, value) for index, value in enumerate(args))
    return args, {name: replaced(1, name, value) for name, value in kwargs.items()}


def prepare(
    call: Call, args: tuple, kwargs: dict, attend: Attend, cut: Callable[[str, Tensor], Tensor]
) -> tuple[tuple, dict]:
    """A layer's arguments with each tensor `cut`, and with tickets that lead its attention to `attend`."""

    def convert(path: str, leaf: Any) -> Any:
        if isinstance(leaf, Ticket):
            return Ticket(leaf.pattern, leaf.how, attend)
        return cut(path, leaf) if isinstance(leaf, Tensor) else leaf

    args, kwargs = rebuilt(args, kwargs, convert)
    if not call.made_ticket:  # the model made its own mask, or none
        kwargs["seqpar_ticket"] = call.spare_ticket(attend)
    return args, kwargs


def run_whole(call: Call, layer: nn.Module, args: tuple, kwargs: dict, attend: Attend) -> Any:
    args, kwargs = prepare(call, args, kwargs, attend, lambda path, x: x)
    return layer(*args, **kwargs)


def run_on_shard(call: Call, tokens: Tokens, layer: nn.Module, args: tuple, kwargs: dict, dims: TokenDims) -> Any:
    def cut(path: str, x: Tensor) -> Tensor:
        dim = dims.get(path)
        return x if dim is None else tokens.shard(x, dim)

    device = hidden_of(args, kwargs).device
    args, kwargs = prepare(call, args, kwargs, tokens.attend, cut)
    call.on_shard = True
    try:
        with tokens.own_randomness(device):
            return layer(*args, **kwargs)
    finally:
        call.on_shard = False


def run_layer(call: Call, layer: nn.Module, args: tuple, kwargs: dict, dims: TokenDims | None) -> Any:
    """Whole arguments in, whole results out. `dims` is None for a layer that needs all tokens."""
    hidden = hidden_of(args, kwargs)
    tokens = call.spread_once(*hidden.shape[-3:-1])
    dims = None if dims is None else _checked(ALWAYS_PER_TOKEN | dict(dims), (args, kwargs), tokens.length)
    if dims is None:
        return run_whole(call, layer, args, kwargs, tokens.attend_gathered)
    result = run_on_shard(call, tokens, layer, args, kwargs, dims)
    return pytree.tree_map_only(Tensor, lambda x: gather_per_token(tokens, x), result)


def _checked(dims: TokenDims, arguments: Any, length: int) -> TokenDims | None:
    """`dims`, unless this call has a tensor that may be per-token in a way that the probe did not see."""
    for path, x in leaves(arguments).items():
        if not isinstance(x, Tensor) or "cu_seq_lens" in path:
            continue
        dim = dims.get(path)
        is_mask = x.ndim == 4 and x.shape[-2:] == (length, length)
        if (
            (length in x.shape and not is_mask and path not in dims)
            if dim is None
            else x.ndim <= dim or x.shape[dim] != length
        ):
            warnings.warn(
                f"The model's layers get a tensor {list(x.shape)} whose token dim is not known, so they run on the "
                "whole sequence and save no memory.",
                SeqparWarning,
                stacklevel=2,
            )
            return None
    return dims
