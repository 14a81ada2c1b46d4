"""Deciding how one call of a torch function runs on shards. Nothing here touches a value or another rank.

The call is recorded on tensors with the whole shapes and no values. Each of its operators then gets, from the table of
rules, the placement that its operands need and the one that its results have.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from seqpar._compat.torch import TorchDispatchMode, no_modes
from seqpar._compat.tracing import schema
from seqpar.models.arguments import mapped, tensors_in
from seqpar.models.follow import ratio
from seqpar.models.rules import RESHAPES, Operation, name_of, reshaped, rule_for
from seqpar.models.shapes import ShapeOnly, Spec, without_values
from seqpar.models.spread.placement import Placement
from seqpar.partition.spans import spans
from seqpar.partition.spread import Spread

aten = torch.ops.aten
Placements = Sequence[Placement | None]
# They take a dtype and a device from their tensor, and nothing else.
_FROM_NOTHING = {"new_zeros", "new_ones", "new_full", "new_empty", "new_empty_strided"}
_SUMS = {"sum", "mm", "bmm"}


class Argument(NamedTuple):
    """A tensor among a call's arguments."""

    spec: Spec
    placement: Placement | None


class Operand(NamedTuple):
    """The tensor of this number: the call's arguments count first, and then all results in turn."""

    number: int
    has: Placement | None = None
    needs: Placement | None = None


class Instruction(NamedTuple):
    op: Any
    args: tuple
    kwargs: dict
    results: tuple[int, ...]
    is_random: bool  # for each token
    is_partial: bool  # the ranks' results have to be added up


class Program(NamedTuple):
    instructions: list[Instruction]
    tensors: list[Argument]  # by number
    result: Any  # with operands for tensors
    changes: bool  # an argument, in place


class NeedsAllTokens(Exception):
    pass


def thawed(frozen: Any, tensor: Callable[[Argument], Any]) -> Any:
    """The arguments that `frozen` stands for. It holds a type before each value, which keeps 1, 1.0 and True apart."""
    if isinstance(frozen, Argument):
        return tensor(frozen)
    kind, *parts = frozen
    if kind in (list, tuple, slice):
        values = [thawed(part, tensor) for part in parts]
        return slice(*values) if kind is slice else kind(values)
    return parts[0]


@lru_cache(maxsize=20_000)
def program_for(func: Any, args: tuple, kwargs: tuple, rank: int, surroundings: Hashable) -> Program | str:
    """Or why the call needs whole tensors. `surroundings` is what else torch's choice of operators depends on."""
    recorder = _Recorder(rank)
    try:
        with no_modes(), torch.inference_mode(False):
            given, named = thawed(args, recorder.argument), dict(thawed(kwargs, recorder.argument))
            with recorder:
                result = func(*given, **named)
        result = mapped(lambda x: Operand(vars(x)["number"]) if isinstance(x, Tensor) else x, result)
    except NeedsAllTokens as reason:
        return str(reason)
    except Exception:  # if the call is at fault, it fails again on whole tensors
        return f"{getattr(func, '__name__', func)} depends on the values of its tokens"
    return Program(recorder.instructions, recorder.tensors, result, recorder.changes)


class _Recorder(TorchDispatchMode):
    def __init__(self, rank: int) -> None:
        super().__init__()
        self.rank, self.changes = rank, False
        self.tensors: list[Argument] = []
        self.instructions: list[Instruction] = []

    def argument(self, described: Argument) -> Tensor:
        x = ShapeOnly(described.spec)
        self._number(x, described.placement)
        return x

    def _number(self, x: Tensor, placement: Placement | None) -> int:
        if "number" not in vars(x):
            vars(x)["number"] = len(self.tensors)
            self.tensors.append(Argument(Spec.of(x), placement))
        return vars(x)["number"]

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.prim.device.default:
            return Spec.of(args[0]).device
        if op.namespace != "aten":
            raise NeedsAllTokens(f"there is no rule for {name_of(op)}")
        op = aten.clone.default if op is aten.lift_fresh.default else op  # of a constant, which the program keeps
        result = without_values(op, args, kwargs)
        operands, made = tensors_in((args, kwargs)), tensors_in(result)
        has = [self.tensors[vars(x)["number"]].placement if "number" in vars(x) else None for x in operands]
        decision = _Local(has, [None] * len(made))
        if any(has) and name_of(op) not in _FROM_NOTHING:
            if not made or "out" in kwargs:
                raise NeedsAllTokens(f"{name_of(op)} reads all tokens")
            call = Operation(op, args, kwargs, [x.shape for x in operands], [x.dtype for x in operands], made[0].shape)
            decision = _decide(call, has, [x.shape for x in made], self.rank)
        if schema(op).is_mutable:
            self.changes = True
            if decision.needs[:1] != has[:1] or decision.gives[:1] != has[:1]:
                raise NeedsAllTokens(f"{name_of(op)} writes to tokens by their place")
        pairs = iter(zip(has, decision.needs, strict=True))

        def operand(x: Any) -> Any:
            pair = next(pairs) if isinstance(x, Tensor) else None
            return Operand(vars(x)["number"], *pair) if pair and "number" in vars(x) else x

        args, kwargs = mapped(operand, (args, kwargs))
        if decision.call is not None:
            op, args, kwargs = decision.call[0], (args[0], *decision.call[1:]), {}
        numbers = tuple(map(self._number, made, decision.gives))
        is_random = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()) and any(decision.gives)
        self.instructions.append(Instruction(op, args, kwargs, numbers, is_random, decision.is_partial))
        return result


