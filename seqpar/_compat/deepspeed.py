"""The private names of DeepSpeed that seqpar uses. Tested with DeepSpeed 0.20.3; nothing here imports it."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

# ZeRO-3 counts a module's calls in these attributes of it.
BOOKKEEPING = {"ds_grads_remaining", "applied_pre_backward_ref_cnt"}


def partitioned_shape(parameter: Tensor) -> torch.Size | None:
    """The real shape of a parameter that ZeRO-3 has taken, and leaves empty between uses."""
    return getattr(parameter, "ds_shape", None)


def is_partitioned(module: nn.Module) -> bool:
    """Whether ZeRO-3 has put its hooks on the module."""
    return "ds_id" in vars(module)


def mark_as_leaf(module: nn.Module) -> None:
    """What deepspeed.utils.set_z3_leaf_module does, for a module whose inputs may be frozen or passed by name."""
    if not vars(module).get("_z3_leaf"):
        vars(module).update(_z3_leaf=True, register_full_backward_hook=partial(_hook_after_backward, module))


def _hook_after_backward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """ZeRO-3 reduces a leaf's gradients in such a hook, which comes too early if no positional input needs one."""
    if is_partitioned(module):
        module.register_forward_pre_hook(_with_a_gradient, prepend=True, with_kwargs=True)
    return type(module).register_full_backward_hook(module, *args, **kwargs)


def _with_a_gradient(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    if not args and (first := [*inspect.signature(type(module).forward).parameters][1]) in kwargs:
        args, kwargs = (kwargs[first],), {name: x for name, x in kwargs.items() if name != first}
    if args and isinstance(x := args[0], Tensor) and x.is_floating_point() and torch.is_grad_enabled():
        args = x if x.requires_grad else x.detach().requires_grad_(), *args[1:]
    return args, kwargs


def around_recovery_script(engine: Any, through: Callable[..., Any]) -> None:
    """Saving a checkpoint also copies a script, on one rank: that becomes `through(copy, ...)`."""
    copy = engine._copy_recovery_script
    engine._copy_recovery_script = lambda *args: through(copy, *args)


def set_clipping(engine: Any, norm: float) -> None:
    """ZeRO's optimizer keeps its own copy of `gradient_clipping`, and takes it from a checkpoint."""
    engine.optimizer.clip_grad = norm


def is_reduced_by_zero(parameter: Tensor) -> bool:
    """Whether ZeRO-1 or ZeRO-2 has taken it. Those reduce gradients in the order in which backward makes them."""
    return hasattr(parameter, "param_idx_in_group")


def zero_optimizer_of(parameter: Tensor) -> Any:
    """The optimizer of ZeRO-1 or ZeRO-2 whose hook reduces its gradient, or None."""
    hooks = (parameter._post_accumulate_grad_hooks or {}).values() if is_reduced_by_zero(parameter) else ()
    own = [hook for hook in hooks if getattr(hook, "__name__", None) == "grad_handling_hook"]
    return own[-1].__closure__[own[-1].__code__.co_freevars.index("self")].cell_contents if own else None


def around_reduction(optimizer: Any, add: Callable[..., None], flush: Callable[[], None]) -> None:
    """A gradient goes to `add(weight, reduce)` in place of a bucket, and `flush` runs before the last bucket."""
    reduce, end = (
        optimizer.reduce_independent_p_g_buckets_and_remove_grads,
        optimizer.independent_gradient_partition_epilogue,
    )

    def flush_and_end() -> None:
        flush()
        end()

    optimizer.reduce_independent_p_g_buckets_and_remove_grads = lambda p, group: add(p, partial(reduce, p, group))
    optimizer.independent_gradient_partition_epilogue = flush_and_end
