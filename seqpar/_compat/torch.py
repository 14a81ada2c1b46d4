"""The private torch names that seqpar uses, so that an upgrade of torch has this file and tracing.py to check."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.autograd.graph import Node
from torch.distributed import ProcessGroup
from torch.distributed.distributed_c10d import (
    _abort_process_group,
    _new_process_group_helper,
    _resolve_process_group,
    _world,
)
from torch.overrides import _get_current_function_mode_stack, _pop_mode_temporarily
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["FakeTensor", "TorchDispatchMode", "pytree"]

F = TypeVar("F", bound=Callable[..., Any])

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
has_storage: Any = torch._C._has_storage
no_torch_function: Callable[[], AbstractContextManager] = torch._C.DisableTorchFunctionSubclass
no_autocast: Callable[[], AbstractContextManager] = torch._C._DisableAutocast  # type: ignore[assignment]
# An instance of a subclass that takes over all operators, and a mark that fails an extension which asks for its memory.
make_wrapper: Any = torch.Tensor._make_wrapper_subclass
forbid_data_ptr = torch._C._set_throw_on_mutable_data_ptr
is_view: Callable[[torch.Tensor], bool] = torch.Tensor._is_view
# It rises with each change in place.
version_of: Callable[[torch.Tensor], int] = attrgetter("_version")
CHILDREN_TABLE, WEIGHTS_TABLE = "_modules", "_parameters"
is_profiling = torch.autograd._profiler_enabled
# A module calls this attribute, if it is set, in place of its hooks and its forward.
CALL_OVERRIDE = "_compiled_call_impl"
HOOK_TABLES = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
FORWARD_HOOK_TABLES = *HOOK_TABLES[:2], "_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs"
# nn.TransformerEncoder calls this to compare its mask with a causal one of its input's length.
CAUSAL_MASK_TEST = torch.nn.modules.transformer, "_detect_is_causal_mask"

torchs_sdpa = torch._C._nn.scaled_dot_product_attention
could_nest = torch._nested_tensor_from_mask_left_aligned
cpu_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
cpu_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
device_flash = torch.ops.aten._flash_attention_forward.default
device_flash_backward = torch.ops.aten._flash_attention_backward.default
cudnn_attention = torch.ops.aten._scaled_dot_product_cudnn_attention.default
cudnn_attention_backward = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default

# The destructor of a gloo group waits for its pending work, so aborted groups are never let go.
_aborted: list[ProcessGroup] = []

# The classes, by module, that the pickled index of a torch.distributed.checkpoint is made of.
CHECKPOINT_INDEX_NAMES = {
    "torch": ["Size"],
    "torch.serialization": ["_get_layout"],
    "torch.distributed.checkpoint.filesystem": ["_StorageInfo"],
    "torch.distributed.checkpoint.metadata": (
        "Metadata MetadataIndex StorageMeta TensorStorageMetadata ChunkStorageMetadata TensorProperties "
        "_MEM_FORMAT_ENCODING"
    ).split(),
}


def group_named(name: str) -> ProcessGroup:
    return _resolve_process_group(name)  # type: ignore[arg-type]


def device_types(group: ProcessGroup) -> list[str]:
    """The kinds of device whose tensors `group` can carry."""
    return [device.type for device in group._device_types]


def timeout_of(group: ProcessGroup) -> timedelta:
    """How long `group` waits for a silent peer."""
    backend = group._get_backend(group._device_types[0])
    return getattr(getattr(backend, "options", None), "_timeout", torch.distributed.default_pg_timeout)


def give_timeout(group: ProcessGroup, timeout: timedelta) -> None:
    """Make `group` wait this long, if its backend keeps a timeout."""
    if hasattr(getattr(group._get_backend(group._device_types[0]), "options", None), "_timeout"):
        group.set_timeout(timeout)


def group_beside(
    group: ProcessGroup,
    purpose: str,
    *,
    backend: str | None = None,
    ranks: list[int] | None = None,
    timeout: timedelta | None = None,
) -> ProcessGroup:
    """Another communicator for the members of `group`, or for `ranks` of them, made once for each purpose.

    Only its members call this, which new_group does not allow. That names a group by a count of earlier ones, so it
    hangs where the members' counts differ (torch 2.13), or makes them differ so that a later call hangs (2.14). And in
    a job started with device_id= it splits the world's communicator, for which NCCL needs every rank.

    Its timeout is the default group's unless one is given, where new_group would take its backend's default.
    """
    dist, world = torch.distributed, _world.default_pg
    assert world is not None
    ranks = ranks or dist.get_process_group_ranks(group)
    name: Any = f"seqpar-{purpose}-{ranks[0]}-{group.group_name}"
    timeout = timeout or timeout_of(world)
    for known, known_name in _world.pg_names.items():
        if known_name == name:
            give_timeout(known, timeout)
            return known
    device, world.bound_device_id = world.bound_device_id, None
    try:
        made, _ = _new_process_group_helper(
            len(ranks),
            ranks.index(dist.get_rank()),
            ranks,
            dist.Backend(backend or dist.get_backend(group)),
            group.get_group_store(),
            name,
            timeout=timeout,
            device_id=device if backend is None and device and device.type in device_types(group) else None,
            group_desc=f"seqpar_{purpose}",
        )
    finally:
        world.bound_device_id = device
    _world.pg_group_ranks[made] = {rank: place for place, rank in enumerate(ranks)}
    return made


def group_of_one() -> ProcessGroup:
    """This rank alone. Other ranks need not call this."""
    assert _world.default_pg is not None
    return group_beside(_world.default_pg, "alone", ranks=[torch.distributed.get_rank()])


def abort_groups() -> None:
    """End all process groups without waiting, where NCCL's destroy waits for pending work and for the other ranks."""
    _aborted.extend(_world.pg_map)
    _abort_process_group()


