"""What the rewrite did to one graph."""

import linecache
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import sympy
from torch.fx import Node

from seqpar.models.graph.capture import Captured
from seqpar.models.graph.follow import Needs, held
from seqpar.models.graph.nodes import example, is_random, module_of, operands, shape, source_of
from seqpar.models.graph.strategies import Strategy, has_rule
from seqpar.models.plan import Entry, Plan
from seqpar.models.rules import name_of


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
    needs: Mapping[Node, Needs], sharded: dict[Node, Strategy], nodes: Sequence[Node], length: sympy.Symbol
) -> tuple[Gather, ...]:
    gathers = []
    for node in nodes:
        if node in needs and held(sharded, node) and needs[node].whole_for:
            user = needs[node].whole_for[-1]
            operation = str(getattr(user.target, "overloadpacket", user.target)).replace("seqpar.captured_", "")
            gathers.append(Gather(shape_text(node, length), operation, source_of(user), _cause(user, sharded)))
    return tuple(gathers)


def plan_of(needs: Mapping[Node, Needs], sharded: dict[Node, Strategy], captured: Captured) -> Plan:
    entries, sizes = (
        {"": Entry("shard", "it is one graph, in which operations run on shards but for those below")},
        [0, 0],
    )
    for node in filter(needs.__contains__, captured.module.graph.nodes):
        if node in sharded and sharded[node].kind == "attention":
            entries.setdefault(module_of(node), Entry("exchange", "attention"))
        for user in needs[node].whole_for if held(sharded, node) else ():
            name = module_of(user) if user.meta.get("gathered") is None else user.meta["gathered"]
            operation = f"{name_of(user.target)} at {os.path.basename(source_of(user))}"
            entries[name] = Entry("gather", f"for {operation}, {_cause(user, sharded)}")
        size = sympy.prod(shape(node), sympy.Integer(1))
        if node.op == "call_function" and size.has(captured.length) and not getattr(node.target, "is_view", False):
            is_whole = node not in sharded and bool(needs[node].whole_for)
            sizes[is_whole] += int(size.subs(dict.fromkeys(size.free_symbols, captured.example_length)))
    return Plan(entries, sizes[True] / max(sum(sizes), 1))


def _cause(user: Node, sharded: dict[Node, Strategy]) -> str:
    if user.meta.get("gathered") is not None:
        return "as the plan says"
    if user in sharded:
        return "which pairs it with other tokens than its own"
    if is_random(user):
        return "whose random numbers must be the same on all ranks"
    return "which works along the sequence" if has_rule(user) else "which has no rule"


def count_operations(
    needs: Mapping[Node, Needs], sharded: dict[Node, Strategy], length: sympy.Symbol
) -> dict[str, int]:
    counts = dict.fromkeys(("per token", "attention", "shift", "reduction", "on the whole sequence"), 0)
    for node, need in needs.items():
        if node.op != "call_function" or example(node) is None:
            continue
        for strategy in [sharded[node]] if node in sharded else filter(None, need.parts.values()):
            counts[strategy.kind] += 1
        if node not in sharded and need.whole_for:
            counts["on the whole sequence"] += any(
                size.has(length) for x in (node, *operands(node)) for size in shape(x)
            )
    return counts
