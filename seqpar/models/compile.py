"""The one way to compile a block, however that was asked for.

Dynamo traces a block that gets split tensors on stand-ins with the whole shapes, and keeps its guards. For each
length, the graph that it finds is run on split tensors with no values, which gives this rank's own operators. Those are
compiled.
"""

import warnings
import zlib
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, fx, nn

from seqpar._compat.torch import is_view, no_autocast, no_modes, uncompiled, with_recompile_limit
from seqpar._compat.tracing import dynamo_errors, fake_graph, has_a_size_from_data, schema, view_without_memory
from seqpar.errors import SeqparError, SeqparWarning
from seqpar.models.arguments import mapped, tensors_in, with_tensors
from seqpar.models.tensor.journal import Journal
from seqpar.models.tensor.recipes import Form, put_together, taken_apart
from seqpar.models.tensor.runner import NeedsWholeTensors, NotInAGraph, Runner
from seqpar.models.tensor.split import SplitTensor

GRAPHS = 64
# The runner of the pass in which blocks get split tensors.
present_runner: ContextVar[Runner | None] = ContextVar("seqpar_runner", default=None)


class CompiledBlock:
    """It stands around `forward` alone, so checkpointing and FSDP2's hooks stay outside the graph."""

    def __init__(self, name: str, block: nn.Module, options: dict[str, Any]) -> None:
        self.name, self.block, self.options, self.is_eager = name, block, options, False
        self._is_stock = "forward" not in vars(block)
        self._compiled: dict[Hashable, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compiled": {}}

    def stays_eager(self, reason: str) -> None:
        """Say that the block runs uncompiled, or refuse that."""
        what = f"{self.name or type(self.block).__name__} cannot be compiled as one graph: {reason}."
        if self.options.get("fullgraph"):
            raise SeqparError(f"{what} Leave fullgraph=True out, to let it run uncompiled.")
        if not self.is_eager:
            warnings.warn(f"{what} It runs uncompiled.", SeqparWarning, stacklevel=2)
        self.is_eager = True

    def forward(self, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.is_eager or (runner := present_runner.get()) is None or runner.is_styled:
            return inner(*args, **kwargs)
        if not self._compiled:
            # diffusers marks its classes so that Dynamo cannot look a method up in them.
            forward = MethodType(type(self.block).forward, self.block) if self._is_stock else inner
            traced = torch.compile(forward, backend=_Backend.of(self.options), fullgraph=True)
            self._compiled[None] = with_recompile_limit(traced, GRAPHS)
        runner.memo["has voted"] = False
        runner.note_checkpoint()
        try:
            with no_modes(), torch.compiler.set_stance("default"):
                stand_ins = {id(x): _stand_in(x) for x in tensors_in((args, kwargs)) if type(x) is SplitTensor}
                shown, named = mapped(lambda x: stand_ins[id(x)], (args, kwargs), SplitTensor)
                return mapped(_real, self._compiled[None](*shown, **named), Tensor)
        except Exception as error:
            if not runner.memo["has voted"]:  # nothing has run, and an error of the block's own comes again below
                runner.meet("a compiled graph")
            elif not isinstance(error, (NotInAGraph, *dynamo_errors())):
                raise
            self.stays_eager(str(error).strip().partition("\n")[0])
        return inner(*args, **kwargs)


def _stand_in(x: SplitTensor) -> Tensor:
    """Return a plain tensor like `x`. It has no memory, so code that keeps it cannot read wrong values."""
    empty = view_without_memory(*x.described.spec)
    vars(empty)["stands_for"] = x
    return empty.requires_grad_(x.requires_grad)


def _real(x: Any) -> Any:
    return getattr(x, "__dict__", {}).get("stands_for", x)


@dataclass
class _Lowered:
    """One graph of Dynamo's at one length."""

    run: Callable[..., Any]
    constants: list[Any]
    forms: tuple[Form | None, ...]  # of its results
    result: Any  # with empty tensors
    journal: Journal
    messages: int  # a checksum of its calls that send
    is_pure: bool  # it changes no tensor in place


class _Backend:
    """Blocks share their graphs only if they share the backend."""

    _all: list["_Backend"] = []  # noqa: RUF012

    def __init__(self, options: dict[str, Any]) -> None:
        self.options, self._families = options, dict[str, list[_Member]]()

    @classmethod
    def of(cls, options: dict[str, Any]) -> "_Backend":
        options = options | {"fullgraph": True}
        if (found := next((each for each in cls._all if each.options == options), None)) is None:
            cls._all[:] = *cls._all[-GRAPHS:], (found := cls(options))
        return found

    def __call__(self, graph: fx.GraphModule, inputs: list[Tensor]) -> Callable[..., Any]:
        return uncompiled(partial(self._run, graph, {}))

    def _run(self, graph: fx.GraphModule, known: dict[Hashable, _Lowered], *inputs: Any) -> Any:
        runner, xs = present_runner.get(), list(map(_real, inputs))
        assert runner is not None
        plain, forms = taken_apart(xs)
        numbers = [x for x in xs if not isinstance(x, Tensor)]
        key = forms, *((x.shape, x.stride(), x.requires_grad) for x in plain), *numbers, runner.mesh, runner.how
        if key not in known:
            if len(known) >= GRAPHS:
                del known[next(iter(known))]
            known[key] = self._lower(graph, xs, plain, forms, runner)
        lowered, runner.memo["has voted"] = known[key], True
        if set(runner.meet("a compiled graph", lowered.messages)) != {lowered.messages}:
            raise NotInAGraph("its code differs between the ranks")
        if lowered.is_pure:  # a graph for any length guards on a view's base, so the first block would get its own
            plain = [x.clone() if is_view(x) and x.requires_grad and x.is_contiguous() else x for x in plain]
        with no_autocast():  # the graph has its casts
            made = lowered.run(*plain, *lowered.constants)
        runner.journal.take_over(lowered.journal)
        for x in xs:
            if type(x) is SplitTensor and x.recipe is None:
                x.after_a_change()
        return with_tensors(lowered.result, put_together(made, lowered.forms, runner))

    def _lower(self, graph: fx.GraphModule, xs: list, plain: list[Tensor], forms: tuple, runner: Runner) -> _Lowered:
        for node in graph.graph.nodes:
            if node.op == "get_attr":
                raise NotInAGraph("it has an autograd.Function or a checkpoint")
            if has_a_size_from_data(node):
                raise NotInAGraph("the size of a tensor in it depends on the data")
        tracing = replace(runner, in_graph=True, memo={}, journal=Journal({}, lists=runner.journal.lists))
        ended: list[Any] = []

        def on_shards(*local: Tensor) -> list[Tensor]:
            tracing.memo["inputs"] = set(map(id, local))
            with runner.watch(tracing) if runner.watch else nullcontext():
                result = _Lines(graph, tracing.journal).run(*with_tensors(xs, put_together(local, forms, tracing)))
            made, made_forms = taken_apart(result)
            ended.extend((made_forms, with_tensors(result, [torch.empty(0)] * len(made_forms))))
            return made

        try:
            local = fake_graph(on_shards, plain)
        except (NeedsWholeTensors, RuntimeError) as error:
            raise NotInAGraph(str(error)) from error
        sends = [node.args[0] for node in local.graph.nodes if "seqpar.call" in str(node.target)]
        run, constants = _compiled_for_any_length(local, [x.shape for x in plain], self._families, self.options)
        hollow = with_tensors(ended[1], [torch.empty(0)] * len(ended[0]))
        is_pure = not any(schema(x.target).is_mutable for x in local.graph.nodes if hasattr(x.target, "namespace"))
        messages = 1 + zlib.crc32(repr(sends).encode())
        return _Lowered(run, constants, ended[0], hollow, tracing.journal, messages, is_pure)


class _Lines(fx.Interpreter):
    """It tells the journal which line of the user's each call comes from."""

    def __init__(self, graph: fx.GraphModule, journal: Journal) -> None:
        super().__init__(graph)
        self.journal, self.extra_traceback = journal, False

    def run_node(self, node: fx.Node) -> Any:
        places = [line.split('"') for line in (node.stack_trace or "").splitlines() if line.lstrip().startswith("File")]
        self.journal.line = f"{places[-1][1]}:{places[-1][2].split(',')[1].split()[1]}" if places else None
        if "set_grad_enabled" in str(node.target):
            raise NotInAGraph("it has a block with no gradients")
        return super().run_node(node)


@dataclass
class _Member:
    """One of a family of graphs that differ only in their numbers and in the shapes of their tensors."""

    numbers: list[Any]
    shapes: list[torch.Size]
    groups: list[int | None]  # for each number: None if it is a part of `run`, or the first that must equal it
    run: Callable[..., Any]

    def serves(self, numbers: list[Any]) -> bool:
        pairs = enumerate(zip(numbers, self.groups, strict=True))
        return all(x == (self.numbers[at] if group is None else numbers[group]) for at, (x, group) in pairs)


def _compiled_for_any_length(
    graph: fx.GraphModule, shapes: list[torch.Size], families: dict[str, list[_Member]], options: dict[str, Any]
) -> tuple[Callable[..., Any], list]:
    """Return a compiled function and its further arguments: the graph's tensors, and the numbers that have changed.

    The first length has a graph of its own, and keeps it, as a checkpoint's recomputation needs.
    """
    numbers: list[Any] = []
    tensors = [getattr(graph, str(node.target)) for node in graph.graph.nodes if node.op == "get_attr"]
    code = _rebuilt(graph, lambda x: numbers.append(x) or type(x).__name__, 0).code  # type: ignore[func-returns-value]
    family, is_static = families.setdefault(code, []), options.get("dynamic") is False
    general = [] if is_static else [each for each in family[1:] if each.serves(numbers)]
    member = next((each for each in family if (each.numbers, each.shapes) == (numbers, shapes)), None)
    if (member := member or next(iter(general), None)) is None:
        columns = list(zip(*(each.numbers for each in family if not is_static), numbers, strict=True))
        firsts = {column: at for at, column in reversed(list(enumerate(columns)))}
        groups = [firsts[column] if len(set(column)) > 1 else None for column in columns]
        lifted, slots = _lifted(groups), iter(groups)
        rebuilt = _rebuilt(graph, lambda x: x if (at := next(slots)) is None else _Slot(lifted.index(at)), len(lifted))
        options = options | {"dynamic": bool(family) and not is_static}
        run = torch.compile(rebuilt.forward, **options)
        family.append(member := _Member(numbers, shapes, groups, with_recompile_limit(run, GRAPHS)))
    return member.run, [*tensors, *(numbers[at] for at in _lifted(member.groups))]


def _lifted(groups: list[int | None]) -> list[int]:
    return sorted({at for at in groups if at is not None})


class _Slot(int):
    """The place of a number among those that a graph takes as arguments."""


def _rebuilt(source: fx.GraphModule, convert: Callable[[Any], Any], slots: int) -> fx.GraphModule:
    """Return the graph with its own tensors as arguments, and each finite number converted."""
    graph, nodes = fx.Graph(), list(source.graph.nodes)
    inputs = [node for op in ("placeholder", "get_attr") for node in nodes if node.op == op]
    values = {node: graph.placeholder(f"tensor_{place}") for place, node in enumerate(inputs)}
    numbers = [graph.placeholder(f"number_{place}") for place in range(slots)]

    def argument(x: Any) -> Any:
        x = convert(x) if type(x) in (int, float) and abs(x) < float("inf") else x
        return values[x] if isinstance(x, fx.Node) else numbers[x] if type(x) is _Slot else x

    for node in nodes:
        if node not in values:
            args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), argument)  # type: ignore[misc]
            values[node] = graph.create_node(node.op, node.target, args, kwargs)
    return fx.GraphModule({}, graph)
