"""Sets of tokens as ascending ranges, and where a set's members stand within another."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

# Ranges in ascending order.
Runs = tuple[range, ...]


def joined(runs: Iterable[range]) -> Runs:
    """Ranges that are sorted by their start, without the empty ones, and with those that touch made one."""
    result: list[range] = []
    for run in filter(None, runs):
        if result and run.start <= result[-1].stop:
            result[-1] = range(result[-1].start, max(run.stop, result[-1].stop))
        else:
            result.append(run)
    return tuple(result)


def union(runs: Iterable[range]) -> Runs:
    return joined(sorted(runs, key=lambda run: run.start))


def count(runs: Iterable[range]) -> int:
    return sum(map(len, runs))


def moved(run: range, by: int) -> range:
    return range(run.start + by, run.stop + by)


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def meeting(runs: Runs, other: range) -> Iterator[tuple[int, range]]:
    """The number of each of `runs` that shares tokens with `other`, and those tokens."""
    for number in range(bisect_right(runs, other.start, key=lambda run: run.stop), len(runs)):
        if not (shared := overlap(runs[number], other)):
            return
        yield number, shared


def common(a: Runs, b: Runs) -> Runs:
    few, many = sorted((a, b), key=len)
    return tuple(shared for run in few for _, shared in meeting(many, run))


def without(runs: Runs, removed: Runs) -> Runs:
    if not runs:
        return ()
    starts, stops = [0, *(run.stop for run in removed)], [*(run.start for run in removed), runs[-1].stop]
    return common(runs, joined(map(range, starts, stops)))


def portion(runs: Runs, part: range) -> Runs:
    """The runs of the tokens `part`, counted along `runs`."""
    starts = accumulate(map(len, runs), initial=0)
    return joined(run[max(part.start - at, 0) : max(part.stop - at, 0)] for run, at in zip(runs, starts, strict=False))


def places(runs: Runs, wanted: Runs) -> Runs:
    """Where those of `wanted` that are in `runs` stand, counted along `runs`."""
    starts = list(accumulate(map(len, runs), initial=0))
    return joined(moved(shared, starts[i] - runs[i].start) for run in wanted for i, shared in meeting(runs, run))


def in_every_row(runs: Runs, rows: int, length: int) -> Runs:
    """The same tokens of each row, numbered through the flattened batch."""
    return joined(moved(run, row * length) for row in range(rows) for run in runs)


def index_of(runs: Iterable[range], device: torch.device | str = "cpu") -> Tensor:
    """The members of `runs`, in the order given, as an int64 tensor."""
    runs = list(runs)
    if len(runs) == 1:
        return torch.arange(runs[0].start, max(runs[0].stop, runs[0].start), device=device)
    lengths = [len(run) for run in runs]
    gaps = [run.start - at for run, at in zip(runs, accumulate(lengths, initial=0), strict=False)]
    by_run, repeats = torch.tensor([gaps, lengths], dtype=torch.int64, device="cpu")
    return by_run.repeat_interleave(repeats).add_(torch.arange(sum(lengths), device="cpu")).to(device)


def runs_of(numbers: np.ndarray) -> Runs:
    """The set of these numbers."""
    breaks = np.flatnonzero(np.diff(numbers) != 1)
    firsts, lasts = np.append(numbers[:1], numbers[breaks + 1]), np.append(numbers[breaks], numbers[-1:])
    return union(map(range, firsts.tolist(), (lasts + 1).tolist()))
