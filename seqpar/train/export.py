"""Writing `final`, a file at a time, so that no rank has to hold the whole model."""

import copy
import json
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor
from transformers.dynamic_module_utils import custom_object_save

from seqpar.train import files
from seqpar.train.engines import Engine
from seqpar.train.ranks import on_first
from seqpar.train.weights import Weights

FILE_BYTES = 2**30


def export(final: Path, engine: Engine, weights: Weights, tokenizer: Any) -> None:
    """All ranks call this. Adapters are merged into the weights, and also kept on their own in `adapter`."""
    folder, model = files.partial_of(final), weights.model
    held: dict[str, Tensor] = {}
    groups: list[list[str]] = []
    adapter: dict[str, Tensor] = {}

    def write(work: Any, *args: Any) -> None:
        def guarded() -> None:
            try:
                with files.writing(final):
                    work(*args)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise

        on_first("saving the model", guarded)

    def flush() -> None:
        groups.append(list(held))
        write(partial(save_file, metadata={"format": "pt"}), held, folder / str(len(groups)))
        held.clear()

    write(files.start_folder, final)
    size = total = 0
    for name, value in _tensors(engine, weights, adapter):
        if size and size + value.nbytes > FILE_BYTES:
            flush()
            size = 0
        size, total = size + value.nbytes, total + value.nbytes
        if dist.get_rank() == 0:
            held[name] = value.to("cpu", copy=True, memory_format=torch.contiguous_format)
    flush()
    write(_name_files, folder, groups, total)
    write(_describe, folder, weights, tokenizer)
    if adapter:
        write(_save_adapter, folder / "adapter", model, adapter, weights.config.model.name)
    write(files.commit, final)


def _tensors(engine: Engine, weights: Weights, adapter: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    adapted = {m.base_layer: m for m in weights.model.modules() if hasattr(m, "lora_A")}
    # On some mixtures of experts, PEFT also adapts the tensors that hold all experts' weights.
    fused = {
        (m.get_base_layer(), m.parameter_name): (path, m)
        for path, m in weights.model.named_modules()
        if hasattr(m, "lora_A") and hasattr(m, "parameter_name")
    }
    for name in weights.persistent:
        slot = weights.slots[name]
        value, layer = engine.whole(slot.get()), adapted.get(slot.module)
        if (slot.module, slot.name) in fused:
            path, layer = fused[slot.module, slot.name]
            sides = {side: engine.whole(getattr(layer, side)["default"].weight) for side in ("lora_A", "lora_B")}
            adapter |= {f"base_model.model.{path}.{side}.weight": x.cpu().clone() for side, x in sides.items()}
            whole = copy.copy(layer)
            vars(whole).update({side: {"default": SimpleNamespace(weight=x)} for side, x in sides.items()})
            vars(whole)["get_param"] = lambda value=value: value
            value = value + whole.get_delta_weight("default")
        elif layer is not None and slot.name == "weight":
            a, b = (engine.whole(side["default"].weight) for side in (layer.lora_A, layer.lora_B))
            prefix = f"base_model.model.{name.removesuffix('.weight')}"
            adapter |= {f"{prefix}.lora_A.weight": a.cpu().clone(), f"{prefix}.lora_B.weight": b.cpu().clone()}
            change = b @ a * layer.scaling["default"]
            value = value + (change.T if layer.fan_in_fan_out else change)
        yield name, value


def _name_files(folder: Path, groups: list[list[str]], total: int) -> None:
    if len(groups) == 1:
        (folder / "1").rename(folder / "model.safetensors")
        return
    places: dict[str, str] = {}
    for number, names in enumerate(groups, 1):
        file = (folder / str(number)).rename(folder / f"model-{number:05}-of-{len(groups):05}.safetensors")
        places |= dict.fromkeys(names, file.name)
    index = {"metadata": {"total_size": total}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _describe(folder: Path, weights: Weights, tokenizer: Any) -> None:
    architecture = copy.deepcopy(weights.architecture)
    architecture.architectures = [weights.kind.__name__]
    if not weights.kind.__module__.startswith("transformers."):
        custom_object_save(weights.kind, folder)
    architecture.save_pretrained(folder)
    # Not save_pretrained, which refuses settings that many published models have, and would do so after the last step.
    weights.model.generation_config.to_json_file(folder / "generation_config.json")
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:  # the tokenizers library raises a bare Exception on a full disk
        raise OSError(error) from None


def _save_adapter(folder: Path, model: Any, tensors: dict[str, Tensor], base: str) -> None:
    settings = copy.deepcopy(model.peft_config["default"])
    settings.base_model_name_or_path, settings.inference_mode = base, True
    settings.save_pretrained(str(folder))
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
