"""Deciding how one call of a torch function runs on shards. Nothing here touches a value or another rank.

The call is recorded on tensors with the whole shapes and no values. `propagate` then gives each of its operators the
placement that its operands need and the one that its results have.
"""

import operator
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seqpar._compat.torch import FakeTensor, TorchDispatchMode, builtin_of, no_modes
from seqpar._compat.tracing import schema
from seqpar.models.arguments import PLAIN, leaves, mapped, tensors_in
from seqpar.models.placement import PACKED, Placement
from seqpar.models.propagate import SPLITS, NeedsAllTokens, NoRule, Propagation, cuts_of, propagate
from seqpar.models.rules import RESHAPES, Operation, name_of
from seqpar.models.shapes import ShapeOnly, Spec, without_values
from seqpar.models.tensor.reductions import spelled_out
from seqpar.models.tensor.split import Described, SplitTensor

aten = torch.ops.aten
# They take a dtype and a device from their tensor, and nothing else.
_FROM_NOTHING = {"new_zeros", "new_ones", "new_full", "new_empty", "new_empty_strided"}
# Of their dims, only that of the batch may be empty.
_TAKES_NO_EMPTY_DIM = re.compile("pool|upsample|_pad[12]d|convolution|im2col")
_VALUES = *PLAIN, torch.layout
_PLAIN_TENSORS = Tensor, nn.Parameter, FakeTensor


# In the place of a rank: the program is for any rows of deferred tensors.
ANY_ROWS = -1


class Rows:
    """Among the sizes in a program for any rows, their number."""


class Operand:
    """The tensor of this number: the call's arguments count first, and then all results in turn."""

    def __init__(self, number: int) -> None:
        self.number = number


class Instruction(NamedTuple):
    op: Any  # None for a move, whose arguments are a tensor, its placement and the one that it needs
    args: tuple
    operands: tuple[tuple[int, int], ...]  # the place among `args` of each, and its number
    lists: tuple[int, ...]  # the places of lists that hold operands
    kwargs: dict
    results: tuple[int, ...]
    # What makes it more than a call of `op`: "move", "rows", "random" for each token, or "partial" if the ranks'
    # results have to be combined.
    kind: str | None = None


@dataclass(eq=False)
class Program:
    instructions: list[Instruction]
    tensors: list[Described]  # by number
    bases: list[int | None]  # by number: the argument whose memory it shares
    result: Any  # with operands for tensors
    changed: set[int]  # the arguments that are written to

    def __post_init__(self) -> None:
        """Most calls are one operator on all their tensors and then some constants. `only` has those."""
        self.only: tuple[Any, tuple, dict] | None = None
        if len(self.instructions) == 1 and not (step := self.instructions[0]).kind and not step.lists:
            count = len(self.tensors) - 1
            if step.operands == tuple(zip(range(count), range(count), strict=True)) and step.results == (count,):
                self.only = (step.op, step.args[count:], step.kwargs) if type(self.result) is Operand else None

    def run(self, given: list[Any], unusual: Callable[[Instruction, list], Any]) -> list[Any]:
        """Return all tensors by number, from the plain ones for the arguments."""
        values = given + [None] * (len(self.tensors) - len(given))
        for step in self.instructions:
            arguments = list(step.args)
            for place, number in step.operands:
                arguments[place] = values[number]
            for place in step.lists:
                arguments[place] = [values[x.number] if type(x) is Operand else x for x in arguments[place]]
            made = unusual(step, arguments) if step.kind else step.op(*arguments, **step.kwargs)
            for number, y in zip(step.results, made if isinstance(made, list | tuple) else [made], strict=False):
                values[number] = y
        return values


def frozen(args: tuple, kwargs: dict, tensors: list[Tensor]) -> tuple:
    """Return all of a call's arguments that its program depends on, as one flat key. Its tensors join `tensors`.

    A type stands before each value, which keeps 1, 1.0 and True apart. Torch functions must be off.
    """
    key: list[Any] = [len(args), tuple(kwargs)]
    waiting = [*args, *kwargs.values()][::-1]
    while waiting:
        x = waiting.pop()
        kind = type(x)
        if kind is SplitTensor:
            if x.mirrors or x.grad_fn is not x.node:
                x.refresh()
            tensors.append(x)
            key += kind, x.described
        elif kind in _PLAIN_TENSORS and x.layout == torch.strided:
            tensors.append(x)
            key += Tensor, (x.shape, x.stride(), x.dtype, x.device, x.requires_grad)
        elif kind is tuple or kind is torch.Size or isinstance(x, list):
            key += list if isinstance(x, list) else tuple, len(x)
            waiting += reversed(x)
        elif kind is slice:
            key += kind, 3
            waiting += x.step, x.stop, x.start
        elif isinstance(x, _VALUES) or (hasattr(x, "__array_interface__") and not x.shape):
            key += kind, x
        else:
            raise TypeError(f"a {kind.__name__}")
    return tuple(key)


