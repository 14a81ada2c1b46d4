"""Dealing documents out so that all ranks have as many tokens and as much attention, and few documents are cut."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from seqpar.partition.runs import Runs, common, count, meeting, portion, union, without
from seqpar.partition.spans import spans, split_evenly
from seqpar.partition.visibility import Visibility

# Consecutive shards stay while the slowest has at most so many times the mean work.
_EVEN_ENOUGH = 1.04
# A deal is worth it while the keys that ranks have to fetch are at most so many times the tokens.
_MOST_FETCHED = 1.5
# To keep documents whole, a rank's tokens and its work may be off by this share.
_SLACK = 0.01
# Mending 1% of a rank's work in each layer sends as much as fetching keys for this share of its tokens.
_MENDING = 0.3
# So many of the last documents of a hand may give way to a cut that fits better, in one of so many others.
_GIVE_WAY, _TRIED = 3, 32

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
        cut = [x for x in left if common(hand, (x.tokens,)) not in ((), (x.tokens,))]
        left = [x for x in left if next(meeting(hand, x.tokens), None) is None]
        left += [_Piece(run, work(run)) for x in cut for run in without((x.tokens,), hand)]
    return [*hands, union(x.tokens for x in left)]


def _hand(left: Sequence[_Piece], wanted: np.ndarray, slack: np.ndarray, work: Work) -> Runs:
    """Take `wanted` tokens and work. The dearest of `left` come first, and each is taken if cheap ones can fill up."""
    edges, sums = np.array([(0, 0), *((len(x.tokens), x.work) for x in left[::-1])], float).T.cumsum(1)
    (tokens, budget), (spare_tokens, spare_work) = wanted.tolist(), slack.tolist()

    def fits(run: range, cost: int) -> bool:
        filling = np.interp(tokens - len(run), edges, sums)
        return len(run) <= tokens + spare_tokens and cost + filling <= budget + spare_work

    def tail_of(run: range) -> range:
        return run[bisect_left(range(len(run)), True, key=lambda at: fits(run[at:], work(run[at:]))) :]

    hand, passed_over = [], []
    for number, (run, cost) in enumerate(left):
        if not number and not fits(run, cost):  # it is too long for any rank
            run = tail_of(run)
            passed_over.append(range(left[0].tokens.start, run.start))
            cost = work(run)
        if tokens > 0 and fits(run, cost):
            hand.append(run)
            tokens, budget = tokens - len(run), budget - cost
        else:
            passed_over.append(run)
    while passed_over and not any(len(run) >= tokens for run in passed_over):
        hand.append(passed_over.pop())
        tokens, budget = tokens - len(hand[-1]), budget - work(hand[-1])
    options = []
    for kept in range(len(hand), max(len(hand) - _GIVE_WAY, 1) - 1, -1) or [0]:
        back = hand[kept:]
        missing, room = tokens + count(back), budget + sum(map(work, back))
        cuts = [(range(0), 0)] * (missing <= spare_tokens)
        long_enough = [run for run in (*passed_over, *back) if len(run) >= missing > 0]
        long_enough = long_enough[:: -(-len(long_enough) // _TRIED) or 1]
        cuts += [_cut(run, at, missing) for run in long_enough for at in (0, len(run) - missing)]
        cuts += [_cut(run, _fitting(run, missing, room, work), missing) for run in long_enough[:2]]
        for run, fetched in cuts:
            error = max(abs(work(run) - room) - spare_work / 2, 0) / spare_work
            options.append((fetched + _MENDING * error * spare_tokens / _SLACK, [*hand[:kept], run]))
    return union(min(options, key=lambda option: option[0])[1])


def _fitting(run: range, tokens: int, budget: int, work: Work) -> int:
    """Return where in `run` so many tokens are as much work as the budget, or nearest to it."""
    return bisect_left(range(len(run) - tokens), budget, key=lambda at: work(run[at : at + tokens]))


def _cut(run: range, at: int, tokens: int) -> tuple[range, int]:
    """Return a stretch of `run`, and the number of keys that have to be fetched across its two ends."""
    return run[at : at + tokens], at + (at + tokens) * (at + tokens < len(run))