def is_alive(group: ProcessGroup) -> bool:
    """Whether destroy_process_group has not ended `group`."""
    return group in _world.pg_map


def function_modes() -> list:
    return _get_current_function_mode_stack()


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return a function's `apply` without the Python that torch puts before it for functorch."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def is_viewed(x: torch.Tensor) -> bool:
    """Return whether another tensor shares the memory of `x`."""
    return torch._C._storage_Use_Count(x.untyped_storage()._cdata) > 2 + (x._base is not None)


def builtin_of(op: Any) -> Callable[..., Any]:
    """Return what calling an operator calls."""
    return op._op


def in_a_transform() -> bool:
    """Return whether this is inside vmap, grad or jvp of torch.func, or has forward-mode tangents."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


class HookTables(NamedTuple):
    """A module's hooks, each kind by number."""

    before_forward: dict
    after_forward: dict
    before_backward: dict
    after_backward: dict


def hook_tables(module: torch.nn.Module) -> HookTables:
    return HookTables(*(vars(module)[name] for name in HOOK_TABLES))


def global_hook_tables() -> HookTables:
    return HookTables(*(getattr(torch.nn.modules.module, f"_global{name}") for name in HOOK_TABLES))


def own_call(module: torch.nn.Module) -> Callable[..., Any]:
    """What calling the module runs at present."""
    return vars(module).get(CALL_OVERRIDE) or module._call_impl


def call_with_hooks(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Call a module's hooks and forward, whatever stands around them."""
    return module._call_impl(*args, **kwargs)


def children_table(module: torch.nn.Module) -> dict:
    return vars(module)[CHILDREN_TABLE]


@contextmanager
def no_modes() -> Iterator[None]:
    """Hide a block from the function and dispatch modes that are active."""
    with ExitStack() as popped:
        for _ in function_modes():
            popped.enter_context(_pop_mode_temporarily())
        popped.enter_context(_disable_current_modes())
        yield


def dispatch_mode() -> Any:
    """The innermost, or None."""
    depth = torch._C._len_torch_dispatch_stack()
    return torch._C._get_dispatch_stack_at(depth - 1) if depth else None


def backward_pass_number() -> int:
    """Of the one that this thread is in, or -1."""
    return torch._C._current_graph_task_id()


def after_backward(callback: Callable[[], object]) -> None:
    """Call `callback` at the end of the backward pass that this thread is in."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)  # type: ignore[arg-type]


def gradient_specs(node: Node) -> list[tuple[Sequence[int], torch.dtype]]:
    """The shape and dtype of each gradient that a node takes."""
    return [(each.shape, each.dtype) for each in node._input_metadata]


def is_fake(x: object) -> bool:
    """Whether `x` has a shape and no values, as in a plan or a trace."""
    return isinstance(x, FakeTensor)


def in_fake_mode() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def fake_tensor_mode() -> FakeTensorMode:
    return FakeTensorMode(allow_non_fake_inputs=True)


def on_shapes(op: Any, x: FakeTensor, *args: Any, **kwargs: Any) -> Any:
    """An operator with one tensor argument and results on its device, by its meta kernel alone.

    FakeTensorMode would do the same after ten times as much bookkeeping.
    """
    with in_kernel_invocation_manager(x.fake_mode):
        result = op(x, *args, **kwargs)
    fake = partial(FakeTensor, x.fake_mode, device=x.fake_device)
    return fake(result) if isinstance(result, torch.Tensor) else [fake(each) for each in result]


def start_fake_job(ranks: int, rank: int = 0) -> None:
    """A default process group whose collectives do nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)


