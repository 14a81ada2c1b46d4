"""Differentiable collectives on any dim, with uneven pieces."""

from seqpar.collectives.operators import (
    all_gather,
    all_reduce,
    all_to_all,
    copy,
    gather,
    gather_async,
    reduce,
    reduce_scatter,
    scatter,
    scatter_from,
)

__all__ = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "copy",
    "gather",
    "gather_async",
    "reduce",
    "reduce_scatter",
    "scatter",
    "scatter_from",
]
