"""One attention call's keys and values, of which each rank keeps an even share, and a new token's attention to them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from seqpar.collectives.moves import Pieces
from seqpar.collectives.picks import Picks
from seqpar.kernels.partial import finite, wide
from seqpar.mesh import Mesh
from seqpar.parallel.options import Options
from seqpar.partition.runs import Runs
from seqpar.partition.spans import as_slice, spans, split_evenly


class Stretch(NamedTuple):
    """Tokens of the prefill that the same rows see."""

    tokens: range
    rows: list[int]
    columns: list[int]  # of its first token, in each of those rows

    def share(self, rank: int, ranks: int, slides: bool) -> range:
        """Return a rank's tokens. Under a window, which lets go of the first ones, they are every n-th."""
        turn = (rank - self.tokens.start) % ranks
        return (
            self.tokens[turn::ranks]
            if slides
            else self.tokens[as_slice(spans(split_evenly(len(self.tokens), ranks))[turn])]
        )


class Shares:
    """The way from the keys that the ranks hold in the prefill to each rank's even share of every stretch."""

    def __init__(self, held: Sequence[Runs], stretches: Sequence[Stretch], slides: bool, mesh: Mesh) -> None:
        shares = [[each.share(rank, mesh.sp_size, slides) for each in stretches] for rank in range(mesh.sp_size)]
        wanted = [np.concatenate([np.arange(x.start, x.stop, x.step) for x in [range(0), *own]]) for own in shares]
        self.picks, self.stretches, self.own = Picks(held, wanted, mesh, "cache"), stretches, shares[mesh.sp_rank]


def stretches_of(places: np.ndarray, seen: np.ndarray) -> list[Stretch]:
    """Both are [B, S]: the prefill's token at each place of the batch, and whether a new token may see it."""
    runs = []
    for row, (own, is_seen) in enumerate(zip(places, seen, strict=True)):
        columns = np.flatnonzero(is_seen)
        breaks = np.flatnonzero((np.diff(columns) != 1) | (np.diff(own[columns]) != 1)) + 1
        runs += [(row, int(x[0]), int(own[x[0]]), len(x)) for x in np.split(columns, breaks) if len(x)]
    edges = np.unique([edge for _, _, first, length in runs for edge in (first, first + length)])
    found: dict[int, Stretch] = {}
    for row, column, first, length in runs:
        for at in range(*edges.searchsorted([first, first + length])):
            stretch = found.setdefault(at, Stretch(range(edges[at], edges[at + 1]), [], []))
            stretch.rows.append(row)
            stretch.columns.append(column + stretch.tokens.start - first)
    return list(found.values())


class _Block(NamedTuple):
    """This rank's keys and values [Nkv, tokens, H] of a stretch."""

    k: Tensor
    v: Tensor
    rows: Tensor
    firsts: Tensor  # the column of its first key, in each row
    first_range: tuple[int, int]  # the lowest and the highest of those