def base_of(x: torch.Tensor) -> torch.Tensor:
    """The tensor of which `x` is a view, or `x`."""
    return x if x._base is None else x._base


@contextmanager
def without_gradient_hooks(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Keep the hooks of `register_hook` from running. Autograd holds their tables, so those are emptied meanwhile."""
    tables = [(table, table.copy()) for x in tensors if (table := x._backward_hooks)]
    for table, _ in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in tables:
            table.update(hooks)


def saved_tensor_hooks() -> object:
    """The innermost pack and unpack hooks, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def next_node_number() -> int:
    """Autograd numbers its nodes in the order in which a thread makes them."""
    return torch.autograd._get_sequence_nr()


def node_number(node: Node) -> int:
    return node._sequence_nr()


def uncompiled(function: F) -> F:
    """torch.compiler.disable, which here imports the compiler at the first call and not with seqpar."""
    return cast(F, torch._disable_dynamo(function))


def as_own_kernel(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Return a compiled function of seqpar's that runs compiled even where the model around it is forced eager."""
    limited = with_recompile_limit(compiled, 256)

    @uncompiled
    def call(*args: Any, **kwargs: Any) -> Any:
        from torch._dynamo import eval_frame

        is_forced = eval_frame._stance.stance == "force_eager"
        with torch.compiler.set_stance("default") if is_forced else nullcontext():
            return limited(*args, **kwargs)

    return call


def with_recompile_limit(compiled: Callable[..., Any], limit: int) -> Callable[..., Any]:
    """Return `compiled` with room for `limit` graphs. Modules share one only if they have the same hooks."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch._dynamo.config.patch(recompile_limit=limit, skip_nnmodule_hook_guards=False):
            return compiled(*args, **kwargs)

    return call


def can_shard_on_own_mesh() -> bool:
    """Return whether one FSDP2 unit can shard some of its weights over other ranks than the rest."""
    from torch.distributed.fsdp._fully_shard import _fsdp_common

    return hasattr(_fsdp_common, "ShardPlacementResult")


def on_own_mesh(mesh: Any) -> Any:
    """Return what FSDP2's `shard_placement_fn` says of a weight that is sharded over `mesh`."""
    from torch.distributed.fsdp._fully_shard._fsdp_common import FSDPMeshInfo, ShardPlacementResult

    return ShardPlacementResult(None, FSDPMeshInfo(mesh, shard_mesh_dim=0))


def ddp_awaits_every_weight() -> bool:
    """Return whether this is a forward pass of DistributedDataParallel, whose backward must reach all weights."""
    ddp = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()
    return ddp is not None and ddp.require_backward_grad_sync and not ddp.find_unused_parameters


def fsdp_ranks(module: Any) -> set[int]:
    """Return the ranks with which FSDP shares the module's weights; none if it is no unit of FSDP's."""
    if hasattr(type(module), "_get_fsdp_state"):
        state = module._get_fsdp_state()
        groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
        return {rank for group in groups for rank in group.mesh_info.mesh.mesh.flatten().tolist()}
    is_of_the_first_kind = "_fsdp_wrapped_module" in vars(module)[CHILDREN_TABLE]
    return set(torch.distributed.get_process_group_ranks(module.process_group)) if is_of_the_first_kind else set()
