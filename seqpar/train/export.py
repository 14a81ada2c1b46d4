"""Writing `final`, a file at a time, so that no rank has to hold the whole model."""

import copy
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.dynamic_module_utils import custom_object_save

from seqpar._compat.peft import factors_of
from seqpar.train import files
from seqpar.train.config import Model
from seqpar.train.engines import Engine
from seqpar.train.lora import saved_modules
from seqpar.train.originals import Originals
from seqpar.train.overrides import changes_outputs
from seqpar.train.ranks import on_first
from seqpar.train.rope import longest_sequence
from seqpar.train.weights import Weights

FILE_BYTES = 2**30
_LAYER = re.compile(r".*\.[0-9]+\.|")


def export(final: Path, engine: Engine, weights: Weights, tokenizer: Any) -> None:
    """All ranks call this. Adapters are merged into the weights, and also kept on their own in `adapter`."""
    folder, settings = files.partial_of(final), weights.config.model

    def write(work: Callable[..., object], *args: Any) -> None:
        def guarded() -> None:
            try:
                with files.writing(final):
                    work(*args)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise

        on_first("saving the model", guarded)

    def write_model(place: Path, tensors: Iterator[tuple[str, Tensor]], dtype: torch.dtype) -> None:
        # A quantized model may be all that the machine can hold.
        shards = _Shards(
            place, weights.originals, min(FILE_BYTES, weights.count // 4 if weights.is_quantized else FILE_BYTES)
        )
        for name, value in tensors:
            write(shards.add, name, value)
            del value
        write(shards.close)
        write(_describe, place, weights, tokenizer, dtype)

    write(files.start_folder, final)
    if settings.lora is None or settings.lora.merge:
        write_model(folder, _merged(engine, weights), torch.float32)
    if settings.lora is not None:
        base: tuple[str, str | None] = _findable(settings.name), settings.revision
        if needs_own_base(settings):
            held = ((name, _whole(engine, weights, name)) for name in weights.persistent)
            write_model(folder / "base", held, getattr(torch, weights.config.train.dtype))
            base = os.path.abspath(final / "base"), None
        write(_save_adapter, folder / "adapter", weights, _adapter(engine, weights), tokenizer, *base)
    write(files.commit, final)


def needs_own_base(settings: Model) -> bool:
    """Return whether `model.name`, loaded as it is, differs from the model to which the adapters were added."""
    is_changed = settings.rope_scaling is not None or changes_outputs(settings.config)
    return is_changed or settings.quantize is not None or not settings.pretrained


def _findable(name: str) -> str:
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.exists(path) else name


def _whole(engine: Engine, weights: Weights, name: str, dtype: torch.dtype | None = None) -> Tensor:
    slot = weights.slots[name]
    value, form = engine.whole(slot.get()), slot.form
    if form is not None and form.quantized is not None:
        value = form.widened(value)  # rounded as in training
    return value.to(dtype) if dtype is not None and value.is_floating_point() else value


def _factors(engine: Engine, layer: Any) -> tuple[Tensor, Tensor]:
    return engine.whole(layer.lora_A["default"].weight), engine.whole(layer.lora_B["default"].weight)


def _merged(engine: Engine, weights: Weights) -> Iterator[tuple[str, Tensor]]:
    layers = [module for module in weights.model.modules() if hasattr(module, "lora_A")]
    adapted = {(layer.get_base_layer(), getattr(layer, "parameter_name", "weight")): layer for layer in layers}

    def merged(name: str) -> Tensor:
        slot = weights.slots[name]
        value, layer = _whole(engine, weights, name, torch.float32), adapted.get((slot.module, slot.name))
        if layer is None:
            return value
        if hasattr(layer, "parameter_name"):
            left, right, scale = factors_of(layer, *_factors(engine, layer))
            return torch.baddbmm(value.view(-1, *value.shape[-2:]), left, right, alpha=scale).view_as(value)
        a, b = _factors(engine, layer)
        return torch.addmm(value, *((a.T, b.T) if layer.fan_in_fan_out else (b, a)), alpha=layer.scaling["default"])

    return ((name, merged(name)) for name in weights.persistent)


def _adapter(engine: Engine, weights: Weights) -> dict[str, Tensor]:
    model, lora, found = weights.model, weights.config.model.lora, dict[str, Tensor]()
    assert lora is not None
    for path, layer in model.named_modules():
        if hasattr(layer, "lora_A"):
            sides = zip(("lora_A", "lora_B"), _factors(engine, layer), strict=True)
            found |= {f"{path}.{side}.weight": x.to("cpu", copy=True) for side, x in sides}
    for path, module in saved_modules(model, lora).items():
        own = dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers())
        found |= {f"{path}.{name}": engine.whole(own[name]).to("cpu", copy=True) for name in module.state_dict()}
    return {f"base_model.model.{name}": value.contiguous() for name, value in found.items()}


