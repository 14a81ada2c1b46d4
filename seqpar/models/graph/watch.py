"""Watching a model's torch calls while it is traced: for their source lines, and for what a graph would lose."""

import os
import sys
import traceback
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import einops
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from seqpar._compat.torch import pytree, saved_tensor_hooks
from seqpar._compat.tracing import in_function_forward, is_checkpoints
from seqpar.errors import SeqparError
from seqpar.mesh import Mesh
from seqpar.models.modules.intercept import Intercept

_LIBRARIES = tuple(
    os.path.dirname(str(sys.modules[name].__file__)) + os.sep for name in ("torch", "seqpar", einops.__name__)
)
_PYTHON = os.path.dirname(os.__file__)
# What these do to gradients is no operation on tensors, so a graph would not show it.
_UNSEEN = {
    Tensor.register_hook: "register_hook",
    Tensor.detach_: "detach_",
    Tensor.backward: "backward",
    Tensor.data.__set__: "an assignment to .data",  # type: ignore[attr-defined]
    torch.autograd.grad: "torch.autograd.grad",
    torch.autograd.backward: "torch.autograd.backward",
}
_VIEWS = [getattr(Tensor, name).__get__ for name in ("T", "mT", "H", "mH", "real", "imag")]
UNKNOWN_LINE = "a line inside torch"


# Stand-ins that keep two calls whole in the graph, where torch would record one backend's way of doing them.
@torch.library.custom_op("seqpar::captured_attention", mutates_args=())
def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None, dropout_p: float
) -> Tensor:
    raise NotImplementedError("The rewrite replaces every call.")


@torch.library.custom_op("seqpar::captured_dropout", mutates_args=())
def _dropout(x: Tensor, p: float) -> Tensor:
    raise NotImplementedError("The rewrite replaces every call.")


_attention.register_fake(lambda q, k, v, *_: q.new_empty(len(q), q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2))
_dropout.register_fake(lambda x, p: torch.empty_like(x))
ATTENTION, DROPOUT = torch.ops.seqpar.captured_attention.default, torch.ops.seqpar.captured_dropout.default


def users_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The first of `frames` that is in the model's own code, as `file:line`."""
    for frame, line in frames:
        file = frame.f_code.co_filename
        if frame.f_code.co_name == "_traced_forward":
            break
        if not file.startswith((*_LIBRARIES, "<")) and os.path.dirname(file) != _PYTHON:
            return f"{file}:{line}"
    return UNKNOWN_LINE


def label_new_nodes(source: str, checkpoint: int | None = None, module: str = "") -> None:
    mode: Any = get_proxy_mode()
    for node in () if mode is None else reversed(mode.tracer.graph.nodes):
        if "source" in node.meta:
            break
        node.meta.update(source=source, checkpoint=checkpoint, module=module)


class Watch(Intercept):
    def __init__(self, mesh: Mesh, length: torch.SymInt) -> None:
        super().__init__(None, None, mesh)
        self._training, self._hooks = torch.is_grad_enabled(), saved_tensor_hooks()
        self._length, self.last_call = length, "the first operation"
        self.fixed_by: str | None = None  # the call that made the length a constant
        self.function_line: str | None = None  # of the first call inside an autograd.Function
        self._checkpoints: dict[object, int] = {}  # by their hooks
        self.has_other_hooks = False  # for saved tensors, set by the model
        self._module = ""

    def call_module(self, name: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer, self._module = self._module, name
        try:
            return call(*args, **kwargs)
        finally:
            self._module = outer

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs, source = kwargs or {}, users_line(traceback.walk_stack(sys._getframe()))
        name = self.last_call = getattr(func, "__name__", str(func))
        if func in _UNSEEN:
            raise SeqparError(f"{_UNSEEN[func]} at {source} acts on gradients in a way that no graph records")
        checkpoint = self._checkpoint()
        if self._training and not torch.is_grad_enabled() and (name != "__get__" or func in _VIEWS):
            if in_function_forward():
                self.function_line = self.function_line or source
            # The graph runs in one grad mode, so it has to spell no_grad out.
            args, kwargs = pytree.tree_map_only(Tensor, _without_grad, (args, kwargs))
        was_free = not self._length.node.expr.is_number
        result = self._call(func, types, args, kwargs)
        if was_free and self._length.node.expr.is_number:
            self.fixed_by = f"{name} at {source}"
        label_new_nodes(source, checkpoint, self._module)
        return result

    def _checkpoint(self) -> int | None:
        """The number of the innermost activation checkpoint that the model is in."""
        hooks = saved_tensor_hooks()
        if hooks == self._hooks:
            return None
        if is_checkpoints(hooks):
            return self._checkpoints.setdefault(hooks, len(self._checkpoints))
        self.has_other_hooks = True
        return None

    def _call(self, func: Callable[..., Any], types: Any, args: tuple, kwargs: dict) -> Any:
        if func in (Tensor.data.__get__, Tensor.detach):  # type: ignore[attr-defined]
            return _without_grad(args[0])
        if func is F.dropout:
            return self._dropout(*args, **kwargs)
        if func is F.scaled_dot_product_attention and (args[0] if args else kwargs["query"]).ndim not in (3, 4):
            return func(*args, **kwargs)
        return super().__torch_function__(func, types, args, kwargs)

    def _dropout(self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        if not training or not 0 < p < 1:
            return F.dropout(input, p, training, inplace)
        return input.copy_(_dropout(input, p)) if inplace else _dropout(input, p)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, key_bias: Tensor | None, same_tokens: bool | None, **options: Any
    ) -> Tensor:
        if options.get("sinks") is not None:
            raise SeqparError("its nn.MultiheadAttention has add_zero_attn=True")
        mask = options["attn_mask"]
        if key_bias is not None:
            mask = key_bias if mask is None else mask + key_bias
        if torch.is_autocast_enabled(q.device.type) and q.dtype != torch.float64:
            q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
        # SDPA broadcasts the batch, and a single head of queries.
        batch, heads = max(len(q), len(k)), max(q.shape[1], k.shape[1])
        q = q if q.shape[1] == heads else q.expand(-1, heads, -1, -1)
        q, k, v = (x if len(x) == batch else x.expand(batch, -1, -1, -1) for x in (q, k, v))
        return _attention(q, k, v, mask, bool(options["causal"]), options.get("scale"), float(options["dropout_p"]))


def as_non_reentrant(function: Callable[..., Any], *args: Any) -> Any:
    """A checkpoint that a trace can see into, with the gradients of one that has use_reentrant=True.

    That kind is an autograd.Function, which follows only the tensors directly among its arguments and results.
    """
    if not any(isinstance(x, Tensor) and x.requires_grad for x in args):
        with torch.no_grad():
            return pytree.tree_map_only(Tensor, _without_grad, function(*args))

    def followed(x: Any) -> Any:
        return x if isinstance(x, Tensor) else pytree.tree_map_only(Tensor, _without_grad, x)

    result = torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False)
    return tuple(map(followed, result)) if type(result) is tuple else followed(result)


def _without_grad(x: Tensor) -> Tensor:
    return x.detach() if x.requires_grad else x
