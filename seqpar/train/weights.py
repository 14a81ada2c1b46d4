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
from seqpar.train.frozen import Form, forms_of
from seqpar.train.loading import opening, processor_files
from seqpar.train.originals import Originals
from seqpar.train.ranks import together

_HOST = torch.device("cpu")


@dataclass(frozen=True)
class Slot:
    """Where a parameter or buffer lives. That stays the same when LoRA renames it or an engine replaces it."""

    module: nn.Module
    name: str

    def get(self) -> Tensor:
        return getattr(self.module, self.name)

    @property
    def form(self) -> Form | None:
        return forms_of(self.module).get(self.name)


Part = list[tuple[Slot, Tensor]]


class Weights:
    """Made from the bare skeleton, before LoRA or an engine changes it. All ranks iterate together."""

    def __init__(self, config: Config, architecture: Any, skeleton: Any, device: torch.device) -> None:
        self.config, self.model, self.kind, self.device = config, skeleton, type(skeleton), device
        self.architecture, self.whole_architecture = copy.deepcopy(skeleton.config), architecture
        self.originals = Originals(config.model, architecture, skeleton)
        self.processor_files = processor_files(config.model, architecture)
        self.processor: Any = None  # of a run with images, which saves it in place of those files
        self.count = sum(p.numel() for p in skeleton.parameters())
        #: If so, the machine may have no room for the model in 16 bits.
        self.is_quantized = config.model.quantize is not None or bool(self.originals.quantization)
        # Tied parameters appear once, under their first name.
        tensors = dict(skeleton.named_parameters()) | dict(skeleton.named_buffers(remove_duplicate=False))
        owners = {name: name.rpartition(".") for name in tensors}
        self.slots = {name: Slot(skeleton.get_submodule(path), leaf) for name, (path, _, leaf) in owners.items()}
        self.persistent = [name for name in skeleton.state_dict() if name in tensors]
        stack = Anatomy(skeleton).stack
        self.stack = next(name for name, module in skeleton.named_modules() if module is stack)
        # What lies outside the layers is read with every group of them, so a smaller group would save little.
        inside = sum(p.numel() for p in stack.parameters())
        size = min(max((self.count - inside) * len(stack) // max(inside, 1), 1), math.ceil(len(stack) / 4))
        size = min(size, math.ceil(len(stack) / 16)) if self.is_quantized and config.model.pretrained else size
        self.groups = [range(start, min(start + size, len(stack))) for start in range(0, len(stack), size)]
        self.checksum = self.frozen_checksum = 0  # of samples

    def stored(self, name: str) -> tuple[torch.dtype, str | None]:
        return self.originals.dtype_of(name), self.originals.quantized_as(name)

    def __iter__(self) -> Iterator[Part]:
        self.checksum, self.frozen_checksum, left = 0, 0, dict(self.slots)
        for group in self.groups:
            part = together("loading the weights", partial(self._read, group, left), self._facts)
            for place, slot in enumerate(slot for slot, _ in part):
                if slot.form is not None:
                    part[place] = slot, slot.form.narrowed(part[place][1], self.device)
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
            if self.is_quantized and settings.pretrained and group.start:  # the embeddings came with the first group
                model.set_input_embeddings(nn.Identity())
                model.set_output_embeddings(nn.Identity())
                for inner in model.modules():
                    getattr(inner, "all_tied_weights_keys", {}).clear()

        # transformers looks a class up by its name and module.
        pruned: Any = type(kind.__name__, (kind,), {"__init__": keep_group, "__module__": kind.__module__})
        architecture, quantization = copy.deepcopy(self.architecture), self.originals.quantization
        vars(architecture).pop("quantization_config", None)
        if quantization and settings.pretrained:
            is_bnb = quantization["quant_method"] == "bitsandbytes"
            architecture.quantization_config = quantization | ({} if is_bnb else {"dequantize": True})
        options = {"config": architecture, "dtype": torch.float32, "use_kernels": False}
        with opening("weights", "model.name", settings.name) as name, _quiet():
            if settings.pretrained:
                model, report = pruned.from_pretrained(
                    name, revision=settings.revision, output_loading_info=True, ignore_mismatched_sizes=True, **options
                )
                for key, stored, wanted in sorted(report["mismatched_keys"]):
                    raise SeqparError(
                        f"{key} is {list(stored)} in the files of {name}, but {list(wanted)} by its config"
                        + (", with model.config. Leave that value out." if settings.config else ". Mend config.json.")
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
        part = [(left.pop(name), _dequantized(value)) for name, value in values.items() if name in left]
        for module in model.modules():  # reference cycles would keep its weights until the next collection
            for leaf in dict(module.named_parameters(recurse=False)):
                setattr(module, leaf, None)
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


def _dequantized(value: Any) -> Tensor:
    if (state := getattr(value, "quant_state", None)) is not None:
        from bitsandbytes.functional import dequantize_4bit

        state.dtype = torch.float32
        return dequantize_4bit(value.data, state).cpu()
    if (scales := getattr(value, "SCB", None)) is not None:
        return torch.ops.bitsandbytes.int8_vectorwise_dequant(value.data, scales).cpu()
    value = value.detach().cpu()
    return value.float() if value.is_floating_point() else value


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
