"""Pixels of which each rank has loaded its own, as an argument of a parallelized model."""

from typing import Any

from torch import Tensor

from seqpar.models.placement import Placement
from seqpar.partition.spread import Spread


class HeldRows:
    """`spread` says which rows of the whole tensor each rank has. This is no dataclass, since FSDP2 rebuilds those."""

    def __init__(self, local: Tensor, spread: Spread) -> None:
        self.local, self.spread = local, spread

    def to(self, device: Any) -> "HeldRows":
        return HeldRows(self.local.to(device, non_blocking=True), self.spread)

    def as_split(self, runner: Any) -> Tensor:
        return runner.split(self.local, Placement(0, spread=self.spread))
