"""Which query and key/value heads each rank attends with."""

from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from seqpar.partition.spans import as_slice, spans, split_evenly


class Heads(NamedTuple):
    """Consecutive query heads and the key/value heads that they read."""

    q: range
    kv: range


@lru_cache(maxsize=256)
def split_heads(q_heads: int, kv_heads: int, ranks: int) -> tuple[Heads, ...]:
    """Each rank's share. Query heads set the work, so they are split evenly, and neighbours may share a KV head."""
    group = q_heads // kv_heads
    return tuple(
        Heads(q, range(q.start // group, (q.stop - 1) // group + 1) if q else range(kv_heads, kv_heads))
        for q in spans(split_evenly(q_heads, ranks))
    )


@lru_cache(maxsize=256)
def regular_runs(share: Heads, group: int) -> tuple[Heads, ...]:
    """Cut a share into at most three runs in which every KV head serves as many query heads, as kernels require.

    `group` is the number of query heads per KV head in the whole model.
    """
    runs = [list(run) for _, run in groupby(share.kv, key=lambda kv: len(_readers(share, group, range(kv, kv + 1))))]
    return tuple(Heads(_readers(share, group, kv), kv) for kv in (range(run[0], run[-1] + 1) for run in runs))


@lru_cache(maxsize=256)
def chunk_heads(share: Heads, group: int, count: int) -> tuple[Heads, ...]:
    """Cut a share into `count` chunks, none empty. A chunk has KV heads of its own, or the one of the chunk before."""
    if count <= len(share.kv):
        kv = [share.kv[as_slice(span)] for span in spans(split_evenly(len(share.kv), count))]
        return tuple(Heads(_readers(share, group, heads), heads) for heads in kv)
    readers = {kv: _readers(share, group, range(kv, kv + 1)) for kv in share.kv}
    cuts = dict.fromkeys(share.kv, 1)
    for _ in range(count - len(share.kv)):
        cuts[max(cuts, key=lambda kv: len(readers[kv]) / cuts[kv])] += 1
    return tuple(
        Heads(q[as_slice(span)], range(kv, kv + 1))
        for kv, q in readers.items()
        for span in spans(split_evenly(len(q), cuts[kv]))
    )


def _readers(share: Heads, group: int, kv: range) -> range:
    return range(max(kv.start * group, share.q.start), min(kv.stop * group, share.q.stop))
