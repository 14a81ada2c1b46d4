"""The private names of transformers and accelerate that seqpar uses. Tested with transformers 5.17 and 5.27."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torch
from torch import nn

# Where a config keeps the name of its attention function. The public setter would also switch sub-models.
ATTENTION_NAME = "_attn_implementation_internal"
# Where a module keeps the function that checkpoints its layers. diffusers uses the same name.
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"
# Their hooks and wrappers shard weights, move tensors or collect outputs, and compute nothing.
_ENGINES = (
    "accelerate.",
    "deepspeed.",
    "seqpar._compat.deepspeed",
    "seqpar.tools.",
    "torch.distributed.",
    "torch.utils.",
    "transformers.distributed.",
    "transformers.integrations.tensor_parallel",
    "transformers.utils.output_capturing",
)


def attention_name(config: Any) -> str:
    return config._attn_implementation or "eager"


def has_fused_attention(model: type) -> bool:
    """Whether the class declares that the arguments of its attention call say all that a kernel needs."""
    return any(getattr(model, f"_supports_{kind}", False) for kind in ("sdpa", "flash_attn", "flex_attn"))


def checkpoint_in_forward(layer: nn.Module) -> Callable[..., Any] | None:
    """The checkpoint that the layer's forward would now take. In transformers 5.17, its `__call__` takes it."""
    is_on = vars(layer).get("gradient_checkpointing") and layer.training and torch.is_grad_enabled()
    is_in_forward = type(layer).forward.__code__.co_name == "forward_with_checkpointing"
    return vars(layer)[CHECKPOINT_FUNCTION] if is_on and is_in_forward else None


def recordable_outputs(model: nn.Module) -> set[str]:
    return set(getattr(model, "_can_record_outputs", None) or ())


def is_output_recorder(hook: Any) -> bool:
    return getattr(hook, "__name__", "") == "output_capturing_hook"


def collected_outputs() -> dict[str, list] | None:
    """Return the lists to which the running model's hooks add what the caller asked for, such as router logits."""
    from transformers.utils.output_capturing import _active_collector

    return _active_collector.get()


@contextmanager
def collecting(name: str) -> Iterator[list]:
    """Make the hooks add the outputs of this name to the list that is given, and no others to any."""
    from transformers.utils.output_capturing import _active_collector

    found: list = []
    token = _active_collector.set({name: found})
    try:
        yield found
    finally:
        _active_collector.reset(token)


def belongs_to_an_engine(hook: Any) -> bool:
    return (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith(_ENGINES)


def forward_under_engines(module: nn.Module) -> Callable[..., Any] | None:
    """What an engine's wrapper around `forward` calls; None if there is no such wrapper."""
    forward = vars(module).get("forward")
    if forward is None or not belongs_to_an_engine(forward):
        return None
    cells = (
        zip(forward.__code__.co_freevars, forward.__closure__ or (), strict=True)
        if isinstance(forward, FunctionType)
        else ()
    )
    inner = {name: cell.cell_contents for name, cell in cells}.get("original_forward")
    return inner or vars(module).get("_old_forward")


def loaded_mesh(model: nn.Module) -> Any:
    """The DeviceMesh that `from_pretrained` made for a `distributed_config`, or None."""
    return getattr(model, "_device_mesh", None)


def forget_preparation(model: nn.Module) -> None:
    """accelerate prepares a model once. One that it has prepared for evaluation would never be put in DDP."""
    vars(model).pop("_is_accelerate_prepared", None)


def keep_data_loader(accelerator: Any, loader: Any) -> None:
    """So that the accelerator saves and restores its state."""
    accelerator._dataloaders.append(loader)
