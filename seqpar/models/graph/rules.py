"""The table of rules: for an operation and one split tensor of it, how its other tensors must be split.

An operation that has no rule, or whose rule returns None, runs on whole tensors.
"""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import sympy
import torch
from torch.fx import Node

from seqpar.models.graph.nodes import Frame, Split, argument, is_random, mutates, operands, shape, size_of
from seqpar.models.graph.watch import ATTENTION, DROPOUT

aten = torch.ops.aten
RESULT = -1


@dataclass(frozen=True)
class Way:
    """One way to run an operation on shards. None stands for a whole tensor."""

    operands: tuple[Split | None, ...]
    result: Split | None
    kind: str = "per token"  # or "shift", "reduction", "attention"


# The node, which of its operands (or RESULT) is split, and how.
Rule = Callable[[Node, int, Split], Way | None]
# A name for each dim of each operand, then of the result. Dims of one name are split together, and None is never split.
Labels = list[Sequence[Hashable]]
_RULES: dict[Any, Rule] = {}


def way_through(node: Node, index: int, split: Split) -> Way | None:
    if is_random(node) or mutates(node):
        return None
    found = _RULES.get(getattr(node.target, "overloadpacket", node.target))
    if found is None and torch.Tag.pointwise in getattr(node.target, "tags", ()):
        found = _pointwise
    return None if found is None else found(node, index, split)


def has_rule(node: Node) -> bool:
    packet, tags = getattr(node.target, "overloadpacket", node.target), getattr(node.target, "tags", ())
    return not is_random(node) and (packet in _RULES or torch.Tag.pointwise in tags)


def rule(names: str, *targets: Any) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys([*(getattr(aten, name) for name in names.split()), *targets], function))
        return function

    return register


def _match(labels: Labels, index: int, split: Split, reducible: bool = False) -> Way | None:
    label = labels[index][split.dim]
    if label is None:
        return None
    *inputs, result = (split.at(list(names).index(label)) if label in names else None for names in labels)
    if result is None:
        return Way(tuple(inputs), None, "reduction") if reducible else None
    return Way(tuple(inputs), result)


def _dims(node: Node) -> list[Any]:
    return list(range(len(shape(node))))


def _broadcast(sizes: Sequence[sympy.Expr], labels: Sequence[Hashable]) -> list[Hashable]:
    return [None if size == 1 else label for size, label in zip(sizes, labels[len(labels) - len(sizes) :], strict=True)]


def named_dims(node: Node, name: str = "dim") -> list[int]:
    """The dims of the first operand that a parameter lists. None or an empty list means all of them."""
    dims, every = argument(node, name), _dims(operands(node)[0])
    dims = [dims] if isinstance(dims, int) else dims
    return [dim % max(len(every), 1) for dim in dims] if dims else every


@rule(
    """_to_copy clone detach alias copy fill zeros_like ones_like full_like empty_like masked_fill where softplus
    hardswish expand full zeros ones empty floor_divide""",
    DROPOUT.overloadpacket,
)
def _pointwise(node: Node, index: int, split: Split) -> Way | None:
    return _match([*(_broadcast(shape(x), _dims(node)) for x in operands(node)), _dims(node)], index, split)


@rule("", operator.getitem)
def _one_of_several(node: Node, index: int, split: Split) -> Way | None:
    return _beside(node, index, split, [])


@rule("t transpose permute")
def _permutation(node: Node, index: int, split: Split) -> Way | None:
    order = _dims(node)
    if node.target is aten.permute.default:
        order = named_dims(node, "dims")
    else:
        a, b = argument(node, "dim0", 0), argument(node, "dim1", -1)
        order[a], order[b] = order[b], order[a]
    return _match([_dims(node), order], index, split)


@cache
def _whole_ratio(a: sympy.Expr, b: sympy.Expr) -> int | None:
    ratio = sympy.cancel(a / b) if b != 0 else sympy.nan
    return int(ratio) if ratio.is_Integer and ratio > 0 else None


