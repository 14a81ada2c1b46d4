"""Step 1: a model's forward as one graph of ATen operations with no mutation, in which the length is a symbol."""

import inspect
import operator
import random
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from seqpar._compat.torch import is_fake, pytree
from seqpar._compat.tracing import (
    assumptions,
    decompositions,
    function_behind,
    node_meta_restored,
    reentrant_checkpoints_through,
    schema,
    symbolic_length,
)
from seqpar._runtime.autograd_walk import nodes_behind
from seqpar._runtime.changes import Changes
from seqpar.errors import SeqparError, SeqparWarning
from seqpar.mesh import Mesh
from seqpar.models.graph.nodes import argument, checkpoint_of, mutates, operands, source_of
from seqpar.models.graph.state import standing_in
from seqpar.models.graph.watch import UNKNOWN_LINE, Watch, as_non_reentrant, label_new_nodes, users_line

aten = torch.ops.aten
# Written out in smaller operations, these need no rules of their own.
_SPELLED_OUT = """nll_loss_forward nll_loss2d_forward mse_loss smooth_l1_loss huber_loss
    binary_cross_entropy_with_logits tril triu new_zeros new_ones new_full new_empty""".split()


@dataclass(frozen=True)
class Captured:
    module: fx.GraphModule  # from the model's tensors and then the inputs, to a flat list
    length: sympy.Symbol
    example_length: int
    conditions: list[sympy.Basic]  # on the length, for the graph to be the model's
    token_dims: dict[fx.Node, int]  # of the inputs
    output_spec: Any

    def holds_at(self, length: int) -> bool:
        return all(condition.subs(self.length, length) == sympy.true for condition in self.conditions)


def capture(
    model: nn.Module,
    forward: Callable[[Sequence[Tensor]], Any],
    state: Sequence[Tensor],
    inputs: Sequence[Tensor],
    token_dims: Sequence[Sequence[int]],
    mesh: Mesh,
) -> Captured:
    """Trace `forward(inputs)` on fake tensors. `token_dims` lists, for each input, the dims that hold the tokens."""
    example_length = next(x.shape[dims[0]] for x, dims in zip(inputs, token_dims, strict=True) if dims)
    mode, length = symbolic_length(example_length)
    symbol, watch, specs = length.node.expr, Watch(mesh, length), []

    def fake(x: Tensor, dims: Sequence[int]) -> Tensor:
        shape = [length if dim in dims else size for dim, size in enumerate(x.shape)]
        return torch.empty(shape, dtype=x.dtype, device=x.device, requires_grad=x.requires_grad)

    def _traced_forward(*tensors: Tensor) -> list:
        label_new_nodes("the inputs")
        with Changes() as changes:
            for name, each in model.named_modules():
                changes.around_call(each, watch.call_module, name)
            with (
                standing_in(model, state, tensors[: len(state)]),
                reentrant_checkpoints_through(as_non_reentrant),
                watch,
            ):
                leaves, spec = pytree.tree_flatten(forward(tensors[len(state) :]))
        specs.append(spec)
        _check_outputs(leaves, watch)
        return leaves

    python_random = random.getstate()
    try:
        with mode:
            fakes = [fake(x, ()) for x in state] + [fake(x, dims) for x, dims in zip(inputs, token_dims, strict=True)]
        table = decompositions([getattr(aten, name) for name in _SPELLED_OUT])
        with node_meta_restored():
            module = make_fx(_traced_forward, table, tracing_mode="symbolic", _allow_non_fake_inputs=True)(*fakes)
        if random.getstate() != python_random:
            raise SeqparError("it draws from Python's random module, and a graph would repeat that draw for ever")
        _check_length_is_free(length, assumptions(mode), watch)
        module = _without_mutation(module, fakes, table)
        _check_nodes(module)
    except Exception as error:
        raise SeqparError(
            f"{type(model).__name__} cannot be captured as one graph: {_reason(error, watch)}. Change that, or move it "
            "out of the module that auto_parallelize gets; or split the model by hand with seqpar.wrap."
        ) from error
    finally:
        torch.clear_autocast_cache()
    if watch.has_other_hooks:
        warnings.warn(
            f"The saved-tensor hooks that {type(model).__name__} sets have no effect under auto_parallelize, and what "
            "runs under them is not recomputed. Put them, or an offload, around the call of the model.",
            SeqparWarning,
            stacklevel=2,
        )
    conditions = [condition for condition, _ in assumptions(mode) if condition.free_symbols == {symbol}]
    placeholders = module.graph.find_nodes(op="placeholder")[len(state) :]
    dims_by_node = {node: dims[0] for node, dims in zip(placeholders, token_dims, strict=True) if dims}
    return Captured(module, symbol, example_length, conditions, dims_by_node, specs[0])


