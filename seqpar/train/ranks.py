"""Work that all ranks of the job do together, so that a refusal on any of them is raised on all.

With no process group, as in `seqpar data`, this process is the job.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from seqpar._runtime.agreement import Summary, agree, share

T = TypeVar("T")


def together(what: str, work: Callable[[], T], facts: Callable[[T], dict[str, Any]] = lambda result: {}) -> T:
    """This rank's result of `work`. The `facts` about it must be equal on all ranks."""
    results = []

    def describe() -> Summary:
        results.append(work())
        return Summary(facts(results[0]))

    agree(dist.group.WORLD, what, describe)
    return results[0]


def on_first(what: str, work: Callable[[], object]) -> None:
    together(what, work if dist.get_rank() == 0 else lambda: None)


def from_first(what: str, work: Callable[[], T]) -> T:
    """The first rank's result of `work`, on all ranks."""
    if not dist.is_initialized():
        return work()
    assert dist.group.WORLD is not None
    result = together(what, lambda: work() if dist.get_rank() == 0 else None)
    return share(dist.group.WORLD, result)[0]
