"""What the rewrite did to one graph."""

import linecache
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import sympy
from torch.fx import Node

from seqpar.models.graph.follow import Needs, held
from seqpar.models.graph.nodes import example, is_random, operands, shape, source_of
from seqpar.models.graph.rules import Way, has_rule


@dataclass(frozen=True)
class Gather:
    """An activation that every rank holds whole, because `operation` at `source` cannot run on a shard of it."""

    shape: str
    operation: str
    source: str  # file:line
    cause: str


@dataclass(frozen=True)
class Rewrite:
    """Printing it gives an account for people."""

    gathers: tuple[Gather, ...]
    counts: Mapping[str, int]  # of operations, by how they run
    masks: tuple[str, ...]
    gathered_outputs: tuple[str, ...]  # their shapes
    checkpoints: int = 0  # the pieces of the graph that run again in backward

    def __str__(self) -> str:
        lines = ["Operations: " + ", ".join(f"{count} {kind}" for kind, count in self.counts.items())]
        lines += [f"Checkpoints: {self.checkpoints} recomputed in backward"] * bool(self.checkpoints)
        lines += [f"Mask from {mask}" for mask in dict.fromkeys(self.masks)]
        lines += [f"Output {output} is gathered for the caller" for output in self.gathered_outputs]
        lines.append(f"Gathers of activations: {len(self.gathers) or 'none'}")
        for gather, times in Counter(self.gathers).items():
            file, _, number = gather.source.rpartition(":")
            code = linecache.getline(file, int(number)).strip() if number.isdigit() else ""
            lines.append(f"  {times} x {gather.shape} for {gather.operation}, {gather.cause}")
            lines.append(f"    {gather.source}: {code}".rstrip(": "))
        return "\n".join(lines)


def shape_text(node: Node, length: sympy.Symbol) -> str:
    return str([size.subs(length, sympy.Symbol("S")) for size in shape(node)])


def list_gathers(
    needs: Mapping[Node, Needs], sharded: dict[Node, Way], nodes: Sequence[Node], length: sympy.Symbol
) -> tuple[Gather, ...]:
    gathers = []
    for node in nodes:
        if node in needs and held(sharded, node) and needs[node].whole_for:
            user = needs[node].whole_for[-1]
            operation = str(getattr(user.target, "overloadpacket", user.target)).replace("seqpar.captured_", "")
            gathers.append(Gather(shape_text(node, length), operation, source_of(user), _cause(user, sharded)))
    return tuple(gathers)


def _cause(user: Node, sharded: dict[Node, Way]) -> str:
    if user in sharded:
        return "which pairs it with other tokens than its own"
    if is_random(user):
        return "whose random numbers must be the same on all ranks"
    return "which works along the sequence" if has_rule(user) else "which has no rule"


def count_operations(needs: Mapping[Node, Needs], sharded: dict[Node, Way], length: sympy.Symbol) -> dict[str, int]:
    counts = dict.fromkeys(("per token", "attention", "shift", "reduction", "on the whole sequence"), 0)
    for node, need in needs.items():
        if node.op != "call_function" or example(node) is None:
            continue
        for way in [sharded[node]] if node in sharded else filter(None, need.parts.values()):
            counts[way.kind] += 1
        if node not in sharded and need.whole_for:
            counts["on the whole sequence"] += any(
                size.has(length) for x in (node, *operands(node)) for size in shape(x)
            )
    return counts
