"""Reading and writing a split tensor at the places that a mask or an index names, with no gather.

What is read stays on the rank that holds it. What is written goes straight to the rank that holds its place.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqpar.layout import runs_by_rank
from seqpar.models.placement import PACKED, Placement
from seqpar.models.tensor.split import SplitTensor, made_whole, shard_of
from seqpar.partition.runs import Runs, index_of, runs_of
from seqpar.partition.spread import Spread


class _Selection(NamedTuple):
    """The slices that an index picks from a tensor's first dims, counted through its result."""

    shape: tuple[int, ...]  # of the result
    rest: tuple[int, ...]  # of a slice
    placement: Placement
    places: tuple[Tensor, ...]  # of this rank's slices, in its shard
    has_repeats: bool


def get(runner: Any, x: Any, index: Any) -> Any:
    if type(x) is not SplitTensor:
        return NotImplemented
    index = made_whole(index)
    if isinstance(index, Tensor) and index.shape == x.shape and (rows := _of_vectors(index)) is not None:
        return x[rows].flatten()
    if (found := _selection(runner, x, index)) is None:
        return NotImplemented
    return runner.split(shard_of(x)[found.places], found.placement).reshape(found.shape)


def put(runner: Any, x: Any, index: Any, value: Any) -> Any:
    if type(x) is not SplitTensor or not isinstance(value, Tensor) or value.dtype != x.dtype:
        return NotImplemented
    found = _selection(runner, x, made_whole(index))
    if found is None or found.has_repeats or value.shape != found.shape:
        return NotImplemented
    part = runner.local(value.reshape(-1, *found.rest), found.placement)
    shard_of(x).index_put_(found.places, part)
    x.after_a_change()
    return None


def index_select(runner: Any, input: Tensor, dim: int, index: Tensor) -> Any:
    return get(runner, input, (*[slice(None)] * (dim % input.ndim), index)) if index.ndim == 1 else NotImplemented


def masked_scatter(runner: Any, input: Tensor, mask: Tensor, source: Tensor, *, in_place: bool = False) -> Any:
    """This is how most models put the features of their images into the text."""
    mask, width = made_whole(mask), input.shape[-1]
    if mask.ndim != input.ndim or source.dtype != input.dtype or (rows := _of_vectors(mask)) is None:
        return NotImplemented
    count = int((rows := rows.expand(input.shape[:-1])).sum())
    if not count or count * width > source.numel() or source.numel() % width:
        return NotImplemented
    if type(input) is not SplitTensor:
        if in_place:
            return NotImplemented
        input = runner.cut(input, runner.evenly(input.ndim - 2, input.shape[-2]))
    result = input if in_place else input.clone()
    result[rows] = source.reshape(-1, width)[:count]
    return result


def _of_vectors(mask: Tensor) -> Tensor | None:
    """Return a mask without its last dim, if it picks all of that dim or nothing."""
    if mask.dtype != torch.bool or mask.ndim < 2:
        return None
    is_alike = mask.shape[-1] == 1 or mask.stride(-1) == 0 or torch.equal(mask.all(-1), mask.any(-1))
    return mask[..., 0] if is_alike else None


def _selection(runner: Any, x: SplitTensor, index: Any) -> _Selection | None:
    parts = list(index if isinstance(index, tuple) else (index,))
    while parts and (parts[-1] is ... or (isinstance(parts[-1], slice) and parts[-1] == slice(None))):
        parts.pop()
    if not all(type(part) in (Tensor, slice, int) for part in parts) or Tensor not in map(type, parts):
        return None
    parts = [part.cpu() if type(part) is Tensor else part for part in parts]
    dims = sum(part.ndim if type(part) is Tensor and part.dtype in (torch.bool, torch.uint8) else 1 for part in parts)
    if not x.placement.dim < dims < x.ndim:
        return None
    first, rest, dim = tuple(x.shape[:dims]), tuple(x.shape[dims:]), x.placement.dim
    picked = torch.arange(math.prod(first), device="cpu").view(first)[tuple(parts)]
    if not len(numbers := picked.flatten().numpy()):
        return None
    places = list(np.unravel_index(numbers, first))
    if x.placement.sequence == PACKED:
        packing, needed = runner.packing, torch.zeros(math.prod(first), dtype=torch.bool, device="cpu")
        if (
            (dim, dims) != (1, 2)
            or packing.shares
            or not packing.has_all(needed.index_fill(0, picked.flatten(), True).view(first))
        ):
            return None
        places, held = [np.zeros_like(numbers), packing.row.places[numbers]], tuple(runs_by_rank(packing.layout))
    else:
        held = x.placement.flat.spread.runs
    owners, places[dim] = _holders(held)[:, places[dim]]
    runs = tuple(runs_of(np.flatnonzero(owners == rank)) for rank in range(len(held)))
    own = torch.from_numpy(np.stack(places)[:, owners == runner.mesh.sp_rank]).to(x.device)
    placement, has_repeats = Placement(0, spread=Spread(len(numbers), runs)), len(np.unique(numbers)) < len(numbers)
    return _Selection((*picked.shape, *rest), rest, placement, own.unbind(), has_repeats)


def _holders(held: tuple[Runs, ...]) -> np.ndarray:
    """Return, for each token, the rank that holds it and its place there."""
    tokens = [index_of(runs).numpy() for runs in held]
    found = np.empty((2, sum(map(len, tokens))), np.int64)
    for rank, own in enumerate(tokens):
        found[0, own], found[1, own] = rank, np.arange(len(own))
    return found
