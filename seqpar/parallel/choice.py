"""The ranks of a group choosing one kernel."""

import warnings
from typing import NamedTuple

from torch import Tensor
from torch.distributed import ProcessGroup

from seqpar.errors import SeqparWarning
from seqpar.kernels import Kernel, Request
from seqpar.kernels.choice import choose


class Choice(NamedTuple):
    kernel: Kernel
    passed_over: dict[str, str]  # why not each faster one


def choose_together(
    wanted: str | Kernel, q: Tensor, k: Tensor, v: Tensor, request: Request, group: ProcessGroup | None
) -> Choice:
    """All ranks of `group` call this alike. With no group, this rank asks alone."""
    return Choice(*choose(wanted, q, k, v, request))


def warn_if_slow(choice: Choice, q: Tensor) -> None:
    if choice.passed_over and choice.kernel.name == "tiled" and q.device.type != "cpu":
        reasons = "; ".join(f"not {name}: {reason}" for name, reason in choice.passed_over.items())
        warnings.warn(f"Attention runs on the slow kernel 'tiled' ({reasons}).", SeqparWarning, stacklevel=2)
