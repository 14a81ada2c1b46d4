"""Which rank gets which images, frames or clips, or which patches of them."""

import heapq
import math
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

from torch import Tensor

from seqpar.kernels import Mask
from seqpar.partition.dealing import dealt
from seqpar.partition.runs import count, union
from seqpar.partition.spans import spans
from seqpar.partition.spread import Spread

# Documents stay whole, so that attention sends nothing, while the slowest rank has at most so many times the mean.
_EVEN_ENOUGH = 1.1
# Towers merge 2 x 2, 3 x 3 or 4 x 4 neighbours at their end, so cuts lie at multiples of these where they can.
_GROUPS = 144, 48, 36, 16, 12
_GROUPS_ON_A_RANK = 32
# A block's matrix products cost a token as much as its attention to this many times the width in keys.
_KEYS_PER_WIDTH = 6


def is_even(loads: Sequence[float]) -> bool:
    return max(loads) * len(loads) <= _EVEN_ENOUGH * sum(loads)


def spread_of(documents: Sequence[int], width: int, ranks: int) -> Spread:
    """Deal out one sequence of documents with these lengths, for blocks of this width."""
    length, places = sum(documents), spans(documents)
    costs = [n * (1 + n / (_KEYS_PER_WIDTH * width)) for n in documents]
    for hands in (in_turn(costs, ranks), _dearest_first(costs, ranks)):
        runs = tuple(union(places[number] for number in hand) for hand in hands)
        if is_even([sum(costs[number] for number in hand) for hand in hands]) and is_even(list(map(count, runs))):
            return Spread(length, runs)
    shared = math.gcd(*documents)
    fitting = (size for size in _GROUPS if shared % size == 0 and size * ranks * _GROUPS_ON_A_RANK <= length)
    size = next(fitting, math.gcd(shared, 4))
    groups = (tuple(n // size for n in documents),)
    mask = Mask(length // size, length // size, False, None, groups, groups)
    found = dealt(spans(groups[0]), [mask.visibility(1)], ranks, 1)
    return (Spread.even(length // size, ranks) if found is None else Spread(length // size, found)).finer(size)


def in_turn(costs: Sequence[float], ranks: int) -> list[list[int]]:
    """Return each rank's documents, by their numbers: a stretch of them with about its share of the costs."""
    hands: list[list[int]] = [[] for _ in range(ranks)]
    total = sum(costs)
    for number, (cost, end) in enumerate(zip(costs, accumulate(costs), strict=True)):
        hands[min(int((end - cost / 2) * ranks / total), ranks - 1)].append(number)
    return hands


def _dearest_first(costs: Sequence[float], ranks: int) -> list[list[int]]:
    hands: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0.0, rank) for rank in range(ranks)]
    for number in sorted(range(len(costs)), key=lambda number: -costs[number]):
        load, rank = loads[0]
        hands[rank].append(number)
        heapq.heapreplace(loads, (load + costs[number], rank))
    return hands


def documents_in(tensors: Iterable[Tensor], length: int) -> list[int] | None:
    """Return the lengths of the documents in so many patches, if a grid or a list among `tensors` adds up to that.

    This only guides the deal. Attention takes its documents from its own call.
    """
    for x in tensors:
        if type(x) is not Tensor or x.is_floating_point() or not x.ndim or not 0 < x.numel() <= 3 * length:
            continue
        if x.ndim == 2 and x.shape[1] in (2, 3):
            grids = [[1] * (3 - len(row)) + row for row in x.tolist()]
            if min(map(min, grids)) > 0 and sum(map(math.prod, grids)) == length:
                return [height * width for frames, height, width in grids for _ in range(frames)]
        elif x.ndim == 1 and len(x) < length:
            values = x.tolist()
            lengths = [b - a for a, b in pairwise(values)] if values[0] == 0 else values
            if sum(lengths) == length and min(lengths) > 0:
                return lengths
    return None
