"""The rectangles of a query-key grid in which a mask leaves any work."""

from collections.abc import Iterator
from typing import NamedTuple

from seqpar.partition.spans import blocks


class Band(NamedTuple):
    """A query sees the keys whose distance behind it, in tokens, is from `nearest` to `farthest`."""

    nearest: int
    farthest: int

    @classmethod
    def of(cls, causal: bool, window: int | None, length: int) -> "Band":
        farthest = length if window is None else min(window - 1, length)
        return cls(0 if causal else -farthest, farthest)

    def holds(self, other: "Band") -> bool:
        return self.nearest <= other.nearest and other.farthest <= self.farthest


class Segment(NamedTuple):
    """One document of some batch rows."""

    rows: slice
    q: range
    k: range  # without the padding at either end
    shift: int  # query i stands at the place of key i + shift
    holes: bool  # whether padding remains inside `k`
    # In an excerpt: what to add to a query's position, and to a key's, to find it in the tensors at hand.
    held_at: tuple[int, int] | None = None


class Tile(NamedTuple):
    """Consecutive queries against consecutive keys. The first key is `offset` tokens behind the first query."""

    q: range
    k: range
    offset: int

    @property
    def distances(self) -> Band:
        return Band(self.offset - len(self.k) + 1, self.offset + len(self.q) - 1)


def tiles(q: range, k: range, shift: int, band: Band, q_block: int | None, k_block: int | None) -> Iterator[Tile]:
    """Cover every visible pair of `q` x `k` once. Query i stands at the place of key i + shift."""
    seeing = range(max(q.start, k.start - shift + band.nearest), min(q.stop, k.stop - shift + band.farthest))
    if not seeing or not k:
        return
    for queries in blocks(seeing, q_block or len(seeing)):
        seen = range(
            max(k.start, queries.start + shift - band.farthest), min(k.stop, queries.stop + shift - band.nearest)
        )
        for keys in blocks(seen, k_block or len(seen)):
            yield Tile(queries, keys, queries.start + shift - keys.start)
