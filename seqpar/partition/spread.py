"""Which rank holds which tokens of a sequence that code joins to others and slices."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from seqpar.partition.runs import Runs, common, count, joined, moved
from seqpar.partition.spans import spans, split_evenly


class Spread(NamedTuple):
    """Each rank holds the tokens of its runs, in ascending order."""

    length: int
    runs: tuple[Runs, ...]

    @classmethod
    def even(cls, length: int, ranks: int) -> "Spread":
        return cls(length, tuple(joined([span]) for span in spans(split_evenly(length, ranks))))

    @classmethod
    def of_joined(cls, parts: Sequence["Spread"]) -> "Spread":
        """Every token stays where it is."""
        places = spans(part.length for part in parts)
        by_rank = zip(*(part.runs for part in parts), strict=True)
        runs = [[moved(run, at.start) for held, at in zip(own, places, strict=True) for run in held] for own in by_rank]
        return cls(places[-1].stop, tuple(map(joined, runs)))

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(map(count, self.runs))

    @property
    def is_consecutive(self) -> bool:
        return all(a.stop == b.start for a, b in pairwise(sum(self.runs, ())))

    def part(self, span: range) -> "Spread":
        return Spread(
            len(span), tuple(joined(moved(run, -span.start) for run in common(own, (span,))) for own in self.runs)
        )

    def finer(self, by: int) -> "Spread":
        """Return the same holdings, with each token counted as `by` tokens."""
        runs = tuple(tuple(range(run.start * by, run.stop * by) for run in own) for own in self.runs)
        return Spread(self.length * by, runs)

    def coarser(self, by: int) -> "Spread":
        """Return the nearest holdings in which each `by` tokens count as one: a group goes where its middle is."""
        runs = (
            [range(*((edge + (by - 1) // 2) // by for edge in (x.start, x.stop))) for x in own] for own in self.runs
        )
        return Spread(self.length // by, tuple(map(joined, runs)))

    def held_before(self, token: int, rank: int) -> int:
        return count(common(self.runs[rank], (range(token),)))
