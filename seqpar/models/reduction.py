"""One order of gradients on all ranks, for ZeRO-1 and ZeRO-2.

They fill their buckets in the order in which backward makes gradients, and sum the buckets by position. A block may run
in tiles, packed or compiled on one rank and not on another, which changes that order within the block.
"""

from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor, nn

from seqpar._compat.deepspeed import around_reduction, zero_optimizer_of


def reduce_in_one_order(model: nn.Module, blocks: Collection[nn.Module]) -> None:
    """Have the ZeRO optimizer that has taken the model, if any, get each block's gradients together and sorted."""
    first = next((p for p in model.parameters() if p.requires_grad), None)
    if first is None or (optimizer := zero_optimizer_of(first)) is None:
        return
    if (queue := vars(optimizer).get("_seqpar_queue")) is None:
        queue = optimizer._seqpar_queue = _Queue()
        around_reduction(optimizer, queue.add, queue.flush)
    if first not in queue.places:
        owners = {p: block for block in reversed([*blocks] or [model]) for p in block.parameters()}
        queue.places |= {p: (len(queue.places) + n, owners.get(p)) for n, p in enumerate(model.parameters())}


class _Queue:
    def __init__(self) -> None:
        self.places: dict[Tensor, tuple[int, nn.Module | None]] = {}  # a weight's number, and its block
        self._held: dict[int, Callable[[], Any]] = {}
        self._block: nn.Module | None = None

    def add(self, weight: Tensor, reduce: Callable[[], Any]) -> None:
        if weight not in self.places:
            reduce()
            return
        number, block = self.places[weight]
        if block is not None and block is not self._block:
            self.flush()
            self._block = block
        self._held[number] = reduce

    def flush(self) -> None:
        held, self._held, self._block = self._held, {}, None
        for number in sorted(held, reverse=True):
            held[number]()
