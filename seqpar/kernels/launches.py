"""Attention over an excerpt, or a whole batch, in at most two launches of a variable-length kernel.

A kernel that is faster on dense tensors adds a launch for each long entry, or for each run of equal ones.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from seqpar._runtime.randomness import seeded
from seqpar.kernels.entries import FlashEntry, entries, in_order
from seqpar.kernels.long_entries import DenseShapes
from seqpar.kernels.mask import Mask
from seqpar.kernels.partial import finite
from seqpar.kernels.protocol import Gradients, Request, unit_stride


class Side(NamedTuple):
    """The queries or the keys of a launch, entry after entry."""

    tokens: Tensor | slice
    edges: Tensor  # int32 cumulative lengths
    longest: int

    def of(self, x: Tensor) -> Tensor:
        return x[self.tokens] if isinstance(self.tokens, slice) else x.index_select(0, self.tokens)

    def add_to(self, total: Tensor, x: Tensor) -> None:
        if isinstance(self.tokens, slice):
            total[self.tokens].add_(x)
        else:
            total.index_add_(0, self.tokens, x.to(total.dtype))


class Launch(NamedTuple):
    queries: Side
    keys: Side
    causal: bool
    behind: int | None  # how many keys before its own place a query sees, if not all
    dense: bool = False  # the entries have one shape, which is a square if they are causal

    def window(self, unbounded: int | None = -1) -> tuple[int | None, int | None]:
        return unbounded if self.behind is None else self.behind, 0 if self.causal else unbounded


class Launches(NamedTuple):
    each: list[Launch]
    queries_repeat: bool
    keys_repeat: bool


def launches_for(
    mask: Mask, batch: int, device: torch.device, shapes: DenseShapes | None = None, heads: int = 1
) -> Launches:
    """Return the launches of a mask. With `shapes`, the entries that are long for so many heads get dense ones."""
    return mask.memo(("launches", batch, device, shapes, heads), lambda: _launches(mask, batch, device, shapes, heads))


def flat(x: Tensor) -> Tensor:
    """[B, N, S, H] as [tokens, N, H]."""
    return unit_stride(rearrange(x, "b n s h -> (b s) n h"))


def unflat(x: Tensor, batch: int) -> Tensor:
    return rearrange(x, "(b s) n ... -> b n s ...", b=batch)


class InLaunches:
    """A kernel's `forward` and `backward`, from those of one launch. There, tensors are [tokens, N, H]."""

    takes_excerpts = True

    def launches(self, q: Tensor, request: Request) -> Launches:
        return launches_for(request.mask, len(q), q.device)

    def launch(self, q: Tensor, k: Tensor, v: Tensor, launch: Launch, request: Request) -> tuple[Tensor, Tensor, Any]:
        """out, lse [N, tokens], and the state from which dropout was drawn."""
        raise NotImplementedError

    def launch_backward(
        self, tensors: Sequence[Tensor], lse: Tensor, launch: Launch, request: Request, state: Any
    ) -> Sequence[Tensor]:
        """dq, dk and dv. `tensors` are d_out, q, k, v and out."""
        raise NotImplementedError

    def forward(self, q: Tensor, k: Tensor, v: Tensor, request: Request) -> tuple[Tensor, Tensor]:
        batch, launches = len(q), self.launches(q, request)
        q, k, v = map(flat, (q, k, v))
        parts = []
        for launch in launches.each:
            with _dropout_stream(q, launch, request):
                out, lse, _ = self.launch(launch.queries.of(q), launch.keys.of(k), launch.keys.of(v), launch, request)
            parts.append((launch.queries, out, lse.T))
        out, lse = _merge(parts, q, v.shape[2], launches.queries_repeat)
        return unflat(out, batch), unflat(lse, batch)

    def backward(
        self, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, request: Request
    ) -> Gradients:
        batch, launches = len(q), self.launches(q, request)
        d_out, q, k, v, out = (flat(x.to(q.dtype)) for x in (d_out, q, k, v, out))
        lse = rearrange(lse, "b n s -> (b s) n")
        terms: list[list[tuple[Side, Tensor]]] = [[], [], []]
        for launch in launches.each:
            queries, keys = launch.queries, launch.keys
            tensors = queries.of(d_out), queries.of(q), keys.of(k), keys.of(v), queries.of(out)
            state = self._dropout_state(q, k, v, launch, request) if request.dropout_p else None
            grads = self.launch_backward(tensors, queries.of(lse).T.contiguous(), launch, request, state)
            for found, side, grad in zip(terms, (queries, keys, keys), grads, strict=True):
                found.append((side, grad))
        repeats = launches.queries_repeat, launches.keys_repeat, launches.keys_repeat
        dq, dk, dv = (unflat(_sum(*each), batch) for each in zip(terms, (q, k, v), repeats, strict=True))
        return Gradients(dq, dk, dv)

    def _dropout_state(self, q: Tensor, k: Tensor, v: Tensor, launch: Launch, request: Request) -> Any:
        """It is the generator's state before the launch, whatever its size, so a launch of one token gives it."""
        one = Side(slice(1), launch.queries.edges[:2].clamp(max=1), 1)
        with _dropout_stream(q, launch, request):
            return self.launch(q[:1], k[:1], v[:1], Launch(one, one, False, None), request)[2]


