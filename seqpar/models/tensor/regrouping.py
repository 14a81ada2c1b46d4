"""What a pass with towers tries before it gathers: to keep a tensor split, but in another way.

The code around a tower picks images apart, folds patches into grids and pools them. Each step works on some dim or on
some whole groups of tokens apart, and only not on those by which the tensor happens to be split.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqpar._compat.torch import no_torch_function
from seqpar.models.arguments import mapped
from seqpar.models.placement import PACKED, Placement
from seqpar.models.relocation import is_free
from seqpar.models.shapes import ShapeOnly, Spec, result_like
from seqpar.models.tensor import indexing
from seqpar.models.tensor.program import frozen, program_for
from seqpar.models.tensor.split import Described, SplitTensor, placement_of, shard_of, split, split_in
from seqpar.partition.spread import Spread


def regrouped(x: SplitTensor, placement: Placement) -> SplitTensor:
    """Return `x` under another placement. A change in place to either reaches the other."""
    runner, described = x.runner, Described(x.described.spec, placement)
    if x.placement == placement:
        return x
    local = runner.local(x, placement)
    if is_free(x.placement, placement):
        return split(local, described, runner, x)
    local = described.spec.laid_out(local)
    x.mirror(local, placed=placement)
    return split(local, described, runner)


def instead(runner: Any, func: Any, args: tuple, kwargs: dict) -> Any:
    """Return the result of a call that has no program, or NotImplemented if it needs all tokens after all."""
    if func in _TAKE_SIZES and (sizes := _as_numbers(given := (args[1:], kwargs))) is not given:
        return func(args[0], *sizes[0], **sizes[1])
    if func in _BY_PLACE and (result := _BY_PLACE[func](runner, *args, **kwargs)) is not NotImplemented:
        return result
    found = [x for x in split_in((args, kwargs)) if _can_regroup(x)]
    if not found:
        return NotImplemented
    x = max(found, key=lambda each: each.shape.numel())
    with no_torch_function():
        key = frozen(args, kwargs, [])
    for placement in _other_placements(x, _result_shape(func, args, kwargs)):
        other = Described(x.described.spec, placement)
        changed = tuple(other if part is x.described else part for part in key)
        program = program_for(func, changed, runner.mesh.sp_rank, runner.surroundings())
        if not isinstance(program, str) and (not program.changed or is_free(x.placement, placement)):
            break
    else:
        return NotImplemented
    moved = {id(y): regrouped(y, placement) for y in found if y.described is x.described}
    result = runner.call(func, (), *mapped(lambda y: moved.get(id(y), y), (args, kwargs), SplitTensor))
    return x if program.changed and result is moved[id(x)] else result


def _as_numbers(tree: Any) -> Any:
    """Return `tree` with a number in the place of each tensor that is a size, since a program needs its value."""

    def number(x: Any) -> Any:
        if isinstance(x, slice):
            parts = x.start, x.stop, x.step
            return x if (numbers := _as_numbers(parts)) is parts else slice(*numbers)
        return int(x) if type(x) is Tensor and not x.ndim and x.dtype in (torch.int32, torch.int64) else x

    return mapped(number, tree, (Tensor, slice))


def _can_regroup(x: Any) -> bool:
    """Masks, sizes and indexes are small, and are read by code that needs all of them."""
    is_plain = type(x) is SplitTensor and x.placement.sequence != PACKED and x.recipe is None
    return is_plain and x.ndim > 1 and (x.dtype.is_floating_point or x.dtype.is_complex)


def _other_placements(x: SplitTensor, result: tuple[int, ...]) -> Iterator[Placement]:
    """Yield those that move the least first."""
    flat, ranks = x.placement.flat, len(x.placement.spread.runs)
    if flat != x.placement:
        yield flat
    if flat.owner is not None:
        yield from (flat.at_its_owner(*each) for each in enumerate(x.shape))
    if math.prod(result) == x.shape.numel():  # a reshape, which may join some neighbours
        token = math.prod(x.shape[flat.dim + 1 :])
        for dim in reversed(range(len(result) - 1)):
            size, rest = divmod(math.prod(result[dim + 1 :]), token)
            if not rest and size > 1 and flat.spread.length % size == 0:
                yield Placement(flat.dim, 1, size, spread=flat.spread.coarser(size))
    # By images; or, for the pooling of a single one, by channels. Products sum over the last dim.
    for dim in range(x.ndim - 1):
        if dim != flat.dim and (dim == 0 or x.shape[dim] >= ranks):
            yield Placement(dim, spread=Spread.even(x.shape[dim], ranks))


def _result_shape(func: Callable[..., Any], args: tuple, kwargs: dict) -> tuple[int, ...]:
    def without_values(x: Tensor) -> Tensor:
        return x if type(x) is Tensor and not x.ndim else ShapeOnly(Spec.of(x))

    args, kwargs = mapped(without_values, (args, kwargs), Tensor)
    with suppress(Exception):  # it reads values, or gives no tensor
        return result_like(func, *args, **kwargs).shape
    return ()


def _getitem(runner: Any, x: Any, index: Any) -> Any:
    parts = index if isinstance(index, tuple) else (index,)
    if not parts or type(parts[0]) is not int or (one := _select(runner, x, 0, parts[0])) is NotImplemented:
        return indexing.get(runner, x, index)
    return one[parts[1:]] if parts[1:] else one


def _select(runner: Any, input: Any, dim: int, index: int) -> Any:
    """One image of a batch stays on the rank that has it."""
    if not _can_regroup(input) or input.placement.dim != dim % input.ndim:
        return NotImplemented
    return regrouped(input, input.placement.flat).narrow(dim, index, 1).squeeze(dim)


def _unbind(runner: Any, input: Any, dim: int = 0) -> Any:
    if not _can_regroup(input) or input.placement.dim != dim % input.ndim:
        return NotImplemented
    return tuple(each.squeeze(dim) for each in regrouped(input, input.placement.flat).split(1, dim))


def joined(func: Callable[..., Any], runner: Any, tensors: Any, dim: int = 0, **more: Any) -> Any:
    """Join tensors of which each lies on one rank, and leave them there."""
    owners = [x.placement.owner if _can_regroup(x) else None for x in tensors] if runner.regroups else []
    if more or len(set(owners) - {None}) < 2 or len({x.ndim for x in tensors}) > 1:
        return NotImplemented
    if func is torch.stack:
        return torch.cat([x.unsqueeze(dim) for x in tensors], dim)
    dim %= tensors[0].ndim
    if all(owner is None or x.placement.dim == dim for x, owner in zip(tensors, owners, strict=True)):
        return NotImplemented
    pairs = zip(tensors, owners, strict=True)
    return torch.cat(
        [x if owner is None else regrouped(x, x.placement.at_its_owner(dim, x.shape[dim])) for x, owner in pairs], dim
    )


def new_zeros(runner: Any, x: SplitTensor, *sizes: Any, **options: Any) -> Any:
    """Room for more features like `x` is split too."""
    sizes = tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], list | tuple) else sizes
    placed = placement_of(x)
    if not (runner.regroups and placed and placed.dim == 0 and len(sizes) == x.ndim == 2 and sizes[1] == x.shape[1]):
        return NotImplemented
    placed = Placement(0, spread=Spread.even(int(sizes[0]), runner.mesh.sp_size))
    return runner.split(shard_of(x).new_zeros(placed.local_shape(sizes, runner.mesh.sp_rank), **options), placed)


_TAKE_SIZES = {torch.split, torch.reshape, torch.narrow, F.interpolate}
_TAKE_SIZES |= {getattr(Tensor, name) for name in "__getitem__ split view reshape narrow unflatten expand".split()}
_BY_PLACE: dict[Any, Callable[..., Any]] = {
    Tensor.__getitem__: _getitem,
    Tensor.__setitem__: indexing.put,
    Tensor.masked_scatter_: partial(indexing.masked_scatter, in_place=True),
}
for _owner in (torch, Tensor):
    _BY_PLACE |= {_owner.select: _select, _owner.unbind: _unbind, _owner.index_select: indexing.index_select}
    _BY_PLACE[_owner.masked_scatter] = indexing.masked_scatter
