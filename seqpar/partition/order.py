"""Which tokens each member of a ring holds, so that all have the same causal work."""

import heapq
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise

from seqpar.partition.runs import Runs, joined, portion
from seqpar.partition.spans import spans

Documents = tuple[tuple[int, ...], ...]

# Finer blocks balance better, and leave a kernel more edges.
GOOD_ENOUGH, MOST_BLOCKS = 1.04, 128
# A GPU's kernels work on 128 queries at a time.
SMALLEST_BLOCK, SMALLEST_ON_DEVICE = 16, 256


def shard_runs(
    shards: tuple[int, ...],
    docs: Documents | None,
    member_size: int,
    device: str = "cpu",
    depths: Documents | None = None,
) -> tuple[Runs, ...]:
    """The tokens of each rank, which is to hold `shards[rank]`. `member_size` consecutive ranks are a ring's member."""
    members = [shards[start : start + member_size] for start in range(0, len(shards), member_size)]
    block = SMALLEST_BLOCK if device == "cpu" else SMALLEST_ON_DEVICE
    held = balance(tuple(map(sum, members)), docs, block, depths) if len(members) > 1 else [(range(sum(shards)),)]
    return tuple(portion(runs, part) for runs, sizes in zip(held, members, strict=True) for part in spans(sizes))


@lru_cache(maxsize=16)
def balance(
    sizes: tuple[int, ...], docs: Documents | None, smallest: int = SMALLEST_BLOCK, depths: Documents | None = None
) -> tuple[Runs, ...]:
    """Runs of `sizes[m]` tokens in all for member m: as few as even out the work of the rows with these documents.

    One document gives the zigzag, in which each member has an early block and the matching late one. `depths` has,
    for each document of a tree, the number of tokens that it sees before its own.
    """
    work = _work_before(docs or ((sum(sizes),),), depths)

    def busiest(order: tuple[Runs, ...]) -> int:
        return max(sum(work(run.stop) - work(run.start) for run in runs) for runs in order)

    best, blocks = tuple(joined([span]) for span in spans(sizes)), 2
    load, mean = busiest(best), work(sum(sizes)) / len(sizes)
    while load > GOOD_ENOUGH * mean and blocks <= max(2, min(min(sizes) // smallest, MOST_BLOCKS)):
        order = _deal(sizes, blocks, work)
        if busiest(order) < load:
            best, load = order, busiest(order)
        blocks *= 2
    return best


def _work_before(docs: Documents, depths: Documents | None = None) -> Callable[[int], int]:
    """The number of query-key pairs of the queries before a position, over all rows."""

    def pairs(tokens: int, depth: int) -> int:
        return tokens * (tokens + 1) // 2 + tokens * depth

    rows = [
        (list(accumulate(row, initial=0)), list(accumulate(map(pairs, row, deep), initial=0)), (*deep, 0))
        for row, deep in zip(docs, depths or [(0,) * len(row) for row in docs], strict=True)
    ]

    def work(position: int) -> int:
        total = 0
        for starts, before, deep in rows:
            doc = bisect_right(starts, position) - 1
            total += before[doc] + pairs(position - starts[doc], deep[doc])
        return total

    return work


def _deal(sizes: Sequence[int], blocks: int, work: Callable[[int], int]) -> tuple[Runs, ...]:
    """Give each member `blocks` blocks: the dearest that is left goes to whoever has the least work."""
    count = blocks * len(sizes)
    edges = [sum(sizes) * i // count for i in range(count + 1)]
    costs = [after - before for before, after in pairwise(map(work, edges))]
    owners, waiting = [0] * count, [(0, member, blocks) for member in range(len(sizes))]
    for block in sorted(range(count), key=lambda block: -costs[block]):
        load, owners[block], left = heapq.heappop(waiting)
        if left > 1:
            heapq.heappush(waiting, (load + costs[block], owners[block], left - 1))

    # Each member needs exactly its size, so a block may end a token before or after the edge that was planned.
    order: list[list[range]] = [[] for _ in sizes]
    owed, at = list(sizes), 0
    for owner, edge in zip(owners, edges[1:], strict=True):
        size, spare = divmod(owed[owner], blocks - len(order[owner]))
        size += bool(spare) and at + size < edge
        order[owner].append(range(at, at + size))
        owed[owner] -= size
        at += size
    return tuple(map(joined, order))
