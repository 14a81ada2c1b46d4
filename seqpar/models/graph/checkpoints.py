"""Step 5: compile a rank's graph, in pieces where the model has activation checkpoints.

A checkpoint inside a compiled graph cannot repeat an op that communicates, so attention would keep all its tensors.
Here each checkpoint of the model is a piece of its own, with the checkpoint around the compiled code.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, fx
from torch.fx import Node

from seqpar._compat.torch import with_recompile_limit
from seqpar._compat.tracing import compiler_behind
from seqpar.models.graph.nodes import checkpoint_of

Backend = str | Callable[..., Any] | None
# Equal layers share a piece, which takes a graph for each mix of frozen and learned weights among them.
_GRAPHS_PER_PIECE = 64


def compile_graph(module: fx.GraphModule, backend: Backend) -> tuple[Callable[..., Any], int]:
    """A function that does what `module` does, and how many of its pieces run again in backward."""
    if all(checkpoint_of(node) is None for node in module.graph.nodes):
        return module if backend is None else torch.compile(module.forward, fullgraph=True, backend=backend), 0
    outer, values, pieces, recomputed = fx.Graph(), dict[Node, Node](), dict[tuple, Callable[..., Any]](), 0
    *nodes, output = module.graph.nodes
    for node in filter(_is_input, nodes):
        values[node] = outer.node_copy(node, values.__getitem__)
    for checkpoint, members in groupby([node for node in nodes if node not in values], checkpoint_of):
        piece, inputs, results = _cut_out(run := list(members))
        again = checkpoint is not None
        key = piece.code, again, *(node.meta["like"] for node in run)
        if key not in pieces:
            pieces[key] = _compiled(piece, backend, again)
        call = outer.call_function(pieces[key], tuple(values[x] for x in inputs))
        values |= {x: outer.call_function(operator.getitem, (call, place)) for place, x in enumerate(results)}
        recomputed += again
    outer.node_copy(output, values.__getitem__)
    return fx.GraphModule(module, outer), recomputed


def _is_input(node: Node) -> bool:
    """Whether a node is an argument, a constant, or an entry of an argument."""
    source = node.args[0] if node.target is operator.getitem else node
    return isinstance(source, Node) and (source.op == "placeholder" or node.op == "get_attr")


def _cut_out(nodes: Sequence[Node]) -> tuple[fx.GraphModule, list[Node], list[Node]]:
    """Consecutive nodes as a module, with the nodes that it reads and those that it returns."""
    graph, inside = fx.Graph(), set(nodes)
    inputs = list(dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside))
    values = {x: graph.placeholder(f"input_{place}") for place, x in enumerate(inputs)}
    for node in nodes:
        # Not node_copy, which keeps the names by which equal layers differ.
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        values[node] = graph.create_node(node.op, node.target, args, kwargs)
    results = [node for node in nodes if not inside.issuperset(node.users)]
    graph.output([values[node] for node in results])
    return fx.GraphModule({}, graph), inputs, results


def _compiled(piece: fx.GraphModule, backend: Backend, again: bool) -> Callable[..., Any]:
    run: Callable[..., Any]
    if backend is None:
        run = partial(_checkpointed, piece) if again else piece
    else:
        # Below torch.compile's guards, so that backward repeats the very graph that forward chose.
        def with_checkpoint(graph: fx.GraphModule, examples: list) -> Callable[..., Any]:
            return partial(_checkpointed, compiler_behind(backend)(graph, examples))

        compiled = torch.compile(piece.forward, fullgraph=True, backend=with_checkpoint if again else backend)
        run = with_recompile_limit(compiled, _GRAPHS_PER_PIECE)

    def run_piece(*inputs: Any) -> Any:
        return run(*inputs)

    return run_piece


def _checkpointed(function: Callable[..., Sequence[Any]], *inputs: Any) -> list:
    def run(*inputs: Any) -> list:
        results = list(function(*inputs))
        learned = {id(x): x for x in results if isinstance(x, Tensor) and x.requires_grad}
        marked = dict(zip(learned, _RecomputeFirst.apply(*learned.values()) if learned else (), strict=True))
        return [marked.get(id(x), x) for x in results]

    return torch.utils.checkpoint.checkpoint(run, *inputs, use_reentrant=False)


class _RecomputeFirst(torch.autograd.Function):
    """Ends a checkpoint, so that all of it runs again before any of its backward does.

    torch would start at the first saved tensor that is needed and stop at the last, and ranks whose shards differ
    save different ones: their messages would be out of step.
    """

    @staticmethod
    def forward(ctx: Any, *xs: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(torch.empty(0))
        return tuple(x.detach() for x in xs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        _ = ctx.saved_tensors
        return grads
