"""A whole layer in tiles of tokens, but for its attention.

Each stage runs the layer's own forward on a tile, hands it the results of the attention calls made so far, and stops at
the next one. The probe has shown that the layer works token by token in between.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from seqpar._compat.torch import pytree
from seqpar._runtime.randomness import draw_seed
from seqpar.memory.tiles import in_tiles
from seqpar.models.transformers.interface import Attend, Ticket
from seqpar.models.transformers.layers import TokenDims, hidden_of, leaves, rebuilt
from seqpar.models.transformers.pattern import Pattern
from seqpar.parallel.options import Options


class _Reached(Exception):
    """Ends a stage at an attention call, with its q, k and v."""


def can_stage(args: tuple, kwargs: dict, dims: TokenDims) -> bool:
    """Whether every tensor among the arguments is known to be per token, or known not to be."""
    hidden = hidden_of(args, kwargs)
    tensors = {path: x for path, x in leaves((args, kwargs)).items() if isinstance(x, Tensor)}

    def fits(path: str, x: Tensor) -> bool:
        dim = dims.get(path)
        if dim is None:
            return (path in dims or "cu_seq_lens" in path) and not x.requires_grad
        return x.ndim > dim and x.shape[dim] == hidden.shape[1]

    return hidden.ndim == 3 and all(fits(*item) for item in tensors.items())


def run_staged(
    layer: nn.Module, forward: Callable[..., Any], args: tuple, kwargs: dict, dims: TokenDims, length: int
) -> Any:
    hidden, arguments = hidden_of(args, kwargs), leaves((args, kwargs))
    paths = sorted((p for p in arguments if dims.get(p) is not None), key=lambda p: arguments[p] is not hidden)
    paths = [path for path in paths if isinstance(arguments[path], Tensor)]
    # What wants a gradient is an input of each stage; tables of positions are only read.
    learned = [path for path in paths if arguments[path] is hidden or arguments[path].requires_grad]
    xs, x_dims = [arguments[path] for path in learned], [dims[path] or 0 for path in learned]
    fixed = {path: arguments[path] for path in paths if path not in learned}
    # The stages outlive this call, and must not keep the layer's input alive.
    bare = rebuilt(args, kwargs, lambda path, leaf: _ABSENT if path in learned else leaf)
    seed, found = draw_seed(), _Found()

    def stage(place: range, *parts: Tensor) -> list[Tensor]:
        given, done = dict(zip(learned, parts, strict=False)), list(parts[len(learned) :])
        given |= {path: x.narrow(dims[path] or 0, place.start, len(place)) for path, x in fixed.items()}

        def attend_for(real: Attend | None) -> Attend:
            def attend(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, options: Options) -> Tensor:
                if done:
                    return done.pop(0).transpose(1, 2)
                found.call = real, pattern, options
                raise _Reached(q, k, v)

            return attend

        def convert(path: str, leaf: Any) -> Any:
            if isinstance(leaf, Ticket):
                return Ticket(leaf.pattern, leaf.how, attend_for(leaf.attend))
            return given.get(path, leaf)

        tile_args, tile_kwargs = rebuilt(*bare, convert)
        try:
            results, structure = pytree.tree_flatten(forward(*tile_args, **tile_kwargs))
        except _Reached as reached:
            return [x.transpose(1, 2) for x in reached.args]
        found.call, found.result = None, ([_ABSENT if isinstance(x, Tensor) else x for x in results], structure)
        return [x for x in results if isinstance(x, Tensor)]

    while True:
        ys = in_tiles(stage, xs, x_dims, length, layer.parameters(), seed)
        if found.call is None:
            tensors = iter(ys)
            results, structure = found.result
            return pytree.tree_unflatten([next(tensors) if x is _ABSENT else x for x in results], structure)
        attend, pattern, options = found.call
        out = attend(*(y.transpose(1, 2) for y in ys), pattern, options).transpose(1, 2)
        xs, x_dims = [*xs, out], [*x_dims, 1]
        del ys


_ABSENT = object()


class _Found:
    """How the latest tile ended."""

    call: tuple[Any, Pattern, Options] | None = None
    result: tuple[list[Any], Any]
