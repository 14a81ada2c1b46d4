"""The one table of what torch's operators do to dims, for the verifier and for the graph rewrite.

A rule names each dim of each tensor, as einsum does. An operator works apart on the slices of a dim whose name is also
in its result. It mixes along a dim that is named None, and sums or picks along one whose name the result lacks. An
operator that has no rule is unsafe.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from seqpar._compat.tracing import schema

aten = torch.ops.aten
# The names of each tensor argument's dims, in order, and then of the first result's.
DimNames = list[Sequence[Hashable]]


class Operation(NamedTuple):
    """One call of an operator. Sizes are integers, or expressions of the length."""

    target: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    shapes: Sequence[Sequence[Any]]  # of the tensors among the arguments
    dtypes: Sequence[torch.dtype]
    shape: Sequence[Any]  # of the first result

    def argument(self, name: str, default: Any = None) -> Any:
        return argument_of(self.target, self.args, self.kwargs, name, default)

    def dims(self, name: str = "dim") -> list[int]:
        """The dims of the first tensor that a parameter lists. None or an empty list means all of them."""
        dims, count = self.argument(name), len(self.shapes[0])
        dims = [dims] if isinstance(dims, int) else dims
        return [dim % max(count, 1) for dim in dims] if dims else list(range(count))


def argument_of(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], name: str, default: Any = None) -> Any:
    """What is passed for the operator's parameter `name`; `default` if it has none."""
    for index, parameter in enumerate(schema(target).arguments):
        if parameter.name == name:
            return args[index] if index < len(args) else kwargs.get(name, parameter.default_value)
    return default


DimRule = Callable[[Operation], DimNames | None]
_RULES: dict[str, DimRule] = {}
LOSSES = "mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy_with_logits"
RESHAPES = {"view", "_unsafe_view", "squeeze", "unsqueeze", "_reshape_alias"}


@cache
def name_of(target: Any) -> str:
    """An operator's name, alike for its form that works in place. Only torch's own have no namespace."""
    if schema(target) is None:
        return getattr(target, "__name__", str(target))
    name = schema(target).name.removeprefix("aten::")
    return name.replace("__i", "__", 1) if name.startswith("__") else name.removesuffix("_")


def rule_for(target: Any) -> DimRule | None:
    if schema(target) is None:
        return None
    return _RULES.get(name_of(target)) or (pointwise if _is_pointwise(name_of(target), target) else None)


@cache
def _is_pointwise(name: str, target: Any) -> bool:
    # Some forms that work in place lack the tag of their twins.
    twin = getattr(getattr(aten, name, None), schema(target).overload_name or "default", target)
    return any(torch.Tag.pointwise in each.tags for each in (target, twin))


def _rule(names: str) -> Callable[[DimRule], DimRule]:
    def register(function: DimRule) -> DimRule:
        _RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _all(shape: Sequence[Any]) -> list[Any]:
    return list(range(len(shape)))


def broadcast(sizes: Sequence[Any], names: Sequence[Hashable]) -> list[Hashable]:
    return [None if size == 1 else name for size, name in zip(sizes, names[len(names) - len(sizes) :], strict=True)]


@_rule(
    """_to_copy clone detach alias copy fill zero zeros_like ones_like full_like empty_like masked_fill where softplus
    hardswish hardswish_backward expand full zeros ones empty empty_strided floor_divide complex polar _conj _neg_view
    _prelu_kernel log_sigmoid_forward native_dropout bernoulli normal uniform exponential rand_like randn_like
    randint_like rand randn randint random poisson cauchy log_normal geometric rrelu_with_noise
    __and__ __or__ __xor__"""
)
def pointwise(op: Operation) -> DimNames:
    return [*(broadcast(shape, _all(op.shape)) for shape in op.shapes), _all(op.shape)]


@_rule(" ".join(LOSSES))
def _loss(op: Operation) -> DimNames | None:
    return None if op.argument("reduction") else pointwise(op)


@_rule("t transpose permute")
def _permutation(op: Operation) -> DimNames:
    order = _all(op.shape)
    if name_of(op.target) == "permute":
        order = op.dims("dims")
    else:
        a, b = op.argument("dim0", 0), op.argument("dim1", -1)
        order[a], order[b] = order[b], order[a]
    return [_all(op.shape), order]


