"""A ring's schedule: at each step, which keys a member sends and receives, and which rectangles it computes."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from seqpar.partition.runs import Runs, joined
from seqpar.partition.tiles import Band, Segment, Tile, tiles

# For each batch row, or once for all rows: each member's runs.
Holdings = Sequence[Sequence[Runs]]


class Piece(NamedTuple):
    """One call of a kernel."""

    rows: slice
    q: range  # among this member's queries
    k: range  # among the keys that it has at this step
    # The same in the whole sequence. None where each query sees each key and their places do not matter.
    tile: Tile | None
    holes: bool


class Step(NamedTuple):
    """At step t, member m sends keys to m + t and gets some from m - t. Step 0 works on its own."""

    sent: Runs  # among its own keys
    received: int
    pieces: list[Piece]


class _Queries(NamedTuple):
    """Consecutive queries of one member in one document."""

    segment: Segment
    q: range
    local: int  # where the first of them is on its member
    row: int  # of the holdings


class Schedule:
    """`by_place` says that scores depend on where tokens stand, beyond what `band` hides."""

    def __init__(self, segments: Sequence[Segment], band: Band, q: Holdings, k: Holdings, *, by_place: bool) -> None:
        self.band, self.by_place, self.members = band, by_place, len(q[0])
        self._keys = [[(runs, list(accumulate(map(len, runs), initial=0))) for runs in row] for row in k]
        self._queries: list[list[_Queries]] = [[] for _ in range(self.members)]
        for rows, group in groupby(segments, key=lambda segment: segment.rows):
            documents = list(group)
            for row in range(len(q))[rows] if len(q) > 1 else [0]:
                own = [d._replace(rows=slice(row, row + 1)) for d in documents] if len(q) > 1 else documents
                for queries, runs in zip(self._queries, q[row], strict=True):
                    queries += _cut_by_documents(runs, own, row)

    def steps(self, member: int) -> list[Step]:
        steps = [Step((), 0, self.pieces(member, member))]
        for distance in range(1, self.members):
            pieces = self.pieces(member, (member - distance) % self.members)
            needed = _keys_of(pieces)
            starts = list(accumulate(map(len, needed), initial=0))
            for i, piece in enumerate(pieces):
                run = bisect_right(needed, piece.k.start, key=lambda run: run.start) - 1
                pieces[i] = piece._replace(k=_moved(piece.k, starts[run] - needed[run].start))
            steps.append(Step(_keys_of(self.pieces((member + distance) % self.members, member)), starts[-1], pieces))
        return steps

    def pieces(self, asker: int, owner: int) -> list[Piece]:
        """Every visible pair of `asker`'s queries and `owner`'s keys, once. `k` counts along all of `owner`'s keys."""
        pieces: list[Piece] = []
        for queries in self._queries[asker]:
            first = len(pieces)
            for piece in self._against(queries, *self._keys[queries.row][owner]):
                _append(pieces, piece)
            if len(pieces) == first + 1:
                _append(pieces, pieces.pop())
        return pieces

    def _against(self, queries: _Queries, runs: Runs, starts: Sequence[int]) -> Iterator[Piece]:
        (segment, q, local, _), band = queries, self.band
        low = max(segment.k.start, q.start + segment.shift - band.farthest)
        high = min(segment.k.stop, q.stop + segment.shift - band.nearest)
        for i in range(bisect_right(runs, low, key=lambda run: run.stop), len(runs)):
            k = range(max(runs[i].start, low), min(runs[i].stop, high))
            if not k:
                return
            # Cut where the diagonal enters, because fused kernels start their causal mask in a corner.
            corner = max(q.start + segment.shift - k.start, 0) if band.nearest == 0 else 0
            for part in (k[:corner], k[corner:]):
                for tile in _never_tall(q, part, segment.shift, band):
                    whole = band.holds(tile.distances) and not (self.by_place or segment.holes)
                    at = _moved(tile.q, local - q.start), _moved(tile.k, starts[i] - runs[i].start)
                    yield Piece(segment.rows, *at, None if whole else tile, segment.holes)


def _cut_by_documents(runs: Runs, documents: Sequence[Segment], row: int) -> Iterator[_Queries]:
    for run, local in zip(runs, accumulate(map(len, runs), initial=0), strict=False):
        for i in range(bisect_right(documents, run.start, key=lambda document: document.q.stop), len(documents)):
            q = range(max(run.start, documents[i].q.start), min(run.stop, documents[i].q.stop))
            if not q:
                break
            yield _Queries(documents[i], q, local + q.start - run.start, row)


def _never_tall(q: range, k: range, shift: int, band: Band) -> Iterator[Tile]:
    """Tiles that `band` leaves whole, or that have no more queries than keys: flash-attn misreads other windows."""
    for tile in tiles(q, k, shift, band, None, None):
        if len(tile.q) <= len(tile.k) or band.holds(tile.distances):
            yield tile
        else:
            cut = len(tile.k) if tile.distances.nearest < band.nearest else -len(tile.k)
            for part in (tile.q[:cut], tile.q[cut:]):
                yield from _never_tall(part, tile.k, shift, band)


def _append(pieces: list[Piece], piece: Piece) -> None:
    """Add `piece`, as part of the last one if the two make an unmasked rectangle."""
    if pieces and pieces[-1].tile is None and piece.tile is None and pieces[-1].rows == piece.rows:
        last = pieces[-1]
        if last.q == piece.q and last.k.stop == piece.k.start:
            pieces[-1] = last._replace(k=range(last.k.start, piece.k.stop))
            return
        if last.k == piece.k and last.q.stop == piece.q.start:
            pieces[-1] = last._replace(q=range(last.q.start, piece.q.stop))
            return
    pieces.append(piece)


def _keys_of(pieces: Sequence[Piece]) -> Runs:
    return joined(sorted((piece.k for piece in pieces), key=lambda k: k.start))


def _moved(span: range, by: int) -> range:
    return range(span.start + by, span.stop + by)