def _reason(error: Exception, watch: Watch) -> str:
    if isinstance(error, SeqparError):
        return str(error).rstrip(".")
    where = users_line(reversed(list(traceback.walk_tb(error.__traceback__))))
    if isinstance(error, GuardOnDataDependentSymNode):
        return f"Python code at {where} depends on a tensor's values, through {watch.last_call}"
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"at {where}, in or after {watch.last_call}, it raised {type(error).__name__}: {first_line.rstrip('.')}"


def _check_outputs(leaves: list, watch: Watch) -> None:
    for leaf in leaves:
        if not isinstance(leaf, Tensor | int | float | str | torch.SymInt | torch.SymFloat | None):
            raise SeqparError(f"it returns a {type(leaf).__name__}, where only tensors and numbers can be returned")
    for node in nodes_behind(leaves):
        function = function_behind(node)
        # The backward of a custom op stays with the op.
        if function is not None and not function.__name__.startswith("GeneratedBackwardFor"):
            code = inspect.unwrap(function.forward).__code__  # type: ignore[attr-defined]
            line = watch.function_line if watch.function_line != UNKNOWN_LINE else None
            raise SeqparError(
                f"{function.__name__} at {line or f'{code.co_filename}:{code.co_firstlineno}'} is an "
                "autograd.Function, whose backward a graph would lose (a torch.library.custom_op keeps it)"
            )


def _check_length_is_free(length: torch.SymInt, assumed: list[tuple[Any, str]], watch: Watch) -> None:
    if length.node.expr.is_number:
        where = next((line for condition, line in reversed(assumed) if isinstance(condition, sympy.Eq)), UNKNOWN_LINE)
        raise SeqparError(
            f"{watch.fixed_by or where} fixes the length at {length.node.expr}, through int(), range(), len() or a "
            "tensor of that size which seq_dims does not list"
        )


class _Replay(fx.Interpreter):
    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        label_new_nodes(source_of(node), checkpoint_of(node))
        return result


def _without_mutation(module: fx.GraphModule, fakes: list[Tensor], table: dict) -> fx.GraphModule:
    """Afterwards only the last operations mutate: they copy new values into buffers and inputs."""
    mutations = [node for node in module.graph.nodes if mutates(node)]
    if not mutations:
        return module
    for node in mutations:
        _check_mutation(node)
    replay = torch.func.functionalize(lambda *tensors: _Replay(module).run(*tensors))
    with torch.no_grad():
        return make_fx(replay, table, tracing_mode="symbolic", _allow_non_fake_inputs=True)(*fakes)


def _check_mutation(node: fx.Node) -> None:
    """Autograd does not see a write through a detached alias, and the same graph without mutation would."""
    written = [argument(node, p.name) for p in schema(node.target).arguments if p.alias_info and p.alias_info.is_write]
    if any(_is_detached(x) for x in pytree.tree_leaves(written) if isinstance(x, fx.Node)):
        raise SeqparError(
            f"{node.target} at {source_of(node)} changes a tensor in place behind autograd's back, under no_grad or "
            "through detach() or .data"
        )


def _is_detached(node: fx.Node) -> bool:
    """Whether a tensor shares its memory with another through a detach."""
    while node.target is not aten.detach.default:
        signature = schema(node.target)
        if node.target is not operator.getitem and not (signature and signature.returns[0].alias_info):
            return False
        node = operands(node)[0]
    return True


def _check_nodes(module: fx.GraphModule) -> None:
    module.graph.eliminate_dead_code()
    for node in module.graph.nodes:
        name = getattr(node.target, "__name__", "")
        if name.startswith(("as_strided", "set_", "resize_", "sym_stride", "sym_storage_offset")):
            raise SeqparError(f"{node.target} at {source_of(node)} depends on how a tensor lies in memory")
        if mutates(node) and not (node.target is aten.copy_.default and operands(node)[0].op == "placeholder"):
            raise SeqparError(f"{node.target} at {source_of(node)} changes a tensor in place and has no other form")
        if node.op == "get_attr" and not (isinstance(x := getattr(module, node.target), Tensor) and not is_fake(x)):
            user = next(iter(node.users))
            raise SeqparError(f"{user.target} at {source_of(user)} takes a value that the trace cannot follow")
