"""Where a tensor's tokens lie, and moving between the whole tensor and a rank's part."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from seqpar._runtime.opaque import body, opaque
from seqpar.collectives.moves import Pieces, identity, paired, total
from seqpar.layout import Layout, memo, runs_by_rank
from seqpar.mesh import Mesh
from seqpar.partition.runs import count, in_every_row, index_of
from seqpar.partition.spread import Spread

# The `sequence` of tokens that stand in one packed row, without their batch's padding.
PACKED = -1
_MOST_GUESSES = 12


class Placement(NamedTuple):
    """A tensor's `dim` is [outer, tokens, inner] flattened, and each rank holds the tokens that `spread` gives it."""

    dim: int
    outer: int = 1
    inner: int = 1
    sequence: int = 0  # 1 for the keys of cross attention
    # In a wrapped module: how many tokens stand before and after the rank's own. Every rank holds the same ones, unless
    # they are the neighbours of a halo.
    margins: tuple[int, int] = (0, 0)
    is_halo: bool = False
    spread: Any = None  # None in a verdict, which holds for any length and any cut

    @property
    def margin(self) -> int:
        return sum(self.margins)

    @property
    def flat(self) -> "Placement":
        """The same holdings, with each element of `dim` as a token."""
        if self.outer == self.inner == 1:
            return self
        length, runs = self.spread.finer(self.inner)
        spread = Spread(self.outer * length, tuple(in_every_row(own, self.outer, length) for own in runs))
        return self._replace(outer=1, inner=1, spread=spread)

    @property
    def owner(self) -> int | None:
        """The rank that holds all tokens, if one does."""
        holders = [rank for rank, runs in enumerate(self.spread.runs) if runs]
        return holders[0] if len(holders) == 1 else None

    def at_its_owner(self, dim: int, size: int) -> "Placement":
        """For a tensor that one rank holds: return a placement in which the others lack `dim` instead."""
        return Placement(dim, 1, size, spread=Spread(1, tuple((range(1),) * bool(own) for own in self.spread.runs)))

    def under(self, layout: Layout) -> "Placement":
        """Return the same placement, with the tokens dealt out as `layout` deals them."""
        return memo(layout, self, lambda: self._replace(spread=Spread(layout.seq_len, tuple(runs_by_rank(layout)))))

    def shape_at(self, shape: Sequence[int], lengths: Sequence[int]) -> tuple[int, ...]:
        """Return `shape` as it is where the sequences have these `lengths`."""
        tokens = lengths[self.sequence] + sum(self.margins)
        return *shape[: self.dim], self.outer * tokens * self.inner, *shape[self.dim + 1 :]

    def local_shape(self, shape: Sequence[int], rank: int) -> tuple[int, ...]:
        return *shape[: self.dim], self.outer * count(self.spread.runs[rank]) * self.inner, *shape[self.dim + 1 :]

    def cut(self, whole: Tensor, rank: int) -> Tensor:
        """Return a rank's tokens, as a view where that is possible. Backward leaves zeros for all others."""
        (x, at), runs = self._unfolded(whole, self.spread.length), self.spread.runs[rank] or [range(0)]
        if len(runs) > 2:
            return self._folded(x.index_select(at, index_of(runs, x.device)))
        parts = [x.narrow(at, run.start, len(run)) for run in runs]
        return self._folded(parts[0] if len(parts) == 1 else torch.cat(parts, at))

    def own_part(self, whole: Tensor, mesh: Mesh) -> Tensor:
        """Return a copy of this rank's tokens. In backward, every rank gets one device's gradient of `whole`."""

        def there(x: Tensor) -> Tensor:
            return self.cut(x, mesh.sp_rank).clone(memory_format=torch.contiguous_format)

        if mesh.sp_size == 1 or not (whole.requires_grad and torch.is_grad_enabled()):
            return there(whole)
        return paired(whole, there, lambda grad: self.gather(grad, mesh.sp_group) / mesh.sp_size)

    def gather(self, part: Tensor, group: ProcessGroup, in_graph: bool = False) -> Tensor:
        """Return all tokens in their first order. Backward sums over the group."""
        if len(counts := self.spread.counts) == 1:
            return part
        x, at = self._unfolded(part, counts[group.rank()])
        if in_graph:
            shape = *x.shape[:at], self.spread.length, *x.shape[at + 1 :]
            (x,) = opaque("gather of tokens", [shape], x, x=x, dim=at, counts=counts, group=group)
        else:
            x = _joined(x, at, counts, group)
        return self._folded(self.in_order(x, at))

    def in_order(self, x: Tensor, dim: int) -> Tensor:
        """Return all tokens in their first order, from all ranks' side by side in `dim`."""
        if self.spread.is_consecutive:
            return x
        runs = sum(self.spread.runs, ())
        pieces = zip(runs, x.split([len(run) for run in runs], dim), strict=True)
        return torch.cat([piece for _, piece in sorted(pieces, key=lambda pair: pair[0].start)], dim)

    def _unfolded(self, x: Tensor, tokens: int) -> tuple[Tensor, int]:
        if self.outer == self.inner == 1:
            return x, self.dim
        return x.unflatten(self.dim, (self.outer, tokens, self.inner)), self.dim + 1

    def _folded(self, x: Tensor) -> Tensor:
        return x if self.outer == self.inner == 1 else x.flatten(self.dim, self.dim + 2)


# For each tensor of a call or a result; None for one that is alike on all ranks.
Placements = tuple[Placement | None, ...]


def with_one_gradient(x: Tensor, mesh: Mesh) -> Tensor:
    """Return a whole tensor that gets one device's gradient on every rank, and not this rank's term of it."""
    if mesh.sp_size == 1 or not (x.requires_grad and torch.is_grad_enabled()):
        return x
    return paired(x, identity, lambda grad: total(grad, mesh.sp_group) / mesh.sp_size)


@body("gather of tokens")
def _joined(x: Tensor, dim: int, counts: Sequence[int], group: ProcessGroup) -> Tensor:
    if x.is_complex():
        return torch.view_as_complex(_joined(torch.view_as_real(x.resolve_conj()), dim, counts, group))
    return Pieces(dim, counts, group).all_gather(x)


def guesses(options: Sequence[Sequence[Placement | None]]) -> Iterator[Placements]:
    """Yield choices of one option for each tensor, the likeliest first. Tensors with the same options choose alike."""
    kinds = list(dict.fromkeys(map(tuple, options)))
    for place, choice in enumerate(itertools.islice(itertools.product(*kinds), _MOST_GUESSES)):
        if place == 0 or any(choice):  # with no tokens at all, anything would pass
            yield tuple(choice[kinds.index(tuple(each))] for each in options)


def dims_of_size(shape: Sequence[int], tokens: int, sequence: int = 0) -> list[Placement]:
    """Return the dims that could hold `tokens`, the likeliest first."""
    likely = [1, 0] if len(shape) < 4 else [2, 1, 0]
    order = dict.fromkeys(dim for dim in (*likely, *range(len(shape))) if dim < len(shape))
    return [Placement(dim, sequence=sequence) for dim in order if shape[dim] == tokens]


def likely_placements(tensors: Sequence[Tensor], tokens: int) -> Placements:
    return tuple(next(iter(dims_of_size(x.shape, tokens)), None) for x in tensors)
