"""For convolutions and recurrences: a rank's tokens as pieces of documents, and the cost of a recurrence's routes."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from seqpar.partition.runs import Runs, joined, meeting
from seqpar.partition.spans import spans

# What sending a number costs, in a kernel's work on one number of its state for one token. A CPU computes slowly, and
# a ring stands for links between nodes.
_PRICES, _ACROSS_A_RING = {"cpu": 2, "device": 75}, 8


class Piece(NamedTuple):
    """Consecutive tokens of one document on one rank."""

    row: int
    tokens: range
    at: int  # the place of its first token among the rank's
    document: range

    @property
    def continues(self) -> bool:
        return self.tokens.start > self.document.start

    @property
    def goes_on(self) -> bool:
        return self.tokens.stop < self.document.stop


def pieces_of(runs: Runs, documents: Sequence[Sequence[int]]) -> list[Piece]:
    """`documents` has the lengths in each row."""
    found, runs = [], joined(runs)
    for row, lengths in enumerate(documents):
        whole = tuple(filter(None, spans(lengths)))
        for run, at in zip(runs, accumulate(map(len, runs), initial=0), strict=False):
            found += [Piece(row, part, at + part.start - run.start, whole[n]) for n, part in meeting(whole, run)]
    return found


def batches_of(pieces: Iterable[Piece]) -> list[list[Piece]]:
    """Pieces that can share a kernel call. Whole documents are padded by at most a fifth; cut ones have one length."""
    batches: dict[tuple, list[Piece]] = {}
    for piece in pieces:
        size, is_cut = len(piece.tokens), piece.continues or piece.goes_on
        kind = size if is_cut else math.ceil(math.log(size, 1.2))
        batches.setdefault((is_cut, piece.continues, kind), []).append(piece)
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
