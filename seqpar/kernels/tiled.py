"""The kernel that serves every request on every device, from matrix products on small tiles."""

import torch
from einops import rearrange
from torch import Tensor

from seqpar.kernels.partial import finite
from seqpar.kernels.protocol import Request
from seqpar.kernels.tiling import InTiles, Place, Scores, TileMath
from seqpar.partition.tiles import Segment

# A tile's scores should stay in a CPU's cache, and should be enough work to hide a GPU's launches.
CPU_BLOCK, DEVICE_BLOCK = 256, 1024


class Tiled(InTiles):
    name = "tiled"

    def supports(self, q: Tensor, k: Tensor, v: Tensor, request: Request) -> bool | str:
        return True

    def math(self, scores: Scores) -> TileMath:
        return _Products(scores)


class _Products:
    def __init__(self, scores: Scores) -> None:
        self.scores, self.request = scores, scores.request
        self.k_block: int | None = CPU_BLOCK if scores.device.type == "cpu" else DEVICE_BLOCK

    def q_block(self, segment: Segment) -> int | None:
        return self.k_block

    def forward(self, place: Place, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v = (x.to(self.scores.dtype) for x in (q, k, v))
        s, _ = self._scores(place, q, k)
        peak = finite(s.amax(-1, keepdim=True))
        p = s.sub_(peak).exp_()
        total = p.sum(-1, keepdim=True)
        if self.request.dropout_p:
            p.mul_(self._kept(p))
        # The total is 0 in a row that sees no key, and at least 1 in any other.
        return _product(p, v).div_(total.clamp(min=1)), (total.log() + peak).squeeze(-1)

    def backward(
        self, place: Place, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        scores, kv_heads = self.scores, k.shape[1]
        d_out, q, k, v = (x.to(scores.dtype) for x in (d_out, q, k, v))
        s, tanh = self._scores(place, q, k)
        p = dropped = s.sub_(lse[..., None]).exp_()
        dp = _product(d_out, v.mT)
        if self.request.dropout_p:
            kept = self._kept(p)
            dropped, dp = p * kept, dp.mul_(kept)
        dv = _stack_groups(dropped, kv_heads).mT @ _stack_groups(d_out, kv_heads)
        ds = dp.sub_((d_out * out).sum(-1, keepdim=True)).mul_(p)
        if scores.d_slopes is not None:
            scores.d_slopes -= (ds * scores.distances(place.tile).abs()).sum((0, 2, 3))
        if scores.d_bias is not None:
            d_bias = place.of_bias(scores.d_bias)
            d_bias += ds.sum_to_size(d_bias.shape)
        if tanh is not None:
            ds.mul_(1 - tanh.square_())
        dk = _stack_groups(ds, kv_heads).mT @ _stack_groups(q, kv_heads)
        return _product(ds, k).mul_(self.request.scale), dk.mul_(self.request.scale), dv

    def _scores(self, place: Place, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor | None]:
        """The tile's final scores, and the tanh inside their softcap."""
        s, tanh = _product(q * self.request.scale, k.mT), None
        if self.request.softcap is not None:
            tanh = s.div_(self.request.softcap).tanh_()
            s = tanh * self.request.softcap
        added = self.scores.added(place, self.request.mask.band)
        return s if added is None else s.add_(added), tanh

    def _kept(self, p: Tensor) -> Tensor:
        """Dropout's factors. Backward visits the tiles in forward's order, so it draws the same ones."""
        keep = 1 - self.request.dropout_p
        draws = torch.rand(p.shape, dtype=p.dtype, device=p.device, generator=self.scores.generator)
        return draws.lt_(keep).mul_(1 / keep if keep else 0)


def _stack_groups(x: Tensor, kv_heads: int) -> Tensor:
    return rearrange(x, "b (kv group) s h -> b kv (group s) h", kv=kv_heads)


def _product(per_query_head: Tensor, per_kv_head: Tensor) -> Tensor:
    """[B, N, S, X] @ [B, Nkv, X, Y] without repeating the KV heads."""
    y = _stack_groups(per_query_head, per_kv_head.shape[1]) @ per_kv_head
    return rearrange(y, "b kv (group s) h -> b (kv group) s h", s=per_query_head.shape[2])
