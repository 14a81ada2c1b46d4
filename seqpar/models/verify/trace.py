"""Recording the operators of one call, on tensors with no values."""

import gc
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from seqpar._compat import torch as private
from seqpar._compat.tracing import (
    function_behind,
    is_checkpoints,
    schema,
)
from seqpar._runtime.autograd_walk import nodes_behind
from seqpar._runtime.changes import Changes
from seqpar._runtime.garbage import without_collection
from seqpar._runtime.randomness import host_states
from seqpar.layout import Layout
from seqpar.models.arguments import PLAIN, leaves, mapped, tensors_in, with_tensors
from seqpar.models.origins import users_line
from seqpar.models.placement import Placement, Placements
from seqpar.models.shapes import ShapeOnly, Spec, without_values
from seqpar.models.verify.footprint import saved_by_guess
from seqpar.models.verify.functions import Communicates, Functions, NoResult, Untraceable
from seqpar.models.verify.lengths import watched_lengths
from seqpar.models.verify.records import Step, Trace, TracedTensor
from seqpar.models.verify.sandbox import sandbox
from seqpar.models.verify.state import State

aten = torch.ops.aten
_READS = aten._local_scalar_dense.default, aten.is_nonzero.default, aten.equal.default, aten.allclose.default


@dataclass
class Subject:
    """What is traced: `run(tracer, tensors)`, which calls `module` or a function."""

    module: nn.Module | None
    run: Callable[["Tracer", list[Tensor]], Any]
    tensors: Sequence[Tensor]  # of which only shapes are used, with their token dims at the length of the trace
    shards: Placements
    others: Any = None  # what else the call can reach
    mode: Callable[["Tracer"], TorchFunctionMode] | None = None
    hides_hooks: bool = False  # those of the user's

    @cached_property
    def state(self) -> State:
        return State(self.module, self.others)


@private.uncompiled
def trace(subject: Subject, lengths: Sequence[int], opaque: Mapping[str, str], picks: Sequence[int] = ()) -> Trace:
    """`opaque` gives modules whose insides are not recorded: "gather", "shard", or "skip" for one that is not run.

    Where the code reads a tensor's value, one is made up: the n-th time, the option `picks[n]`.
    """
    tracer = Tracer(subject, lengths, opaque, picks)
    with sandbox(subject.module, subject.state, written=tracer.trace.written, hides_hooks=subject.hides_hooks):
        before = host_states()
        with without_collection():
            tracer.run()
            if tracer.alive:  # all that the trace made is still in the youngest generation
                gc.collect(0)
        tracer.trace.draws_on_host = host_states() != before
        tracer.trace.escaped = sorted(tracer.alive)
    return tracer.trace


