"""Trial runs that leave a model as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


def is_rotary(module: nn.Module) -> bool:
    return any(name.endswith("inv_freq") for name, _ in module.named_buffers(recurse=False))


@contextmanager
def untouched(root: nn.Module) -> Iterator[None]:
    """Undo what a forward pass leaves behind: running statistics, RoPE's cached length, the training flags."""
    attributes = {module: {name: x for name, x in vars(module).items() if name[0] != "_"} for module in root.modules()}
    buffers = [(module, name, x, x.clone()) for module in attributes for name, x in module.named_buffers(recurse=False)]
    try:
        yield
    finally:
        for module, saved in attributes.items():
            for name in [name for name in vars(module) if name[0] != "_" and name not in saved and is_rotary(module)]:
                delattr(module, name)
            vars(module).update(saved)
        for module, name, buffer, value in buffers:
            if getattr(module, name) is not buffer:
                setattr(module, name, buffer)
            if not torch.equal(buffer, value):
                buffer.data.copy_(value)
