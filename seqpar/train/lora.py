"""LoRA through PEFT: which weights get an adapter, and which are trained whole."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from seqpar.errors import SeqparError
from seqpar.memory.tiles import gather_as_one
from seqpar.models.transformers.anatomy import Anatomy
from seqpar.models.transformers.indexed import is_indexer
from seqpar.train.config import Lora
from seqpar.train.experts import MadeWeights, experts_in


def add_lora(
    model: Any, lora: Lora, dtype: torch.dtype, *, reaches_experts: bool = True, towers: Sequence[nn.Module] = ()
) -> None:
    """Adapt the text's blocks, and the linear layers in `towers`."""
    from peft import LoraConfig, inject_adapter_in_model

    saved = saved_modules(model, lora)
    whole = {inner for module in saved.values() for inner in module.modules()}
    blocks = set(nn.ModuleList([Anatomy(model).stack, *towers]).modules()) - _beyond_adapters(model) - whole
    linear = {name: m for name, m in model.named_modules() if m in blocks and type(m) in (nn.Linear, Conv1D)}
    stacks = [
        f"{path}.{name}"
        for path, module in experts_in(model).items()
        for name, p in module.named_parameters(recurse=False)
        if reaches_experts and module in blocks and p.ndim == 3
    ]
    chosen, of_experts = _targets(list(linear), stacks, lora.targets)
    settings = LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,  # type: ignore[arg-type]
        target_modules="|".join(map(re.escape, chosen)) or [],
        target_parameters=of_experts or None,
        fan_in_fan_out=any(isinstance(linear[name], Conv1D) for name in chosen),
        task_type="CAUSAL_LM",
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Unsupported layer type .*Experts")  # it adapts them all the same
        inject_adapter_in_model(settings, model, low_cpu_mem_usage=True)
    stacked = set(experts_in(model).values())
    for layer in [module for module in model.modules() if hasattr(module, "lora_A")]:
        if not hasattr(layer, "parameter_name"):  # PEFT refuses dropout in a config that also has experts
            layer.lora_dropout["default"] = nn.Dropout(lora.dropout) if lora.dropout else nn.Identity()
        elif layer.get_base_layer() in stacked:
            # PEFT's own forward would keep a copy of all experts for backward, and cannot add to a part of them.
            layer.set_adapter([])
            nn.ModuleList([layer.lora_A, layer.lora_B]).requires_grad_()
            MadeWeights.of(layer.get_base_layer(), dtype).adapters[layer.parameter_name] = layer
            gather_as_one(layer)
    for module in saved.values():
        module.requires_grad_()


def saved_modules(model: nn.Module, lora: Lora) -> dict[str, nn.Module]:
    """Return the modules that are trained whole: those named, and those that share a weight with them."""
    owners = {name: m for name, m in model.named_modules() if name and next(m.parameters(), None) is not None}
    for wanted in lora.modules_to_save:
        if not any(f".{name}".endswith(f".{wanted}") for name in owners):
            known = ", ".join(sorted({leaf for name in owners if not (leaf := name.rpartition(".")[2]).isdigit()}))
            raise SeqparError(
                f"model.lora.modules_to_save names {wanted}, no module with weights. Use some of {known}."
            )
    ends = tuple(f".{wanted}" for wanted in lora.modules_to_save)
    found = {name: m for name, m in owners.items() if f".{name}".endswith(ends)}
    trained = {p for module in found.values() for p in module.parameters()}
    found |= {name: m for name, m in owners.items() if not trained.isdisjoint(m.parameters(recurse=False))}
    return {name: m for name, m in found.items() if not any(name.startswith(f"{outer}.") for outer in found)}


def describe_lora(model: nn.Module) -> str:
    adapted = (
        f"{'experts' if hasattr(m, 'num_experts') and m.num_experts > 1 else name.rpartition('.')[2]}"
        for name, m in model.named_modules()
        if hasattr(m, "lora_A")
    )
    count = sum(p.numel() for p in model.parameters() if p.requires_grad)
    return f"LoRA adapts {', '.join(dict.fromkeys(adapted))}, and trains {count:,} weights"


def _targets(linear: list[str], stacks: list[str], targets: list[str]) -> tuple[list[str], list[str]]:
    def names_of(stack: str) -> list[str]:
        return [stack, stack.rpartition(".")[0], *(stack.replace("gate_up", part) for part in ("gate", "up"))]

    if stacks and not any(name.endswith(".w1") for name in linear):  # Mixtral's files have these names
        targets = [{"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}.get(target, target) for target in targets]
    # The experts hold these two as one tensor, and PEFT refuses to load an adapter for only one of them.
    if any(stack.endswith("gate_up_proj") for stack in stacks) and {"gate_proj", "up_proj"} & set(targets):
        targets = [*targets, "gate_proj", "up_proj"]
    for target in targets:
        if not any(name.endswith(f".{target}") for name in (*linear, *(x for s in stacks for x in names_of(s)))):
            known = sorted(
                {name.rpartition(".")[2] for name in (*linear, *stacks)} | ({"experts"} if stacks else set())
            )
            raise SeqparError(
                f"model.lora.targets names {target}, no linear layer of the blocks that LoRA can train. Use some of "
                f"{', '.join(known)}; model.lora.modules_to_save trains other modules whole."
            )
    ends = tuple(f".{target}" for target in targets) or ""
    return [x for x in linear if x.endswith(ends)], [x for x in stacks if any(y.endswith(ends) for y in names_of(x))]


def _beyond_adapters(model: Any) -> set[nn.Module]:
    """An indexer gets no gradient, and a state-space mixer reads some of its layers' weights without calling them."""
    has_mixers = any(hasattr(module, "A_log") for module in model.modules())
    return read_not_called(model, with_out_proj=has_mixers and _peft_refuses(model.config, "out_proj"))


def _peft_refuses(architecture: Any, name: str) -> bool:
    from peft import LoraConfig, inject_adapter_in_model

    probe: Any = nn.ModuleDict({name: nn.Linear(1, 1, device="meta")})
    probe.config = architecture
    try:
        inject_adapter_in_model(LoraConfig(target_modules=[name]), probe, low_cpu_mem_usage=True)
    except ValueError:
        return True
    return False


def read_not_called(model: Any, *, with_out_proj: bool = True) -> set[nn.Module]:
    """Return the layers whose weights another module may read, which must so stay as the model's code expects."""
    children = (child for module in model.modules() if hasattr(module, "A_log") for child in module.named_children())
    names = ["dt_proj", *["out_proj"] * with_out_proj]
    found = {inner for name, child in children if name in names for inner in child.modules()}
    return found | {inner for module in model.modules() if is_indexer(module) for inner in module.modules()}
