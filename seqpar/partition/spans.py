"""Cutting a count into consecutive pieces."""

from collections.abc import Iterable
from itertools import accumulate, pairwise


def split_evenly(total: int, parts: int) -> tuple[int, ...]:
    """Sizes that differ by at most one, the first parts taking the remainder."""
    return tuple((total + parts - 1 - part) // parts for part in range(parts))


def spans(sizes: Iterable[int]) -> list[range]:
    """The indices that pieces of these sizes cover when laid end to end."""
    return [range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def blocks(whole: range, size: int) -> list[range]:
    """`whole` in pieces of `size`, the last one shorter."""
    return [whole[start : start + size] for start in range(0, len(whole), size)]


def as_slice(span: range) -> slice:
    return slice(span.start, span.stop)
