"""The calls on split tensors that are no matter of operators: gradients, memory, and two that have a better way."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqpar._compat.torch import is_viewed, version_of
from seqpar._compat.transformers import belongs_to_an_engine
from seqpar.collectives.moves import total
from seqpar.errors import SeqparError
from seqpar.models.arguments import mapped
from seqpar.models.placement import PACKED
from seqpar.models.tensor import regrouping
from seqpar.models.tensor.runner import FALLBACKS, HANDLERS, NeedsWholeTensors, Runner
from seqpar.models.tensor.split import SplitTensor, as_gradient, placement_of, shard_of, split
from seqpar.parallel.compiled import dropout_by_rank


def _linear(runner: Runner, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """Quantized weights know this function, and not all of its operators."""
    is_split = type(input) is SplitTensor and type(weight) is not SplitTensor and type(bias) is not SplitTensor
    if not is_split or (placed := input.placement).dim == input.ndim - 1:  # type: ignore[attr-defined]
        return NotImplemented
    if runner.is_guarded or runner.was_bypassed:
        weight, bias = runner.local(weight, None), bias if bias is None else runner.local(bias, None)
    return runner.split(F.linear(shard_of(input), weight, bias), placed)


def _cross_entropy(runner: Runner, input: Tensor, target: Tensor, **options: Any) -> Any:
    placed, weight, reduction = placement_of(input), options["weight"], options["reduction"]
    is_old = options["size_average"] is not None or options["reduce"] is not None
    if placed is None or placed.dim == 1 or placed.sequence == PACKED or input.ndim < 2:
        return NotImplemented
    if target.is_floating_point() or is_old:
        return NotImplemented
    check_labels(target := runner.local(target, None), input.shape[1], options["ignore_index"])
    by_token = placed._replace(dim=max(placed.dim - 1, 0))
    options["reduction"] = "none"
    losses = F.cross_entropy(shard_of(input), runner.local(target, by_token), **options)
    losses = runner.moved(losses, by_token, None)
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum()
    counted = target != options["ignore_index"]
    count = (counted if weight is None else weight[target * counted] * counted).sum()
    return (losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32)) / count).to(losses.dtype)


def _dropout(runner: Runner, input: SplitTensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """A graph cannot change generators, so there the pattern comes from an op of its own."""
    if not (training and p):
        return input
    if not runner.in_graph or p == 1 or inplace:
        return NotImplemented
    return split(dropout_by_rank(shard_of(input), p, runner.mesh.sp_rank), input.described, runner)


def _one_token(runner: Runner, x: Any, index: Any) -> Any:
    """Gather one token alone. Like any view, the result shows later changes to `x`, and `x` shows its."""
    parts = list(index if isinstance(index, tuple) else (index,))
    if placement_of(x) is None or not all(type(part) in (int, slice, type(None), type(...)) for part in parts):
        return NotImplemented
    named = [place for place, part in enumerate(parts) if part is not None]
    skipped = next((at for at, place in enumerate(named) if parts[place] is ...), len(named))
    at = x.placement.dim if x.placement.dim < skipped else x.placement.dim - x.ndim + len(named)
    is_named = x.placement.dim < skipped or skipped < at < len(named)
    if not is_named or type(parts[named[at]]) is not int or x.placement[1:4] != (1, 1, 0):
        return NotImplemented
    token, key = (
        x.narrow(x.placement.dim, parts[named[at]], 1),
        (vars(x).setdefault("name", object()), parts[named[at]] % x.shape[x.placement.dim]),
    )
    parts[named[at]] = 0
    # A loop over the tokens would otherwise leave one mirror for each.
    x.mirrors[:] = [each for each in x.mirrors if each.key is None or is_viewed(each.whole)]
    runner.journal.note("exchange", "one token goes to all ranks")
    return token.whole(key)[tuple(parts)]


def _select(runner: Runner, x: Any, dim: int, index: int) -> Any:
    return _one_token(runner, x, (*[slice(None)] * (dim % x.ndim), index))


def check_labels(target: Tensor, classes: int, ignored: int) -> None:
    """Refuse labels on the whole batch, since a fault in one rank's part would stop that rank alone."""
    if target.dtype != torch.int64 or ((target != ignored) & ((target < 0) | (target >= classes))).any():
        raise SeqparError(
            f"labels has {target.dtype} values from {target.min()} to {target.max()} where the loss reads it. The "
            f"labels must be int64, each below {classes} or {ignored}. Use the model's tokenizer."
        )


def _of_the_shard(func: Callable[..., Any], runner: Runner, x: SplitTensor, *args: Any) -> Any:
    return func(shard_of(x), *args)


