"""The private torch names that custom ops and graph capture need, apart because most of them are slow to import."""

import inspect
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import nn

from seqpar._compat.torch import F, uncompiled


def keep_in_order(op: Any, fake: Callable[..., Any]) -> None:
    """Compilers may then neither drop, merge nor repeat calls of a custom op, nor swap them with others like it."""
    from torch._library.effects import EffectType

    def traced(*args: Any, **kwargs: Any) -> Any:
        if "torch._inductor.lowering" in sys.modules:  # slow to import, and Inductor traces before it lowers
            _keep_in_order_under_inductor(op._opoverload)
        return fake(*args, **kwargs)

    op.register_effect(EffectType.ORDERED)
    op.register_fake(traced)


@cache
def _keep_in_order_under_inductor(op: Any) -> None:
    """Inductor files an effect's order under a buffer's name and looks it up by the operation's, so it has none.

    Its scheduler would then swap two collectives on the rank whose sizes make that save memory.
    """
    from torch._inductor.lowering import fallback_handler, lowerings
    from torch._inductor.virtualized import V
    from torch._library.effects import EffectType

    def lower(*args: Any, **kwargs: Any) -> Any:
        graph = V.graph
        first, before = len(graph.operations), graph.effectful_ops.get(EffectType.ORDERED)
        result = fallback_handler(op, add_to_fallback_set=False)(*args, **kwargs)
        for each in graph.operations[first:]:
            if before is not None and getattr(each, "op_overload", None) is op:  # weakly, which keeps no memory alive
                graph.additional_buffer_deps[each.get_operation_name()].add(before.get_name())
        return result

    lowerings[op] = lower


def exempt_from_checkpoints() -> None:
    """Have the graph under trace save the results of seqpar's ordered ops. Call it from their backward formulas.

    A checkpoint inside a graph marks all its nodes for recomputation, and the partitioner fails on an ordered one.
    """
    from torch.fx.experimental.proxy_tensor import get_proxy_mode
    from torch.utils.checkpoint import CheckpointPolicy

    mode: Any = get_proxy_mode()
    for node in () if mode is None else mode.tracer.graph.nodes:
        if getattr(node.target, "__name__", "") == "with_effects" and node.args[1].namespace == "seqpar":
            waiting = [node] if "recompute" in node.meta else []
            while waiting:
                found = waiting.pop()
                waiting += [user for user in found.users if user.target is operator.getitem]
                del found.meta["recompute"]
                if isinstance(found.meta.get("val"), torch.Tensor):
                    found.meta["recompute"] = CheckpointPolicy.MUST_SAVE


@contextmanager
def autograd_restored() -> Iterator[None]:
    """The body of a custom op runs below autograd, which then records nothing even under enable_grad."""
    keys, include = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with (
        include(keys.AutogradFunctionality, False),
        include(keys.AutogradOther, False),
        include(keys.ADInplaceOrView, False),
    ):
        yield


def schema(op: Any) -> Any:
    """An operator's signature, or None for a plain function."""
    return getattr(op, "_schema", None)


def function_behind(node: object) -> type | None:
    """The autograd.Function that made an autograd node, if one did."""
    return getattr(node, "_forward_cls", None)


def is_checkpoints(hooks: Any) -> bool:
    """Whether a pair of saved-tensor hooks belongs to a checkpoint with use_reentrant=False."""
    return hooks is not None and getattr(hooks[0], "__qualname__", "").startswith("_checkpoint_hook.")


