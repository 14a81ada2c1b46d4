"""A tensor that has the whole sequence's shape and no memory of its own. It holds this rank's tokens in `local`.

Code computes lengths, positions and masks on it as on one device, whatever branch it takes. Autograd follows `local`.
What bypasses torch's function hook, as an `autograd.Function` or `vmap` does, sees the split tensor itself in the
graph, and there its gradient is that of one device.
"""

import weakref
from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from seqpar._compat.torch import direct_apply, forbid_data_ptr, is_view, make_wrapper, no_torch_function, version_of
from seqpar._compat.tracing import autograd_restored, in_function_forward
from seqpar.models.arguments import leaves, mapped
from seqpar.models.placement import Placement
from seqpar.models.shapes import Spec

_GETTERS = """layout requires_grad grad_fn is_cuda is_cpu is_meta is_mps is_nested is_sparse is_quantized output_nr
_base nbytes itemsize"""
_METHODS = """dim size numel nelement stride element_size get_device is_complex is_contiguous is_floating_point
is_inference storage_offset"""
# The tensor's own description answers these, and they need no values.
FACTS = {getattr(Tensor, name).__get__ for name in _GETTERS.split()}
FACTS |= {getattr(Tensor, name) for name in _METHODS.split()} | {
    torch.is_floating_point,
    torch.is_complex,
    torch.numel,
}


class Described(NamedTuple):
    """All that a program needs to know of a tensor."""

    spec: Spec
    placement: Placement | None


class Mirror(NamedTuple):
    """A rank's part and a whole tensor that on one device share their memory, and their versions when last alike."""

    part: Tensor
    placement: Placement
    whole: Tensor
    versions: list[int]
    key: Hashable
    placed: Placement | None = None  # if `whole` is in truth this rank's part under another placement


class SplitTensor(Tensor):
    # An instance's own entries then answer for these, with no call.
    shape = dtype = device = ndim = cast(Any, None)
    described: Described
    placement: Placement
    runner: Any
    node: Any  # the grad_fn that leads to `local`
    twins: list[weakref.ref]  # all that share its memory, itself included; they share these two lists
    mirrors: list[Mirror]
    memory: tuple[list, list]
    was_gathered = False
    recipe: Any = None  # of a deferred tensor
    times_ranks: Tensor  # of a gradient: what autograd has for the shard

    @cached_property
    def local(self) -> Tensor:
        """Only a deferred tensor and a gradient lack this at first. Most of either are never read."""
        return self.times_ranks / self.runner.mesh.sp_size if self.recipe is None else self.recipe.make_real(self)

    def whole(self, key: Hashable = None) -> Tensor:
        """Return all tokens. A change in place to either tensor reaches the other.

        Views of one tensor that have the same `key` are the same view, and get the same result.
        """
        local = shard_of(self)
        for each in self.mirrors:
            if (each.part is local and each.placed is None) or (key is not None and each.key == key):
                return each.whole
        self.runner.was_bypassed |= not torch.is_grad_enabled()
        with torch.enable_grad():
            whole, self.was_gathered = self.runner.moved(local, self.placement, None), True
            if self.runner.regroups and whole is not local and whole.stride() != self.described.spec.stride:
                whole = self.described.spec.laid_out(whole)
        if whole is not local:
            self.mirror(whole, key)
        return whole

    def mirror(self, whole: Tensor, key: Hashable = None, placed: Placement | None = None) -> None:
        if not (whole.is_inference() or self.local.is_inference()):
            versions = [version_of(self.local), version_of(whole)]
            self.mirrors.append(Mirror(self.local, self.placement, whole, versions, key, placed))

    def refresh(self) -> None:
        """Take over what has happened to the tensor out of the runner's sight. Torch functions must be off."""
        if self.grad_fn is not self.node and torch.is_grad_enabled():
            self.local, self.node = direct_apply(_AsLocal)(self), self.grad_fn
        is_changed = False
        if in_function_forward():
            self.check_edits()
        for part, placement, whole, versions, _, placed in self.mirrors:
            if version_of(whole) != versions[1]:
                _copy(part, partial(self.runner.moved, whole, placed, placement))
                versions[:], is_changed = (version_of(part), version_of(whole)), True
        if is_changed:
            with torch.enable_grad():
                self.after_a_change()

    def check_edits(self) -> None:
        """Call this where autograd has recorded the tensor already, which is too late to take an edit over."""
        if any(each.whole.requires_grad and version_of(each.whole) != each.versions[1] for each in self.mirrors):
            self.runner.refuse_a_missed_edit()

    def after_a_change(self) -> None:
        """Let a change in place to `local` reach the whole tensors, and autograd's view of the split ones."""
        for part, placement, whole, versions, _, placed in self.mirrors:
            if version_of(part) != versions[0]:
                _copy(whole, partial(self.runner.moved, part, placement, placed))
                versions[:] = version_of(part), version_of(whole)
        with no_torch_function():
            for twin in self.twins:
                x = twin()
                if x is None or not (torch.is_grad_enabled() and x.local.requires_grad) or is_view(x):
                    continue
                if x.node is None or x.local.grad_fn not in (None, x.node.next_functions[-1][0]):
                    _as_changed(x, x.local)

    def as_subclass(self, cls: Any) -> Any:
        return self if cls is SplitTensor else self.whole().as_subclass(cls)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"a tensor {list(self.shape)}, of which each rank holds its own tokens"

    def __format__(self, spec: str) -> str:
        return repr(self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        """Torch asks an instance, whose own entry of this name is its runner's `call`. That saves a call for each."""
        return leaves((args, kwargs), cls)[0].runner.call(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        """Autograd has recorded this call on the split tensors themselves."""
        found = leaves((args, kwargs), cls)
        for x in found if torch.is_grad_enabled() else ():
            x.check_edits()
        with autograd_restored(), torch.no_grad():
            result = found[0].runner.call(op, (), args, kwargs)
            return mapped(lambda x: x.detach() if type(x) is Tensor and x.requires_grad else x, result, Tensor)


def _copy(target: Tensor, source: Callable[[], Tensor]) -> None:
    with torch.set_grad_enabled(not (target.is_leaf and target.requires_grad)):
        target.copy_(source())


class _AsWhole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, described: Described, runner: Any, memory: tuple | None) -> SplitTensor:
        """With no `ctx`, this only makes the tensor. `memory` has the twins and mirrors of one that it is a view of."""
        (shape, stride, _, device), placement = described
        x = make_wrapper(SplitTensor, shape, strides=stride, dtype=local.dtype, device=device)
        twins, mirrors = memory = memory or ([], [])
        with no_torch_function():
            forbid_data_ptr(x)
        twins.append(weakref.ref(x))
        table = vars(x)
        table.update(local=local, described=described, placement=placement, runner=runner, twins=twins, mirrors=mirrors)
        table.update(
            shape=torch.Size(shape), ndim=len(shape), dtype=local.dtype, device=device, node=ctx, memory=memory
        )
        table["__torch_function__"] = runner and runner.call
        if ctx is not None:
            ctx.placement, ctx.runner = placement, runner
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:  # type: ignore[override]
        return ctx.runner.gradient_for_shard(grad, ctx.placement), None, None, None


class _AsChanged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: SplitTensor, local: Tensor) -> SplitTensor:
        ctx.mark_dirty(x)
        ctx.placement, ctx.runner, x.node = x.placement, x.runner, ctx
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:  # type: ignore[override]
        return None, ctx.runner.gradient_for_shard(grad, ctx.placement)


