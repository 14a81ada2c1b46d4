"""`seqpar.halo`."""

from collections.abc import Callable
from itertools import chain

import torch
from torch import Tensor

from seqpar._compat.torch import uncompiled
from seqpar._runtime.agreement import Summary
from seqpar._runtime.stand_in import traced_as
from seqpar.collectives.fetch import Fetch
from seqpar.errors import SeqparError
from seqpar.layout import Layout, agree_once, check_layout, memo, must_compare, runs_by_rank, trees_of
from seqpar.partition.pieces import pieces_of
from seqpar.partition.runs import count, index_of, overlap, union
from seqpar.partition.transfer import transfer


@uncompiled
@traced_as("seqpar_halo")
def halo(
    x: Tensor,
    layout: Layout,
    dim: int,
    *,
    before: int = 0,
    after: int = 0,
    apply: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Extend this rank's tokens with their neighbours on other ranks, and with zeros past a document's edge.

    In a tree, a document's earlier neighbours are the last tokens of its ancestors.

    Where the rank holds one piece of one document, the result has `before` + its tokens + `after`. Packed documents and
    rings give it several pieces. Each then comes with its own neighbours, one after another, and rows with fewer end in
    zeros. `apply` serves both cases.

    Args:
        x: This rank's shard, with its tokens in `dim`. The first other dim holds the batch's rows.
        before: How many earlier tokens each token reads. A causal convolution of width w reads w - 1.
        after: How many later ones.
        apply: A sliding window with no padding, which makes `dim` shorter by `before + after`. It is run on the
            extended tensor, and the result is its output at this rank's tokens.

    Example:
        >>> layout = seqpar.Layout(100, doc_lens=[40, 60])
        >>> x = torch.randn(2, 8, layout.local_len)
        >>> seqpar.halo(x, layout, 2, before=3, apply=torch.nn.Conv1d(8, 8, 4)).shape == x.shape
        True
    """
    if not isinstance(layout, Layout):
        raise SeqparError(f"halo got a {type(layout).__name__} as its layout. Pass a seqpar.Layout.")

    def describe() -> Summary:
        if not all(type(n) is int and n >= 0 for n in (before, after)):
            raise SeqparError(f"before={before!r} and after={after!r} count tokens. Use whole numbers from 0 up.")
        if not isinstance(x, Tensor) or type(dim) is not int or not -x.ndim <= dim < x.ndim:
            raise SeqparError(f"halo got a {type(x).__name__} and dim={dim!r}. Pass a tensor and its dim of tokens.")
        if after and layout.parents is not None:
            raise SeqparError(f"after={after}: in a tree, other tokens follow in each branch. Use after=0.")
        others = _by_rows(x, dim).shape
        check_layout("layout", layout, layout.mesh, others[0], others[1])
        facts = {"shape": (others[0], *others[2:]), "dtype": x.dtype, "neighbours": (before, after)}
        return Summary(facts | {"requires_grad": x.requires_grad and torch.is_grad_enabled()})

    agree_once(layout, "halo", describe, again=must_compare())
    rows = _by_rows(x, dim)
    key = "halo", before, after, len(rows), x.device
    fetch, sources, kept = memo(layout, key, lambda: _schedule(layout, before, after, len(rows), x.device))
    features = rows.shape[2:].numel()
    (near,) = fetch.there(rows.transpose(0, 1).reshape(rows.shape[1], len(rows), features))
    table = torch.cat([near.flatten(0, 1), near.new_zeros(1, features)])
    wide = _as_given(table.index_select(0, sources.flatten()).view(*sources.shape, *rows.shape[2:]), x.ndim, dim)
    if apply is None:
        return wide
    y, wanted = apply(wide), sources.shape[1] - before - after
    if y.ndim != x.ndim or y.shape[dim] != wanted:
        raise SeqparError(
            f"apply made {list(y.shape)} of {list(wide.shape)}. It must shorten dim {dim} by before + after = "
            f"{before + after}, as a convolution with no padding does."
        )
    if wanted == layout.local_len:
        return y
    rows = _by_rows(y, dim)
    return _as_given(rows.flatten(0, 1).index_select(0, kept.flatten()).view(*kept.shape, *rows.shape[2:]), x.ndim, dim)


def _by_rows(x: Tensor, dim: int) -> Tensor:
    return x[None] if x.ndim == 1 else x.movedim(dim, 1)


def _as_given(rows: Tensor, ndim: int, dim: int) -> Tensor:
    return rows[0] if ndim == 1 else rows.movedim(1, dim)


def _schedule(
    layout: Layout, before: int, after: int, batch: int, device: torch.device
) -> tuple[Fetch, Tensor, Tensor]:
    """The fetch; for each place of the result, its source in that; and for each own token, its place after `apply`."""
    held, rank, whole = runs_by_rank(layout), layout.mesh.sp_rank, range(layout.seq_len)
    documents, trees = layout.doc_lens or [[layout.seq_len]], trees_of(layout)
    wanted = [union(overlap(range(run.start - before, run.stop + after), whole) for run in runs) for runs in held]
    for other, runs in enumerate(held if trees else ()):
        earlier = [piece.latest(before) for piece in pieces_of(runs, documents, trees)]
        wanted[other] = union(chain(runs, *earlier))
    fetch = Fetch(transfer(held, wanted, rank), layout.mesh.sp_group, device, "halo")

    near, pieces, margin = index_of(wanted[rank]), pieces_of(held[rank], documents, trees), before + after
    by_row = [[piece for piece in pieces if piece.row == row] for row in range(len(documents))]
    # With no tokens, the window still needs one place to stand.
    width = max(layout.local_len + margin * max(map(len, by_row)), margin + 1)
    sources = torch.full((len(by_row), width), -1, device="cpu")
    kept = torch.empty(len(by_row), layout.local_len, dtype=torch.int64, device="cpu")
    for row, own in enumerate(by_row if pieces else ()):
        starts = [piece.at + number * margin for number, piece in enumerate(own)]
        kept[row] = index_of(range(start, start + len(piece.tokens)) for start, piece in zip(starts, own, strict=True))
        earlier = [piece.latest(before) for piece in own]
        later = [overlap(range(p.tokens.start, p.tokens.stop + after), p.document) for p in own]
        read = [(*runs, run) for runs, run in zip(earlier, later, strict=True)]
        firsts = [start + before - count(x) for start, x in zip(starts, earlier, strict=True)]
        places = index_of(range(first, first + count(runs)) for first, runs in zip(firsts, read, strict=True))
        sources[row, places] = torch.searchsorted(near, index_of(chain(*read)))
    rows = torch.arange(batch, device="cpu")[:, None]
    sources = torch.where(sources < 0, len(near) * batch, sources * batch + rows)
    return fetch, sources.to(device), (kept + rows * (width - margin)).to(device)
