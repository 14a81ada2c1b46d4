"""Python objects that pass through a compiled graph as small tensors, so that a new object needs no new graph."""

import itertools
import secrets
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from seqpar.errors import SeqparError


class _Box:
    def __init__(self, value: object) -> None:
        self.value = value


# The random start keeps a number from another process, such as one in a saved program, from meaning anything here.
_numbers = itertools.count(secrets.randbits(62))
_boxes: WeakValueDictionary[int, _Box] = WeakValueDictionary()


def handle_for(value: object) -> Tensor:
    """A host tensor that stands for `value`, and keeps it alive for as long as any view of the tensor lives."""
    number = next(_numbers)
    with torch.inference_mode(False):
        handle = torch.tensor([number], device="cpu")
    _boxes[number] = vars(handle.untyped_storage())["seqpar_box"] = _Box(value)
    return handle


def give_handle(owner: Any) -> None:
    """Set `_handle` on an immutable object. It stands for a twin, since one that held the owner would never die."""
    twin = object.__new__(type(owner))
    # A dict is a cache, which may come to hold the owner.
    vars(twin).update({name: {} if type(x) is dict else x for name, x in vars(owner).items() if name != "_handle"})
    vars(owner)["_handle"] = handle_for(twin)


def behind(handle: Tensor) -> Any:
    box = _boxes.get(int(handle)) if handle.dtype == torch.int64 else None
    if box is None:
        raise SeqparError(
            "A compiled graph refers to a layout, mesh or saved attention that this process no longer has. Export a "
            "program in the process that runs it, and leave one-element tensors alone in saved-tensor hooks."
        )
    return box.value