class _AsLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: SplitTensor) -> Tensor:
        ctx.placement, ctx.runner = x.placement, x.runner
        ctx.shape = x.shape
        return x.local.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        return as_gradient(grad, ctx.shape, ctx.placement, ctx.runner)


linked, unlinked, _as_changed = direct_apply(_AsWhole), partial(_AsWhole.forward, None), direct_apply(_AsChanged)


def split(local: Tensor, described: Described, runner: Any, view_of: SplitTensor | None = None) -> SplitTensor:
    """Return the split tensor that holds `local`."""
    make = linked if local.requires_grad and torch.is_grad_enabled() else unlinked
    return make(local, described, runner, None if view_of is None else view_of.memory)


def as_gradient(grad: Tensor, shape: torch.Size, placement: Placement, runner: Any) -> SplitTensor:
    """Return one device's gradient, from autograd's for a shard, which is as many times that as there are ranks."""
    described = Described(Spec.of(grad).resized(shape), placement)
    if grad.requires_grad:
        return split(grad / runner.mesh.sp_size, described, runner)
    x = split(grad, described, runner)
    x.times_ranks = vars(x).pop("local")
    return x


def shard_of(x: Any) -> Any:
    """Return the plain tensor of this rank's tokens, or `x` itself if it is not split."""
    if type(x) is not SplitTensor:
        return x
    with no_torch_function():
        if x.mirrors or x.grad_fn is not x.node:
            x.refresh()
    return x.local


def placement_of(x: Any) -> Placement | None:
    return x.placement if type(x) is SplitTensor else None


split_in: Callable[[Any], list[SplitTensor]] = partial(leaves, only=SplitTensor)


def made_whole(tree: Any) -> Any:
    """Return `tree` with all tokens in the place of each tensor that stands for them."""
    return mapped(lambda x: x.whole() if hasattr(type(x), "whole") else x, tree, Tensor)
