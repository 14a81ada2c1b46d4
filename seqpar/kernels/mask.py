"""Which keys each query sees, as a description whose size is linear in the length."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from seqpar.partition.order import Documents
from seqpar.partition.runs import count, index_of, overlap
from seqpar.partition.spans import spans
from seqpar.partition.tiles import Band, Segment
from seqpar.partition.tree import Tree
from seqpar.partition.visibility import Excerpt, TreeVisibility, Visibility

T = TypeVar("T")
Rule = Callable[[range, range], Tensor]


class Reach(NamedTuple):
    """A mask token by token, as flat host tensors. Numbers count through the batch: `row * length + position`."""

    first: Tensor  # query i sees the real ones of the keys at hand from first[i] up to stop[i]
    stop: Tensor
    place: Tensor  # the number of the key at whose place each query stands
    queries: Tensor  # the number of each query at hand
    keys: Tensor
    real: Tensor  # bool, for each key at hand


@dataclass(frozen=True, eq=False)
class Mask:
    """Query document n sees the real keys of key document n, within `causal` and `window`.

    Places count from the start of the document. A query that sees no key gives zeros.
    """

    q_len: int
    kv_len: int
    causal: bool = False
    window: int | None = None
    # Document lengths for each batch row, or one row for all. Both are given, or neither.
    q_docs: Documents | None = None
    kv_docs: Documents | None = None
    # bool [B, kv_len] on the host, true on real keys.
    padding: Tensor | None = None
    # Queries and keys are the same tokens, so nobody reads the output at a padded key's place.
    self_attention: bool = True
    # Hides more: given some queries and keys, it returns bool [B, 1, queries, keys], true where visible.
    rule: Rule | None = None
    # In a piece of a ring's work, query i stands at the place of key i + offset.
    offset: int = 0
    # The tensors are [1, N, tokens, H], and hold just these tokens. All else here still describes the whole batch.
    excerpt: Excerpt | None = None
    # For each row of the documents, which are then branches. Only a tree's `layers` go to a kernel.
    trees: tuple[Tree, ...] | None = None
    _memo: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def band(self) -> Band:
        return Band.of(self.causal, self.window, max(self.q_len, self.kv_len) + abs(self.offset))

    @property
    def windowed(self) -> bool:
        return self.window is not None and self.window < max(self.q_len, self.kv_len) + abs(self.offset)

    @cached_property
    def _is_padded(self) -> bool:
        return self.padding is not None and not bool(self.padding.all())

    @cached_property
    def ragged(self) -> bool:
        """Whether documents or padding hide anything."""
        docs = (*(self.q_docs or ()), *(self.kv_docs or ()))
        return any(len(row) > 1 for row in docs) or self._is_padded

    @cached_property
    def segments(self) -> list[Segment]:
        """Every document that has queries and real keys, without the padding at its ends that nobody reads."""
        return list(self._segments())

    @cached_property
    def layers(self) -> list["Mask"]:
        """The masks that add up to a tree: each branch on itself, and then on the first, second... run of its path."""
        rows = list(self._rows())
        by_layer = [self.segments]
        for layer in range(max(len(path) for tree in self.trees or () for path in tree.paths) - 1):
            by_layer.append([x for row, alike in rows for x in self._on_ancestors(layer, row, alike)])
        masks = [replace(self, trees=None, excerpt=None) for _ in by_layer]
        for mask, segments in zip(masks, by_layer, strict=True):
            vars(mask).update(segments=segments, ragged=True)
        return masks

    def visibility(self, batch: int) -> Visibility:
        """`batch` is the number of rows. An excerpt knows its own."""
        batch = batch if self.excerpt is None else self.excerpt.batch

        def build() -> Visibility:
            if (trees := self.trees) is None:
                return Visibility(self.segments, self.band, batch, self.q_len, self.kv_len)
            families = [
                Segment(rows, x, x, 0, False) for row, rows in self._rows() for x in trees[row % len(trees)].families
            ]
            return TreeVisibility(families, [layer.visibility(batch) for layer in self.layers])

        return self.memo(("visibility", batch), build)

    def excerpted(self, excerpt: Excerpt) -> "Mask":
        """The same mask for some of its tokens. It shares what has been worked out about the whole."""
        part = replace(self, excerpt=excerpt)
        vars(part).update(segments=self.segments, ragged=self.ragged, **{"layers": self.layers} if self.trees else {})
        part._memo["visibility", excerpt.batch] = self.visibility(excerpt.batch)
        return part

    def rectangles(self, *, by_place: bool) -> list[Segment]:
        """The segments, cut to the tokens at hand. `by_place` says that scores depend on where tokens stand."""
        if (excerpt := self.excerpt) is None:
            return self.segments
        found = self.visibility(excerpt.batch).rectangles(excerpt, by_place=by_place)
        return self.memo(("rectangles", by_place), lambda: list(found))

    def reach(self, batch: int) -> Reach:
        """What each query at hand sees, for a mask that has segments. `rule` hides more."""
        visibility = self.visibility(batch)
        return self.memo(("reach", visibility.batch), lambda: self._reach(visibility))

    def memo(self, key: Hashable, build: Callable[[], T]) -> T:
        """`build()`, computed once for all the layers that share this mask."""
        if key not in self._memo:
            # A tensor born in inference mode could not be saved for a later backward pass.
            with torch.inference_mode(False):
                self._memo[key] = build()
        return self._memo[key]

    def real_keys(self, device: torch.device) -> Tensor:
        """bool [B or 1, kv_len] on `device`."""
        real = torch.ones(1, self.kv_len, dtype=torch.bool) if self.padding is None else self.padding
        return self.memo(("real keys", device), lambda: real.to(device, copy=True))

    def _reach(self, visibility: Visibility) -> Reach:
        whole = (range(visibility.batch * self.q_len),), (range(visibility.batch * self.kv_len),)
        queries, keys = map(index_of, whole if self.excerpt is None else self.excerpt[1:])
        table = torch.tensor(
            [(d.q.start, d.q.stop, d.k.start, d.k.stop, d.shift) for d in visibility.documents], device="cpu"
        )
        number = torch.searchsorted(table[:, 1].contiguous(), queries, right=True).clamp_(max=len(table) - 1)
        q_start, q_stop, k_start, k_stop, shift = table[number].unbind(1)
        place = queries + shift
        first = torch.searchsorted(keys, (place - self.band.farthest).maximum(k_start))
        stop = torch.searchsorted(keys, (place - self.band.nearest + 1).minimum(k_stop))
        stop = stop.maximum(first).where((q_start <= queries) & (queries < q_stop), first)
        real = self.real_keys(queries.device).expand(visibility.batch, -1)[keys // self.kv_len, keys % self.kv_len]
        return Reach(first, stop, place, queries, keys, real)

    def _rows(self) -> Iterator[tuple[int, slice]]:
        """Yield the number of each row that has segments of its own, and the rows of the batch that it stands for."""
        q_docs, kv_docs = self.q_docs or ((self.q_len,),), self.kv_docs or ((self.kv_len,),)
        padded = len(self.padding) if self.padding is not None and self._is_padded else 0
        if not padded and len(set(q_docs)) == len(set(kv_docs)) == 1 and len(self.trees or ()) <= 1:
            yield 0, slice(None)
        else:
            yield from ((row, slice(row, row + 1)) for row in range(max(len(q_docs), len(kv_docs), padded)))

    def _segments(self) -> Iterator[Segment]:
        q_docs, kv_docs = self.q_docs or ((self.q_len,),), self.kv_docs or ((self.kv_len,),)
        for row, rows in self._rows():
            for q, k in zip(spans(q_docs[row % len(q_docs)]), spans(kv_docs[row % len(kv_docs)]), strict=True):
                real, holes = self._without_padding(row, k)
                if (asking := real if self.self_attention and self.padding is not None else q) and real:
                    yield Segment(rows, asking, real, k.start - q.start + self.offset, holes)

    def _on_ancestors(self, layer: int, row: int, rows: slice) -> Iterator[Segment]:
        assert self.trees is not None
        for *before, q in (path for path in self.trees[row % len(self.trees)].paths if len(path) > layer + 1):
            shift = before[layer].start + count(before[layer:]) - q.start
            real, holes = self._without_padding(row, before[layer])
            if (asking := overlap(q, range(real.stop - shift + self.band.farthest))) and real:
                yield Segment(rows, asking, real, shift, holes)

    def _without_padding(self, row: int, k: range) -> tuple[range, bool]:
        """Return `k` without the padding at its ends, and whether any is left inside."""
        if self.padding is None or not self._is_padded:
            return k, False
        real = self.padding[row, k.start : k.stop].nonzero().flatten() + k.start
        k = range(int(real[0]), int(real[-1]) + 1) if len(real) else range(0)
        return k, len(real) < len(k)
