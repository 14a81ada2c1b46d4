"""Dealing documents out so that all ranks have as many tokens and as much attention, and few documents are cut."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from seqpar.partition.runs import Runs, count, portion, union, without
from seqpar.partition.spans import spans, split_evenly
from seqpar.partition.visibility import Visibility

# Consecutive shards stay while the slowest has at most so many times the mean work.
_EVEN_ENOUGH = 1.04
# A deal is worth it while the keys that ranks have to fetch are at most this share of the tokens.
_MOST_FETCHED = 1 / 2
# To keep documents whole, a rank's tokens and its work may be off by this share.
_SLACK = 0.01
# So many of the documents that are left are tried in the place of two cut ones.
_TRIED = 128

Work = Callable[[range], int]


class _Piece(NamedTuple):
    tokens: range
    work: int


def dealt(documents: Sequence[range], masks: Sequence[Visibility], members: int, size: int) -> tuple[Runs, ...] | None:
    """Return each rank's tokens of one row, or None where a deal gains nothing. `size` ranks share one hand."""

    def work(run: range) -> int:
        return sum(mask.work_before(run.stop) - mask.work_before(run.start) for mask in masks)

    loads = list(map(work, spans(split_evenly(count(documents), members))))
    if len(documents) < 2 or max(loads) * members <= _EVEN_ENOUGH * sum(loads):
        return None
    hands = _hands(documents, work, members)
    fetched = max(sum(count(without(mask.keys_of(hand), hand)) for hand in hands) for mask in masks)
    if fetched > _MOST_FETCHED * count(documents) or min(map(count, hands)) < size:
        return None
    return tuple(portion(hand, part) for hand in hands for part in spans(split_evenly(count(hand), size)))


def _hands(documents: Sequence[range], work: Work, members: int) -> list[Runs]:
    left = [_Piece(each, work(each)) for each in documents]
    total, taken, hands = np.array([count(documents), sum(x.work for x in left)]), np.zeros(2, np.int64), []
    for member in range(1, members):
        left.sort(key=lambda x: -x.work / len(x.tokens))
        hand = _hand(left, total * member // members - taken, _SLACK * total / members, work)
        hands.append(hand)
        taken += count(hand), sum(map(work, hand))
        rests = ((x, without((x.tokens,), hand)) for x in left)
        left = [x if run == x.tokens else _Piece(run, work(run)) for x, rest in rests for run in rest]
    return [*hands, union(x.tokens for x in left)]


def _hand(left: Sequence[_Piece], wanted: np.ndarray, slack: np.ndarray, work: Work) -> Runs:
    """Take `wanted` tokens and work from both ends of `left`, in which the dearest tokens come first."""
    edges, sums = ([0, *accumulate(each)] for each in zip(*((len(x.tokens), x.work) for x in left), strict=True))
    tokens = int(wanted[0])

    def ends(dear: int) -> tuple[int, int, list[range]]:
        """Return the pieces `first` to `stop` that are not taken whole, and what is cut off the outer two."""
        cheap = edges[-1] - (tokens - dear)
        first, stop = bisect_right(edges, dear) - 1, bisect_left(edges, cheap)
        tail, head = left[first].tokens[edges[first + 1] - dear :], left[stop - 1].tokens[: edges[stop] - cheap]
        return first, stop, [tail, head]

    def cost(dear: int) -> int:
        first, stop, cut = ends(dear)
        return sums[first] + sums[-1] - sums[stop] + sum(map(work, cut))

    first, stop, cut = ends(bisect_left(range(tokens), wanted[1], key=cost))
    whole = [*left[:first], *left[stop:]]
    missing = wanted - (count(x.tokens for x in whole), sum(x.work for x in whole))
    return union([*(x.tokens for x in whole), *_whole_instead(left[first:stop], missing, slack, cut)])


def _whole_instead(others: Sequence[_Piece], missing: np.ndarray, slack: np.ndarray, cut: list[range]) -> list[range]:
    """Return up to two of `others` that have about the `missing` tokens and work, or else `cut`."""
    tried = [_Piece(range(0), 0)] * 2 + list(others[:: -(-len(others) // _TRIED)])
    sizes = np.array([(len(x.tokens), x.work) for x in tried])
    errors = (abs(sizes[:, None] + sizes - missing) / slack).max(2)
    np.fill_diagonal(errors, np.inf)
    a, b = np.unravel_index(errors.argmin(), errors.shape)
    return [tried[a].tokens, tried[b].tokens] if errors[a, b] <= 1 else cut
