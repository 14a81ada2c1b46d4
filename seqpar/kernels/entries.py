"""Any interval mask as entries of a variable-length kernel: lists of queries, each with its list of keys.

Such a kernel applies one mask to all its entries, so two launches are enough: one in which every query of an entry
sees all its keys, and a causal one with one window, in which an entry's last query stands at its last key.
"""

from collections.abc import Iterator
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

import numpy as np

# Entries share no keys, so keys that several of them see are copied. Beyond this many copies, the queries are halved.
COPIES = 3


class FlashEntry(NamedTuple):
    """A range that falls lists its tokens backwards, which turns an upper triangle into a causal mask."""

    queries: range
    keys: range
    causal: bool


class _Step(IntEnum):
    """How the keys of one query follow from those of the query before."""

    OTHER = 0
    SAME = 1
    CAUSAL = 2  # one more at the end, and one fewer at the start only if the window is full
    SHRINK = 3  # one fewer at the start
    SLIDE = 4  # one more at the end and one fewer at the start, but narrower than the window


def in_order(first: np.ndarray, stop: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return queries with their `first` and `stop`, arranged so that a tree's branches read one copy of their keys.

    Under a window, each query of a branch stands twice: with the keys that its whole branch sees, and with the others.
    """
    if not len(_falls(first, stop)):
        return np.arange(len(first)), first, stop
    ends = np.append(np.flatnonzero((np.diff(first) < 0) | (np.diff(stop) != 0)), len(first) - 1)
    cut = first[ends].repeat(np.diff(ends, prepend=-1))
    alike, more = np.lexsort((cut, stop)), np.flatnonzero(first < cut)
    return np.append(alike, more), np.append(cut[alike], first[more]), np.append(stop[alike], cut[more])


def _falls(first: np.ndarray, stop: np.ndarray) -> np.ndarray:
    return np.flatnonzero((np.diff(first) < 0) | (np.diff(stop) < 0)) + 1


def entries(first: np.ndarray, stop: np.ndarray) -> tuple[list[FlashEntry], int]:
    """Entries that hold each visible pair once, and the window of the causal ones.

    Query i sees the keys from first[i] up to stop[i]. It sees at least one. Where an array falls, keys are copied.
    """
    window = int((stop - first).max())
    stretches = pairwise([0, *_falls(first, stop).tolist(), len(first)])
    found = [entry for a, b in stretches for entry in _cover(a, first[a:b], stop[a:b], window)]
    # A single query fits either launch, so it should not cause one.
    causal = any(entry.causal and len(entry.queries) > 1 for entry in found)
    return [entry._replace(causal=causal) if len(entry.queries) == 1 else entry for entry in found], window


def _cover(start: int, first: np.ndarray, stop: np.ndarray, window: int) -> Iterator[FlashEntry]:
    """`start` is the number of the first query."""
    # With keys taken away from one side, it is the queries at one end that see none.
    seeing = np.flatnonzero(stop > first)
    if not len(seeing):
        return
    start, first, stop = start + int(seeing[0]), first[seeing], stop[seeing]
    edges, steps = _runs(first, stop, window)
    copied = (stop[edges[1:] - 1] - first[edges[:-1]]).sum()
    if copied <= COPIES * (stop[-1] - first[0]):
        for (a, b), step in zip(pairwise(edges.tolist()), steps, strict=True):
            yield from _of_run(range(start + a, start + b), range(first[a], stop[b - 1]), step)
        return
    for a, b in pairwise((0, int(edges[len(steps) // 2]), len(first))):
        shared = range(first[b - 1], stop[a])
        if 4 * len(shared) >= stop[b - 1] - first[a]:  # a sliver is not worth another copy of the queries
            yield FlashEntry(range(start + a, start + b), shared, False)
            yield from _cover(start + a, first[a:b], np.full(b - a, shared.start), window)
            yield from _cover(start + a, np.full(b - a, shared.stop), stop[a:b], window)
        else:
            yield from _cover(start + a, first[a:b], stop[a:b], window)


def _runs(first: np.ndarray, stop: np.ndarray, window: int) -> tuple[np.ndarray, list[int]]:
    """The edges of runs of queries that follow each other by one kind of step, and each run's kind."""
    lost, gained, width = np.diff(first), np.diff(stop), (stop - first)[1:]
    slides = (lost == 1) & (gained == 1)
    kinds = {
        _Step.SAME: (lost == 0) & (gained == 0),
        _Step.CAUSAL: (lost == 0) & (gained == 1) | slides & (width == window),
        _Step.SHRINK: (lost == 1) & (gained == 0),
        _Step.SLIDE: slides & (width > 1),
    }
    after = np.append(np.select(list(kinds.values()), list(kinds), _Step.OTHER), _Step.OTHER)
    changes = np.flatnonzero(np.diff(after)) + 1
    edges, steps = [0], []
    for change, step in zip([*changes.tolist(), len(first)], after[[0, *changes]].tolist(), strict=True):
        if step == _Step.OTHER:
            alone = range(edges[-1] + 1, change + 1)
            edges += alone
            steps += [int(_Step.SAME)] * len(alone)
        elif edges[-1] < change:
            edges.append(change + 1)
            steps.append(step)
    return np.array(edges), steps


def _of_run(queries: range, keys: range, step: int) -> Iterator[FlashEntry]:
    if step == _Step.SHRINK:
        yield FlashEntry(queries[::-1], keys[::-1], True)
    elif step == _Step.SLIDE:
        # A band too narrow for the launch's window is an upper and a lower triangle, again and again.
        width = len(keys) - len(queries) + 1
        for at in range(0, len(queries), width):
            some = queries[at : at + width]
            middle = at + len(some) - 1
            yield FlashEntry(some, keys[middle : middle + width], True)
            if len(some) > 1:
                yield FlashEntry(some[:-1][::-1], keys[at:middle][::-1], True)
    else:
        yield FlashEntry(queries, keys, step == _Step.CAUSAL)
