"""Taking a rank's part of a tensor from one placement to another. No rank holds more than its two parts."""

import math
from functools import partial

import torch
from torch import Tensor

from seqpar.collectives.fetch import Fetch
from seqpar.collectives.moves import paired, swap_rows
from seqpar.mesh import Mesh
from seqpar.models.placement import Placement
from seqpar.partition.transfer import transfer


def is_free(has: Placement, needs: Placement) -> bool:
    """Return whether the two give every rank the same elements."""
    if has.dim == needs.dim:
        return has.flat.spread == needs.flat.spread
    return has.owner is not None and has.owner == needs.owner


def relocated(x: Tensor, has: Placement, needs: Placement, mesh: Mesh) -> Tensor:
    """Return this rank's part under `needs`, to be read only. Backward takes the gradient the other way."""
    has, needs = has.flat, needs.flat
    if is_free(has, needs):
        return x if has.dim == needs.dim else x.reshape(_shape_under(needs, x, has, mesh.sp_rank))
    if x.is_complex():
        return torch.view_as_complex(relocated(torch.view_as_real(x.resolve_conj()), has, needs, mesh).contiguous())
    if has.dim != needs.dim:
        return paired(x, partial(_across, has, needs, mesh), partial(_across, needs, has, mesh))
    rows = x.movedim(has.dim, 0)
    fetch = Fetch(transfer(has.spread.runs, needs.spread.runs, mesh.sp_rank), mesh.sp_group, x.device, "relocation")
    (y,) = fetch.there(rows.reshape(len(rows), 1, rows.shape[1:].numel()))
    return y.reshape(len(y), *rows.shape[1:]).movedim(0, has.dim)


def _shape_under(needs: Placement, x: Tensor, has: Placement, rank: int) -> tuple[int, ...]:
    return needs.local_shape(has.shape_at(x.shape, [has.spread.length] * 2), rank)


def _across(has: Placement, needs: Placement, mesh: Mesh, x: Tensor) -> Tensor:
    """Trade one dim for another, in one all-to-all."""
    ranks, shape = range(mesh.sp_size), _shape_under(needs, x, has, mesh.sp_rank)
    sent, shapes = [needs.cut(x, rank).flatten() for rank in ranks], [has.local_shape(shape, rank) for rank in ranks]
    sizes = list(map(math.prod, shapes))
    arrived = swap_rows(torch.cat(sent), list(map(len, sent)), sizes, mesh.sp_group).split(sizes)
    return has.in_order(torch.cat([y.view(each) for y, each in zip(arrived, shapes, strict=True)], has.dim), has.dim)
