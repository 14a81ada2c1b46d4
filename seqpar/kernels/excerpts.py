"""Any RingKernel on any excerpt of a batch, and on a tree."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from seqpar.kernels.mask import Mask, Rule
from seqpar.kernels.partial import differentiable, learned_zeros, merge_into, nothing_seen, wide, zeros
from seqpar.kernels.protocol import Gradients, Passes, Request, as_excerpt, as_rows, as_tokens
from seqpar.kernels.tiled import Tiled
from seqpar.kernels.tiling import InTiles, Place, Scores, TileMath
from seqpar.partition.runs import places, portion
from seqpar.partition.spans import as_slice
from seqpar.partition.tiles import Segment
from seqpar.partition.visibility import Excerpt

# More than the rectangles of a layer, whose seeds count on from the layer's, and no multiple of a ring's stride.
_SEED_STRIDE = 1_000_000_007


def attend_to_tree(kernel: Any, q: Tensor, k: Tensor, v: Tensor, request: Request) -> Tensor:
    """Do what the `attend` of a RingKernel does, for a mask that has trees."""
    mask, everything = request.mask, (range(len(q) * q.shape[2]),)
    whole = mask.memo(("whole", len(q)), lambda: mask.excerpted(Excerpt(len(q), everything, everything)))
    flat_q, flat_k, flat_v = map(as_excerpt, map(as_tokens, (q, k, v)))
    out = differentiable(_InLayers(kernel), flat_q, flat_k, flat_v, replace(request, mask=whole))
    return as_rows(as_tokens(out), len(q))


def on_excerpt(kernel: Passes, mask: Mask) -> Passes:
    """What to call with `mask`, which has an excerpt."""
    if mask.trees is not None:
        return _InLayers(kernel)
    excerpt: Excerpt = mask.excerpt  # type: ignore[assignment]
    if not mask.memo("sees keys", lambda: any(mask.visibility(excerpt.batch).rectangles(excerpt, by_place=True))):
        return Tiled()  # it gives zeros and launches nothing, where a fused kernel may abort
    return kernel if getattr(kernel, "takes_excerpts", False) else _ByRectangle(kernel)


class _Layer(NamedTuple):
    """A layer of a tree, for the stretch of the queries and of the keys at hand in which it has pairs."""

    queries: tuple[slice, ...]
    keys: tuple[slice, ...]
    mask: Mask


class _InLayers(NamedTuple):
    """In each layer a query sees one run of keys, as kernels expect. The results are merged by log-sum-exp."""

    kernel: Passes

    def forward(self, q: Tensor, k: Tensor, v: Tensor, request: Request) -> tuple[Tensor, Tensor]:
        out, lse = nothing_seen(q, v, wide(q.dtype))
        for at, keys, passes, asked in self._calls(request):
            merge_into(out[at], lse[at], *passes.forward(q[at], k[keys], v[keys], asked))
        return out, lse

    def backward(
        self, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, request: Request
    ) -> Gradients:
        dq, dk, dv = (zeros(x.shape, lse.dtype, x.device) for x in (q, k, v))
        learned = learned_zeros(request, lse.dtype)
        for at, keys, passes, asked in self._calls(request):
            terms = passes.backward(d_out[at], q[at], k[keys], v[keys], out[at], lse[at], asked)
            for total, term in zip((dq[at], dk[keys], dv[keys], *learned), terms, strict=False):
                if total is not None and term is not None:
                    total += term
        return Gradients(dq, dk, dv, *learned)

    def _calls(self, request: Request) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...], Passes, Request]]:
        layers = request.mask.memo("layers", lambda: list(_layers_of(request.mask)))
        for number, (queries, keys, mask) in enumerate(layers):
            asked = replace(request, mask=mask, seed=request.seed + number * _SEED_STRIDE)
            yield queries, keys, on_excerpt(self.kernel, mask), asked


def _layers_of(mask: Mask) -> Iterator[_Layer]:
    assert mask.excerpt is not None
    batch, queries, keys = mask.excerpt
    for layer in mask.layers:
        visibility = layer.visibility(batch)
        seeing, seen = places(queries, visibility.queries_of(keys)), places(keys, visibility.keys_of(queries))
        if seeing and seen:
            q, k = (range(runs[0].start, runs[-1].stop) for runs in (seeing, seen))
            at_q, at_k = ((slice(None), slice(None), as_slice(span)) for span in (q, k))
            yield _Layer(at_q, at_k, layer.excerpted(Excerpt(batch, portion(queries, q), portion(keys, k))))


class _ByRectangle(InTiles):
    def __init__(self, kernel: Passes) -> None:
        self.kernel = kernel

    def math(self, scores: Scores) -> TileMath:
        return _Rectangles(self.kernel, scores)


class _Rectangles:
    k_block: int | None = None

    def __init__(self, kernel: Passes, scores: Scores) -> None:
        self.kernel, self.scores, self.calls = kernel, scores, 0

    def q_block(self, segment: Segment) -> int | None:
        return None

    def forward(self, place: Place, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return self.kernel.forward(q, k, v, self._request(place))

    def backward(
        self, place: Place, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        grads, scores = Gradients(*self.kernel.backward(d_out, q, k, v, out, lse, self._request(place))), self.scores
        if scores.d_slopes is not None and grads.alibi_slopes is not None:
            scores.d_slopes += grads.alibi_slopes
        if scores.d_bias is not None and grads.bias is not None:
            place.of_bias(scores.d_bias).add_(grads.bias)
        return grads.q, grads.k, grads.v

    def _request(self, place: Place) -> Request:
        """Both passes visit the rectangles in one order, so a count gives each its own dropout."""
        request, self.calls = self.scores.request, self.calls + 1
        bias = None if request.bias is None else place.of_bias(request.bias)
        return replace(request, mask=_mask_of(place, request.mask), bias=bias, seed=request.seed + self.calls)


def _mask_of(place: Place, whole: Mask) -> Mask:
    segment, tile = place[:2]
    reach = max(tile.distances.farthest, 0 if whole.causal else -tile.distances.nearest)
    padding = whole.padding[segment.rows, as_slice(tile.k)] if segment.holes and whole.padding is not None else None
    return Mask(
        len(tile.q),
        len(tile.k),
        causal=whole.causal and tile.distances.nearest < 0,
        window=whole.window if reach > whole.band.farthest else None,
        padding=padding,
        self_attention=False,
        rule=whole.rule and partial(_part_of_rule, whole.rule, segment.rows, tile.q, tile.k),
        offset=tile.offset,
    )


def _part_of_rule(rule: Rule, rows: slice, all_q: range, all_k: range, q: range, k: range) -> Tensor:
    return rule(all_q[as_slice(q)], all_k[as_slice(k)])[rows]