def beside(op: Operation, used: Sequence[int]) -> DimNames | None:
    """For tensors and a result of one rank, which are alike in every dim but those `used`."""
    if any(len(shape) != len(op.shape) for shape in op.shapes):
        return None
    alike = [dim not in used and all(shape[dim] == size for shape in op.shapes) for dim, size in enumerate(op.shape)]
    return [[dim if same else None for dim, same in enumerate(alike)]] * (len(op.shapes) + 1)


@_rule(
    """_softmax _log_softmax _safe_softmax cumsum cumprod cummax cummin logcumsumexp sort topk split split_with_sizes
    unsafe_split unsafe_split_with_sizes glu gather scatter scatter_add scatter_reduce slice slice_scatter _fft_r2c
    _fft_c2r _fft_c2c linalg_cross"""
)
def _along_a_dim(op: Operation) -> DimNames | None:
    return beside(op, op.dims())


@_rule("cat")
def _cat(op: Operation) -> DimNames | None:
    return beside(op, [op.argument("dim") % len(op.shape)])


@_rule("flip roll")
def _along_dims(op: Operation) -> DimNames | None:
    return beside(op, op.dims("dims"))


@_rule("constant_pad_nd")
def _pad(op: Operation) -> DimNames | None:
    return beside(op, [len(op.shape) - 1 - i // 2 for i, amount in enumerate(op.argument("pad")) if amount != 0])


@_rule("reflection_pad1d replication_pad1d upsample_nearest1d upsample_linear1d multinomial")
def _along_the_last_dim(op: Operation) -> DimNames | None:
    return beside(op, _all(op.shape)[-1:])


@_rule(
    """tril triu avg_pool2d max_pool2d_with_indices _adaptive_avg_pool2d adaptive_max_pool2d reflection_pad2d
    replication_pad2d upsample_nearest2d upsample_bilinear2d upsample_bicubic2d"""
)
def _along_the_last_two_dims(op: Operation) -> DimNames | None:
    return beside(op, _all(op.shape)[-2:])


@_rule("repeat")
def _repeat(op: Operation) -> DimNames:
    sizes = [1] * (len(op.shape) - len(op.shapes[0])) + list(op.shapes[0])
    names = [dim if size in (1, op.shape[dim]) else None for dim, size in enumerate(sizes)]
    return [broadcast(op.shapes[0], names), names]


@_rule("select unbind")
def _remove_dim(op: Operation) -> DimNames:
    names, (dim,) = _all(op.shapes[0]), op.dims()
    return [names, names[:dim] + names[dim + 1 :]]


@_rule("select_scatter")
def _select_scatter(op: Operation) -> DimNames:
    names, (dim,) = _all(op.shape), op.dims()
    names[dim] = None
    return [names, names[:dim] + names[dim + 1 :], names]


@_rule("stack")
def _stack(op: Operation) -> DimNames:
    names, dim = _all(op.shapes[0]), op.argument("dim") % len(op.shape)
    return [*[names] * len(op.shapes), [*names[:dim], None, *names[dim:]]]


@_rule("unfold")
def _unfold(op: Operation) -> DimNames:
    names = [None if dim in op.dims("dimension") else dim for dim in _all(op.shapes[0])]
    return [names, [*names, None]]


@_rule("view_as_real view_as_complex")
def _pairs(op: Operation) -> DimNames:
    return [_all(op.shapes[0]), _all(op.shape)]


@_rule(
    """sum nansum mean amax amin aminmax max min argmax argmin any all prod var std var_mean std_mean logsumexp
    linalg_vector_norm median mode kthvalue count_nonzero"""
)
def _reduction(op: Operation) -> DimNames | None:
    if len(op.shapes) > 1:  # the forms of max and min that take two tensors
        return pointwise(op) if torch.Tag.pointwise in op.target.tags else None
    names, reduced = _all(op.shapes[0]), op.dims()
    kept = [None if dim in reduced else dim for dim in names]
    result = kept if op.argument("keepdim") else [dim for dim in kept if dim is not None]
    return [names, result] if len(result) == len(op.shape) else None


@_rule("native_layer_norm _fused_rms_norm")
def _normalization(op: Operation) -> DimNames:
    inner = [None] * len(op.argument("normalized_shape"))
    names = _all(op.shape)[: -len(inner)] + inner
    return [names, *[inner] * (len(op.shapes) - 1), names]


def _first_and_result(op: Operation, apart: Sequence[int]) -> DimNames:
    """The other tensors are weights."""
    names = [dim if dim in apart else None for dim in _all(op.shape)]
    return [names, *([None] * len(shape) for shape in op.shapes[1:]), names]


@_rule("native_group_norm")
def _group_norm(op: Operation) -> DimNames:
    return _first_and_result(op, [0])


@_rule("im2col pixel_shuffle pixel_unshuffle")
def _by_image(op: Operation) -> DimNames | None:
    return [[0, None, None, None], [0, *[None] * (len(op.shape) - 1)]] if len(op.shapes[0]) == 4 else None


@_rule("native_batch_norm cudnn_batch_norm _native_batch_norm_legit")
def _batch_norm(op: Operation) -> DimNames:
    return _first_and_result(op, [] if op.argument("training") else [0, *_all(op.shape)[2:]])


@_rule("convolution")
def _convolution(op: Operation) -> DimNames:
    def at(name: str, place: int) -> Any:
        return op.argument(name)[place % len(op.argument(name))]

    widths = enumerate(op.shapes[1][2:])
    narrow = [2 + i for i, width in widths if (width, at("stride", i), at("padding", i)) == (1, 1, 0)]
    return _first_and_result(op, [0, *narrow])


@_rule("mm bmm addmm baddbmm")
def _product(op: Operation) -> DimNames:
    names: DimNames = [list(letters[-len(op.shape) :]) for letters in ("bik", "bkj", "bij")]
    return [*(broadcast(shape, names[-1]) for shape in op.shapes[:-2]), *names]


@_rule("mv addmv")
def _product_with_a_vector(op: Operation) -> DimNames:
    return [*(broadcast(shape, "i") for shape in op.shapes[:-2]), "ik", "k", "i"]


@_rule("_trilinear")
def _bilinear(op: Operation) -> DimNames | None:
    is_bilinear = [len(shape) for shape in op.shapes] == [2, 3, 2] and list(op.argument("sumdim")) == [2, 3]
    return ["bi", "oij", "bj", "bo"] if is_bilinear else None


@_rule("embedding")
def _embedding(op: Operation) -> DimNames | None:
    if op.argument("scale_grad_by_freq"):  # the frequencies are those of the whole batch
        return None
    names = _all(op.shape)[:-1]
    return [[None, None], names, [*names, None]]


@_rule("bucketize")
def _bucketize(op: Operation) -> DimNames:
    return _first_and_result(op, _all(op.shape))


@_rule("index_select index_fill index_add index_copy")
def _by_index(op: Operation) -> DimNames:
    (dim,), names = op.dims(), _all(op.shape)
    table = [None if name == dim else name for name in names]
    if name_of(op.target) == "index_select":
        return [table, [dim] * len(op.shapes[1]), names]
    return [table, [None] * len(op.shapes[1]), *(table[: len(shape)] for shape in op.shapes[2:]), table]


@_rule("index index_put")
def _index(op: Operation) -> DimNames | None:
    used = [dim for dim, x in enumerate(op.argument("indices")) if x is not None]
    table, indices = op.shapes[0], op.shapes[1 : 1 + len(used)]
    puts = name_of(op.target) == "index_put"
    if {torch.bool, torch.uint8} & set(op.dtypes[1 : 1 + len(used)]):
        # One value for all that a mask selects is a masked fill.
        if not puts or len(used) > 1 or any(size != 1 for size in op.shapes[-1]):
            return None
        return [_all(table), _all(table)[used[0] :][: len(indices[0])], [None] * len(op.shapes[-1]), _all(table)]
    if used[-1] - used[0] >= len(used):
        return None
    names = list(range(len(table) - len(used) + max(map(len, indices))))
    stop = len(names) - (len(table) - used[-1] - 1)
    own = [*names[: used[0]], *[None] * len(used), *names[stop:]]
    picked = [broadcast(shape, names[used[0] : stop]) for shape in indices]
    if puts:
        return [own, *picked, broadcast(op.shapes[-1], names), own] if len(op.shapes[-1]) <= len(names) else None
    return [own, *picked, names]
