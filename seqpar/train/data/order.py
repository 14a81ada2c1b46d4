"""Which rows a step takes, and which group takes which. Pure functions: checkpoints rely on the very values."""

import hashlib
import heapq
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import count, islice, product


def shuffled(index: int, count: int, seed: int, epoch: int) -> int:
    """A random permutation of range(count) at `index`, with no table.

    A Feistel network permutes the next power of four, and is applied until the result is in range.
    """
    bits = max(((count - 1).bit_length() + 1) // 2, 2)
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for turn in range(6):
            noise = hashlib.blake2b(f"{seed} {epoch} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise) & mask)
        index = left << bits | right
        if index < count:
            return index


def draws(weights: Sequence[Fraction], start: int) -> Iterator[tuple[int, int]]:
    """From place `start` of a mix on: each place's data set, and how many rows that set has given before.

    A set's k-th row falls due at the time (k + 1/2) / weight, so that every stretch has the shares of the whole.
    """
    time, half = max(start - len(weights), 0) / sum(weights, Fraction()), Fraction(1, 2)
    given = [math.ceil(time * weight - half) for weight in weights]

    def due(which: int) -> Iterator[tuple[Fraction, int, int]]:
        return (((k + half) / weights[which], which, k) for k in count(given[which]))

    merged = heapq.merge(*map(due, range(len(weights))))
    return ((which, k) for _, which, k in islice(merged, start - sum(given), None))


def by_cost(rows: list[int], costs: list[int], start: int, batch: int, seed: int) -> list[int]:
    """The `rows` at the places from `start` on, rearranged: a step's cost about the same, and steps come at random."""
    ranked = iter(sorted(range(len(rows)), key=costs.__getitem__))
    steps, result = range(start // batch, (start + len(rows) - 1) // batch + 1), list(rows)
    for index in range(len(steps)):
        step = steps[shuffled(index, len(steps), seed, -1 - start)]
        for place in range(max(step * batch - start, 0), min((step + 1) * batch - start, len(rows))):
            result[place] = rows[next(ranked)]
    return result


def deal(costs: Sequence[int], groups: int) -> list[list[int]]:
    """Each group's passes, as indices into `costs`, so that the slowest group has little to do.

    No group gets more than an equal number, because the engines make all of them run every pass. The dearest come
    first in each, so that passes which run side by side are alike.
    """
    most = -(-len(costs) // groups)
    hands: list[list[int]] = [[] for _ in range(groups)]
    totals = [0] * groups
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        group = min((g for g in range(groups) if len(hands[g]) < most), key=totals.__getitem__)
        hands[group].append(index)
        totals[group] += costs[index]
    for _ in range(groups * (most <= 8)):  # long hands are even already
        slow = max(range(groups), key=totals.__getitem__)
        best, swap = totals[slow], None
        for other in range(groups):
            for a, b in product(hands[slow], hands[other]):
                moved = costs[a] - costs[b]
                if (worst := max(totals[slow] - moved, totals[other] + moved)) < best:
                    best, swap = worst, (other, a, b, moved)
        if swap is None:
            break
        other, a, b, moved = swap
        hands[slow][hands[slow].index(a)], hands[other][hands[other].index(b)] = b, a
        totals[slow], totals[other] = totals[slow] - moved, totals[other] + moved
    return [sorted(hand, key=lambda index: -costs[index]) for hand in hands]
