"""What a rewritten graph calls. Every function here can be traced, and has the exact adjoint as its backward."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqpar._runtime.handles import give_handle
from seqpar.collectives.moves import all_reduce
from seqpar.layout import Layout, in_order_of, memo
from seqpar.parallel.attention import attention
from seqpar.parallel.compiled import attention_body, dropout_by_rank, opaque_attention

# Where the tokens are in a tensor: the dim, and the sizes that are flattened into it before and after them.
TokenPlace = tuple[int, int, int]


class Share:
    """This rank's tokens of a layout's sequence without its `first` and `last` few."""

    def __init__(self, layout: Layout, first: int = 0, last: int = 0) -> None:
        self.layout, self.first, self.last = layout, first, last
        self.positions: Tensor = layout.positions
        self.rows: Tensor | None = None  # which of the layout's local tokens are left
        self.start: int | None = 0  # the first of these, if they are consecutive
        if first or last:
            on_host = self.positions.cpu()
            rows = ((on_host >= first) & (on_host < layout.seq_len - last)).nonzero().flatten()
            self.start = int(rows[0]) if int(rows[-1] - rows[0]) + 1 == len(rows) else None
            self.rows = rows.to(self.positions.device)
            self.positions = self.positions[self.rows] - first


class Reading:
    """A model's square mask as arguments of seqpar.attention. A graph takes it by handle, so one serves all masks."""

    def __init__(self, layout: Layout, **options: Any) -> None:
        self.layout, self.options = layout, tuple(options.items())  # a handle would take a dict for a cache
        give_handle(self)


def count(share: Share) -> int:
    return share.positions.shape[0]


