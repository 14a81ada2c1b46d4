"""The exchange a chunk of heads at a time, each under way while its neighbour is computed.

`Outbound` and `Inbound` are each other's backward. Autograd runs their nodes in the reverse of the order in which they
were made, which is the same pipeline from the last chunk to the first.

Nothing here touches a stream. NCCL starts a transfer after the work already queued on the current stream, `wait` makes
that stream follow the transfer, and every buffer is held from the post until that `wait`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from seqpar.collectives.exchange import HEADS, TOKENS, Split, Target, start


@dataclass(frozen=True)
class Chunks:
    """`splits[c][i]` holds the heads of tensor i that travel in chunk c. Chunks are visited in `order`."""

    splits: Sequence[Sequence[Split]]
    order: range
    group: ProcessGroup
    name: str

    def way_back(self) -> "Chunks":
        return replace(self, order=self.order[::-1], name=f"{self.name}.backward")


class Outbound:
    """From [B, S_local, N, H] tensors to [B, S, n, H] chunks. Take each chunk once, in order, then `drain`."""

    def __init__(self, xs: Sequence[Tensor], chunks: Chunks) -> None:
        self._state = _Fetching(xs, chunks)
        self._token = _Open.apply(self._state, *xs)

    def take(self, chunk: int) -> Sequence[Tensor]:
        return _Arrive.apply(self._state, chunk, self._token)

    def drain(self) -> None:
        self._state.xs = ()
        _drain(self._state.pending)


class Inbound:
    """From [B, S, n, H] chunks to [B, S_local, N, H] tensors. Give each chunk once, in order, then `finish`."""

    def __init__(self, chunks: Chunks) -> None:
        self._state = _Collecting(chunks)
        self._tokens: list[Tensor] = []

    def give(self, chunk: int, xs: Sequence[Tensor]) -> None:
        self._tokens.append(_Depart.apply(self._state, chunk, *xs))

    def finish(self) -> Sequence[Tensor]:
        return _Close.apply(self._state, *self._tokens)

    def drain(self) -> None:
        _drain(self._state.pending)


Arrival = dict[int, Callable[[], list[Tensor]]]


def _drain(pending: Arrival) -> None:
    """A transfer that is dropped would leave its peer waiting. A checkpoint's recomputation can stop at any point."""
    while pending:
        pending.pop(next(iter(pending)))()


class _Fetching:
    back: Inbound | None = None

    def __init__(self, xs: Sequence[Tensor], chunks: Chunks) -> None:
        self.xs: Sequence[Tensor] = [x.detach() for x in xs]
        self.chunks = chunks
        self.pending: Arrival = {}

    def post(self, chunk: int) -> None:
        chunks = self.chunks
        if chunk in chunks.order:
            self.pending[chunk] = start(self.xs, HEADS, chunks.splits[chunk], chunks.group, f"{chunks.name}[{chunk}]")
        if chunk == chunks.order[-1]:
            self.xs = ()


class _Collecting:
    back: Outbound | None = None

    def __init__(self, chunks: Chunks) -> None:
        self.chunks = chunks
        self.into: list[Target] = []
        self.pending: Arrival = {}

    def post(self, chunk: int, xs: Sequence[Tensor]) -> None:
        chunks = self.chunks
        if not self.into:
            for x, splits in zip(xs, zip(*chunks.splits, strict=True), strict=True):
                spans = [span for split in splits for span in split.heads]
                shape = len(x), splits[0].tokens[chunks.group.rank()], max(span.stop for span in spans), x.shape[3]
                sums = sum(map(len, spans)) > shape[2]  # ranks that share a head both send a term for it
                self.into.append(Target(x.new_zeros(shape) if sums else x.new_empty(shape), sums))
        finish = start(xs, TOKENS, chunks.splits[chunk], chunks.group, f"{chunks.name}[{chunk}]", into=self.into)
        _drain(self.pending)  # the chunk before this one, which has had a computation's time
        self.pending[chunk] = finish


class _Open(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: _Fetching, *xs: Tensor) -> Tensor:
        ctx.state = state
        state.post(state.chunks.order[0])
        return xs[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        back, ctx.state.back = ctx.state.back, None
        return None, *back.finish()


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: _Fetching, chunk: int, token: Tensor) -> tuple[Tensor, ...]:
        ctx.state, ctx.chunk = state, chunk
        state.post(chunk + state.chunks.order.step)
        return tuple(state.pending.pop(chunk)())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        state = ctx.state
        state.back = state.back or Inbound(state.chunks.way_back())
        state.back.give(ctx.chunk, grads)
        return None, None, grads[0].new_empty(0)


class _Depart(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: _Collecting, chunk: int, *xs: Tensor) -> Tensor:
        ctx.state, ctx.chunk = state, chunk
        state.post(chunk, xs)
        return xs[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        state = ctx.state
        grads = state.back.take(ctx.chunk)
        if ctx.chunk == state.chunks.order[0]:
            state.back = None
        return None, None, *grads


class _Close(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: _Collecting, *tokens: Tensor) -> tuple[Tensor, ...]:
        ctx.state = state
        _drain(state.pending)
        into, state.into = state.into, []
        return tuple(target.y for target in into)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        state = ctx.state
        state.back = Outbound(grads, state.chunks.way_back())
        return None, *(grads[0].new_empty(0) for _ in state.chunks.order)
