"""Steps 2 and 3: follow the sequence forward to find what runs on shards, then back to find what each needs."""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch.fx import Node

from seqpar.models.graph.capture import Captured
from seqpar.models.graph.nodes import Frame, GraphSplit, example, operands, shape
from seqpar.models.graph.strategies import RESULT, Strategy, sequence_in, strategy_for
from seqpar.models.graph.watch import ATTENTION, DROPOUT

aten = torch.ops.aten
# The operations that start to run on shards. Whatever comes before them can be had whole or in part for nothing.
_WORK = (
    aten.embedding.default,
    aten.mm.default,
    aten.addmm.default,
    aten.bmm.default,
    aten.baddbmm.default,
    ATTENTION,
    DROPOUT,
)
# These read a tensor's description and none of its values.
SIZE_QUERIES = aten.sym_size.int, aten.sym_numel.default, aten._assert_tensor_metadata.default


@dataclass(frozen=True)
class Needs:
    """The forms in which one node's value is wanted."""

    whole_for: list[Node]  # the users that want all of it
    parts: dict[
        GraphSplit, Strategy | None
    ]  # each with the strategy to compute it alone, or None to cut it from the whole


def follow(captured: Captured) -> dict[Node, Strategy]:
    """The nodes that run on shards, each with its strategy."""
    sharded: dict[Node, Strategy] = {}
    # Where the tokens are, also in tensors that are whole.
    tokens = {node: GraphSplit(dim, Frame(captured.length)) for node, dim in captured.token_dims.items()}

    def gathered_elements(node: Node, strategy: Strategy) -> int:
        moved = [
            x
            for x, wanted in zip(operands(node), strategy.operands, strict=True)
            if held(sharded, x) not in (None, wanted)
        ]
        sizes = [math.prod(shape(x), start=captured.length**0) for x in moved]
        return sum(int(size.subs(dict.fromkeys(size.free_symbols, captured.example_length))) for size in sizes)

    for node in captured.module.graph.nodes:
        if node.op != "call_function" or example(node) is None:
            continue
        strategies = [
            (x, strategy)
            for index, x in enumerate(operands(node))
            if x in tokens and (strategy := strategy_for(node, index, tokens[x])) is not None
        ]
        forced = [strategy for x, strategy in strategies if held(sharded, x)]
        free = [strategy for _, strategy in strategies if strategy.kind in ("per token", "attention")]
        if forced:
            sharded[node] = min(forced, key=lambda strategy, node=node: gathered_elements(node, strategy))  # type: ignore[misc]
        elif free and node.target in _WORK and not any(held(sharded, x) for x in operands(node)):
            sharded[node] = free[0]
        strategy = sharded.get(node) or next(iter(free), None)
        found = (strategy and strategy.result) or _guess(node, captured)
        if found is not None:
            tokens[node] = found
    return sharded


def held(sharded: dict[Node, Strategy], node: Node) -> GraphSplit | None:
    """How a node's value is split, if it exists only in shards."""
    return sharded[node].result if node in sharded else None


def _guess(node: Node, captured: Captured) -> GraphSplit | None:
    """Any guess is safe: it only proposes where to cut a whole tensor, and the rules decide if that may be done."""
    for dim, size in enumerate(shape(node)):
        factor, rest = size.as_content_primitive()
        if (frame := sequence_in(rest, captured.length)) is not None and factor.is_Integer:
            return GraphSplit(dim, frame, outer=int(factor))
    return None


def trace_needs(
    nodes: list[Node],
    sharded: dict[Node, Strategy],
    wanted: Iterable[tuple[Node, GraphSplit | None]],
    given: Iterable[Node] = (),
) -> dict[Node, Needs]:
    """What it takes to have the `wanted` values. The masks of the attention nodes in `given` come from elsewhere."""
    needs: dict[Node, Needs] = {}
    given = set(given)

    def want(node: Node, split: GraphSplit | None, user: Node) -> None:
        need = needs.setdefault(node, Needs([], {}))
        if split is None or held(sharded, node) not in (None, split):
            need.whole_for.append(user)
        if split is not None and split not in need.parts:
            need.parts[split] = None if node in sharded else _strategy_for_part(node, split, sharded)
            if node not in sharded and need.parts[split] is None:
                need.whole_for.append(user)

    for node, split in wanted:
        want(node, split, node)
    for node in reversed(nodes):
        if node not in needs or is_known_number(node):
            continue
        tensors, need = operands(node), needs[node]
        if node in sharded:
            runs = [sharded[node].operands]
        else:
            runs = [strategy.operands for strategy in need.parts.values() if strategy] + [
                (None,) * len(tensors)
            ] * bool(need.whole_for)
        for splits in runs:
            for x, split in list(zip(tensors, splits, strict=True))[: 3 if node in given else None]:
                want(x, split, node)
        for number in set(node.all_input_nodes) - set(tensors):
            want(number, None, node)
    return needs


def is_known_number(node: Node) -> bool:
    """Whether a node is a number that follows from the length alone."""
    value = node.meta.get("val")
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return node.target in SIZE_QUERIES and value.node.has_hint()
    return node.target in SIZE_QUERIES


def _strategy_for_part(node: Node, split: GraphSplit, sharded: dict[Node, Strategy]) -> Strategy | None:
    """How to compute only a part of a tensor that could be had whole."""
    # A second run of dropout would drop other units.
    if node.op != "call_function" or node.target in (DROPOUT, ATTENTION):
        return None
    if node.target is operator.getitem:
        (parent,) = operands(node)
        if parent in sharded or _strategy_for_part(parent, split, sharded) is None:
            return None
    return strategy_for(node, RESULT, split)
