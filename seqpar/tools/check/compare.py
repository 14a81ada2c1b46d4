"""One batch through a split model and through its whole twin, and where they first differ."""

import copy
import re
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from seqpar._compat.torch import pytree
from seqpar._runtime.agreement import share
from seqpar._runtime.changes import Unsaved
from seqpar._runtime.randomness import seeded
from seqpar.collectives.moves import total
from seqpar.errors import SeqparError, SeqparWarning
from seqpar.layout import Layout
from seqpar.mesh import Mesh
from seqpar.models.parallelize import parallel_model_in, parallelize

T = TypeVar("T")
_RATES = re.compile("drop|jitter|noise")


@dataclass(frozen=True)
class Row:
    """Errors are relative to the unsharded value; the gradient's is that of the worst parameter."""

    batch: str
    verdict: str  # "exact", "differs" or "refused"
    loss_error: float | None = None
    gradient_error: float | None = None
    detail: str = ""  # the first layer that differs, or the reason for the refusal


@dataclass(frozen=True)
class Pair:
    """The two models, each with a function that gives its loss on the batch."""

    split: nn.Module
    whole: nn.Module
    split_loss: Callable[[], Tensor]
    whole_loss: Callable[[], Tensor]
    by_layer: bool = True  # whether the split model calls its submodules, so that hooks see their outputs


def compare(name: str, pair: Pair, layout: Layout, tolerance: float) -> Row:
    """The same row on every rank."""
    group = layout.mesh.sp_group
    try:
        loss = _step(pair.split, pair.split_loss)
    except SeqparError as error:
        return Row(name, "refused", detail=str(error))
    expected_loss = _step(pair.whole, pair.whole_loss)

    expected = _gradients(pair.whole)
    # A gradient that is zero in theory, such as a key bias's, is all rounding error.
    floor = 1e-3 * max((float(x.abs().max()) for x in expected.values() if x.numel()), default=0)
    errors = {
        key: _error(total(x, group) / group.size(), expected[key], floor) for key, x in _gradients(pair.split).items()
    }
    reports = share(group, (_error(loss, expected_loss, 1e-6), max(errors.values(), default=0.0)))
    loss_error, gradient_error = (max(report[i] for report in reports) for i in (0, 1))
    if max(loss_error, gradient_error) <= tolerance:
        return Row(name, "exact", loss_error, gradient_error)

    # Hooks change how a model is run, so they come only now, to find the place.
    outputs, wanted = (
        _outputs(*each, pair.by_layer) for each in ((pair.split, pair.split_loss), (pair.whole, pair.whole_loss))
    )
    differing = [
        (order, f"the output of {key}")
        for order, (key, whole) in enumerate(wanted.items())
        if key in outputs and _output_error(outputs[key], whole, layout) > tolerance
    ]
    # Backward starts at the last layer, so that is where a wrong gradient first shows.
    differing += [(len(wanted), f"the gradient of {key}") for key in reversed(errors) if errors[key] > tolerance][:1]
    _, first = min((place for found in share(group, differing[:1]) for place in found), default=(0, "the loss"))
    return Row(name, "differs", loss_error, gradient_error, first)


def _step(model: nn.Module, loss_of: Callable[[], Tensor]) -> Tensor:
    model.zero_grad()
    # Both models then draw the same numbers for whole samples.
    with seeded(next(model.parameters(), torch.empty(0)).device, 0):
        loss = loss_of()
        if loss.requires_grad:
            loss.backward()
    return loss.detach()


def _outputs(model: nn.Module, loss_of: Callable[[], Tensor], by_layer: bool) -> dict[str, Tensor]:
    """Each submodule's first output tensor, in the order in which they finish."""
    outputs: dict[str, Tensor] = {}

    def note(name: str, module: nn.Module, args: Any, output: Any) -> None:
        first = next((x for x in pytree.tree_leaves(output) if isinstance(x, Tensor)), None)
        if type(first) is Tensor and first.is_floating_point():
            outputs[name] = first.detach().clone()

    with ExitStack() as hooks, warnings.catch_warnings(action="ignore", category=SeqparWarning):
        for name, module in model.named_modules() if by_layer else ():
            if name:
                hooks.enter_context(module.register_forward_hook(partial(note, name)))
        _step(model, loss_of)
    return outputs


def _gradients(model: nn.Module) -> dict[str, Tensor]:
    return {
        name: torch.zeros_like(p) if p.grad is None else p.grad
        for name, p in model.named_parameters()
        if p.requires_grad
    }


def _error(got: Tensor, expected: Tensor, floor: float) -> float:
    if not got.numel():
        return 0.0
    error = (got - expected).abs().max() / expected.abs().max().clamp(min=max(floor, 1e-30))
    return float(error.nan_to_num(nan=torch.inf))


def _output_error(got: Tensor, whole: Tensor, layout: Layout) -> float:
    """0 for an output in which the tokens cannot be found."""
    padding = layout.padding_mask
    if padding is not None:  # what padded places hold is unspecified
        if whole.shape[:2] != padding.shape or got.shape[2:] != whole.shape[2:]:
            return 0.0
        if got.shape != whole.shape:
            whole, padding = layout.shard(whole, 1), layout.shard(padding, 1)
        return _error(got[padding], whole[padding], 1e-6) if got.shape == whole.shape else 0.0
    cuts = [whole, *(layout.shard(whole, dim) for dim, size in enumerate(whole.shape) if size == layout.seq_len)]
    return next((_error(got, cut, 1e-6) for cut in cuts if cut.shape == got.shape), 0.0)


def any_loss(y: Tensor, real: Tensor | None) -> Tensor:
    """A loss that every real element of `y` [B, S, ...] moves in its own way."""
    y = y if real is None else y[real]
    return (y - torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y)).square().mean()


def _silence(model: nn.Module) -> None:
    """Split and whole models draw other numbers for each token, which no comparison could see through."""
    for module in model.modules():
        if type(module).__module__ == nn.Dropout.__module__:
            vars(module)["p"] = 0.0
        for owner in (module, getattr(module, "config", None)):
            for name, value in list(getattr(owner, "__dict__", {}).items()):
                if isinstance(value, float) and value <= 1 and _RATES.search(name):
                    vars(owner)[name] = 0.0


def same_on_all_ranks(model: nn.Module, example: T, mesh: Mesh) -> tuple[nn.Module, T]:
    """Copies of the first rank's model, with no dropout and in at least float32, and of its example."""
    whole = copy.deepcopy(model).to(mesh.device)
    _silence(whole)
    whole = whole.float() if any(p.element_size() < 4 for p in whole.parameters() if p.is_floating_point()) else whole
    example = pytree.tree_map_only(Tensor, lambda x: x.detach().to(mesh.device, copy=True), example)
    # The ranks may have drawn different weights and inputs.
    for x in (*whole.parameters(), *whole.buffers(), *pytree.tree_leaves(example)):
        if isinstance(x, Tensor):
            shared = x.detach().contiguous()
            dist.broadcast(shared, group=mesh.sp_group, group_src=0)
            x.data = shared
    return whole, example


def split_twin(whole: Any, mesh: Mesh) -> Any:
    """It has the user's kernel, route, plan and `save_memory`, if `whole` had; and `whole` becomes the stock model."""
    split = copy.deepcopy(whole)
    if (parallel := parallel_model_in(split)) is None:
        return parallelize(split, mesh=mesh)
    parallel.mesh = Unsaved(mesh)
    parallel_model_in(whole).remove()
    return split