class Tracer(private.TorchDispatchMode):
    def __init__(
        self, subject: Subject, lengths: Sequence[int], opaque: Mapping[str, str], picks: Sequence[int]
    ) -> None:
        super().__init__()
        self.subject, self.lengths, self.opaque, self.picks = subject, lengths, opaque, picks
        self.trace, self.path = Trace(), ""
        self.alive: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self.paths: list[tuple[int, str]] = []  # the next autograd node's number, and the module
        self.function: Any = None  # the call of torch's that is under way
        self.watched = watched_lengths(partial(setattr, self.trace, "looked_at_length", True))
        self._count, self._mark, self._random = 0, object(), set[int]()
        self._modules = {} if subject.module is None else dict(subject.module.named_modules())
        self._budget = 2000 + 100 * len(self._modules)
        # Inside an opaque module: its style, the first number made there, and the earlier tensors that it used.
        self._inside: tuple[str, int, list[TracedTensor]] | None = None
        self._opaque_nodes: list[range] = []

    def run(self) -> None:
        subject = self.subject
        with Changes() as changes, saved_tensors_hooks(self._pack, self._unpack), self, Functions(self):
            for path, module in self._modules.items():
                changes.around_call(module, self.call, path, module)
            try:
                with subject.mode(self) if subject.mode else ExitStack():
                    result = subject.run(self, self._inputs())
                self.note("output", result)
                self.trace.result = with_tensors(result, [ShapeOnly(Spec.of(x)) for x in tensors_in(result)])
                self._trace_backward(tensors_in(result))
            except Exception as error:
                self.trace.error = error.with_traceback(None)

    def _inputs(self) -> list[Tensor]:
        tensors = []
        for x, shard in zip(self.subject.tensors, self.subject.shards, strict=True):
            spec = Spec.of(x)
            tensors.append(
                self.fresh(spec.resized(shard.shape_at(spec.shape, self.lengths) if shard else spec.shape), x)
            )
        self.note("input", (), tensors, self.subject.shards)
        self.trace.learned_inputs = [self._seen(x).number for x in tensors if x.requires_grad]
        self.trace.sizes.clear()  # the caller holds the arguments
        return tensors

    def fresh(self, spec: Spec, *sources: Tensor) -> Tensor:
        """A tensor that wants a gradient if a source does, and whose graph leads to those that the trace made."""
        learned = torch.is_grad_enabled() and any(x.requires_grad for x in sources)
        anchor = ShapeOnly(spec.resized(())._replace(dtype=torch.float32), learned)
        return _Joined.apply(spec, anchor, *(x for x in sources if self._seen(x).number >= 0))

    def note(self, op: Any, given: Any, result: Any = None, note: Any = None, kwargs: dict | None = None) -> Any:
        """Record a step."""
        operands: list[TracedTensor] = []

        def described(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            operands.append(self._seen(x))
            return operands[-1]

        args, kwargs = mapped(described, given), mapped(described, kwargs or {})
        results = [self._seen(x, new=True) for x in tensors_in(result)]
        if self._inside is None:
            self.trace.steps.append(Step(op, args, kwargs, operands, results, self.path, users_line(), note))
        else:
            self._inside[2].extend(x for x in operands if 0 <= x.number < self._inside[1])
        return result

    def _seen(self, x: Tensor, new: bool = False) -> TracedTensor:
        if type(x) is not ShapeOnly:
            return TracedTensor(-1, tuple(x.shape), x.dtype)
        mark, number = vars(x).get("seen", (None, -1))
        if mark is not self._mark and new and "seen" not in vars(x):
            mark, number = vars(x)["seen"] = self._mark, self._count
            self._count += 1
            self.trace.sizes[number] = x.spec.nbytes
            if self._inside is None:
                self.alive[number] = x
        return TracedTensor(number if mark is self._mark else -1, x.spec.shape, x.spec.dtype)

    def _pack(self, x: Tensor) -> tuple:
        self.trace.saved.add(self.trace.memory_of(self._seen(x).number))
        # The graph holds no tensor, so that one which is still alive afterwards was kept by the code.
        return Spec.of(x), vars(x).get("seen", (None, -1))

    def _unpack(self, packed: tuple) -> Tensor:
        x = ShapeOnly(packed[0])
        vars(x)["seen"] = packed[1]
        return x

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, self._budget = kwargs or {}, self._budget - 1
        if self._budget < _pieces(op, args):
            raise NoResult("it runs too many operations to follow, as a loop over tokens does")
        if op.namespace == "profiler" or op is torch.ops.prim.device.default:
            return op(*args, **kwargs)
        if "c10d" in op.namespace:
            raise Communicates("it communicates between ranks itself")
        if op in _READS:
            return self.note(op, args, None) or self._made_up(args[0], op is _READS[0])
        if op is aten.lift_fresh.default:
            values = args[0].tolist() if type(args[0]) is Tensor and not args[0].is_meta else None
            return self.note("constant", (repr(values),), ShapeOnly(Spec.of(args[0])))
        try:
            result, is_random = without_values(op, args, kwargs), torch.Tag.nondeterministic_seeded in op.tags
        except (RuntimeError, NotImplementedError) as error:
            if torch.Tag.dynamic_output_shape in op.tags or isinstance(error, NotImplementedError):
                raise NoResult(f"the shape that {op.__name__} gives depends on the values of tensors") from None
            raise
        self.note(op, args, result, self.function if is_random else None, kwargs)
        made = tensors_in(result)
        if is_random or (self._random and any(self._seen(x).number in self._random for x in tensors_in(args))):
            self._random.update(self._seen(x).number for x in made)
            self.trace.draws_when_gathered |= self._inside is not None and self._inside[0] == "gather"
            self.trace.draws_when_trusted |= self._inside is not None and self._inside[0] != "gather"
        if op.is_view or op is aten._unsafe_view.default:
            base = self.trace.memory_of(self._seen(args[0]).number)
            self.trace.views.update((self._seen(x).number, base) for x in made)
        elif not schema(op).is_mutable:
            size = sum(Spec.of(x).nbytes for x in made)
            self.trace.bytes_made[self.path] = self.trace.bytes_made.get(self.path, 0) + size
        return result

    def _made_up(self, x: Tensor, is_number: bool) -> Any:
        options: Sequence[Any] = (False, True)
        if is_number and x.dtype != torch.bool:
            options = (1, 0) if self._seen(x).number in self._random else (1, 0, 1 << 20, -(1 << 20))
            options = [float(n) if x.dtype.is_floating_point else n for n in options]
        if self._inside is not None:
            return options[0]
        self.trace.reads_numbers |= len(options) > 2
        self.trace.options.append(len(options))
        asked = len(self.trace.options)
        return options[self.picks[asked - 1] if asked <= len(self.picks) else 0]

    def call(self, path: str, module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer, style = self.path, self.opaque.get(path)
        self.path = self.trace.failed_in = path
        if style is not None and self._inside is None:
            result = self._call_opaque(style, outer, module, call, (args, kwargs))
        else:
            if any(private.hook_tables(module)[2:]):
                self.note("gradient hook", ())
            result = call(*args, **kwargs)
        self.path = self.trace.failed_in = outer
        if self._inside is None:
            self.trace.returned.setdefault(path, []).extend(self._seen(x).number for x in tensors_in(result))
        return result

    def _call_opaque(self, style: str, outer: str, module: nn.Module, call: Callable[..., Any], given: Any) -> Any:
        path, sources, first_node = self.path, tensors_in(given), private.next_node_number()
        smuggled: list[TracedTensor] = []
        self._inside, budget = (style, self._count, smuggled), self._budget
        try:
            copies = self.note("copies", (), [self.fresh(Spec.of(x), x) for x in sources])
            args, kwargs = with_tensors(given, copies)
            try:
                result = self._unseen(module, copies) if style == "skip" else call(*args, **kwargs)
            except Exception as error:
                if not copies or not (style == "shard" or isinstance(error, NoResult)):
                    raise
                result = self._unseen(module, copies)
                self.trace.draws_when_gathered |= style == "gather"
                self.trace.draws_when_trusted |= style != "gather"
        finally:
            self._inside, self._budget = None, budget
        self._opaque_nodes.append(range(first_node, private.next_node_number()))
        made = tensors_in(result)
        result = with_tensors(result, [self.fresh(Spec.of(x), x, *sources) for x in made])
        changed = any(private.version_of(x) for x in copies)
        self.path = outer
        plain = [x for x in leaves(result) if not isinstance(x, Tensor)]
        return self.note(style, (given, plain), result, (path, smuggled, changed))

    def _unseen(self, module: nn.Module, inputs: list[Tensor]) -> Tensor:
        """Stand in for a module that is not run. Its result is like its first input."""
        spec = Spec.of(inputs[0])
        self.trace.unseen_bytes += saved_by_guess(module, [Spec.of(x) for x in inputs])
        width = getattr(module, "out_features", spec.shape[-1])
        return ShapeOnly(spec.resized((*spec.shape[:-1], width)), inputs[0].requires_grad)

    def _trace_backward(self, outputs: list[Tensor]) -> None:
        """An autograd.Function may do anything to its gradients. Those of torch's own operators follow from them."""
        for node in sorted(nodes_behind(outputs), key=private.node_number):
            kind = function_behind(node)
            is_opaque = any(private.node_number(node) in nodes for nodes in self._opaque_nodes)
            if kind is None or is_opaque or kind.__module__.startswith(("torch.", "seqpar.", "deepspeed.")):
                continue
            self.path = self.trace.failed_in = self._made_in(private.node_number(node))
            like = Spec.of(outputs[0])
            specs = [like.resized(shape)._replace(dtype=dtype) for shape, dtype in private.gradient_specs(node)]
            with torch.no_grad():
                node.apply(*self.note("gradients", (), [ShapeOnly(spec) for spec in specs]))  # type: ignore[attr-defined]

    def _made_in(self, node: int) -> str:
        return next((path for number, path in self.paths if number > node), "")

    # What follows stands in for calls that would send or tile.

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, options: Any, tokens: int = 2, by_key: Tensor | None = None
    ) -> Tensor:
        """`tokens` is their dim. `by_key` is a mask that may be cut along its last dim."""
        self.trace.attends.add(self.path)
        self.trace.drops_attention |= isinstance(options, dict) and bool(options.get("dropout_p"))
        self.trace.attends_in_checkpoint |= is_checkpoints(private.saved_tensor_hooks())
        sources = [x for x in (q, k, v, by_key, *tensors_in(options)) if x is not None]
        shape = *Spec.of(q).shape[:-1], Spec.of(v).shape[-1]
        out = self.fresh(Spec.of(q).resized(shape), *sources)
        return self.note("attention", (q, k, v, by_key, options), out, tokens)

    def exchange(
        self,
        what: str,
        tensors: Sequence[Tensor],
        dim: int,
        others: Any,
        like: Tensor,
        width: int | None = None,
        dtype: torch.dtype | None = None,
        margin: int = 0,
    ) -> Tensor:
        """Work across the tokens in `dim` of `tensors`. Its result is `like` one of them, or has another last dim."""
        self.trace.mixes.add((self.path, what))
        spec = Spec.of(like)
        spec = spec.resized((*spec.shape[:-1], width or spec.shape[-1]))._replace(dtype=dtype or spec.dtype)
        out = self.fresh(spec, *tensors, *tensors_in(others)) if spec.dtype.is_floating_point else ShapeOnly(spec)
        return self.note("exchange", (list(tensors), others), out, (dim, margin))

    def seqpar_scan(
        self, fn: Any, *tensors: Tensor, layout: Any, weights: Any = (), values: Any = None, **_: Any
    ) -> Tensor:
        if layout is not None:
            self._refuse_when_gathered()
        return self.exchange("a recurrence", tensors, 1, list(weights), tensors[values or 0])

    def seqpar_halo(
        self, x: Tensor, layout: Any, dim: int, *, before: int = 0, after: int = 0, apply: Any = None
    ) -> Tensor:
        like = spec = Spec.of(x)
        if layout is not None:
            self._refuse_when_gathered()
            if apply is None:
                wide = Placement(dim % x.ndim).shape_at(spec.shape, [spec.shape[dim] + before + after])
                like_x = ShapeOnly(spec.resized(wide))
                return self.exchange("a convolution", [x], dim % x.ndim, (), like_x, margin=before + after)
            with private.no_modes():
                like = Spec.of(
                    apply(ShapeOnly(spec.resized(Placement(dim % x.ndim).shape_at(spec.shape, [before + after + 2]))))
                )
        shape = Placement(dim % x.ndim).shape_at(like.shape, [spec.shape[dim]])
        return self.exchange("a convolution", [x], dim % x.ndim, (), ShapeOnly(like.resized(shape)))

    def seqpar_attention(
        self, q: Tensor, k: Tensor, v: Tensor, layout: Any = None, *, joint: Any = None, **options: Any
    ) -> Any:
        self._refuse_when_gathered()
        out = self.attend(q, k, v, {name: x for name, x in options.items() if isinstance(x, (Tensor, *PLAIN))})
        if joint is None:
            return out
        return out, self.attend(joint.q, joint.k, joint.v, "joint")

    def seqpar_function(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, layout: Any = None, **kwargs: Any
    ) -> Tensor:
        self._refuse_when_gathered()
        kwargs.pop("kv_layout", None)
        return self.attend(q, k, v, kwargs, module.dims.index("S"))

    def seqpar_tiled(
        self, module: nn.Module, tokens: Any, dim: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        return forward(*args, **kwargs)

    def seqpar_positions(self, layout: Layout) -> Tensor:
        self._refuse_when_gathered()
        spec = Spec((int.__index__(layout.local_len),), (1,), torch.int64, layout.mesh.device)
        return self.note("cut", (), ShapeOnly(spec), 0)

    def seqpar_shard(self, layout: Layout, x: Tensor, dim: int) -> Tensor:
        return self._resized("cut", x, dim, layout.seq_len, layout.local_len)

    def seqpar_gather(self, layout: Layout, x: Tensor, dim: int) -> Tensor:
        return self._resized("join", x, dim, layout.local_len, layout.seq_len)

    def _resized(self, op: str, x: Tensor, dim: int, before: int, after: int) -> Tensor:
        self._refuse_when_gathered()
        spec = Spec.of(x)
        if spec.shape[dim] != int.__index__(before):
            raise Untraceable(f"it passes its layout a tensor whose dim {dim} is not the tokens")
        shape = Placement(dim % x.ndim).shape_at(spec.shape, [int.__index__(after)])
        return self.note(op, (x,), self.fresh(spec.resized(shape), x), dim % x.ndim)

    def _refuse_when_gathered(self) -> None:
        if self._inside is not None and self._inside[0] == "gather":
            raise Communicates("it calls seqpar itself, so it cannot be gathered")


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spec: Spec, *sources: Tensor) -> Tensor:
        return ShapeOnly(spec)


def _pieces(op: Any, args: tuple) -> int:
    """How many tensors an operator makes of one, where that may be one for each token."""
    if op is aten.unbind.int:
        return args[0].shape[args[1] if len(args) > 1 else 0]
    if op in (aten.split.Tensor, aten.unsafe_split.Tensor):
        return args[0].shape[args[2] if len(args) > 2 else 0] // max(args[1], 1)
    return 0
