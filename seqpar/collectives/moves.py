"""Data movements between ranks that already agree on every size, and the autograd rule that pairs two of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from seqpar._runtime.agreement import peers_alive
from seqpar._runtime.opaque import body, opaque

Move = Callable[[Tensor], Tensor]


class _Paired(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Move, back: Move, started: Callable[[], Tensor] | None) -> Tensor:
        ctx.moves = back, there
        y = there(x) if started is None else started()
        # Autograd forbids in-place work on a view that a custom function made.
        return y if y is x else y.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:  # type: ignore[override]
        return paired(grad, *ctx.moves), None, None, None


def paired(x: Tensor, there: Move, back: Move, started: Callable[[], Tensor] | None = None) -> Tensor:
    """`there(x)` with `back` as its backward, to any order. `started` yields `there(x)` if that is under way."""
    return _Paired.apply(x, there, back, started)


def identity(x: Tensor) -> Tensor:
    return x


def total(x: Tensor, group: ProcessGroup) -> Tensor:
    y = x.clone(memory_format=torch.contiguous_format)
    with peers_alive("a sum over ranks"):
        dist.all_reduce(y, group=group)
    return y


def swap_rows(x: Tensor, sent: Sequence[int], received: Sequence[int], group: ProcessGroup) -> Tensor:
    """Send `sent[r]` rows of `x` to rank r and take `received[r]` rows from it."""
    y = x.new_empty(sum(received), *x.shape[1:])
    with peers_alive("an all-to-all"):
        dist.all_to_all_single(y, x.contiguous(), list(received), list(sent), group=group)
    return y


@dataclass(frozen=True)
class Pieces:
    """A tensor cut along `dim`, with a piece of `sizes[r]` on rank r."""

    dim: int
    sizes: Sequence[int]
    group: ProcessGroup

    def keep(self, whole: Tensor) -> Tensor:
        # A copy, because a view would keep the whole tensor alive.
        return whole.split(list(self.sizes), self.dim)[self.group.rank()].clone(memory_format=torch.contiguous_format)

    def start_join(self, piece: Tensor) -> Callable[[], Tensor]:
        """Start joining the pieces; the result waits for the whole tensor."""
        rows = piece.movedim(self.dim, 0)
        longest = max(self.sizes)
        if len(rows) < longest:  # gloo refuses an uneven all-gather
            rows = torch.cat([rows, rows.new_zeros(longest - len(rows), *rows.shape[1:])])
        slots = rows.new_empty(len(self.sizes), *rows.shape)
        work = dist.all_gather(list(slots), rows.contiguous(), group=self.group, async_op=True)

        def finish() -> Tensor:
            with peers_alive("a gather"):
                work.wait()
            if self.dim == 0 and min(self.sizes) == longest:
                return slots.flatten(0, 1)
            pieces = [slot[:size].movedim(0, self.dim) for slot, size in zip(slots, self.sizes, strict=True)]
            return torch.cat(pieces, self.dim).contiguous()

        return finish

    def join(self, piece: Tensor) -> Tensor:
        return self.start_join(piece)()

    def sum_and_keep(self, whole: Tensor) -> Tensor:
        ranks, mine = len(self.sizes), self.sizes[self.group.rank()]
        terms = swap_rows(whole.movedim(self.dim, 0), self.sizes, [mine] * ranks, self.group)
        return terms.unflatten(0, (ranks, mine)).sum(0, dtype=whole.dtype).movedim(0, self.dim).contiguous()

    def all_gather(self, piece: Tensor) -> Tensor:
        """Join the pieces, with the exact adjoint as backward."""
        return paired(piece, self.join, self.sum_and_keep)


@body("sum")
def all_reduce(x: Tensor, group: ProcessGroup) -> Tensor:
    """Sum over ranks, with the exact adjoint as backward."""
    if torch.compiler.is_compiling():
        return opaque("sum", [x.shape], x, x=x, group=group)[0]

    def add(y: Tensor) -> Tensor:
        return total(y, group)

    return paired(x, add, add)
