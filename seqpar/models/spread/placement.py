"""Where a tensor's tokens lie, and moving between the whole tensor and a rank's part."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from seqpar._runtime.opaque import body, opaque
from seqpar.collectives.moves import Pieces
from seqpar.partition.runs import count
from seqpar.partition.spread import Spread


class Placement(NamedTuple):
    """The tensor's `dim` is [outer, tokens, inner] flattened."""

    dim: int
    spread: Spread
    outer: int = 1
    inner: int = 1

    def local_shape(self, shape: Sequence[int], rank: int) -> tuple[int, ...]:
        return *shape[: self.dim], self.outer * count(self.spread.runs[rank]) * self.inner, *shape[self.dim + 1 :]

    def cut(self, whole: Tensor, rank: int) -> Tensor:
        """A view, where that is possible. Backward leaves zeros for other ranks' tokens, as the adjoint has it."""
        x, at = self._unfolded(whole, self.spread.length)
        parts = [x.narrow(at, run.start, len(run)) for run in self.spread.runs[rank] or [range(0)]]
        return self._folded(parts[0] if len(parts) == 1 else torch.cat(parts, at))

    def gather(self, part: Tensor, group: ProcessGroup, in_graph: bool = False) -> Tensor:
        counts = self.spread.counts
        x, at = self._unfolded(part, counts[group.rank()])
        if in_graph:
            shape = *x.shape[:at], self.spread.length, *x.shape[at + 1 :]
            (x,) = opaque("gather of tokens", [shape], x, x=x, dim=at, counts=counts, group=group)
        else:
            x = _joined(x, at, counts, group)
        if not self.spread.is_consecutive:
            runs = sum(self.spread.runs, ())
            pieces = zip(runs, x.split([len(run) for run in runs], at), strict=True)
            x = torch.cat([piece for _, piece in sorted(pieces, key=lambda pair: pair[0].start)], at)
        return self._folded(x)

    def _unfolded(self, x: Tensor, tokens: int) -> tuple[Tensor, int]:
        if self.outer == self.inner == 1:
            return x, self.dim
        return x.unflatten(self.dim, (self.outer, tokens, self.inner)), self.dim + 1

    def _folded(self, x: Tensor) -> Tensor:
        return x if self.outer == self.inner == 1 else x.flatten(self.dim, self.dim + 2)


@body("gather of tokens")
def _joined(x: Tensor, dim: int, counts: Sequence[int], group: ProcessGroup) -> Tensor:
    if x.is_complex():
        return torch.view_as_complex(_joined(torch.view_as_real(x.resolve_conj()), dim, counts, group))
    return Pieces(dim, counts, group).all_gather(x)