class _Shards:
    """A model's files, with the keys and all other tensors of its base. For the first rank alone."""

    def __init__(self, folder: Path, originals: Originals, limit: int) -> None:
        self.folder, self.originals, self.limit = folder, originals, limit
        self.groups: list[list[str]] = []
        self.held: dict[str, Tensor] = {}
        self.size = self.total = 0
        self.to_revert: dict[str, Tensor] = {}  # of one layer: several may have been one tensor

    def add(self, name: str, value: Tensor) -> None:
        if any(_LAYER.match(name)[0] != _LAYER.match(other)[0] for other in self.to_revert):  # type: ignore[index]
            self._revert()
        if (keys := self.originals.keys_of(name)) is None:
            self.to_revert[name] = value.cpu()
        for key in keys or ():
            self._keep(key, value)

    def close(self) -> None:
        self._revert()
        for key, value in self.originals.unloaded_tensors():
            self._keep(key, value)
        self._flush()
        if len(self.groups) == 1:
            (self.folder / "1").rename(self.folder / "model.safetensors")
            return
        places: dict[str, str] = {}
        for number, keys in enumerate(self.groups, 1):
            name = f"model-{number:05}-of-{len(self.groups):05}.safetensors"
            (self.folder / str(number)).rename(self.folder / name)
            places |= dict.fromkeys(keys, name)
        index = {"metadata": {"total_size": self.total}, "weight_map": places}
        (self.folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))

    def _revert(self) -> None:
        tensors, self.to_revert = self.originals.reverted(self.to_revert), {}
        for key, value in tensors.items():
            self._keep(key, value)

    def _keep(self, key: str, value: Tensor) -> None:
        if self.size and self.size + value.nbytes > self.limit:
            self._flush()
        self.held[key] = value.to("cpu", copy=True, memory_format=torch.contiguous_format)
        self.size, self.total = self.size + value.nbytes, self.total + value.nbytes

    def _flush(self) -> None:
        self.folder.mkdir(exist_ok=True)
        self.groups.append(list(self.held))
        save_file(self.held, self.folder / str(len(self.groups)), metadata={"format": "pt"})
        self.held, self.size = {}, 0


def _describe(folder: Path, weights: Weights, tokenizer: Any, dtype: torch.dtype) -> None:
    # A class for the text alone may have been loaded from a model with towers, whose tensors are all there again.
    has_more = type(weights.whole_architecture) is not type(weights.architecture) and weights.originals.keeps_keys
    architecture = copy.deepcopy(weights.whole_architecture if has_more else weights.architecture)
    if not has_more:
        architecture.architectures = [weights.kind.__name__]
    for part in (architecture, *filter(None, (getattr(architecture, name, None) for name in architecture.sub_configs))):
        part.dtype = dtype
        vars(part).pop("quantization_config", None)
    if not weights.kind.__module__.startswith("transformers."):
        custom_object_save(weights.kind, folder)
    architecture.save_pretrained(folder)
    # Not save_pretrained, which refuses settings that many published models have, and would do so after the last step.
    weights.model.generation_config.to_json_file(folder / "generation_config.json")
    for name, content in weights.processor_files.items() if weights.processor is None else ():
        (folder / name).write_bytes(content)
    _save_tokenizer(folder, tokenizer, weights)


def _save_tokenizer(folder: Path, tokenizer: Any, weights: Weights) -> None:
    settings, longest = weights.config.model, weights.config.data.seq_len
    if settings.rope_scaling is not None or changes_outputs(settings.config):
        longest = longest_sequence(weights.architecture.get_text_config()) or longest
    tokenizer = copy.copy(tokenizer)
    tokenizer.model_max_length = max(tokenizer.model_max_length, longest)  # it truncates prompts to this
    try:
        tokenizer.save_pretrained(folder)
        if (processor := copy.copy(weights.processor)) is not None:
            processor.tokenizer = tokenizer
            processor.save_pretrained(folder)
    except Exception as error:  # the tokenizers library raises a bare Exception on a full disk
        raise OSError(error) from None


def _save_adapter(
    folder: Path, weights: Weights, tensors: dict[str, Tensor], tokenizer: Any, base: str, revision: str | None
) -> None:
    settings, lora = copy.deepcopy(weights.model.peft_config["default"]), weights.config.model.lora
    assert lora is not None
    settings.base_model_name_or_path, settings.revision, settings.inference_mode = base, revision, True
    settings.modules_to_save = list(saved_modules(weights.model, lora)) or None
    settings.lora_dropout = 0.0 if settings.target_parameters else lora.dropout
    settings.save_pretrained(str(folder))
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    _save_tokenizer(folder, tokenizer, weights)
