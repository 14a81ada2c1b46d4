"""Bringing each rank the tokens that it wants, straight from those that hold them: one message to each peer.

Tensors are [tokens, n, H]. Ranks that have nothing for each other exchange nothing.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from seqpar.collectives.transport import post, side_by_side, width
from seqpar.partition.runs import Runs, count, index_of, joined, union
from seqpar.partition.transfer import Transfer


class _Places:
    """Some of the tokens of a tensor. Consecutive ones need no index."""

    def __init__(self, runs: Sequence[range], device: torch.device) -> None:
        self.count = count(runs)
        self._start = runs[0].start if runs else 0
        consecutive = all(a.stop == b.start for a, b in pairwise(runs))
        self._index = None if consecutive else index_of(runs, device)

    def of(self, x: Tensor) -> Tensor:
        return x.narrow(0, self._start, self.count) if self._index is None else x.index_select(0, self._index)

    def put(self, y: Tensor, x: Tensor) -> None:
        self.of(y).copy_(x) if self._index is None else y.index_copy_(0, self._index, x)

    def add(self, y: Tensor, x: Tensor) -> None:
        self.of(y).add_(x) if self._index is None else y.index_add_(0, self._index, x.to(y.dtype))


class _Side:
    """The tokens that are held, or those that are wanted, by the peer that they are shared with."""

    def __init__(self, by_peer: dict[int, Runs], total: int, rank: int, device: torch.device) -> None:
        self.total = total
        self.peers = {peer: count(runs) for peer, runs in by_peer.items() if peer != rank}
        self.own = _Places(by_peer.get(rank, ()), device)
        self.shared = _Places([run for peer in self.peers for run in by_peer[peer]], device)
        all_runs = [run for runs in by_peer.values() for run in runs]
        self.once_each = count(all_runs) == total and union(all_runs) == joined([range(total)])


class Fetch:
    """One rank's part in a `Transfer`. `there` and `back` are each other's adjoint, and differentiable."""

    def __init__(self, transfer: Transfer, group: ProcessGroup, device: torch.device, name: str) -> None:
        self.group, self.name = group, name
        self._held = _Side(transfer.sent, transfer.held, group.rank(), device)
        self._wanted = _Side(transfer.received, transfer.wanted, group.rank(), device)
        self._idle = not (self._held.peers or self._wanted.peers) and transfer.held == transfer.wanted

    def there(self, *xs: Tensor) -> Sequence[Tensor]:
        """From the tokens held to those wanted."""
        return xs if self._idle else _Fetch.apply(self, False, *xs)

    def back(self, *xs: Tensor) -> Sequence[Tensor]:
        """From the tokens wanted to those held: zeros where nobody wanted one, and sums where several ranks did."""
        return xs if self._idle else _Fetch.apply(self, True, *xs)

    def start(self, xs: Sequence[Tensor], *, back: bool = False) -> Callable[..., list[Tensor]]:
        """Post the messages. The result waits, and gives new tensors, or adds what came to those that it is passed."""
        source, target = (self._wanted, self._held) if back else (self._held, self._wanted)
        heads = [(x.shape[1], x.shape[2]) for x in xs]
        outgoing, incoming = (xs[0].new_empty(side.shared.count, width(heads)) for side in (source, target))
        for slot, x in zip(side_by_side(outgoing, heads), xs, strict=True):
            slot.copy_(source.shared.of(x))
        messages = [
            list(zip(side.peers, buffer.split(list(side.peers.values())) if side.peers else (), strict=True))
            for side, buffer in ((source, outgoing), (target, incoming))
        ]
        wait = post(messages[0], messages[1], self.group, f"{self.name}.back" if back else self.name)
        own = list(xs) if source.own.count else []

        def finish(*totals: Tensor) -> list[Tensor]:
            arrived, sums = side_by_side(incoming, heads), bool(totals) or not target.once_each
            if not (sums or own or len(target.peers) > 1):
                wait()
                return arrived
            # Two terms round alike in any precision.
            dtype = torch.promote_types(incoming.dtype, torch.float32) if sums and len(target.peers) > 1 else None
            allocate = incoming.new_zeros if sums else incoming.new_empty
            ys = list(totals) or [allocate((target.total, *shape), dtype=dtype) for shape in heads]
            place = _Places.add if sums else _Places.put
            for y, x in zip(ys, own, strict=False):
                place(target.own, y, source.own.of(x))
            wait()
            for y, x in zip(ys, arrived, strict=True):
                place(target.shared, y, x)
            return ys if totals else [y.to(incoming.dtype) for y in ys]

        return finish


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fetch: Fetch, back: bool, *xs: Tensor) -> tuple[Tensor, ...]:
        ctx.fetch, ctx.back = fetch, back
        # Autograd forbids in-place work on a view that a custom function made.
        return tuple(y.detach() for y in fetch.start(xs, back=back)())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_Fetch.apply(ctx.fetch, not ctx.back, *grads)
