"""For convolutions and recurrences: a rank's tokens as pieces of documents, and the cost of a recurrence's routes."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from seqpar.partition.runs import Runs, count, joined, meeting, portion
from seqpar.partition.spans import spans
from seqpar.partition.tree import Tree

# What sending a number costs, in a kernel's work on one number of its state for one token. A CPU computes slowly, and
# a ring stands for links between nodes.
_PRICES, _ACROSS_A_RING = {"cpu": 2, "device": 75}, 8


class Piece(NamedTuple):
    """Consecutive tokens of one document on one rank."""

    row: int
    tokens: range
    at: int  # the place of its first token among the rank's
    document: range
    ancestors: Runs = ()  # in a tree, the tokens that its document continues
    has_children: bool = False

    @property
    def continues(self) -> bool:
        return self.tokens.start > self.document.start or bool(self.ancestors)

    @property
    def goes_on(self) -> bool:
        return self.tokens.stop < self.document.stop or self.has_children

    def latest(self, most: int) -> Runs:
        """Return the last `most` tokens that its first one follows."""
        path = joined((*self.ancestors, range(self.document.start, self.tokens.start)))
        return portion(path, range(max(count(path) - most, 0), count(path)))


def pieces_of(runs: Runs, documents: Sequence[Sequence[int]], trees: Sequence[Tree] | None = None) -> list[Piece]:
    """`documents` has the lengths in each row. `trees` has one for each row, or one for all."""
    found, runs = [], joined(runs)
    for row, lengths in enumerate(documents):
        whole = tuple(filter(None, spans(lengths)))
        kin: dict[range, tuple[Runs, bool]] = {}
        if tree := trees and trees[row % len(trees)]:
            kin = {own: (x, own.stop in tree.forks) for own, x in zip(tree.documents, tree.before, strict=True)}
        for run, at in zip(runs, accumulate(map(len, runs), initial=0), strict=False):
            found += [
                Piece(row, part, at + part.start - run.start, whole[n], *kin.get(whole[n], ((), False)))
                for n, part in meeting(whole, run)
            ]
    return found


def batches_of(pieces: Iterable[Piece]) -> list[list[Piece]]:
    """Pieces that can share a kernel call. Those that go on have one length; others are padded by at most a fifth."""
    batches: dict[tuple, list[Piece]] = {}
    for piece in pieces:
        size = len(piece.tokens)
        kind = size if piece.goes_on else math.ceil(math.log(size, 1.2))
        batches.setdefault((piece.goes_on, piece.continues, kind), []).append(piece)
    return list(batches.values())


class Recurrence(NamedTuple):
    heads: int
    keys: int  # a head's state is [keys, values]
    values: int
    width: int  # the numbers of one token, in all inputs and the output


def prefers_state(by_rank: Sequence[Sequence[Piece]], shape: Recurrence, device: str, has_ring: bool) -> bool:
    """Whether passing the state costs the slowest rank less than trading tokens for heads."""
    ranks, state = len(by_rank), shape.keys * shape.values
    price = _PRICES["cpu" if device == "cpu" else "device"] * (_ACROSS_A_RING if has_ring else 1)
    tokens = sum(len(piece.tokens) for pieces in by_rank for piece in pieces)
    by_heads = (
        tokens * math.ceil(shape.heads / ranks) * state + 2 * price * shape.width * tokens * (ranks - 1) / ranks**2
    )
    # A piece that continues a document runs with wider values, and again in backward.
    wide = (shape.keys + shape.values) * shape.keys
    work = max(sum(len(p.tokens) * (wide * 4 / 3 if p.continues else state) for p in pieces) for pieces in by_rank)
    sent = max(sum(p.goes_on for p in pieces) for pieces in by_rank) * wide * (ranks - 1)
    return shape.heads * (work + 2 * price * sent) < by_heads
