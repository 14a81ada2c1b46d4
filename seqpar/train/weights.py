"""A model's starting weights, a few layers at a time, so that no rank has to hold them all.

transformers does the reading, with all its renaming and fusing of old checkpoints, into a model whose other layers
have been taken out.
"""

import copy
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import logging

from seqpar._runtime.randomness import seeded
from seqpar.errors import SeqparError
from seqpar.models.transformers.anatomy import Anatomy
from seqpar.train.config import Config
from seqpar.train.loading import opening
from seqpar.train.ranks import together

_HOST = torch.device("cpu")


@dataclass(frozen=True)
class Slot:
    """Where a parameter or buffer lives. That stays the same when LoRA renames it or an engine replaces it."""

    module: nn.Module
    name: str

    def get(self) -> Tensor:
        return getattr(self.module, self.name)


Part = list[tuple[Slot, Tensor]]


class Weights:
    """Made from the bare skeleton, before LoRA or an engine changes it. All ranks iterate together."""

    def __init__(self, config: Config, skeleton: Any) -> None:
        self.config, self.model, self.kind = config, skeleton, type(skeleton)
        self.architecture = copy.deepcopy(skeleton.config)
        # Tied parameters appear once, under their first name.
        tensors = dict(skeleton.named_parameters()) | dict(skeleton.named_buffers(remove_duplicate=False))
        owners = {name: name.rpartition(".") for name in tensors}
        self.slots = {name: Slot(skeleton.get_submodule(path), leaf) for name, (path, _, leaf) in owners.items()}
        self.persistent = [name for name in skeleton.state_dict() if name in tensors]
        stack = Anatomy(skeleton).stack
        self.stack = next(name for name, module in skeleton.named_modules() if module is stack)
        # What lies outside the layers is read with every group of them, so a smaller group would save little.
        inside = sum(p.numel() for p in stack.parameters())
        outside = sum(p.numel() for p in skeleton.parameters()) - inside
        size = min(max(outside * len(stack) // max(inside, 1), 1), math.ceil(len(stack) / 4))
        self.groups = [range(start, min(start + size, len(stack))) for start in range(0, len(stack), size)]
        self.checksum = self.frozen_checksum = 0  # of samples

    def __iter__(self) -> Iterator[Part]:
        self.checksum, self.frozen_checksum, left = 0, 0, dict(self.slots)
        for group in self.groups:
            part = together("loading the weights", partial(self._read, group, left), self._facts)
            yield part
            part.clear()
        if left:
            raise SeqparError(
                f"{self.config.model.name} gave no value for {next(iter(left))}, so it cannot be trained."
            )
        yield self._adapters()

    def _facts(self, part: Part) -> dict[str, int]:
        checksum = 0
        for slot, value in part:
            if isinstance(slot.get(), nn.Parameter):
                sample = value.flatten()[:: max(value.numel() // 1021, 1)].float().contiguous().numpy().tobytes()
                checksum, self.checksum = zlib.crc32(sample, checksum), zlib.crc32(sample, self.checksum)
                if not slot.get().requires_grad:
                    self.frozen_checksum = zlib.crc32(sample, self.frozen_checksum)
        # Random weights may differ in their last bits between processors.
        return {"a checksum of the weights": checksum} if self.config.model.pretrained else {}

    def _read(self, group: range, left: dict[str, Slot]) -> Part:
        settings, kind, stack_name = self.config.model, self.kind, self.stack

        def keep_group(model: Any, *args: Any, **kwargs: Any) -> None:
            kind.__init__(model, *args, **kwargs)
            stack = model.get_submodule(stack_name)
            for index in set(range(len(stack))) - set(group):
                stack[index] = nn.Identity()

        # transformers looks a class up by its name and module.
        pruned: Any = type(kind.__name__, (kind,), {"__init__": keep_group, "__module__": kind.__module__})
        options = {"config": self.architecture, "dtype": torch.float32, "use_kernels": False}
        with opening("weights", "model.name", settings.name) as name, _quiet():
            if settings.pretrained:
                model, report = pruned.from_pretrained(
                    name, revision=settings.revision, output_loading_info=True, **options
                )
                if report["missing_keys"]:
                    raise ValueError(f"the files have no {', '.join(sorted(report['missing_keys'])[:3])}")
                self.model.generation_config = model.generation_config
            else:
                with seeded(_HOST, self.config.train.seed, -1, group.start):
                    model = pruned.from_pretrained(None, state_dict={}, **options)
        _check_ties(self.model, model, settings.name)
        values = dict(model.named_parameters(remove_duplicate=False)) | dict(
            model.named_buffers(remove_duplicate=False)
        )
        part = [(left.pop(name), value.detach()) for name, value in values.items() if name in left]
        model.to_empty(device="meta")  # reference cycles would keep its weights until the next collection
        return part

    def _adapters(self) -> Part:
        """LoRA's usual start: A as a new linear layer's weight, and B zero."""
        part: Part = []
        for name, module in self.model.named_modules():
            if name.endswith(("lora_A.default", "lora_B.default")):
                value = torch.zeros(module.out_features, module.in_features)
                if name.endswith("lora_A.default"):
                    with seeded(_HOST, self.config.train.seed, -2, len(part)):
                        value.uniform_(-(module.in_features**-0.5), module.in_features**-0.5)
                part.append((Slot(module, "weight"), value))
        return part


def _check_ties(skeleton: Any, loaded: Any, name: str) -> None:
    """transformers unties two weights whose stored values differ, whatever the config says."""
    tied = getattr(skeleton, "all_tied_weights_keys", {})
    values = dict(loaded.named_parameters(remove_duplicate=False))
    for first, second in tied.items():
        if first in values and second in values and not torch.equal(values[first], values[second]):
            raise SeqparError(
                f"The config of {name} ties {first} to {second}, but its files hold two different values. Set "
                "tie_word_embeddings to false in its config.json."
            )


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers would report the layers that were taken out as unexpected."""
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)
