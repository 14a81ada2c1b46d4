"""The distinct tokens of a batch that something reads, as one row that is dealt out to the ranks."""

from collections.abc import Sequence
from functools import cached_property
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from seqpar.collectives.picks import Picks
from seqpar.errors import SeqparError
from seqpar.kernels import Mask
from seqpar.layout import Layout, dealt_out, in_order_of, memo, runs_by_rank, trees_of
from seqpar.models.placement import PACKED, Placement
from seqpar.models.tensor.split import placement_of
from seqpar.models.transformers.marks import on_host
from seqpar.models.transformers.masks import LayerMask
from seqpar.models.transformers.padding import Kept
from seqpar.partition.dealing import dealt
from seqpar.partition.prefixes import Arrangement
from seqpar.partition.runs import count, index_of
from seqpar.partition.spans import spans


class ReadsPadding(SeqparError):
    """The code reads a token that was left out. A forward pass then starts again with all of them."""

    def __init__(self) -> None:
        super().__init__(
            "The model's code needs tokens of padding after its forward pass has left them out. Pass "
            "return_logits=True, which computes all tokens."
        )


def layout_of(row: Arrangement, batch: Layout, windows: Sequence[tuple[bool, int | None]]) -> Layout:
    """Return the layout of a packed row. `windows` has `causal` and `window` for each mask of the model."""
    mesh, lengths = batch.mesh, list(map(len, row.sources))
    documents, parents = (lengths, row.parents) if len(lengths) > 1 else (None, None)
    layout = Layout(count(row.sources), documents, parents=parents, mesh=mesh)
    trees, size = trees_of(layout), mesh.ulysses_size if mesh.ring_size > 1 else 1
    branches = (trees[0].branches if trees else tuple(lengths),)
    masks = [Mask(layout.seq_len, layout.seq_len, *each, branches, branches, trees=trees) for each in windows]
    runs = dealt(spans(branches[0]), [mask.visibility(1) for mask in masks], mesh.sp_size // size, size)
    return layout if runs is None else dealt_out(layout, runs)


class Packing:
    """`batch` is the layout of the whole batch, and `layout` that of the packed `row`.

    `meant` are the tokens to keep. A trial keeps all, and finds out at no risk whether a model reads only those.
    """

    def __init__(self, row: Arrangement, meant: Kept, batch: Layout, layout: Layout) -> None:
        self.row, self.meant, self.batch, self.layout, self.mesh = row, meant, batch, layout, batch.mesh
        self.rows, self.shares = len(row.places) // batch.seq_len, row.parents is not None
        self.has_run, self.was_read, self.drops = False, False, bool(row.places.min() < 0)
        self.was_mixed = False
        # Tables of positions, by their ids, that a family reads in its longest sequence wherever the others stand.
        self.by_depth: dict[int, Tensor] = {}
        self.alike: dict[int, tuple[Tensor, int]] = {}  # those found equal wherever tokens are, with their versions
        self.rotations: dict[object, bool] = {}  # whether scores under such tables depend on distance alone
        self._masks: dict[LayerMask, LayerMask] = {}
        self._layouts: dict[Layout, Layout] = {}

    def read(self) -> None:
        """Note that code needs the tokens as they stand in the batch."""
        self.was_read = True
        if self.has_run and self.drops:
            raise ReadsPadding

    def admit(self) -> None:
        """Code is about to mix a tensor into the packed row that nobody has compared between the rows."""
        if self.shares:
            self.was_mixed = True
            raise ReadsPadding

    def has_all(self, needed: Tensor) -> bool:
        """Whether every token at which `needed` [B, S] is true is kept, or would be but for the trial."""
        return not self.meant.leaves_out(on_host(needed))

    def rows_dim(self, shard: Placement) -> int | None:
        """Rows lie just before the tokens. One row needs no dim, nor does a table that all rows share."""
        return shard.dim - 1 if shard.dim and self.rows > 1 else None

    def has_rows(self, x: Tensor, dim: int) -> bool:
        return self.rows_dim(Placement(dim)) is not None and x.shape[dim - 1] > 1

    def fits(self, shape: Sequence[int], shard: Placement, *, is_result: bool = False) -> bool:
        rows = 1 if (dim := self.rows_dim(shard)) is None else shape[dim]
        return shard == Placement(shard.dim) and (rows == self.rows or (rows == 1 and not is_result))

    def sources(self, by_depth: bool = False) -> np.ndarray:
        """Return the token of the batch that each one of the packed row is taken from."""
        return index_of(self.row.longest if by_depth else self.row.sources).numpy()

    def shard(self, x: Tensor, dim: int, by_depth: bool = False) -> Tensor:
        """Return this rank's packed tokens of the whole tensor `x`."""

        def own() -> Tensor:
            return torch.from_numpy(self._by_rank(by_depth)[self.mesh.sp_rank]).to(x.device)

        mine, length = memo(self.layout, ("sources", by_depth, x.device), own), self.batch.seq_len
        if not self.has_rows(x, dim):
            return x.index_select(dim, mine % length)
        picked = x.movedim((dim - 1, dim), (0, 1))[mine // length, mine % length]
        return picked[None].movedim((0, 1), (dim - 1, dim)).contiguous()

    def fetched(self, local: Tensor, dim: int, by_depth: bool = False) -> Tensor:
        """Return this rank's packed tokens, from every rank's shard under the batch's own layout."""
        rows = self.rows if self.has_rows(local, dim) else 1

        def build() -> Picks:
            wanted = [each % (rows * self.batch.seq_len) for each in self._by_rank(by_depth)]
            return Picks(runs_by_rank(self.batch, rows), wanted, self.mesh, "packing")

        picks = memo(self.layout, ("fetch", rows, by_depth), build)
        if rows == 1:
            return picks(local.movedim(dim, 0)).movedim(0, dim).contiguous()
        picked = picks(local.movedim((dim - 1, dim), (0, 1)).flatten(0, 1))
        return picked[None].movedim((0, 1), (dim - 1, dim)).contiguous()

    def gather(self, x: Tensor, dim: int) -> Tensor:
        """Return the whole batch from every rank's packed tokens, with zeros where a token was left out."""
        places = torch.from_numpy(self.row.places).to(x.device)
        whole = self.layout.gather(x, dim).index_select(dim, places.clamp(min=0))
        if self.drops:
            whole = whole.masked_fill((places < 0).view(-1, *[1] * (x.ndim - dim - 1)), 0)
        return self._in_rows(whole, dim)

    def unpacked(self, x: Tensor, dim: int) -> Tensor:
        """Return the whole batch for code that may read any of it."""
        self.read()
        return self.gather(x, dim)

    def spread(self, x: Tensor, dim: int) -> Tensor:
        """Return this rank's shard under the batch's own layout, from a packed row that has all tokens."""
        picked = self._way_back(x.movedim(dim, 0))
        return self._in_rows(picked.movedim(0, dim), dim).contiguous()

    def can_serve(self, mask: LayerMask) -> bool:
        """Whether the mask itself hides what is left out from all that is kept, whatever the caller's mask said."""
        if mask in self._masks:
            return True
        fits = mask.options.rule is None and mask.layout.seq_len == self.batch.seq_len
        return fits and self.meant.suits(mask.layout, mask.options.causal, self.shares)

    def mask(self, mask: LayerMask) -> LayerMask:
        """Return the mask of the packed row. Only a document's ends are left out, so all distances stay."""
        if mask not in self._masks:
            self._masks[mask] = LayerMask(self.like(mask.layout), mask.options, _no_stock_mask, mask.attend)
        return self._masks[mask]

    def like(self, layout: Layout) -> Layout:
        """Return the packed row with the documents and the padding that `layout` gives the batch."""
        if layout not in self._layouts:
            real, documents = layout.padding_mask, self._documents(layout)
            real = None if real is None else real.flatten()[self.sources()][None]

            def build() -> Layout:
                return in_order_of(self.layout, documents, real, parents=self.layout.parents)

            real = None if real is None or real.all() else real
            self._layouts[layout] = memo(self.layout, ("like", repr(documents)), build) if real is None else build()
        return self._layouts[layout]

    @cached_property
    def _way_back(self) -> Picks:
        """The layout cannot keep this: the next batch may have the same tree, with other rows on its paths."""
        wanted = [self.row.places[index_of(runs).numpy()] for runs in runs_by_rank(self.batch, self.rows)]
        return Picks(runs_by_rank(self.layout), wanted, self.mesh, "unpacking")

    def _documents(self, layout: Layout) -> list[list[int]] | None:
        edges = np.cumsum([0, *map(len, self.row.sources)])
        if layout.doc_lens is not None and not self.shares:  # a mask may have finer ones
            rows = layout.doc_lens * (self.rows // len(layout.doc_lens))
            starts = np.cumsum([0, *(length for row in rows for length in row)])
            edges = np.union1d(edges, self.sources().searchsorted(starts))
        return [np.diff(edges).tolist()] if len(edges) > 2 else None

    def _by_rank(self, by_depth: bool) -> list[np.ndarray]:
        sources = self.sources(by_depth)
        return [sources[index_of(runs).numpy()] for runs in runs_by_rank(self.layout)]

    def _in_rows(self, x: Tensor, dim: int) -> Tensor:
        return x if self.rows == 1 else x.squeeze(dim - 1).unflatten(dim - 1, (self.rows, -1))


def is_packed(x: Tensor) -> bool:
    return (at := placement_of(x)) is not None and at.sequence == PACKED


def _no_stock_mask() -> NoReturn:
    raise ReadsPadding