def _register_hook(runner: Runner, x: SplitTensor, hook: Callable[[Tensor], Tensor | None]) -> Any:
    """The hooks of an engine, and those by which torch's counters follow a backward pass, leave gradients alone."""
    if belongs_to_an_engine(hook) or getattr(hook, "__module__", None) == torch.autograd.graph.__name__:
        return shard_of(x).register_hook(hook)
    placement, ranks = x.placement, runner.mesh.sp_size
    runner.meet("a hook on gradients")
    if placement.sequence == PACKED:
        runner.packing.read()

    def on_shard(grad: Tensor) -> Tensor | None:
        """The hook gets all tokens, so that it may do more on one rank than on another."""
        version = version_of(whole := runner.moved(grad, placement, None) / ranks)
        if (changed := hook(whole)) is None and version_of(whole) == version:
            return None
        return runner.moved(whole if changed is None else changed, None, placement) * ranks

    return shard_of(x).register_hook(on_shard)


def _gradient(runner: Runner, x: SplitTensor) -> Tensor | None:
    grad = shard_of(x).grad
    return grad if grad is None else as_gradient(grad, x.shape, x.placement, runner)


def _requires_grad(runner: Runner, x: SplitTensor, requires_grad: bool = True) -> Tensor:
    shard_of(x).requires_grad_(requires_grad)
    with torch.enable_grad():
        x.after_a_change()
    return x


def _for_shards(runner: Runner, outputs: Any, grads: Any) -> tuple[list[Tensor], list[Tensor | None]]:
    outputs, grads = ([x] if isinstance(x, Tensor) else x for x in (outputs, grads or [None] * len(outputs)))
    pairs = zip(map(placement_of, outputs), grads, strict=True)
    made = [
        grad if grad is None else runner.gradient_for_shard(grad, placed) if placed else runner.local(grad, None)
        for placed, grad in pairs
    ]
    with torch.enable_grad():  # which links the shard of an `autograd.Function`'s result to that function
        return list(map(shard_of, outputs)), made


def _backward(runner: Runner, tensors: Any, grad_tensors: Any = None, inputs: Any = None, **options: Any) -> None:
    grads = [grad_tensors] if isinstance(grad_tensors, Tensor) else grad_tensors
    torch.autograd.backward(*_for_shards(runner, tensors, grads), inputs=mapped(shard_of, inputs), **options)


def _grad(runner: Runner, outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> tuple:
    ys, grads = _for_shards(runner, outputs, [grad_outputs] if isinstance(grad_outputs, Tensor) else grad_outputs)
    found = torch.autograd.grad(ys, list(map(shard_of, inputs)), grads, **options)

    def of_one_device(x: Tensor, grad: Tensor) -> Tensor:
        if type(x) is SplitTensor:
            return as_gradient(grad, x.shape, x.placement, runner)
        return total(grad, runner.mesh.sp_group) / runner.mesh.sp_size

    return tuple(grad if grad is None else of_one_device(x, grad) for x, grad in zip(inputs, found, strict=True))


def _refuse(name: str, runner: Runner, *args: Any, **kwargs: Any) -> None:
    if runner.is_over:
        raise SeqparError(
            f"A tensor that a hook has kept from a split pass holds this rank's tokens alone, and has no {name}. For a "
            "plain tensor of all tokens, call x.as_subclass(torch.Tensor) on every rank."
        )
    raise NeedsWholeTensors(f"it uses the memory of its tokens, with {name}", runner.journal.present_module())


_GETTERS: Any = {name: getattr(Tensor, name) for name in ("grad", "data", "requires_grad")}
_OF_THE_SHARD = [getattr(Tensor, name).__get__ for name in ("is_leaf", "retains_grad", "_version")]
HANDLERS.update({func: partial(_of_the_shard, func) for func in (*_OF_THE_SHARD, Tensor.retain_grad)})
HANDLERS.update(
    {
        F.linear: _linear,
        F.dropout: _dropout,
        Tensor.as_strided: partial(_refuse, "as_strided"),
        torch.as_strided: partial(_refuse, "as_strided"),
        F.cross_entropy: _cross_entropy,
        Tensor.record_stream: partial(_of_the_shard, Tensor.record_stream),
        Tensor.register_hook: _register_hook,
        Tensor.requires_grad_: _requires_grad,
        Tensor.backward: lambda runner, x, gradient=None, **options: _backward(runner, [x], gradient, **options),
        torch.autograd.backward: _backward,
        torch.autograd.grad: _grad,
        _GETTERS["requires_grad"].__set__: _requires_grad,
        _GETTERS["grad"].__get__: _gradient,
        _GETTERS["data"].__get__: lambda runner, x: split(shard_of(x).detach(), x.described, runner, x),
        _GETTERS["data"].__set__: partial(_refuse, "an assignment to .data"),
        Tensor.data_ptr: partial(_refuse, "data_ptr"),
        Tensor.untyped_storage: partial(_of_the_shard, Tensor.untyped_storage),  # for hooks that count bytes
    }
)
HANDLERS.update({func: partial(regrouping.joined, func) for func in (torch.cat, torch.concat, torch.stack)})
HANDLERS[Tensor.new_zeros] = regrouping.new_zeros
FALLBACKS.update({Tensor.__getitem__: _one_token, Tensor.select: _select, torch.select: _select})
