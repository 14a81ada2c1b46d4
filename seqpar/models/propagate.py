"""From where an operator's operands have their tokens, to where they must have them and where its results do."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, cast

from seqpar.models.placement import PACKED, Placement
from seqpar.models.rules import RESHAPES, DimNames, Operation, name_of, rule_for
from seqpar.partition.spans import spans
from seqpar.partition.spread import Spread

SPLITS = "split", "split_with_sizes", "unsafe_split"
_SUMS = {"sum", "mm", "bmm"}


class Propagation(NamedTuple):
    needs: Sequence[Placement | None]
    gives: Sequence[Placement | None]
    is_partial: bool = False  # the ranks' results have to be added up


class NeedsAllTokens(Exception):
    """An operator cannot run on shards."""


class NoRule(NeedsAllTokens):
    """Nothing is known of an operator."""


def propagate(op: Operation, has: Sequence[Placement | None], shapes: Sequence[Sequence[int]]) -> Propagation:
    """Return how `op` runs on shards. It has the whole sizes, `shapes` are its results', and some operand is split."""
    name, first = name_of(op.target), has[0]
    if any(each and each.sequence == PACKED for each in has):
        return _packed(op, has, shapes)
    if first and name in RESHAPES:
        if first.spread is not None and op.shape == op.shapes[0]:
            return Propagation(has, [first])
        tokens = op.shapes[0][first.dim] // (first.outer * first.inner)
        if (placed := reshaped(op.shapes[0], op.shape, first, tokens)) is None:
            raise NeedsAllTokens(f"{name} folds the tokens into several dims")
        return Propagation(has, [placed])
    if first and name == "repeat":
        dim = first.dim + len(op.shape) - len(op.shapes[0])
        return Propagation(has, [first._replace(dim=dim, outer=first.outer * op.shape[dim] // op.shapes[0][first.dim])])
    if first and name in ("slice", *SPLITS) and op.dims() == [first.dim]:
        return _sliced(op, first, shapes)
    if name == "cat" and any(each and each.dim == op.argument("dim") % len(op.shape) for each in has):
        return _joined(op, has)
    if name == "cat" and [shape for shape in op.shapes if tuple(shape) != (0,)] == [op.shape]:
        return Propagation(has, [next(filter(None, has))])
    return _by_rule(op, has, shapes)


def ratio(a: int, b: int) -> int | None:
    return a // b if b and a % b == 0 else None


def reshaped(
    old: Sequence[Any], new: Sequence[Any], placed: Placement, tokens: Any, divide: Callable[..., int | None] = ratio
) -> Placement | None:
    """Return where the tokens of a tensor are after a reshape, or None if they are no longer a factor of one dim."""
    before = math.prod(old[: placed.dim]) * placed.outer
    # A single token fits a dim of size 1 too, but operators take such a dim for one to broadcast.
    is_single = placed.spread is not None and tokens == 1
    for at, size in sorted(enumerate(new), key=lambda pair: is_single and pair[1] == 1):
        outside = divide(before, math.prod(new[:at]))
        inside = outside and divide(size, outside * tokens)
        if outside and inside:
            return placed._replace(dim=at, outer=outside, inner=inside)
    return None


def along(names: DimNames, label: Hashable, lead: Placement) -> list[Placement | None]:
    """Return the placement of each tensor of a rule, if the dims named `label` hold the tokens of `lead`."""
    return [lead._replace(dim=list(each).index(label)) if label in each else None for each in names]


def cuts_of(op: Operation, dim: int, shapes: Sequence[Sequence[int]]) -> Sequence[range]:
    """Return what a slice, a select or a split takes of `dim`."""
    size = op.shapes[0][dim]
    if name_of(op.target) == "slice":
        return [range(*slice(op.argument("start"), op.argument("end"), op.argument("step")).indices(size))]
    if name_of(op.target) == "select":
        return [range(op.argument("index") % size, op.argument("index") % size + 1)]
    return spans(shape[dim] for shape in shapes)


def _names(op: Operation, operands: int) -> DimNames:
    if (rule := rule_for(op.target)) is None:
        raise NoRule(f"there is no rule for {name_of(op.target)}")
    if (names := rule(op)) is None or len(names) != operands + 1:
        raise NoRule(f"there is no rule for this form of {name_of(op.target)}")
    return names


def _by_rule(op: Operation, has: Sequence[Placement | None], shapes: Sequence[Sequence[int]]) -> Propagation:
    name, names = name_of(op.target), _names(op, len(has))
    labels = [(names[place][each.dim], each) for place, each in enumerate(has) if each]
    kept = [(label, each) for label, each in labels if label is not None and label in names[-1]]
    if not kept:
        label, lead = labels[0]
        if name not in _SUMS or label is None:
            raise NeedsAllTokens(f"{name} mixes tokens")
        return Propagation(along(names, label, lead)[:-1], [None], is_partial=True)
    # Of queries and keys, the queries stay.
    *needs, result = along(names, *min(kept, key=lambda pair: list(names[-1]).index(pair[0])))
    placed = cast(Placement, result)
    # A norm's statistics may be empty.
    fits = [name in SPLITS or shape[: placed.dim + 1] == op.shape[: placed.dim + 1] for shape in shapes]
    return Propagation(needs, [placed if each else None for each in fits])


def _packed(op: Operation, has: Sequence[Placement | None], shapes: Sequence[Sequence[int]]) -> Propagation:
    """Rows and tokens have become one dim, so the operator has to work on each token wherever it stands."""
    lead = next(each for each in has if each and each.sequence == PACKED)
    size = op.shapes[list(has).index(lead)][: lead.dim + 1]
    refusal = NeedsAllTokens(f"{name_of(op.target)} needs the rows of the batch")
    if any(shape[: lead.dim + 1] != size for shape in shapes) or name_of(op.target) in ("expand", "repeat"):
        raise refusal
    if name_of(op.target) in (*RESHAPES, "slice") and op.shape == op.shapes[0]:
        return Propagation(has, [lead])
    found, names = _by_rule(op, [each if each == lead else None for each in has], shapes), _names(op, len(has))
    rows = names[-1][lead.dim - 1] if lead.dim and size[-2] > 1 else object()
    for each, need in zip(names[:-1], found.needs, strict=True):
        if rows in each and not (need and need.dim and each[need.dim - 1] == rows):
            raise refusal
    if found.is_partial or rows is None or set(found.gives) != {lead}:
        raise refusal
    return found


def _sliced(op: Operation, placed: Placement, shapes: Sequence[Sequence[int]]) -> Propagation:
    cuts = cuts_of(op, placed.dim, shapes)
    if cuts == [range(op.shapes[0][placed.dim])]:
        return Propagation([placed], [placed])
    is_ragged = any(cut.step > 1 or cut.start % placed.inner or len(cut) % placed.inner for cut in cuts)
    if placed.spread is None or placed.outer > 1 or is_ragged:
        raise NeedsAllTokens(f"{name_of(op.target)} picks tokens by their place")
    tokens = [range(cut.start // placed.inner, (cut.start + len(cut)) // placed.inner) for cut in cuts]
    return Propagation([placed], [placed._replace(spread=placed.spread.part(x)) if x else None for x in tokens])


def _joined(op: Operation, has: Sequence[Placement | None]) -> Propagation:
    """Tokens that every rank holds, such as a prompt's, are dealt out too."""
    dim, lead = op.argument("dim") % len(op.shape), next(filter(None, has))
    is_empty = [len(shape) != len(op.shape) or not shape[dim] for shape in op.shapes]
    if is_empty.count(False) == 1:
        return Propagation(has, [lead])
    if lead.spread is None:
        raise NeedsAllTokens("cat mixes tokens")
    needs: list[Placement | None] = []
    for shape, each, empty in zip(op.shapes, has, is_empty, strict=True):
        if empty or (each and each.dim == dim and each.outer == 1):
            needs.append(None if empty else each)
        else:
            needs.append(Placement(dim, spread=Spread.even(shape[dim], len(lead.spread.runs))))
    parts = [each for each in needs if each]
    inner = math.gcd(*(each.inner for each in parts))
    spread = Spread.of_joined([each.spread.finer(each.inner // inner) for each in parts])
    return Propagation(needs, [Placement(dim, 1, inner, spread=spread)])
