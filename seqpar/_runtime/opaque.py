"""Eager code that stands in a compiled graph as one custom op, with another for its backward pass.

The op runs the eager function under autograd and keeps the record, so a compiled call has the eager call's schedule,
checks and gradient, and recomputes nothing. The graph saves a handle to the record, and so frees it in time.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks
from torch.distributed import ProcessGroup

from seqpar._compat.torch import group_named
from seqpar._compat.tracing import autograd_restored, exempt_from_checkpoints, keep_in_order
from seqpar._runtime.handles import behind, handle_for
from seqpar._runtime.keeping import present_run
from seqpar._runtime.randomness import seeded
from seqpar.errors import SeqparError

F = TypeVar("F", bound=Callable[..., Any])
Shape = Sequence[Any]
# In a shape, a size that only the other ranks know.
UNKNOWN = -1
# Replaying a body's device work would skip its Python, which differs from one layout to the next.
_ON_THE_HOST = (torch.Tag.cudagraph_unsafe,)
_BODIES: dict[str, Callable[..., Any]] = {}


def body(name: str) -> Callable[[F], F]:
    """Make a function callable through `opaque`. It may keep its inputs and outputs only by save_for_backward."""

    def register(function: F) -> F:
        _BODIES[name] = function
        return function

    return register


def opaque(
    name: str,
    shapes: Sequence[Shape],
    like: Tensor,
    /,
    random: bool = False,
    differentiable: bool = True,
    **arguments: Any,
) -> list[Tensor]:
    """Call the body `name`, which returns tensors of `shapes` with the dtype and device of `like`, and contiguous.

    Arguments are tensors, numbers, lists of integers, text, process groups, and objects with a `_handle`. Those that
    are None are left out. `random` says that the body draws random numbers.
    """
    # No list is empty, because autograd cannot tell then whether it is one of tensors.
    spec, tensors, ints, floats = [], [like.new_empty(0).detach()], [0], [0.0]
    if random:  # drawn in the graph, so that a recomputation gets it again
        arguments["_seed"] = torch.randint(2**62, (1,), device="cpu")
    for key, value in arguments.items():
        if value is None:
            continue
        if isinstance(value, Tensor):
            # An exported program may be trained, whatever its example inputs were.
            wanted = (
                differentiable and torch.is_grad_enabled() and (value.requires_grad or torch.compiler.is_exporting())
            )
            kind = "variable" if wanted and (value.is_floating_point() or value.is_complex()) else "tensor"
            tensors.append(value if differentiable else value.detach())
        elif isinstance(value, bool):
            kind = "true" if value else "false"
        elif isinstance(value, (int, torch.SymInt)):
            kind = "int"
            ints.append(value)  # type: ignore[arg-type]
        elif isinstance(value, (float, torch.SymFloat)):
            kind = "float"
            floats.append(value)  # type: ignore[arg-type]
        elif isinstance(value, (list, tuple)):
            kind = "ints"
            ints.extend([len(value), *value])
        elif isinstance(value, str):
            kind = "text=" + value
        elif isinstance(value, ProcessGroup):
            kind = "group=" + value.group_name
        elif hasattr(value, "_handle"):
            kind = "handle"
            tensors.append(value._handle)
        else:
            raise SeqparError(f"{key} is a {type(value).__name__}, which a compiled {name} cannot take.")
        spec.append(key + "=" + kind)
    return _call(name, "\n".join(spec), tensors, ints, floats, _flat(shapes))[:-1]


def _flat(shapes: Sequence[Shape]) -> list[int]:
    return [len(shapes), *(size for shape in shapes for size in (len(shape), *shape))]


def _shapes(flat: list[int]) -> list[list[int]]:
    sizes = iter(flat[1:])
    return [[next(sizes) for _ in range(ndim)] for ndim in sizes]


def _entries(spec: str) -> list[list[str]]:
    return [line.split("=", 2) for line in spec.split("\n")]


def _variables(spec: str) -> list[int]:
    """The places of the differentiable tensors in the op's list."""
    kinds = [kind for _, kind, *_ in _entries(spec) if kind in ("variable", "tensor", "handle")]
    return [place for place, kind in enumerate(kinds, start=1) if kind == "variable"]


def _decode(spec: str, tensors: list[Tensor], ints: list[int], floats: list[float]) -> dict[str, Any]:
    tensor, integer, real = iter(tensors[1:]).__next__, iter(ints[1:]).__next__, iter(floats[1:]).__next__
    readers: dict[str, Callable[..., Any]] = {
        "variable": tensor,
        "tensor": tensor,
        "handle": lambda: behind(tensor()),
        "true": lambda: True,
        "false": lambda: False,
        "int": integer,
        "float": real,
        "ints": lambda: [integer() for _ in range(integer())],
        "text": str,
        "group": group_named,
    }
    return {key: readers[kind](*text) for key, kind, *text in _entries(spec)}


@dataclass
class _Record:
    inputs: list[GradientEdge]
    outputs: list[GradientEdge | None]


class _Enter(torch.autograd.Function):
    """Starts a record at `x` without holding it, as a leaf would."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:  # type: ignore[override]
        return None, None


def _memory(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _owned(xs: Sequence[Tensor], taken: set[int]) -> list[Tensor]:
    """A compiler takes an op's results to be contiguous, and writes over them once it has read them."""
    owned = []
    for x in xs:
        free = x.is_contiguous() and not x.storage_offset() and _memory(x) not in taken
        owned.append(x.detach() if free else x.detach().clone(memory_format=torch.contiguous_format))
        taken.add(_memory(owned[-1]))
    return owned


