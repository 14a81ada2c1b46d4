"""Step 4: write the graph that one rank runs."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import sympy
import torch
import torch.nn.functional as F
from torch import fx
from torch.fx import Node

from seqpar._compat.tracing import evaluate, schema
from seqpar.models.graph import runtime
from seqpar.models.graph.capture import Captured
from seqpar.models.graph.follow import Needs, held, is_known_number
from seqpar.models.graph.nodes import (
    Frame,
    GraphSplit,
    argument,
    checkpoint_of,
    example,
    mutates,
    operands,
    shape,
    size_of,
)
from seqpar.models.graph.strategies import EXTREMES, RANKED_EXTREMES, SUMS, Strategy, operation
from seqpar.models.graph.watch import ATTENTION, DROPOUT

aten = torch.ops.aten
_LARGEST = aten.amax.default, aten.max.default, aten.max.dim
# A shard or a gathered tensor may lie in memory otherwise than the one traced, and aten.copy has no derivative.
_ANYWHERE: dict[Any, Any] = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten.copy.default: runtime.copied,
    ATTENTION: runtime.attend_here,
    DROPOUT: F.dropout,
}


def place(split: GraphSplit) -> runtime.TokenPlace:
    return split.dim, split.outer, split.inner


def _likeness(node: Node) -> str:
    return f"{shape(node)} {getattr(example(node), 'dtype', None)}"


class Writer:
    """Builds a module that takes (tensors, length, shares, masks).

    `shares` has a runtime.Share for each of `frames`, and `masks` a runtime.Reading for each slot in `mask_slots`.
    A node that computes has in its meta the `checkpoint` that it is in, and what it is `like` in shape and dtype.
    """

    def __init__(self, captured: Captured, sharded: dict[Node, Strategy], mask_slots: Mapping[Node, int]) -> None:
        self.captured, self.sharded, self.mask_slots = captured, sharded, mask_slots
        self.graph = fx.Graph()
        self.frames: list[Frame] = []
        self._tensors, self._length, self._shares, self._masks = map(
            self.graph.placeholder, ("tensors", "length", "shares", "masks")
        )
        self._values: dict[tuple[Node, GraphSplit | None], Any] = {}
        self._numbers: dict[tuple[sympy.Basic, int | None], Any] = {}
        self._meta: dict[str, Any] = {}
        self._places = {node: i for i, node in enumerate(captured.module.graph.find_nodes(op="placeholder"))}

    def write(self, needs: Mapping[Node, Needs], results: Iterable[tuple[Any, GraphSplit | None]]) -> fx.GraphModule:
        for node in self.captured.module.graph.nodes:
            if node in needs:
                self._meta = {"checkpoint": checkpoint_of(node), "like": _likeness(node)}
                self._write(node, needs[node])
                for written in reversed(self.graph.nodes):
                    if "like" in written.meta:
                        break
                    written.meta.update(self._meta)
        self.graph.output([self._values[x, split] if isinstance(x, Node) else x for x, split in results])
        return fx.GraphModule(self.captured.module, self.graph)

    def _write(self, node: Node, need: Needs) -> None:
        values, split = self._values, held(self.sharded, node)
        if node in self.sharded:
            values[node, split] = self._on_shards(node, self.sharded[node])
            if split is not None and need.whole_for:
                values[node, None] = self._call(runtime.gather, values[node, split], self._share(split), place(split))
        elif need.whole_for:
            values[node, None] = self._whole(node)
        for part, strategy in need.parts.items():
            if strategy is not None:
                values[node, part] = self._on_shards(node, strategy)
            elif part != split:
                values[node, part] = self._call(runtime.shard, values[node, None], self._share(part), place(part))

    def _whole(self, node: Node) -> Any:
        if node.op == "placeholder":
            # The backward pass may need the value that a buffer had before it was updated.
            updated = any(mutates(user) for user in node.users)
            return self._call(torch.clone, self._input(node)) if updated else self._input(node)
        if node.op == "get_attr":
            return self.graph.get_attr(str(node.target))
        if is_known_number(node):
            return None if node.meta.get("val") is None else self._number(size_of(node))
        args, kwargs = self._arguments(node, [None] * len(operands(node)))
        if mutates(node):
            return self.graph.call_method("copy_", (self._input(operands(node)[0]), args[1]))
        return self._call(_ANYWHERE.get(node.target, node.target), *args, **kwargs)

    def _on_shards(self, node: Node, strategy: Strategy) -> Any:
        first = next((split for split in strategy.operands if split is not None), strategy.result)
        assert first is not None
        if strategy.kind == "attention":
            return self._attention(node, strategy)
        args, kwargs = self._arguments(node, strategy.operands)
        if strategy.kind == "reduction":
            return self._reduction(node, args, first)
        assert strategy.result is not None
        if strategy.kind == "shift":
            shares = self._share(first), self._share(strategy.result)
            return args[0] if first == strategy.result else self._call(runtime.trim, args[0], *shares, first.dim)
        if node.target is DROPOUT:
            return self._call(runtime.dropout, *args, self._share(first))
        for index, parameter in enumerate(schema(node.target).arguments if schema(node.target) else ()):
            if parameter.name == "size":
                # The tokens' size changes, so it cannot be left for -1 to stand for, nor be taken as it was.
                sizes = list(args[index])
                sizes[strategy.result.dim] = self._local_size(strategy.result)
                args[index] = sizes
        return self._call(_ANYWHERE.get(node.target, node.target), *args, **kwargs)

    def _attention(self, node: Node, strategy: Strategy) -> Node:
        qkv = [self._values[pair] for pair in zip(operands(node)[:3], strategy.operands, strict=False)]
        mask, causal, scale, dropout_p = node.args[3:]
        if node in self.mask_slots:
            reading = self._call(operator.getitem, self._masks, self.mask_slots[node])
            return self._call(runtime.attend_as_read, *qkv, reading, causal, scale, dropout_p)
        if isinstance(mask, Node):
            mask = self._values[mask, None]
        shares = [self._share(split) for split in strategy.operands[:2] if split is not None]
        return self._call(runtime.attend, *qkv, mask, causal, scale, dropout_p, *shares)

    def _reduction(self, node: Node, args: list, split: GraphSplit) -> Node:
        share, target = self._share(split), node.target
        if target in (aten.mm.default, aten.bmm.default):
            return self._call(runtime.total, self._call(target, *args), share)
        if target is aten.select.int:
            index = self._call(operator.mod, args[2], self._number(split.frame.extent))
            return self._call(runtime.select, args[0], share, split.dim, index)
        dims, keepdim = operation(node).dims(), bool(argument(node, "keepdim"))
        if target in EXTREMES:
            return self._call(runtime.extreme, args[0], share, dims, keepdim, target in _LARGEST)
        if target in RANKED_EXTREMES:
            return self._call(runtime.ranked_extreme, args[0], share, split.dim, keepdim, target in _LARGEST)
        result = example(node)
        assert target in SUMS
        assert result is not None
        terms = None
        if target in (aten.mean.default, aten.mean.dim):
            sizes = [self._call(torch.Tensor.size, args[0], dim) for dim in dims if dim != split.dim]
            terms = self._call(math.prod, [self._number(shape(operands(node)[0])[split.dim]), *sizes])
        return self._call(runtime.add_up, args[0], share, dims, keepdim, result.dtype, terms)

    def _arguments(self, node: Node, splits: Iterable[GraphSplit | None]) -> tuple[list, dict]:
        forms = iter(splits)
        args, kwargs = fx.map_arg(
            (node.args, node.kwargs), lambda x: self._values[x, None if example(x) is None else next(forms)]
        )
        return list(args), dict(kwargs)

    def _call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Node:
        if function is torch.Tensor.size:
            return self.graph.call_method("size", args)
        return self.graph.call_function(function, args, kwargs)

    def _input(self, node: Node) -> Node:
        return self._call(operator.getitem, self._tensors, self._places[node])

    def _share(self, split: GraphSplit) -> Node:
        if split.frame not in self.frames:
            self.frames.append(split.frame)
        return self._call(operator.getitem, self._shares, self.frames.index(split.frame))

    def _local_size(self, split: GraphSplit) -> Node:
        return self._call(operator.mul, self._call(runtime.count, self._share(split)), split.outer * split.inner)

    def _number(self, expression: sympy.Expr) -> Any:
        """A size as it is on one device."""
        key = expression, self._meta["checkpoint"]  # each checkpoint has its own, so that equal layers stay equal
        if key not in self._numbers:
            value = evaluate(expression, {self.captured.length: fx.Proxy(self._length)})
            self._numbers[key] = value.node if isinstance(value, fx.Proxy) else int(value)
        return self._numbers[key]