@contextmanager
def reentrant_checkpoints_through(run: Callable[..., Any]) -> Iterator[None]:
    """In this thread, a checkpoint with use_reentrant=True becomes `run(function, *args)`."""
    from torch.utils.checkpoint import CheckpointFunction

    theirs, thread = CheckpointFunction.apply, threading.get_ident()

    def apply(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        return run(function, *args) if threading.get_ident() == thread else theirs(function, preserve_rng_state, *args)

    own = vars(CheckpointFunction).get("apply")
    CheckpointFunction.apply = staticmethod(apply)  # type: ignore[method-assign]
    try:
        yield
    finally:
        del CheckpointFunction.apply
        if own is not None:
            CheckpointFunction.apply = own  # type: ignore[method-assign]


def fake_graph(function: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> Any:
    """Return the graph of a function's operators on tensors like these. Nothing is computed or saved."""
    from torch.autograd.graph import saved_tensors_hooks
    from torch.fx.experimental.proxy_tensor import make_fx

    with saved_tensors_hooks(lambda x: x, lambda x: x):
        return make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(*tensors)


def has_a_size_from_data(node: Any) -> bool:
    """Return whether the result of a node of Dynamo's has a size that only the data tells, as `nonzero`'s has."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
    from torch.utils._pytree import tree_leaves

    results = tree_leaves(node.meta.get("example_value"))
    return any(free_unbacked_symbols(x) for x in results if isinstance(x, torch.Tensor))


def view_without_memory(shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype, device: Any) -> torch.Tensor:
    return torch._C._dynamo.guards._reinterpret_tensor(torch.empty(0, dtype=dtype, device=device), shape, stride, 0)  # type: ignore[attr-defined]


def seen_by_no_compiler(function: F) -> F:
    """Let `function` run as it is where torch.compile is at work, so that it can ask `present_compile_options`."""
    strategy: Any = torch._C._dynamo.eval_frame
    skip = strategy._FrameExecStrategy(strategy._FrameAction.SKIP, strategy._FrameAction.DEFAULT)
    strategy.set_code_exec_strategy(function.__code__, skip)
    return function


def end_the_graph(reason: str) -> None:
    torch._dynamo.graph_break(msg=reason)


present_compiler: Callable[[], Any] = torch._C._dynamo.eval_frame.get_eval_frame_callback


def compiler_of(function: Any) -> Any:
    """Return what `present_compiler` gives inside a function that torch.compile returned; None for any other."""
    is_compiled = isinstance(function, FunctionType) and hasattr(function, "get_compiler_config")
    return inspect.getclosurevars(function).nonlocals.get("callback") if is_compiled else None


def uncompiled_form(function: Any) -> Callable[..., Any]:
    return function._torchdynamo_orig_callable


@uncompiled
def options_of(compiler: Any) -> dict[str, Any]:
    """Return the arguments for torch.compile that give the same compiler."""
    chain = [compiler]
    while hasattr(chain[-1], "_torchdynamo_orig_backend"):
        chain.append(chain[-1]._torchdynamo_orig_backend)
    is_whole = any(getattr(each, "_one_graph", False) for each in chain)
    return {"backend": chain[-1], "fullgraph": is_whole, "dynamic": getattr(chain[-1], "dynamic", None)}


def module_behind(module: nn.Module) -> nn.Module:
    """Return the module that torch.compile has wrapped in this one, or this one."""
    return inner if (inner := module._modules.get("_orig_mod")) is not None else module


def all_eager() -> AbstractContextManager:
    """Compiled modules run uncompiled in this block. It does not load the compiler."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def dynamo_errors() -> tuple[type[Exception], ...]:
    """What torch.compile raises for code that it cannot hold in one graph."""
    return torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit


def in_function_forward() -> bool:
    """Whether this is inside the forward of an autograd.Function."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def tensor_tables(module: nn.Module) -> tuple[dict, dict, dict]:
    """Where a module keeps its parameters, its buffers and its other attributes."""
    return module._parameters, module._buffers, vars(module)


def fsdp_dtype(module: nn.Module) -> torch.dtype | None:
    """Return the dtype to which FSDP2 casts this module's parameters as it gathers them, if it does."""
    state: Any = module._get_fsdp_state() if hasattr(module, "_get_fsdp_state") else None  # type: ignore[operator]
    return state and state._mp_policy.param_dtype
