"""What the loop asks of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from seqpar.mesh import Mesh
from seqpar.train.config import Config, Train
from seqpar.train.weights import Part, Slot


class Engine(ABC):
    """All ranks make the same calls, in the same order."""

    #: Engines with the same format read each other's checkpoints.
    format: str

    def __init__(self, config: Config, mesh: Mesh) -> None:
        self.config, self.mesh = config, mesh

    @abstractmethod
    def start(self, model: nn.Module, weights: Iterable[Part]) -> None:
        """Take a model on the meta device, fill in this rank's share of `weights`, and make the optimizer."""

    @abstractmethod
    def accumulate(self, batch: dict[str, Tensor], scale: float, *, last: bool) -> Tensor:
        """Add the gradients of `scale` times the batch's loss, and return that loss. `last`: of this step."""

    @abstractmethod
    def update(self, lr: float) -> float:
        """Clip, step and clear. Returns the norm before clipping; one that is not finite changes no weight."""

    @abstractmethod
    def infer(self, batch: dict[str, Any]) -> Any:
        """The model's output. The caller turns gradients off."""

    @abstractmethod
    def whole(self, tensor: Tensor) -> Tensor:
        """All of one parameter or buffer, in its master precision."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write what training changes. A failure is a SeqparError on all ranks."""

    @abstractmethod
    def load(self, folder: Path, step: int) -> None:
        """Undo `save`, which came after `step` updates."""

    def close(self) -> None:  # noqa: B027
        """Undo what the engine did to the process."""


def assign(slot: Slot, value: Tensor, device: torch.device) -> None:
    """Give a meta tensor its whole value. A parameter stays the same object, so that ties hold."""
    old, value = slot.get(), value.to(device, copy=True, memory_format=torch.contiguous_format)
    if isinstance(old, nn.Parameter):
        torch.utils.swap_tensors(old, nn.Parameter(value, old.requires_grad))
    else:
        setattr(slot.module, slot.name, value)


def make_optimizer(model: nn.Module, train: Train) -> torch.optim.AdamW:
    groups: dict[bool, list[nn.Parameter]] = {}
    for p in model.parameters():
        if p.requires_grad:
            groups.setdefault(len(getattr(p, "ds_shape", p.shape)) > 1, []).append(p)
    return torch.optim.AdamW(
        [{"params": params, "weight_decay": train.weight_decay * matrix} for matrix, params in groups.items()],
        lr=train.lr,
        betas=train.betas,
        eps=train.eps,
        fused=True,
    )
