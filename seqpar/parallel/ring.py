"""Ring attention: queries stay, the keys that they see come to them, and the parts are merged by log-sum-exp."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

from seqpar._torch import is_fake
from seqpar.collectives.link import shift
from seqpar.kernels import Gradients, Mask, Request, RingKernel
from seqpar.kernels.mask import Rule
from seqpar.kernels.partial import differentiable, learned_zeros, merge_into, nothing_seen, wide, zeros
from seqpar.kernels.protocol import cut_bias
from seqpar.mesh import Mesh
from seqpar.partition.runs import Runs
from seqpar.partition.schedule import Holdings, Piece, Schedule, Step
from seqpar.partition.spans import as_slice

Index = tuple[slice, ...]


class Call(NamedTuple):
    """A piece, ready for its kernel."""

    q: Index
    k: Index
    request: Request
    of_bias: Callable[[Tensor], Tensor]


class Ring:
    """One mask's schedule on this rank. `q` and `k` say which tokens each member holds."""

    def __init__(self, request: Request, q: Holdings, k: Holdings, mesh: Mesh) -> None:
        mask, self.mesh = request.mask, mesh
        schedule = Schedule(mask.segments, mask.band, q, k, by_place=request.by_place)
        self.steps = schedule.steps(mesh.ring_rank)
        self._masks = [[_mask_of(piece, mask) for piece in step.pieces] for step in self.steps]

    def attend(self, kernel: RingKernel, q: Tensor, k: Tensor, v: Tensor, request: Request) -> Tensor:
        """This member's q, k and v as [B, N, S_member, H], and a request for the whole sequence."""
        return differentiable(_Passes(self, kernel), q, k, v, request)

    def visit(self, k: Tensor, v: Tensor, request: Request) -> Iterator[tuple[int, list[Call], Sequence[Tensor]]]:
        """The loop of both passes: each step's number, calls, keys and values, while the next step's travel.

        Half of the work on its own keys comes last, to hide the way home of the last step's gradients.
        """
        own = self._calls(0, request)
        calls, kv = own[: (len(own) + 1) // 2], [k, v]
        count = min(len(self.steps), 3) if is_fake(k) else len(self.steps)  # a plan has seen the peak by then
        for number in range(1, count):
            step = self.steps[number]
            arriving = shift([_take(x, step.sent) for x in (k, v)], number, step.received, self.mesh, "ring.kv")
            yield number - 1, calls, kv
            calls, kv = self._calls(number, request), [x.transpose(1, 2) for x in arriving()]
        yield count - 1, calls, kv
        yield 0, own[(len(own) + 1) // 2 :], [k, v]

    def _calls(self, number: int, request: Request) -> list[Call]:
        calls = []
        for index, (piece, mask) in enumerate(zip(self.steps[number].pieces, self._masks[number], strict=True)):
            of_bias = partial(cut_bias, rows=piece.rows, tile=piece.tile)  # type: ignore[arg-type]
            bias = None if request.bias is None else of_bias(request.bias)
            seed = request.seed + number + index * len(self.steps)
            q, k = ((piece.rows, slice(None), as_slice(span)) for span in (piece.q, piece.k))
            calls.append(Call(q, k, replace(request, mask=mask, bias=bias, seed=seed), of_bias))
        return calls


class _Passes(NamedTuple):
    ring: Ring
    kernel: RingKernel

    def forward(self, q: Tensor, k: Tensor, v: Tensor, request: Request) -> tuple[Tensor, Tensor]:
        out, lse = nothing_seen(q, v, wide(q.dtype))
        for _, calls, (keys, values) in self.ring.visit(k, v, request):
            for at_q, at_k, asked, _ in calls:
                merge_into(out[at_q], lse[at_q], *self.kernel.forward(q[at_q], keys[at_k], values[at_k], asked))
        return out, lse

    def backward(
        self, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, request: Request
    ) -> Gradients:
        dq, dk, dv = (zeros(x.shape, lse.dtype, x.device) for x in (q, k, v))
        d_slopes, d_bias = learned_zeros(request, lse.dtype)
        homeward: list[tuple[Step, Callable[[], list[Tensor]]]] = []
        for number, calls, (keys, values) in self.ring.visit(k, v, request):
            d_keys, d_values = (zeros(x.shape, lse.dtype, x.device) for x in (keys, values)) if number else (dk, dv)
            for at_q, at_k, asked, of_bias in calls:
                terms = self.kernel.backward(
                    d_out[at_q], q[at_q], keys[at_k], values[at_k], out[at_q], lse[at_q], asked
                )
                totals = dq[at_q], d_keys[at_k], d_values[at_k], d_slopes, None if d_bias is None else of_bias(d_bias)
                for total, term in zip(totals, Gradients(*terms), strict=True):
                    if total is not None:
                        total += cast(Tensor, term)
            if homeward:
                step, arriving = homeward.pop()
                _add_at((dk, dv), step.sent, arriving())
            if number:
                step, back = self.ring.steps[number], [x.transpose(1, 2).to(k.dtype) for x in (d_keys, d_values)]
                homeward.append((step, shift(back, -number, sum(map(len, step.sent)), self.ring.mesh, "ring.dkv")))
        return Gradients(dq, dk, dv, d_slopes, d_bias)


def _take(x: Tensor, runs: Runs) -> Tensor:
    """Some tokens of [B, N, S, H], as [B, S, N, H]."""
    parts = [x.transpose(1, 2)[:, as_slice(run)] for run in runs or [range(0)]]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def _add_at(totals: Sequence[Tensor], runs: Runs, terms: Sequence[Tensor]) -> None:
    """The adjoint of `_take`."""
    for total, term in zip(totals, terms, strict=True):
        for run, part in zip(runs, term.split(list(map(len, runs)), 1) if runs else (), strict=True):
            total[:, :, as_slice(run)].add_(part.transpose(1, 2))


def _mask_of(piece: Piece, whole: Mask) -> Mask:
    tile = piece.tile
    if tile is None:
        return Mask(len(piece.q), len(piece.k), self_attention=False)
    reach = max(tile.distances.farthest, 0 if whole.causal else -tile.distances.nearest)
    return Mask(
        len(tile.q),
        len(tile.k),
        causal=whole.causal and tile.distances.nearest < 0,
        window=whole.window if reach > whole.band.farthest else None,
        padding=whole.padding[piece.rows, as_slice(tile.k)] if piece.holes and whole.padding is not None else None,
        self_attention=False,
        rule=whole.rule and partial(_part_of_rule, whole.rule, piece.rows, tile.q, tile.k),
        offset=tile.offset,
    )


def _part_of_rule(rule: Rule, rows: slice, all_q: range, all_k: range, q: range, k: range) -> Tensor:
    return rule(all_q[as_slice(q)], all_k[as_slice(k)])[rows]