class Keys:
    """`k` and `v` are this rank's [B, Nkv, S_local, H] of the prefill."""

    def __init__(self, k: Tensor, v: Tensor, shares: Shares, mesh: Mesh) -> None:
        sizes = list(map(len, shares.own))
        parts = [shares.picks(rearrange(x, "b n s h -> (b s) n h")).split(sizes) if sizes else () for x in (k, v)]
        self.mesh, self.blocks = mesh, []
        for stretch, own, *pair in zip(shares.stretches, shares.own, *parts, strict=True):
            if own:
                firsts = [column + own.start - stretch.tokens.start for column in stretch.columns]
                on_device = (torch.tensor(x, device=k.device) for x in (stretch.rows, firsts))
                pair = [x.transpose(0, 1).clone(memory_format=torch.contiguous_format) for x in pair]
                self.blocks.append(_Block(*pair, *on_device, (min(firsts), max(firsts))))  # type: ignore[call-arg]
        self.new: list[Tensor] = []  # k and v [B, Nkv, tokens, H] of this rank's share of the generated tokens
        self.new_from = 0  # the column of the first of those

    @property
    def nbytes(self) -> int:
        return sum(x.untyped_storage().nbytes() for x in (*self.new, *(x for each in self.blocks for x in each[:2])))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, column: int, options: Options) -> Tensor:
        """Keep the keys of the token in `column`, and return its attention, [B, N, 1, H]."""
        earliest = 0 if options.window is None else column - options.window + 1
        self._add(k, v, column)
        self._forget(earliest)
        grouped = rearrange(q, "b (kv g) 1 h -> b kv g h", kv=k.shape[1])
        out = grouped.new_zeros((*grouped.shape[:3], v.shape[3]), dtype=wide(q.dtype))
        lse = out.new_full(out.shape[:3], -torch.inf)
        if self.new:
            out, lse = _attention(grouped, self.new[0], self.new[1], None, options)
        for block in self.blocks:
            hidden = None
            if block.first_range[0] < earliest:
                columns = block.firsts[:, None] + self.mesh.sp_size * torch.arange(block.k.shape[1], device=q.device)
                hidden = (columns < earliest).repeat_interleave(grouped.shape[2], 0)
            # All rows are queries of one product, which reads the shared keys once.
            part = _attention(
                rearrange(grouped[block.rows], "b kv g h -> kv (b g) h"), block.k, block.v, hidden, options
            )
            part_out, part_lse = (rearrange(x, "kv (b g) ... -> b kv g ...", b=len(block.rows)) for x in part)
            merged = _merged(torch.stack([out[block.rows], part_out]), torch.stack([lse[block.rows], part_lse]))
            out[block.rows], lse[block.rows] = merged
        both, ranks = torch.cat([out, lse[..., None]], 3)[None], self.mesh.sp_size
        both = both if ranks == 1 else Pieces(0, [1] * ranks, self.mesh.sp_group).join(both)
        out, lse = (x.flatten(1, 2) for x in _merged(both[..., :-1], both[..., -1]))
        if options.sinks is not None:
            out = out * torch.sigmoid(lse - options.sinks)[..., None]
        return out.to(q.dtype)[:, :, None]

    def reorder(self, rows: Tensor) -> None:
        self.new = [x[rows.to(x.device)] for x in self.new]

    def _add(self, k: Tensor, v: Tensor, column: int) -> None:
        if column % self.mesh.sp_size != self.mesh.sp_rank:
            return
        if self.new:
            self.new = [torch.cat(pair, 2) for pair in zip(self.new, (k, v), strict=True)]
        else:
            self.new, self.new_from = [k.clone(), v.clone()], column

    def _forget(self, earliest: int) -> None:
        """Let go of the keys that no row will see again."""
        ranks = self.mesh.sp_size
        if self.new and self.new_from < earliest:
            self.new = [x[:, :, 1:].clone() for x in self.new if x.shape[2] > 1]
            self.new_from += ranks
        for at, block in enumerate(self.blocks):
            gone = -((block.first_range[1] - earliest) // ranks)
            if gone >= max(block.k.shape[1] // 16, 1):  # each time takes a copy
                k, v, by = block.k[:, gone:].clone(), block.v[:, gone:].clone(), gone * ranks
                lowest, highest = block.first_range
                self.blocks[at] = _Block(k, v, block.rows, block.firsts + by, (lowest + by, highest + by))
        self.blocks = [block for block in self.blocks if block.k.shape[1]]


def _attention(q: Tensor, k: Tensor, v: Tensor, hidden: Tensor | None, options: Options) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp over these keys."""
    scale = q.shape[-1] ** -0.5 if options.scale is None else options.scale
    scores = (q.to(k.dtype) @ k.mT).to(wide(q.dtype)) * scale
    if options.softcap is not None:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    if hidden is not None:
        scores = scores.masked_fill(hidden, -torch.inf)
    lse = scores.logsumexp(-1)
    weights = torch.nn.functional.dropout((scores - finite(lse)[..., None]).exp(), options.dropout_p)
    return (weights.to(v.dtype) @ v).to(scores.dtype), lse


def _merged(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Merge the parts along dim 0."""
    lse = lses.logsumexp(0)
    return (outs * (lses - finite(lse)).exp()[..., None]).sum(0), lse