def _dropout_stream(q: Tensor, launch: Launch, request: Request) -> AbstractContextManager:
    return seeded(q.device, request.seed, launch.causal) if request.dropout_p else nullcontext()


def _is_all(side: Side, x: Tensor) -> bool:
    return isinstance(side.tokens, slice) and side.tokens == slice(0, len(x))


def _sum(terms: list[tuple[Side, Tensor]], like: Tensor, repeat: bool) -> Tensor:
    if len(terms) == 1 and _is_all(terms[0][0], like):
        return terms[0][1]
    total = like.new_zeros(like.shape, dtype=torch.float32 if repeat else like.dtype)
    for side, term in terms:
        side.add_to(total, term)
    return total


def _merge(parts: list[tuple[Side, Tensor, Tensor]], q: Tensor, size: int, repeat: bool) -> tuple[Tensor, Tensor]:
    """Each query's out and lse [tokens, N], from those of its entries."""
    if len(parts) == 1 and _is_all(parts[0][0], q):
        return parts[0][1:]
    out = q.new_zeros((*q.shape[:2], size), dtype=torch.float32 if repeat else q.dtype)
    peak = q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)
    if not repeat:
        for side, part, part_lse in parts:
            out[side.tokens], peak[side.tokens] = part, part_lse
        return out, peak
    for side, _, part_lse in parts:
        index = side.of(torch.arange(len(q), device=q.device))
        peak.scatter_reduce_(0, index[:, None].expand_as(part_lse), part_lse, "amax")
    peak, total = finite(peak), torch.zeros_like(peak)
    for side, part, part_lse in parts:
        weight = (part_lse - side.of(peak)).exp_()
        side.add_to(total, weight)
        side.add_to(out, part * weight[..., None])
    # The total is 0 for a query that sees no key, and at least 1 for any other.
    return out.div_(total.clamp(min=1)[..., None]), total.log_().add_(peak)


def _launches(mask: Mask, batch: int, device: torch.device, shapes: DenseShapes | None, heads: int) -> Launches:
    reach = mask.reach(batch)
    real = np.flatnonzero(reach.real.numpy())
    first, stop = (np.searchsorted(real, x.numpy()) for x in (reach.first, reach.stop))
    # Nobody reads the output at a padded place, and without those queries a causal document is a square.
    skips_padding = mask.causal and mask.self_attention and mask.excerpt is None and not mask.offset
    seeing = np.flatnonzero((stop > first) & (reach.real.numpy() if skips_padding else True))
    if not len(seeing):
        return Launches([], False, False)
    order, first, stop = in_order(first[seeing], stop[seeing])
    seeing, (found, window) = seeing[order], entries(first, stop)
    dense, rest = ([], found) if shapes is None else shapes.split(found, window, heads)
    by_mask: list[list[FlashEntry]] = [[entry for entry in rest if entry.causal == causal] for causal in (True, False)]
    each, queries, keys = [], [], []
    for number, some in enumerate([*dense, *filter(None, by_mask)]):
        q_tokens, q_side = _side([entry.queries for entry in some], seeing, device)
        k_tokens, k_side = _side([entry.keys for entry in some], real, device)
        # `longest` is only a bound. At 1, flash attention takes a path for decoding that lays lse out otherwise.
        q_side, causal = q_side._replace(longest=max(q_side.longest, 2)), some[0].causal
        behind = window - 1 if causal and window < k_side.longest else None
        each.append(Launch(q_side, k_side, causal, behind, dense=number < len(dense)))
        queries.append(q_tokens)
        keys.append(k_tokens)
    return Launches(each, *(bool(np.bincount(np.concatenate(lists)).max() > 1) for lists in (queries, keys)))


def _side(runs: list[range], numbers: np.ndarray, device: torch.device) -> tuple[np.ndarray, Side]:
    """`runs` count among `numbers`, which are the tokens that take part."""
    starts, lengths, steps = np.array([(run.start, len(run), run.step) for run in runs]).T
    edges = np.append(0, lengths.cumsum())
    within = np.arange(edges[-1]) - edges[:-1].repeat(lengths)
    tokens = numbers[starts.repeat(lengths) + within * steps.repeat(lengths)]
    consecutive = (np.diff(tokens) == 1).all()
    index = slice(int(tokens[0]), int(tokens[-1]) + 1) if consecutive else torch.from_numpy(tokens).to(device)
    return tokens, Side(index, torch.from_numpy(edges).int().to(device), int(lengths.max()))
