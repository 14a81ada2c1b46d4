"""DeepSpeed's `DistributedAttention`, on seqpar's exchange. DeepSpeed itself is not needed."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from seqpar.errors import SeqparError
from seqpar.layout import Layout
from seqpar.parallel.module import UlyssesAttention


class DistributedAttention(nn.Module):
    """Takes the arguments of `deepspeed.sequence.layer.DistributedAttention`, and any lengths and head counts.

    `num_kv_heads` is read from the keys and shards are always validated. `sp_stream` only moves work to another stream
    in DeepSpeed, and is not used.

    Example:
        >>> attend = seqpar.DistributedAttention(lambda q, k, v: v.cumsum(1), seqpar.get_mesh().sp_group, 2, 1)
        >>> x = torch.ones(1, 25, 4, 16)
        >>> attend(x, x, x, 0).shape
        torch.Size([1, 25, 4, 16])
    """

    def __init__(
        self,
        local_attention: Callable[..., Tensor],
        sequence_process_group: ProcessGroup,
        scatter_idx: int = 2,
        gather_idx: int = 0,
        sp_stream: object = None,
        num_kv_heads: int | None = None,
        validate_shards: bool = False,
    ) -> None:
        super().__init__()
        if scatter_idx != 2 or gather_idx not in (0, 1):
            raise SeqparError(
                f"scatter_idx={scatter_idx} and gather_idx={gather_idx} do not name heads in dim 2 and tokens in "
                "dim 0 or 1. For [B, N, S, H], use seqpar.UlyssesAttention."
            )
        self.local_attn, self.spg = local_attention, sequence_process_group
        self.scatter_idx, self.gather_idx = scatter_idx, gather_idx
        self.sp_stream, self.num_kv_heads, self.validate_shards = sp_stream, num_kv_heads, validate_shards

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        batch_dim_idx: int | Tensor | None,
        rotary_pos_emb: Sequence[Tensor] | None = None,
        *args: Any,
        layout: Layout | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """[B, S_local, N, H] if `batch_dim_idx` is 0, and [S_local, B, N, H] if 1. `layout` saves a host exchange.

        With None, the tokens are in the dim `gather_idx`. So they are where an attention mask stands in the place of
        `batch_dim_idx`, as in DeepSpeed's tutorial; that and all after it go to the local attention.
        """
        if isinstance(batch_dim_idx, Tensor) or (batch_dim_idx is None and self._needs_a_mask(args, kwargs)):
            if rotary_pos_emb is None and args:
                args = None, *args
            args = batch_dim_idx, *[rotary_pos_emb] * (rotary_pos_emb is not None), *args
            batch_dim_idx = rotary_pos_emb = None
        batch_dim_idx = 1 - self.gather_idx if batch_dim_idx is None else batch_dim_idx
        if batch_dim_idx not in (0, 1):
            raise SeqparError(
                f"batch_dim_idx={batch_dim_idx!r} must be 0 for [B, S, N, H], 1 for [S, B, N, H], or None."
            )

        def local(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            if rotary_pos_emb is not None:
                cos, sin = (table.transpose(0, 1) for table in rotary_pos_emb[:2])
                q, k = _rotated(q, cos, sin), _rotated(k, cos, sin)
            # Kernels that were written for DeepSpeed may count on its contiguous tensors.
            return self.local_attn(q.contiguous(), k.contiguous(), v.contiguous(), *args, **kwargs)

        if any(isinstance(x, Tensor) and x.ndim == 3 for x in (query, key, value)):
            raise SeqparError(
                f"A tensor of shape {list(query.shape)} is ambiguous: it may be [S, B, N * H] or [S, N, H], and "
                "DistributedAttention cannot tell where a head ends. Pass four dims, with the heads in dim 2."
            )
        layer = UlyssesAttention(local, "SBNH" if batch_dim_idx else "BSNH", mesh=self.spg)
        return layer(query, key, value, layout).contiguous()

    def _needs_a_mask(self, args: tuple, kwargs: dict[str, Any]) -> bool:
        """Whether the local attention lacks an argument, unless the None is one."""
        try:
            signature = inspect.signature(getattr(self.local_attn, "forward", self.local_attn))
        except ValueError:  # a builtin, such as SDPA
            return False
        try:
            signature.bind(None, None, None, *args, **kwargs)
        except TypeError:
            return True
        return False


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1] // 2
    first, second, rest = x.split([half, half, x.shape[-1] - 2 * half], dim=-1)
    turned = torch.cat([first, second], -1) * cos + torch.cat([-second, first], -1) * sin
    return torch.cat([turned, rest], -1)
