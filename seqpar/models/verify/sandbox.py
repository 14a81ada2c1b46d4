"""Running a model's code out of sight of its engine, and leaving the model as it was."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from seqpar._compat import torch as private
from seqpar._compat.deepspeed import partitioned_shape
from seqpar._compat.tracing import (
    all_eager,
    autograd_restored,
    fsdp_dtype,
    reentrant_checkpoints_through,
    tensor_tables,
)
from seqpar._compat.transformers import belongs_to_an_engine, forward_under_engines
from seqpar._runtime.changes import Changes
from seqpar._runtime.randomness import host_states, restore_host_states
from seqpar.models.origins import is_users
from seqpar.models.shapes import ShapeOnly, Spec
from seqpar.models.verify.state import State


@contextmanager
def sandbox(
    module: nn.Module | None,
    state: State,
    written: list | None = None,
    weights: bool = False,
    hides_hooks: bool = False,
) -> Iterator[None]:
    """Run a block that no engine, mode or checkpoint sees, and undo its side effects.

    `weights` hides the module's weights too, and `hides_hooks` the hooks of the user's.
    """

    def is_hidden(hook: Any) -> bool:
        return belongs_to_an_engine(hook) or (hides_hooks and is_users(hook))

    with ExitStack() as stack:
        changes = stack.enter_context(Changes())
        for each in () if module is None else module.modules():
            _cast_as_gathered(each, changes)
            _set_aside(each, changes, weights, is_hidden)
        for table in private.global_hook_tables():
            for number in [number for number, hook in table.items() if is_hidden(hook)]:
                changes.remove(table, number)
        saved = state.saved()
        stack.callback(lambda: (written if written is not None else []).extend(saved.restore()))
        stack.callback(restore_host_states, host_states())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        grad = torch.is_grad_enabled()
        for context in (
            private.no_modes(),
            autograd_restored(),
            torch.inference_mode(False),
            saved_tensors_hooks(Tensor.detach, lambda x: x),
            reentrant_checkpoints_through(lambda function, *args: function(*args)),
            warnings.catch_warnings(action="ignore"),
        ):
            stack.enter_context(context)
        stack.enter_context(torch.set_grad_enabled(grad))
        stack.enter_context(all_eager())
        yield


def _cast_as_gathered(module: nn.Module, changes: Changes) -> None:
    """FSDP2 casts weights in a hook that a trace does not run, and their dtype decides how much a layer keeps."""
    if (dtype := fsdp_dtype(module)) is None:
        return
    for table in (tensor_tables(each)[0] for each in module.modules()):
        for name, x in [(name, x) for name, x in table.items() if x is not None and x.is_floating_point()]:
            changes.set(table, name, ShapeOnly(Spec.of(x)._replace(dtype=dtype), x.requires_grad))


def _set_aside(module: nn.Module, changes: Changes, weights: bool, is_hidden: Callable[[Any], bool]) -> None:
    for name, table in zip(private.HOOK_TABLES, private.hook_tables(module), strict=True):
        if any(map(is_hidden, table.values())):
            changes.set(module, name, {n: hook for n, hook in table.items() if not is_hidden(hook)})
    while inner := forward_under_engines(module):
        changes.set(module, "forward", inner)
    if vars(module).get("gradient_checkpointing"):
        changes.set(module, "gradient_checkpointing", False)
    for table in tensor_tables(module):
        for name, x in [(name, x) for name, x in dict.items(table) if isinstance(x, Tensor)]:
            if (shape := partitioned_shape(x)) is not None:
                changes.set(table, name, ShapeOnly(Spec.of(x).resized(shape), x.requires_grad))
            elif type(x) is Tensor or weights:
                changes.set(table, name, ShapeOnly(Spec.of(x), x.requires_grad))
