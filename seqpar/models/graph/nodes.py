"""Reading the nodes of a captured graph, and the words for how a tensor is split."""

from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node, map_arg

from seqpar._compat.tracing import schema
from seqpar.models.rules import argument_of


@dataclass(frozen=True)
class Frame:
    """The tokens of a sequence of `length`, dealt to the ranks by its Layout, less the `first` and `last` few."""

    length: sympy.Expr
    first: int = 0
    last: int = 0

    @property
    def extent(self) -> sympy.Expr:
        return self.length - self.first - self.last


@dataclass(frozen=True)
class GraphSplit:
    """A tensor's `dim` is [outer, the tokens of `frame`, inner] flattened, and each rank holds its own tokens."""

    dim: int
    frame: Frame
    outer: int = 1
    inner: int = 1

    def at(self, dim: int) -> "GraphSplit":
        return replace(self, dim=dim)

    @property
    def plain(self) -> bool:
        return self.outer == self.inner == 1


def example(node: Node) -> Tensor | None:
    """The fake tensor that a node gives, or the first of several."""
    value = node.meta.get("val")
    value = value[0] if isinstance(value, list | tuple) and value else value
    return value if isinstance(value, Tensor) else None


def size_of(size: Any) -> sympy.Expr:
    """An integer, a symbolic one or the node of one, as a sympy expression."""
    size = size.meta["val"] if isinstance(size, Node) else size
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def shape(node: Node) -> list[sympy.Expr]:
    value = example(node)
    return [] if value is None else [size_of(size) for size in value.shape]


def operands(node: Node) -> list[Node]:
    """The tensors among a node's arguments, in order and with repeats."""
    found: list[Node] = []
    map_arg((node.args, node.kwargs), found.append)
    return [x for x in found if example(x) is not None]


def argument(node: Node, name: str, default: Any = None) -> Any:
    """What a node passes for the operator's parameter `name`; `default` if the operator has none."""
    return argument_of(node.target, node.args, node.kwargs, name, default)


def mutates(node: Node) -> bool:
    signature = schema(node.target)
    return signature is not None and signature.is_mutable


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def source_of(node: Node) -> str:
    return node.meta.get("source", "the end of forward")


def module_of(node: Node) -> str:
    return node.meta.get("module", "")


def checkpoint_of(node: Node) -> int | None:
    """The number of the model's activation checkpoint that a node is in."""
    return node.meta.get("checkpoint")
