"""What a mask lets any run of queries see, and how much work that is, without visiting their tokens.

Tokens are numbered through the flattened batch: `row * length + position`.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

from seqpar.partition.runs import Runs, joined, meeting, moved, overlap, union
from seqpar.partition.tiles import Band, Segment, Tile

# Kernels work in blocks, so a query costs about this many keys more than it sees.
KEYS_WASTED = 64


class Excerpt(NamedTuple):
    """Some queries and some keys of a batch with `batch` rows."""

    batch: int
    queries: Runs
    keys: Runs


class Visibility:
    """`documents` are the mask's segments, one for each row, in the flattened batch's numbers."""

    def __init__(self, segments: Sequence[Segment], band: Band, batch: int, q_len: int, kv_len: int) -> None:
        self.band, self.batch, self.q_len, self.kv_len = band, batch, q_len, kv_len
        self.documents = sorted(
            (
                Segment(
                    slice(row, row + 1),
                    moved(segment.q, row * q_len),
                    moved(segment.k, row * kv_len),
                    segment.shift + row * (kv_len - q_len),
                    segment.holes,
                )
                for segment in segments
                for row in range(batch)[segment.rows]
            ),
            key=lambda document: document.q.start,
        )
        self._queries = tuple(document.q for document in self.documents)
        self._keys = tuple(document.k for document in self.documents)
        # The branches of a tree read the same keys.
        self._shares_keys = any(a.stop > b.start for a, b in pairwise(self._keys))

    def keys_of(self, queries: Runs) -> Runs:
        """The keys that `queries` see, with any padding between them."""
        if self._shares_keys:
            return union(self._seen(self.documents[n], q) for run in queries for n, q in meeting(self._queries, run))
        return joined(map(self._span, queries))

    def queries_of(self, keys: Runs) -> Runs:
        """The queries that see any of `keys`."""
        if self._shares_keys:
            found = [(document, k) for document in self.documents for _, k in meeting(keys, document.k)]
        else:
            found = [(self.documents[number], k) for run in keys for number, k in meeting(self._keys, run)]
        near, far = self.band
        return joined(overlap(d.q, range(k.start - d.shift + near, k.stop - d.shift + far)) for d, k in found)

    def by_document(self, queries: Runs) -> list[range]:
        """Those of `queries` whose document has keys, cut where documents end."""
        return [q for run in queries for _, q in meeting(self._queries, run)]

    def work(self, queries: Runs) -> int:
        """In pairs of a query and a key, for one head."""
        return sum(self.work_before(run.stop) - self.work_before(run.start) for run in queries)

    def work_before(self, query: int) -> int:
        number = bisect_right(self._queries, query, key=lambda run: run.stop)
        if number == len(self.documents):
            return self._work_before[-1]
        document = self.documents[number]
        return self._work_before[number] + self._work_in(document, range(document.q.start, query))

    def rectangles(self, excerpt: Excerpt, *, by_place: bool) -> Iterator[Segment]:
        """Every visible pair of the excerpt once, in order of the queries, and in the positions of its row.

        Unless scores depend on where tokens stand, keys that all the queries see make one rectangle, whatever lies
        between them in the sequence.
        """
        key_starts = list(accumulate(map(len, excerpt.keys), initial=0))
        for run, start in zip(excerpt.queries, accumulate(map(len, excerpt.queries), initial=0), strict=False):
            for number, q in meeting(self._queries, run):
                document, parts, extends = self.documents[number], list[tuple[range, int]](), False
                for i, k in meeting(excerpt.keys, self._seen(document, q)):
                    whole = self.band.holds(Tile(q, k, q.start + document.shift - k.start).distances)
                    if whole and extends:
                        k = range(k.start - len(parts.pop()[0]), k.stop)
                    parts.append((k, key_starts[i] - excerpt.keys[i].start))
                    extends = whole and not (by_place or document.holes)
                q_row, k_row = document.rows.start * self.q_len, document.rows.start * self.kv_len
                for k, k_at in parts:
                    held_at = start - run.start + q_row, k_at + k_row
                    shift = document.shift + q_row - k_row
                    yield Segment(document.rows, moved(q, -q_row), moved(k, -k_row), shift, document.holes, held_at)

    def _seen(self, document: Segment, q: range) -> range:
        reach = range(q.start + document.shift - self.band.farthest, q.stop + document.shift - self.band.nearest)
        return overlap(document.k, reach)

    def _span(self, run: range) -> range:
        def seen(number: int) -> range:
            return self._seen(self.documents[number], overlap(self._queries[number], run))

        first = bisect_right(self._queries, run.start, key=lambda q: q.stop)
        numbers = range(first, bisect_right(self._queries, run.stop - 1, key=lambda q: q.start))
        ends = [next(filter(None, map(seen, order)), range(0)) for order in (numbers, numbers[::-1])]
        return range(ends[0].start, ends[1].stop)

    @cached_property
    def _work_before(self) -> list[int]:
        return list(accumulate((self._work_in(document, document.q) for document in self.documents), initial=0))

    def _work_in(self, document: Segment, q: range) -> int:
        def keys_before(place: int) -> int:
            """The number of the document's keys before each place up to `place`, summed."""
            rising = min(max(place - document.k.start, 0), len(document.k))
            return rising * (rising - 1) // 2 + max(place - document.k.stop, 0) * len(document.k)

        if not q:
            return 0
        last, first = document.shift - self.band.nearest + 1, document.shift - self.band.farthest
        pairs = keys_before(q.stop + last) - keys_before(q.start + last)
        return pairs - keys_before(q.stop + first) + keys_before(q.start + first) + KEYS_WASTED * len(q)


class TreeVisibility(Visibility):
    """The sum of `layers`, which have no pair in common. `families` stand for its documents: none sees another."""

    def __init__(self, families: Sequence[Segment], layers: Sequence[Visibility]) -> None:
        super().__init__(families, layers[0].band, layers[0].batch, layers[0].q_len, layers[0].kv_len)
        self.layers = layers

    def keys_of(self, queries: Runs) -> Runs:
        return union(run for layer in self.layers for run in layer.keys_of(queries))

    def queries_of(self, keys: Runs) -> Runs:
        return union(run for layer in self.layers for run in layer.queries_of(keys))

    def work_before(self, query: int) -> int:
        return sum(layer.work_before(query) for layer in self.layers)