@lru_cache(maxsize=20_000)
def program_for(func: Any, key: tuple, rank: int, surroundings: Hashable) -> Program | str:
    """Return the operators to run on shards, or the reason that the call must be gathered.

    `surroundings` is what else torch's choice of operators depends on.
    """
    recorder, (count, names), parts = _Recorder(rank), key[:2], iter(key[2:])
    name = getattr(func, "__name__", func)
    try:
        with no_modes(), torch.inference_mode(False):
            args, kwargs = [recorder.thawed(parts) for _ in range(count)], {x: recorder.thawed(parts) for x in names}
            with recorder:
                result = func(*args, **kwargs)
        if not all(isinstance(x, (Tensor, *_VALUES)) for x in leaves(result)):
            return f"{name} reads all tokens"
        result = mapped(lambda x: Operand(vars(x)["number"]), result, Tensor)
    except NeedsAllTokens as reason:
        return str(reason)
    except Exception:  # if the call is at fault, it fails again on whole tensors
        return f"{name} depends on the values of its tokens"
    return Program(recorder.instructions, recorder.tensors, recorder.bases, result, recorder.changed)


class _Recorder(TorchDispatchMode):
    def __init__(self, rank: int) -> None:
        super().__init__()
        self.rank, self.changed, self._constant = rank, set[int](), set[int]()
        self._takes_extreme = False
        self.tensors: list[Described] = []
        self.bases: list[int | None] = []
        self.instructions: list[Instruction] = []

    def thawed(self, parts: Iterator[Any]) -> Any:
        kind, value = next(parts), next(parts)
        if kind in (list, tuple, slice):
            values = [self.thawed(parts) for _ in range(value)]
            return slice(*(x if x is None else operator.index(x) for x in values)) if kind is slice else kind(values)
        if kind not in (Tensor, SplitTensor):
            return value
        spec, placement = value if kind is SplitTensor else (Spec(tuple(value[0]), *value[1:4]), None)
        number = self._number(x := ShapeOnly(spec), placement, len(self.tensors))
        self._constant |= {number} if kind is Tensor and not value[4] else set()
        return x

    def _number(self, x: Tensor, placement: Placement | None, base: int | None = None) -> int:
        if "number" not in vars(x):
            vars(x)["number"] = len(self.tensors)
            self.tensors.append(Described(Spec.of(x), placement))
            self.bases.append(base)
        return vars(x)["number"]

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.prim.device.default:
            return Spec.of(args[0]).device
        if op.namespace != "aten" or tensors_in(kwargs):
            raise NoRule(f"there is no rule for {name_of(op)}")
        op = aten.clone.default if op is aten.lift_fresh.default else op  # of a constant, which the program keeps
        result = without_values(op, args, kwargs)
        operands, made = tensors_in(args), tensors_in(result)
        numbers = [vars(x).get("number") for x in operands]
        has = [None if number is None else self.tensors[number].placement for number in numbers]
        found, local = Propagation(has, [None] * len(made)), None
        if any(has) and name_of(op) not in _FROM_NOTHING:
            if not made or op is aten.view.dtype or name_of(op) == "native_group_norm":  # the last is told its sizes
                raise NeedsAllTokens(f"{name_of(op)} reads all tokens")
            call = Operation(op, args, kwargs, [x.shape for x in operands], [x.dtype for x in operands], made[0].shape)
            try:
                found = self._propagated(call, has, shapes := [x.shape for x in made])
            except NeedsAllTokens:
                is_even = self.rank != ANY_ROWS and all(x.sequence != PACKED and all(x.spread.counts) for x in has if x)
                if not is_even or (spelled := spelled_out(call, self._extreme)) is None:
                    raise
                with self:
                    return spelled()
            local = _with_local_sizes(call, has[0], found.gives, shapes, self.rank)
        base = self.bases[numbers[0]] if numbers and numbers[0] is not None else None
        if schema(op).is_mutable:
            if list(found.needs[:1]) != has[:1] or list(found.gives[:1]) != has[:1]:
                raise NeedsAllTokens(f"{name_of(op)} writes to tokens by their place")
            self.changed |= set() if base is None else {base}
        moved = iter([self._moved(*each) for each in zip(operands, has, found.needs, strict=True)])
        args = mapped(lambda _: next(moved), args, Tensor)
        base = base if op.is_view or op is aten._unsafe_view.default else None
        if local is not None:
            op, args, kwargs = local[0], (args[0], *local[1:]), {}
        is_random = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()) and any(found.gives)
        results = tuple(self._number(x, placed, base) for x, placed in zip(made, found.gives, strict=True))
        kind = "random" if is_random else "partial" if found.is_partial else None
        if self.rank == ANY_ROWS and (kind or any(x and x[1:3] != (1, 1) for x in found.gives)):
            raise NeedsAllTokens(f"{name_of(op)} needs more than a few rows")
        kind = "rows" if local and len(local) > 1 and isinstance(local[1], list) and Rows in local[1] else kind
        self._add(op if found.is_partial else builtin_of(op), args, kwargs, results, kind)
        return result

    def _propagated(self, call: Operation, has: Sequence[Placement | None], shapes: list[Any]) -> Propagation:
        if self._takes_extreme:
            self._takes_extreme = False
            return Propagation(has, [None], is_partial=True)
        found = propagate(call, has, shapes)
        if (placed := found.needs[0]) and _TAKES_NO_EMPTY_DIM.search(name := name_of(call.target)):
            is_batch = placed.dim == 0 and (len(call.shapes[0]) > 3 or name == "convolution")
            if not (is_batch or all(placed.spread.counts)):
                raise NeedsAllTokens(f"{name} cannot run on a rank that has no tokens")
        if self.rank == ANY_ROWS and len({x.spread for x in (*has, *found.needs, *found.gives) if x}) > 1:
            raise NeedsAllTokens(f"{name_of(call.target)} picks rows by their place")
        return found

    def _extreme(self, op: Any, x: Tensor, dims: list[int]) -> Tensor:
        self._takes_extreme = True
        return op(x, dims, True)

    def _moved(self, x: Tensor, has: Placement | None, needs: Placement | None) -> Any:
        given: Any = Operand(vars(x)["number"]) if "number" in vars(x) else x
        if has == needs:
            return given
        if has is not None and self.rank == ANY_ROWS:
            raise NeedsAllTokens("it pairs rows with columns")
        number = self._number(ShapeOnly(Spec.of(x)), needs)
        is_plain = needs is not None and needs[1:4] == (1, 1, 0) and vars(x).get("number") in self._constant
        if needs and is_plain and self.rank != ANY_ROWS and len(runs := needs.spread.runs[self.rank]) == 1:
            self._add(builtin_of(aten.slice.Tensor), (given, needs.dim, runs[0].start, runs[0].stop), {}, (number,))
        else:
            self._add(None, (given, has, needs), {}, (number,), "move")
        return Operand(number)

    def _add(self, op: Any, args: tuple, kwargs: dict, results: tuple[int, ...], kind: str | None = None) -> None:
        operands = tuple((place, x.number) for place, x in enumerate(args) if type(x) is Operand)
        lists = tuple(place for place, x in enumerate(args) if type(x) is list and leaves(x, Operand))
        self.instructions.append(Instruction(op, args, operands, lists, kwargs, results, kind))


def _with_local_sizes(
    op: Operation, has: Placement | None, gives: Sequence[Placement | None], shapes: Sequence[Sequence[int]], rank: int
) -> tuple | None:
    """Return another operator and its arguments after the first, if those of `op` count all tokens."""
    name, placed = name_of(op.target), gives[0]
    if has is None:
        return None
    if name in (*RESHAPES, "slice") and op.shape == op.shapes[0]:
        return (aten.alias.default,)
    if placed and name in (*RESHAPES, "expand"):
        sizes: list[Any] = list(placed.local_shape(op.shape, rank))
        sizes[placed.dim] = Rows if rank == ANY_ROWS else sizes[placed.dim]
        return op.target if name == "expand" else aten.reshape.default, sizes
    if name not in ("slice", *SPLITS) or op.dims() != [has.dim]:
        return None
    sizes = [0 if each is None else each.local_shape(op.shape, rank)[has.dim] for each in gives]
    if name != "slice":
        return aten.split_with_sizes.default, sizes, has.dim
    start = has.spread.held_before(cuts_of(op, has.dim, shapes)[0].start // has.inner, rank) * has.inner
    return aten.slice.Tensor, has.dim, start, start + sizes[0]