def _opened(x: Tensor, place: TokenPlace) -> Tensor:
    dim, outer, inner = place
    return x.unflatten(dim, (outer, x.shape[dim] // (outer * inner), inner))


def shard(x: Tensor, share: Share, place: TokenPlace) -> Tensor:
    dim = place[0]
    return _opened(x, place).index_select(dim + 1, share.positions).flatten(dim, dim + 2)


def gather(x: Tensor, share: Share, place: TokenPlace) -> Tensor:
    layout, dim, x = share.layout, place[0] + 1, _opened(x, place)
    if share.rows is not None:
        x = x.new_zeros(*x.shape[:dim], layout.local_len, *x.shape[dim + 1 :]).index_copy(dim, share.rows, x)
    whole = layout.gather(x, dim)
    return whole.narrow(dim, share.first, whole.shape[dim] - share.first - share.last).flatten(dim - 1, dim + 1)


def trim(x: Tensor, old: Share, new: Share, dim: int) -> Tensor:
    """Drop the tokens that `new` lacks. The others stay on their ranks."""
    if old.start is not None and new.start is not None:
        return x.narrow(dim, new.start - old.start, count(new))
    assert new.rows is not None
    return x.index_select(dim, new.rows if old.rows is None else torch.searchsorted(old.rows, new.rows))


def total(x: Tensor, share: Share) -> Tensor:
    """The sum of all ranks' terms."""
    mesh = share.layout.mesh
    return x if mesh.sp_size == 1 else all_reduce(x.to(_wide(x.dtype)), mesh.sp_group).to(x.dtype)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point or dtype.is_complex else torch.int64


def add_up(
    x: Tensor, share: Share, dims: Sequence[int], keepdim: bool, dtype: torch.dtype, terms: int | None
) -> Tensor:
    """A sum over `dims`, which include the tokens; with `terms`, a mean."""
    summed = total(x.to(dtype).sum(list(dims), keepdim, dtype=_wide(dtype)), share)
    return (summed if terms is None else summed / terms).to(dtype)


def _at(x: Tensor, share: Share, dim: int) -> Tensor:
    return share.positions.reshape(-1, *[1] * (x.ndim - dim - 1))


def select(x: Tensor, share: Share, dim: int, index: Tensor | int) -> Tensor:
    """The token at `index`, from whichever rank holds it."""
    return add_up(torch.where(_at(x, share, dim) == index, x, x.new_zeros(())), share, [dim], False, x.dtype, None)


def _best(x: Tensor, share: Share, dims: Sequence[int], largest: bool) -> Tensor:
    """The extreme over all ranks, with its dims kept and no gradient."""
    pick, mesh = torch.amax if largest else torch.amin, share.layout.mesh
    mine = pick(x.detach(), list(dims), keepdim=True)
    slots = [mine if rank == mesh.sp_rank else torch.zeros_like(mine) for rank in range(mesh.sp_size)]
    return pick(total(torch.stack(slots), share), 0)


def _ties(x: Tensor, best: Tensor) -> Tensor:
    return (x == best) | x.isnan()


def extreme(x: Tensor, share: Share, dims: Sequence[int], keepdim: bool, largest: bool) -> Tensor:
    """amax or amin, whose gradient is shared evenly among ties."""
    best = _best(x, share, dims, largest)
    if x.requires_grad:
        ties = _ties(x, best)
        # A term that is zero, and carries the gradient.
        zero = torch.where(ties & x.isfinite(), x - x.detach(), 0)
        tied = add_up(ties, share, dims, True, torch.int64, None)
        best = best + add_up(zero, share, dims, True, x.dtype, None) / tied
    return best if keepdim else best.squeeze(list(dims))


def ranked_extreme(x: Tensor, share: Share, dim: int, keepdim: bool, largest: bool) -> tuple[Tensor, Tensor]:
    """max or min along the tokens with its index, which is the first among ties."""
    ties = _ties(x, _best(x, share, [dim], largest))
    index = _best(torch.where(ties, _at(x, share, dim), share.layout.seq_len), share, [dim], largest=False)
    value = select(x, share, dim, index)
    return (value.unsqueeze(dim), index) if keepdim else (value, index.squeeze(dim))


def copied(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(x).expand_as(x).clone()


def dropout(x: Tensor, p: float, share: Share) -> Tensor:
    return dropout_by_rank(x, p, share.layout.mesh.sp_rank)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    dropout_p: float,
    queries: Share,
    keys: Share,
) -> Tensor:
    kv_layout = None if keys is queries else keys.layout
    return attention(
        q, k, v, queries.layout, kv_layout=kv_layout, attn_mask=mask, causal=causal, scale=scale, dropout_p=dropout_p
    )


def attend_as_read(
    q: Tensor, k: Tensor, v: Tensor, reading: Reading, causal: bool, scale: float | None, dropout_p: float
) -> Tensor:
    options: dict[str, Any] = {"reading": reading, "causal": causal, "scale": scale, "dropout_p": dropout_p}
    if torch.compiler.is_compiling():
        return opaque_attention("attention under a model's mask", q, k, v, **options)[0]
    return _attend_as_read(q, k, v, **options)


def _attend_as_read(q: Tensor, k: Tensor, v: Tensor, reading: Reading, causal: bool, **options: Any) -> Tensor:
    options |= {"causal": causal} | dict(reading.options)
    if (keys := options.get("kv_layout")) is not None and keys.batch_size != len(q):
        options["kv_layout"] = memo(keys, ("rows", len(q)), lambda: _for_all_rows(keys, len(q)))
    return attention(q, k, v, reading.layout, **options)


attention_body("attention under a model's mask")(_attend_as_read)


def _for_all_rows(layout: Layout, rows: int) -> Layout:
    """A mask of one row holds for the whole batch, but a layout's padding does not."""
    assert layout.padding_mask is not None
    return in_order_of(layout, layout.doc_lens and layout.doc_lens[0], layout.padding_mask.expand(rows, -1))


def attend_here(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None, dropout_p: float
) -> Tensor:
    if causal and mask is not None:
        visible = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril()
        mask, causal = mask & visible if mask.dtype == torch.bool else mask.masked_fill(~visible, -torch.inf), False
    grouped = k.shape[1] != q.shape[1]
    return F.scaled_dot_product_attention(q, k, v, mask, dropout_p, causal, scale=scale, enable_gqa=grouped)
