"""Tensors that have a shape, a dtype and a device, and no values.

Unlike meta tensors they name a real device, so code takes the branches that it takes in earnest. Unlike torch's fake
tensors, an operator's result is worked out once for each kind of arguments, which makes a trace five times as quick.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqpar._compat.torch import NO_TORCH_FUNCTION, forbid_data_ptr, make_wrapper, no_modes
from seqpar._compat.tracing import schema

_CPU = torch.device("cpu")


class Spec(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, x: Tensor) -> "Spec":
        return (
            x.spec
            if type(x) is ShapeOnly
            else cls(tuple(x.shape), x.stride(), x.dtype, _CPU if x.is_meta else x.device)
        )

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)

    def resized(self, shape: Sequence[int]) -> "Spec":
        """Contiguous, with another shape."""
        strides, step = [], 1
        for size in reversed(shape):
            strides.append(step)
            step *= max(size, 1)
        return self._replace(shape=tuple(shape), stride=tuple(reversed(strides)))

    def laid_out(self, x: Tensor) -> Tensor:
        """Return a copy of `x` with its dims in this order in memory, so that what is a view of one is of the other."""
        order = sorted(range(x.ndim), key=lambda dim: -self.stride[dim])
        return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


class ShapeOnly(Tensor):
    spec: Spec
    __torch_function__ = NO_TORCH_FUNCTION

    def __new__(cls, spec: Spec, requires_grad: bool = False) -> "ShapeOnly":
        shape, stride, dtype, device = spec
        x = make_wrapper(cls, shape, strides=stride, dtype=dtype, device=device, requires_grad=requires_grad)
        forbid_data_ptr(x)
        x.spec = spec
        return x

    def __init__(self, spec: Spec, requires_grad: bool = False) -> None:
        pass

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"a tensor {list(self.spec.shape)} with no values, in seqpar's trace"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        return without_values(op, args, kwargs or {})


def result_like(func: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Spec:
    """What a function gives for tensors with no values. No mode or hook that counts memory sees the call."""
    with no_modes(), torch.no_grad():
        return Spec.of(func(*args, **kwargs))


def without_values(op: Any, args: tuple, kwargs: dict) -> Any:
    """An operator's result on any tensors, none of which is read or written."""
    tensors: list[Tensor] = []
    named = tuple((name, _frozen(value, tensors)) for name, value in kwargs.items() if name != "generator")
    shift, arguments = len(tensors), _frozen(args, tensors)
    return _made(_result(op, named, arguments, shift, torch.get_default_dtype()), tensors)


def _frozen(value: Any, tensors: list[Tensor]) -> Any:
    if isinstance(value, Tensor):
        tensors.append(value)
        return Spec.of(value)
    # The type keeps 1, 1.0 and True apart.
    return (list, *(_frozen(x, tensors) for x in value)) if isinstance(value, list | tuple) else (type(value), value)


def _made(result: Any, tensors: list[Tensor]) -> Any:
    if isinstance(result, Spec):
        return ShapeOnly(result)
    kind, *rest = result
    if kind in (list, tuple):
        return kind(_made(x, tensors) for x in rest)
    return tensors[rest[0]] if kind is Tensor else rest[0]


@lru_cache(maxsize=20_000)
def _result(op: Any, named: tuple, arguments: tuple, first: int, default_dtype: torch.dtype) -> Any:
    try:
        return _on_meta(op, named, arguments, first, None)
    except RuntimeError:
        # An engine may cast weights in a hook that a trace does not run.
        return _on_meta(op, named, arguments, first, torch.float32)


def _on_meta(op: Any, named: tuple, arguments: tuple, first: int, floats: torch.dtype | None) -> Any:
    specs: list[Spec] = []
    metas: list[Tensor] = []

    def thawed(value: Any) -> Any:
        if not isinstance(value, Spec):
            return list(map(thawed, value[1:])) if value[0] is list else value[1]
        dtype = floats if floats and value.dtype.is_floating_point else value.dtype
        specs.append(value)
        metas.append(torch.empty_strided(value.shape, value.stride, dtype=dtype, device="meta"))
        return metas[-1]

    kwargs, args = {name: thawed(value) for name, value in named}, thawed(arguments)
    device = kwargs.get("device") or next((spec.device for spec in specs if spec.device != _CPU), _CPU)
    if "device" in kwargs or (not specs and any(each.name == "device" for each in schema(op).arguments)):
        kwargs |= {"device": "meta"} | ({"pin_memory": False} if "pin_memory" in kwargs else {})

    def frozen(result: Any) -> Any:
        if isinstance(result, list | tuple):
            return list if isinstance(result, list) else tuple, *map(frozen, result)
        if not isinstance(result, Tensor):
            return type(result), result
        for place, meta in enumerate(metas):
            if result is meta and schema(op).is_mutable:
                if (meta.shape, meta.stride()) != specs[place][:2]:
                    raise NotImplementedError(f"{op} changes a tensor's shape in place")
                return Tensor, place
        dtype = specs[first].dtype if floats and result.dtype == floats else result.dtype
        return Spec(tuple(result.shape), result.stride(), dtype, _CPU if device.type == "meta" else device)

    return frozen(op(*args, **kwargs))