@rule("view _unsafe_view squeeze unsqueeze")
def _reshape(node: Node, index: int, split: Split) -> Way | None:
    if node.target is aten.view.dtype:
        return None
    old, new = (shape(operands(node)[0]), shape(node))[:: -1 if index == RESULT else 1]
    if any(size.free_symbols - split.frame.length.free_symbols for size in (*old, *new)):
        return None
    # The tokens stay a factor of one dim if as many elements stand before them as did.
    before = math.prod(old[: split.dim]) * sympy.Integer(split.outer)
    for dim, size in enumerate(new):
        outer = _whole_ratio(before, math.prod(new[:dim]))
        inner = outer and _whole_ratio(size, outer * split.frame.extent)
        if outer and inner:
            other = Split(dim, split.frame, outer, inner)
            return Way((other,), split) if index == RESULT else Way((split,), other)
    return None


def _beside(node: Node, index: int, split: Split, used: Sequence[int]) -> Way | None:
    """For operands and a result of one rank, which are alike in every dim but those `used`."""
    labels = [None if dim in used else dim for dim in _dims(node)]
    tensors = [*operands(node), node]
    if any(len(shape(x)) != len(labels) or shape(x)[split.dim] != shape(node)[split.dim] for x in tensors):
        return None
    return _match([labels] * len(tensors), index, split)


@rule(
    """_softmax _log_softmax _safe_softmax cumsum cumprod logcumsumexp sort topk split split_with_sizes glu gather
    scatter scatter_add slice_scatter"""
)
def _along_a_dim(node: Node, index: int, split: Split) -> Way | None:
    return _beside(node, index, split, named_dims(node))


@rule("cat")
def _cat(node: Node, index: int, split: Split) -> Way | None:
    return _beside(node, index, split, [argument(node, "dim") % len(shape(node))])


@rule("flip roll")
def _along_dims(node: Node, index: int, split: Split) -> Way | None:
    return _beside(node, index, split, named_dims(node, "dims"))