class _Local(NamedTuple):
    needs: Placements
    gives: Placements
    call: tuple | None = None  # another operator, and its arguments after the first
    is_partial: bool = False


def _decide(op: Operation, has: Placements, shapes: list[torch.Size], rank: int) -> _Local:
    name, first = name_of(op.target), has[0]
    if first is not None and name in RESHAPES:
        found = reshaped(op.shapes[0], op.shape, first.dim, first.outer, first.spread.length, ratio)
        if found is None or op.target is aten.view.dtype:
            raise NeedsAllTokens(f"{name} folds the tokens into several dims")
        placed = Placement(found[0], first.spread, *found[1:])
        return _Local(has, [placed], (aten.reshape.default, placed.local_shape(op.shape, rank)))
    if first and name in ("slice", "split", "split_with_sizes", "unsafe_split") and op.dims() == [first.dim]:
        return _slices(op, first, shapes, rank)
    if name == "cat":
        dim = op.argument("dim") % len(op.shape)
        if any(each and each.dim == dim for each in has):
            return _join(op, has, dim)
    rule = None if name == "native_group_norm" else rule_for(op.target)  # that one is told its sizes
    names = rule and rule(op)
    if not names or len(names) != len(has) + 1:
        raise NeedsAllTokens(f"there is no rule for {name}")

    def along(label: Hashable, lead: Placement) -> list[Placement | None]:
        return [lead._replace(dim=list(each).index(label)) if label in each else None for each in names]

    labels = [(names[place][each.dim], each) for place, each in enumerate(has) if each]
    kept = [(label, each) for label, each in labels if label is not None and label in names[-1]]
    if not kept:
        label, lead = labels[0]
        if name not in _SUMS or label is None:
            raise NeedsAllTokens(f"{name} mixes tokens")
        return _Local(along(label, lead)[:-1], [None], is_partial=True)
    # Of queries and keys, the queries stay.
    *needs, result = along(*min(kept, key=lambda pair: list(names[-1]).index(pair[0])))
    placed = cast(Placement, result)
    # A norm's statistics may be empty.
    gives = [placed if shape[: placed.dim + 1] == op.shape[: placed.dim + 1] else None for shape in shapes]
    if name in ("split", "split_with_sizes", "unsafe_split"):
        gives = [placed] * len(shapes)
    return _Local(needs, gives, (op.target, placed.local_shape(op.shape, rank)) if name == "expand" else None)


def _slices(op: Operation, placed: Placement, shapes: list[torch.Size], rank: int) -> _Local:
    size, spread, is_one = op.shapes[0][placed.dim], placed.spread, name_of(op.target) == "slice"
    if is_one:
        cuts = [range(*slice(op.argument("start"), op.argument("end"), op.argument("step")).indices(size))]
    else:
        cuts = spans(shape[placed.dim] for shape in shapes)
    if cuts == [range(size)]:
        return _Local([placed], [placed], (aten.alias.default,) if is_one else (_alone,))
    if placed.outer > 1 or any(cut.step > 1 or cut.start % placed.inner or len(cut) % placed.inner for cut in cuts):
        raise NeedsAllTokens(f"{name_of(op.target)} picks tokens by their place")
    tokens = [range(cut.start // placed.inner, (cut.start + len(cut)) // placed.inner) for cut in cuts]
    parts = [placed._replace(spread=spread.part(each)) if each else None for each in tokens]
    sizes = [0 if part is None else part.spread.counts[rank] * placed.inner for part in parts]
    if not is_one:
        return _Local([placed], parts, (aten.split_with_sizes.default, sizes, placed.dim))
    start = spread.held_before(tokens[0].start, rank) * placed.inner
    return _Local([placed], parts, (aten.slice.Tensor, placed.dim, start, start + sizes[0]))


def _alone(x: Tensor) -> list[Tensor]:
    return [aten.alias.default(x)]


def _join(op: Operation, has: Placements, dim: int) -> _Local:
    """Tokens that every rank holds, such as a prompt's, are dealt out too."""
    ranks = len(next(each for each in has if each).spread.runs)
    needs: list[Placement | None] = []
    for shape, each in zip(op.shapes, has, strict=True):
        if len(shape) != len(op.shape) or not shape[dim]:
            needs.append(None)
        elif each and each.dim == dim and each.outer == 1:
            needs.append(each)
        else:
            needs.append(Placement(dim, Spread.even(shape[dim], ranks)))
    parts = [each for each in needs if each]
    inner = math.gcd(*(each.inner for each in parts))
    return _Local(needs, [Placement(dim, Spread.of_joined([_finer(each, inner) for each in parts]), 1, inner)])


def _finer(placed: Placement, inner: int) -> Spread:
    by, spread = placed.inner // inner, placed.spread
    runs = tuple(tuple(range(run.start * by, run.stop * by) for run in own) for own in spread.runs)
    return Spread(spread.length * by, runs)
