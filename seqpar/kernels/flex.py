"""FlexAttention: one compiled kernel for masks and score changes that the flash family cannot combine."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from einops import reduce
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from seqpar._torch import with_recompile_limit
from seqpar.kernels.mask import Mask
from seqpar.kernels.protocol import Request, needs_grad, unit_stride
from seqpar.partition.spans import as_slice

BLOCK = 128


class Flex:
    name = "flex"

    def supports(self, q: Tensor, k: Tensor, v: Tensor, request: Request) -> bool | str:
        if q.dtype == torch.float64 or min(q.shape[3], v.shape[3]) < 16:
            return "it needs 16 or 32 bits, and head sizes from 16 up"
        if q.device.type == "cpu" and (needs_grad(q, k, v) or request.sinks is not None):
            return "on the CPU it has no backward pass and no sinks"
        return request.beyond("documents or padding", "window", "softcap", "alibi_slopes", "sinks") or True

    def attend(self, q: Tensor, k: Tensor, v: Tensor, request: Request) -> Tensor:
        mask, softcap, slopes, sinks = request.mask, request.softcap, request.alibi_slopes, request.sinks
        blocks, place = mask.memo(("flex", len(q), q.device), lambda: _block_mask(mask, len(q), q.device))

        def score_mod(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            if softcap is not None:
                score = torch.tanh(score / softcap) * softcap
            return score if slopes is None else score - slopes[h] * (place[b, i] - j).abs()

        q, k, v = (unit_stride(x if needs_grad(x) else x.detach()) for x in (q, k, v))
        options = {"score_mod": score_mod, "block_mask": blocks, "scale": request.scale, "enable_gqa": True}
        if sinks is None:
            return _compiled(q.device.type)(q, k, v, **options)
        out, aux = _compiled(q.device.type)(q, k, v, return_aux=AuxRequest(lse=True), **options)
        return (out * torch.sigmoid(aux.lse - sinks[:, None])[..., None]).to(out.dtype)


@cache
def _compiled(device: str) -> Callable[..., Any]:
    # Uncompiled, flex builds the whole score matrix; fullgraph makes a fall back to that an error.
    # On the CPU, Inductor's code for dynamic lengths does not build.
    compiled = torch.compile(flex_attention, fullgraph=True, dynamic=False if device == "cpu" else None)
    # Each mix of options, head count and dtype is a graph of its own.
    return with_recompile_limit(compiled, 256)


def _block_mask(mask: Mask, batch: int, device: torch.device) -> tuple[BlockMask, Tensor]:
    """The mask by blocks, found from each query's first and last key; and each query's place among the keys."""
    shape = batch, mask.q_len + -mask.q_len % BLOCK
    first, last, place = (torch.full(shape, value, dtype=torch.int32) for value in (mask.kv_len, -1, 0))
    for segment in mask.segments:
        at = segment.rows, as_slice(segment.q)
        place[at] = torch.arange(segment.q.start, segment.q.stop) + segment.shift
        first[at] = (place[at] - mask.band.farthest).clamp(min=segment.k.start)
        last[at] = (place[at] - mask.band.nearest).clamp(max=segment.k.stop - 1)
    first, last, place = (x.to(device) for x in (first, last, place))
    real = F.pad(mask.real_keys(device).expand(batch, -1), (0, -mask.kv_len % BLOCK)).contiguous()

    def mask_mod(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (j >= first[b, i]) & (j <= last[b, i]) & real[b, j]

    def by_queries(x: Tensor, how: str) -> Tensor:
        return reduce(x, "b (q block) -> b 1 q 1", how, block=BLOCK)

    def by_keys(how: str) -> Tensor:
        return reduce(real, "b (k block) -> b 1 1 k", how, block=BLOCK)

    def listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
        return chosen.sum(-1, dtype=torch.int32), chosen.byte().argsort(dim=-1, descending=True, stable=True).int()

    starts = torch.arange(0, real.shape[1], BLOCK, device=device)
    touched = (by_queries(first, "min") < starts + BLOCK) & (by_queries(last, "max") >= starts) & by_keys("any")
    full = (by_queries(first, "max") <= starts) & (by_queries(last, "min") >= starts + BLOCK - 1) & by_keys("all")
    lengths = mask.q_len, mask.kv_len
    return BlockMask.from_kv_blocks(*listed(touched & ~full), *listed(full), BLOCK, mask_mod, lengths), place