@rule("constant_pad_nd")
def _pad(node: Node, index: int, split: Split) -> Way | None:
    padded = [len(shape(node)) - 1 - i // 2 for i, amount in enumerate(argument(node, "pad")) if amount != 0]
    return _beside(node, index, split, padded)


@rule("repeat")
def _repeat(node: Node, index: int, split: Split) -> Way | None:
    labels = [dim if count == 1 else None for dim, count in enumerate(argument(node, "repeats"))]
    return _match([labels[len(labels) - len(shape(operands(node)[0])) :], labels], index, split)


@rule("slice")
def _slice(node: Node, index: int, split: Split) -> Way | None:
    (dim,) = named_dims(node)
    if dim != split.dim:
        return _beside(node, index, split, [dim])
    first = size_of(argument(node, "start") or 0)
    last = sympy.expand(shape(operands(node)[0])[dim] - first - shape(node)[dim])
    if argument(node, "step") != 1 or not (first.is_Integer and last.is_Integer and first >= 0 and last >= 0):
        return None
    if first == last == 0:
        return Way((split,), split, "shift")
    if index == RESULT or not split.plain:
        return None
    frame = Frame(split.frame.length, split.frame.first + int(first), split.frame.last + int(last))
    return Way((split,), replace(split, frame=frame), "shift")


@rule("select unbind")
def _remove_dim(node: Node, index: int, split: Split) -> Way | None:
    labels, (dim,) = _dims(operands(node)[0]), named_dims(node)
    reducible = node.target is aten.select.int and split.plain
    return _match([labels, labels[:dim] + labels[dim + 1 :]], index, split, reducible)


@rule("select_scatter")
def _select_scatter(node: Node, index: int, split: Split) -> Way | None:
    labels, (dim,) = _dims(node), named_dims(node)
    labels[dim] = None
    return _match([labels, labels[:dim] + labels[dim + 1 :], labels], index, split)


@rule("stack")
def _stack(node: Node, index: int, split: Split) -> Way | None:
    labels = _dims(operands(node)[0])
    dim = argument(node, "dim") % len(shape(node))
    return _match([*[labels] * len(operands(node)), [*labels[:dim], None, *labels[dim:]]], index, split)


SUMS = aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim
EXTREMES = aten.amax.default, aten.amin.default, aten.max.default, aten.min.default
RANKED_EXTREMES = aten.max.dim, aten.min.dim


@rule("sum mean amax amin max min argmax argmin any all prod var std var_mean std_mean logsumexp linalg_vector_norm")
def _reduction(node: Node, index: int, split: Split) -> Way | None:
    if len(operands(node)) > 1:  # the overloads of max and min that take two tensors
        return None
    labels, reduced = _dims(operands(node)[0]), named_dims(node)
    kept = [None if dim in reduced else dim for dim in labels]
    result = kept if argument(node, "keepdim") else [dim for dim in kept if dim is not None]
    if len(result) != len(shape(node)):
        return None
    reducible = node.target in SUMS + EXTREMES or (node.target in RANKED_EXTREMES and split.plain)
    return _match([labels, result], index, split, reducible)


@rule("native_layer_norm _fused_rms_norm")
def _normalization(node: Node, index: int, split: Split) -> Way | None:
    inner = [None] * len(argument(node, "normalized_shape"))
    labels = _dims(node)[: -len(inner)] + inner
    return _match([labels, *[inner] * (len(operands(node)) - 1), labels], index, split)


@rule("convolution")
def _batch_only(node: Node, index: int, split: Split) -> Way | None:
    labels: Labels = [[None] * len(shape(x)) for x in (*operands(node), node)]
    labels[0] = labels[-1] = [0, *labels[0][1:]]
    return _match(labels, index, split)


@rule("mm bmm addmm baddbmm")
def _product(node: Node, index: int, split: Split) -> Way | None:
    labels: Labels = [list(names[-len(shape(node)) :]) for names in ("bik", "bkj", "bij")]
    *added, _, _ = operands(node)
    # Summing the ranks' results would count an added term once per rank.
    return _match([*(_broadcast(shape(x), labels[-1]) for x in added), *labels], index, split, reducible=not added)


@rule("embedding")
def _embedding(node: Node, index: int, split: Split) -> Way | None:
    if argument(node, "scale_grad_by_freq"):  # the frequencies are those of the whole batch
        return None
    labels = _dims(node)[:-1]
    return _match([[None, None], labels, [*labels, None]], index, split)


@rule("index_select")
def _index_select(node: Node, index: int, split: Split) -> Way | None:
    (dim,), (_, indices) = named_dims(node), operands(node)
    table = [None if label == dim else label for label in _dims(node)]
    return _match([table, [dim] * len(shape(indices)), _dims(node)], index, split)


@rule("index")
def _index(node: Node, index: int, split: Split) -> Way | None:
    used = [dim for dim, x in enumerate(argument(node, "indices")) if x is not None]
    table, *indices = operands(node)
    if used[-1] - used[0] >= len(used) or any(x.meta["val"].dtype in (torch.bool, torch.uint8) for x in indices):
        return None
    labels = _dims(node)
    stop = len(labels) - (len(shape(table)) - used[-1] - 1)
    own = [*labels[: used[0]], *[None] * len(used), *labels[stop:]]
    return _match([own, *(_broadcast(shape(x), labels[used[0] : stop]) for x in indices), labels], index, split)


def sequence_in(size: sympy.Expr, length: sympy.Expr) -> Frame | None:
    """A frame for a dim whose size grows with the length and with nothing else."""
    return Frame(size) if size.free_symbols and size.free_symbols == length.free_symbols else None


@rule("", ATTENTION.overloadpacket)
def _attention(node: Node, index: int, split: Split) -> Way | None:
    q, k, _, *mask = operands(node)
    frames = [sequence_in(shape(x)[2], split.frame.length) for x in (q, k)]
    if split.dim == 2 and index in (0, 1, 2) and frames[0] and frames[1]:
        queries, keys = Split(2, frames[0]), Split(2, frames[1])
        return Way((queries, keys, keys, *[None] * len(mask)), queries, "attention")
    if argument(node, "dropout_p"):
        return None
    # What is left is attention within each token, or from each token to something that is not the sequence.
    rows = ["b", None, None if argument(node, "causal") else "i", None]
    other = ["b", None, None, None]
    return _match([rows, other, other, *(_broadcast(shape(x), rows) for x in mask), rows], index, split)