@torch.library.custom_op("seqpar::call", mutates_args=(), tags=_ON_THE_HOST)
def _call(
    name: str, spec: str, tensors: list[Tensor], ints: list[int], floats: list[float], shapes: list[int]
) -> list[Tensor]:
    lent, saved = {_memory(x) for x in tensors}, set()

    def pack(x: Tensor) -> Tensor:
        # The compiler reuses an input's memory as soon as this op returns.
        x = x.detach().clone() if _memory(x) in lent else x.detach()
        saved.add(_memory(x))
        return x

    variables, run = [] if torch.is_inference_mode_enabled() else _variables(spec), present_run()
    keeping: AbstractContextManager[list] = run.in_an_op(pack) if run else nullcontext([])
    with (
        autograd_restored(),
        torch.set_grad_enabled(bool(variables)),
        saved_tensors_hooks(pack, lambda x: x),
        keeping as kept_calls,
    ):
        anchor, tensors = torch.empty(0, requires_grad=True), [x.detach() for x in tensors]
        for place in variables:
            tensors[place] = _Enter.apply(tensors[place], anchor)
        inputs = [get_gradient_edge(tensors[place]) for place in variables]
        arguments = _decode(spec, tensors, ints, floats)
        seed = arguments.pop("_seed", None)
        with nullcontext() if seed is None else seeded(tensors[0].device, int(seed)):
            result = _BODIES[name](**arguments)
        outs = [result] if isinstance(result, Tensor) else list(result)
        record = _Record(inputs, [get_gradient_edge(y) if y.requires_grad else None for y in outs])
    if run and kept_calls:  # only the first run's record has their kernels
        record = run.first(record)
    for y, shape in zip(outs, _shapes(shapes), strict=True):
        fits = len(shape) == y.ndim and all(size in (UNKNOWN, got) for size, got in zip(shape, y.shape, strict=True))
        if not fits or y.dtype != tensors[0].dtype:
            raise SeqparError(
                f"{name} gave {y.dtype}{list(y.shape)}, where the graph was compiled for {tensors[0].dtype}{shape}. "
                "Call it outside compiled code."
            )
    return [*_owned(outs, lent | saved), handle_for(record)]


def _fake_call(name: str, spec: str, tensors: list[Tensor], ints: Any, floats: Any, shapes: list[int]) -> list[Tensor]:
    def known(size: Any) -> Any:
        return torch.library.get_ctx().new_dynamic_size() if isinstance(size, int) and size == UNKNOWN else size

    outs = [tensors[0].new_empty([known(size) for size in shape]) for shape in _shapes(shapes)]
    return [*outs, torch.empty(1, dtype=torch.int64, device="cpu")]


@torch.library.custom_op("seqpar::call_backward", mutates_args=(), tags=_ON_THE_HOST)
def _call_backward(handle: Tensor, grads: list[Tensor], likes: list[Tensor], shapes: list[int]) -> list[Tensor]:
    record = behind(handle)
    outputs = [edge for edge in record.outputs if edge is not None]
    given = [grad for edge, grad in zip(record.outputs, grads, strict=True) if edge is not None]
    found: Sequence[Tensor | None] = [None] * len(likes)
    if outputs:
        with autograd_restored():
            # The record lasts as long as its handle, which the caller's retain_graph decides.
            found = torch.autograd.grad(outputs, record.inputs, given, retain_graph=True, allow_unused=True)
        if all(x is None for x in found):
            raise SeqparError(
                "A compiled call's results do not lead back to its inputs. Call it outside compiled code."
            )
    results = zip(found, likes, _shapes(shapes), strict=True)
    return _owned([like.new_zeros(shape) if x is None else x for x, like, shape in results], set(map(_memory, grads)))


def _fake_backward(handle: Tensor, grads: list[Tensor], likes: list[Tensor], shapes: list[int]) -> list[Tensor]:
    return [like.new_empty(shape) for like, shape in zip(likes, _shapes(shapes), strict=True)]


def _remember(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    name, spec, tensors, *_ = inputs
    if any(x.requires_grad and place not in _variables(spec) for place, x in enumerate(tensors)):
        raise SeqparError(f"This graph's {name} was traced with gradients off. Trace it again with them on.")
    ctx.count = len(tensors)
    ctx.variables = {i: (tensors[i].shape, tensors[i].dtype, tensors[i].device) for i in _variables(spec)}
    ctx.save_for_backward(output[-1])


def _backward(ctx: Any, grads: list[Tensor]) -> tuple:
    exempt_from_checkpoints()
    likes = [torch.empty(0, dtype=dtype, device=device) for _, dtype, device in ctx.variables.values()]
    shapes = _flat([shape for shape, _, _ in ctx.variables.values()])
    found = dict(zip(ctx.variables, _call_backward(*ctx.saved_tensors, grads[:-1], likes, shapes), strict=True))
    return None, None, [found.get(place) for place in range(ctx.count)], None, None, None


_call.register_autograd(_backward, setup_context=_remember)
# A rank's graph is compiled for that rank's sizes, and may be scheduled otherwise than its peers'.
keep_in_order(_call, _fake_call)
keep_in_order(_call_backward, _fake_backward)
