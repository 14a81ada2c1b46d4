"""What is done to a model before an engine takes it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from seqpar.errors import SeqparError
from seqpar.memory.settings import Auto, Settings, settings_for
from seqpar.mesh import Mesh
from seqpar.models.parallelize import compile_blocks, parallelize
from seqpar.models.transformers.anatomy import Anatomy
from seqpar.train.config import Config
from seqpar.train.experts import MadeWeights, experts_in
from seqpar.train.frozen import Form, hold_as, require_bitsandbytes, widen_output
from seqpar.train.lora import add_lora, read_not_called
from seqpar.train.rope import scale_each_pass_alone
from seqpar.train.towers import trained_parts

#: From a weight's name in the bare model: its dtype in the files, and the kind in which they have it quantized.
Stored = Callable[[str], tuple[torch.dtype, str | None]]


def split_model(model: Any, config: Config, mesh: Mesh) -> Any:
    """Split the sequence, and save memory. The model is changed in place and may have no weights yet."""
    scale_each_pass_alone(model)
    parallelize(model, memory_settings(config), route=config.parallel.route, mesh=mesh)
    return (compile_blocks(model) if config.train.compile else model).train()


def narrow_frozen_weights(model: Any, config: Config, stored: Stored) -> None:
    """Hold the frozen weights of linear layers, embeddings and experts as their files do, or quantized."""
    if config.model.quantize is not None:
        require_bitsandbytes("model.quantize")
    used_in, stacked = getattr(torch, config.train.dtype), set(experts_in(model).values())
    blocks, untouched = set(Anatomy(model).stack.modules()), read_not_called(model)
    owners: dict[nn.Parameter, list[tuple[nn.Module, str]]] = {}
    names: dict[nn.Parameter, str] = {}
    for path, p in model.named_parameters(remove_duplicate=False):
        if not p.requires_grad and p.ndim > 1:
            owner, _, leaf = path.rpartition(".")
            owners.setdefault(p, []).append((model.get_submodule(owner), leaf))
            names.setdefault(p, path.replace(".base_layer", ""))

    def can_narrow(module: nn.Module, p: nn.Parameter) -> bool:
        if isinstance(module, nn.Embedding):  # a subclass may compute in its weight's dtype
            return type(module) is nn.Embedding or used_in != torch.float32
        return module not in untouched and (type(module) is nn.Linear or (module in stacked and p.ndim == 3))

    for p, holders in owners.items():
        modules = [module for module, _ in holders]
        if not all(can_narrow(module, p) for module in modules):
            continue
        dtype, quantized = stored(names[p])
        if not any(isinstance(module, nn.Embedding) or module not in blocks for module in modules):
            quantized = config.model.quantize or quantized
        if quantized is not None or dtype.itemsize == 1:
            dtype = used_in
        if quantized is not None or dtype.itemsize == 2:
            hold_as(holders, Form(p.shape, dtype, used_in, quantized))
            for module in modules:
                if module in stacked and (quantized is not None or dtype != used_in):
                    MadeWeights.of(module, used_in)
                elif isinstance(module, nn.Embedding):
                    widen_output(module, used_in)


def use_liger(model: Any, device: torch.device) -> None:
    """Take its norms and MLPs. Its rotary kernel cannot be verified, and the loss is tiled already."""
    if find_spec("liger_kernel") is None:
        raise SeqparError("train.liger=true, but Liger is not installed. Run `pip install liger-kernel`.")
    if device.type == "cpu":
        raise SeqparError("train.liger=true, but Liger's kernels need a GPU. Set it to false.")
    from liger_kernel.transformers import monkey_patch

    if model.config.model_type not in monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN:
        raise SeqparError(f"train.liger=true, but Liger has no kernels for {model.config.model_type}. Set it to false.")
    monkey_patch._apply_liger_kernel_to_instance(
        model, rope=False, cross_entropy=False, fused_linear_cross_entropy=False
    )


def memory_settings(config: Config) -> Settings:
    memory = config.memory
    settings = settings_for(memory.save, memory.limit)
    given = memory.model_dump(exclude={"save", "limit"}, exclude_none=True)
    keeps_more = given.get("checkpoint", settings.checkpoint) in ("off", "keep_attention", "keep_output")
    if config.train.gradient_checkpointing and keeps_more:
        given["checkpoint"] = "layers"
    return replace(replace(settings, given=tuple(given)) if isinstance(settings, Auto) else settings, **given)


def idle_modules(model: Any) -> list[str]:
    """The towers and projectors of a model for several kinds of input. Weight decay alone would change them."""
    stack, head = Anatomy(model).stack, model.get_output_embeddings()
    path = next(name for name, module in model.named_modules() if module is stack).split(".")
    idle: list[str] = []
    for depth in range(len(path)):
        parent = model.get_submodule(".".join(path[:depth]))
        beside = {name: m for name, m in parent.named_children() if name != path[depth] and head not in m.modules()}
        is_composite = isinstance(parent, PreTrainedModel) and parent.config.get_text_config() is not parent.config
        if is_composite and any(isinstance(module, PreTrainedModel) for module in beside.values()):
            trained = (name for name, m in beside.items() if any(p.requires_grad for p in m.parameters()))
            idle += [".".join([*path[:depth], name]) for name in trained]
    return idle


def choose_weights(
    model: Any, config: Config, idle: Sequence[str] | None, *, with_images: bool, reaches_experts: bool = True
) -> list[str]:
    """Add the adapters, and freeze what does not learn. Returns the `idle_modules`, unless those are given."""
    settings = config.model
    towers = trained_parts(model, settings.tower)
    if settings.lora is not None:
        dtype = getattr(torch, config.train.dtype)
        add_lora(model, settings.lora, dtype, reaches_experts=reaches_experts, towers=towers)
        if with_images:
            return []
    idle = idle_modules(model) if idle is None else list(idle)
    freeze(model, idle)
    if settings.lora is None:
        nn.ModuleList(towers).requires_grad_()
    return idle


def freeze(model: Any, names: Sequence[str]) -> None:
    """But for weights that the rest of the model shares."""
    inside = tuple(f"{name}." for name in names)
    shared = {id(p) for name, p in model.named_parameters(remove_duplicate=False) if not name.startswith(inside)}
    for p in model.parameters():
        if id(p) not in shared:
            p.requires_grad_(False)
