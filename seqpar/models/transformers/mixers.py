"""The parts of transformers' layers that mix tokens outside its attention interface, taken over for one call.

They are found by their kind. The verifier traces the layer with the same changes, so whatever gets past them, such as a
kernel from the hub, is gathered.
"""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from seqpar._compat.torch import backward_pass_number, is_fake, no_modes, uncompiled
from seqpar._compat.transformers import belongs_to_an_engine
from seqpar._runtime.changes import Changes
from seqpar._runtime.resuming import CallNodes, autograd_state
from seqpar.layout import Layout
from seqpar.memory.tiles import hooks_inside
from seqpar.models.arguments import tensors_in
from seqpar.models.calls import by_name
from seqpar.models.origins import package_of, users_code_in
from seqpar.models.shapes import ShapeOnly, Spec
from seqpar.models.tensor.split import split_in
from seqpar.models.transformers import indexed, recurrent
from seqpar.models.transformers.interface import NOT_FOR_ATTENTION, SPARE_MASK, current
from seqpar.models.transformers.masks import LayerMask
from seqpar.models.verify.trace import Tracer
from seqpar.parallel.halo import halo
from seqpar.parallel.options import Options
from seqpar.parallel.scan import ROUTE_BESIDE, scan

# The layout has the documents already.
_LEFT_OUT = NOT_FOR_ATTENTION | {SPARE_MASK, "cu_seqlens"}
_ON_ALL_TOKENS = "a convolution or a recurrence on split tensors runs on all tokens"
_LIBRARIES = "torch", "transformers", "peft", "seqpar"
_STATES = "initial_state", "initial_states", "output_final_state", "return_final_states", "return_last_state"
_running = threading.local()


@cache
def _files_of(kind: type) -> tuple[dict[str, Any], ...]:
    """The globals of the model files behind a class, where they have a function to stand in for."""
    names = {each.__module__ for each in kind.__mro__ if each.__module__.startswith("transformers.models.")}
    files = (vars(sys.modules[name]) for name in sorted(names))
    return tuple(file for file in files if file.keys() & {*recurrent.FUNCTIONS, indexed.MASK})


def has_mixers(module: nn.Module) -> bool:
    return any(
        _files_of(cast(Any, type(each)))
        or recurrent.is_lightning(each)
        or _has_a_stock_convolution(each)
        or recurrent.GATED in vars(type(each))
        for each in module.modules()
    )


def _has_a_stock_convolution(module: nn.Module) -> bool:
    is_stock = type(module).__module__.startswith("transformers.models.")
    return is_stock and any(isinstance(each, nn.Conv1d) for each in module.children())


def has_known_mixers(part: nn.Module) -> bool:
    """Return whether `part` is stock code, each of whose convolutions goes through `Mixers`."""
    owners = [each for each in part.modules() if _has_a_stock_convolution(each)]
    calls_ours = [any("causal_conv1d_fn" in file for file in _files_of(cast(Any, type(each)))) for each in owners]
    pairs = zip(owners, calls_ours, strict=True)
    return not users_code_in(part) and all(recurrent.reach_of(each) or is_ours for each, is_ours in pairs)


class Mixers:
    """For one call of a layer. `layout` has the batch's documents, and `whole` the same on a mesh of one rank."""

    def __init__(
        self, layer: nn.Module, layout: Layout, whole: Layout, how: Options, tracer: Tracer | None = None
    ) -> None:
        self.layer, self.layout, self.whole, self.how, self.tracer = layer, layout, whole, how, tracer
        self._autograd, self._is_recomputed = autograd_state(), False
        self._expanded: tuple | None = None  # keys and values, and how they were made
        self._has_picked, self._recorder = False, None if tracer else getattr(current.get(), "recorder", None)
        files = {id(file): file for module in layer.modules() for file in _files_of(cast(Any, type(module)))}.values()
        names = *recurrent.FUNCTIONS, indexed.MASK
        self._functions = [(file, name) for file in files for name in names if _is_stock(file, name)]
        self._modules = [each for each in layer.modules() if package_of(inspect.unwrap(each.forward)) == "transformers"]

    def run(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nodes = CallNodes(tensors_in((args, kwargs)) if self.tracer is None else ())
        with self._applied():
            result = call(*args, **kwargs)
        if self._is_recomputed and self.tracer is None:
            nodes.resume_in_backward(tensors_in(result), self._applied)
        return result

    @staticmethod
    def is_running() -> bool:
        """Return whether this thread is in a layer's call, and no trace."""
        return getattr(_running, "is_real", False)

    def layout_of(self, tokens: int) -> Any:
        """A gathered module holds all tokens. A trace needs no layout."""
        self._is_recomputed |= autograd_state() != self._autograd
        return None if self.tracer else self.layout if tokens == self.layout.local_len else self.whole

    def halo(self, x: Tensor, dim: int, before: int, apply: Callable[[Tensor], Tensor]) -> Tensor:
        layout = self.layout_of(x.shape[dim])
        if self._recorder is not None:
            self._recorder.halo(x, layout, dim, before)
        return halo(x, layout, dim, before=before, apply=apply)

    def scan(self, fn: Callable[..., Any], *tensors: Tensor, values: int | None = None, **options: Any) -> Tensor:
        route = "auto" if values is None else ROUTE_BESIDE.get(self.how.route, "auto")
        fn = partial(_like_a_fused_kernel, values) if is_fake(tensors[0]) else fn
        run = scan if self._recorder is None else self._recorder.scan
        return run(fn, *tensors, layout=self.layout_of(tensors[0].shape[1]), values=values, route=route, **options)

    @contextmanager
    def _applied(self) -> Iterator[None]:
        own = partial(_through, (threading.get_ident(), backward_pass_number()))
        with Changes() as changes:
            changes.set(_running, "is_real", self.tracer is None)
            for file, name in self._functions:
                through = self._mask if name == indexed.MASK else partial(self._mix, recurrent.FUNCTIONS[name])
                changes.set(file, name, partial(own, through, file[name]))
            for module in self._modules:
                for inner in recurrent.padded_convolutions(module):
                    through = partial(recurrent.padded_convolution, self, before=inner.kernel_size[0] - 1)
                    changes.around(inner, "forward", own, through)
                if recurrent.is_lightning(module):
                    changes.around(module, "forward", own, partial(self._lightning, module))
                elif recurrent.GATED in vars(type(module)):
                    changes.around(module, recurrent.GATED, own, partial(recurrent.gated, self))
                elif recurrent.reach_of(module) and _is_stock_inside(module):
                    changes.around(module, "forward", own, partial(self._slide, module))
                elif indexed.is_indexer(module):
                    changes.around(module, "forward", own, partial(self._pick, module))
                elif hasattr(module, "expand_kv") and hasattr(module, "indexer"):
                    changes.around(module, "expand_kv", own, self._expand)
            yield

    def _mix(self, function: Callable[..., Any], stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        named = {name: x for name, x in kwargs.items() if name not in _LEFT_OUT}
        known = inspect.signature(function).parameters
        is_unknown = any(isinstance(x, Tensor) and name not in known for name, x in named.items())
        if function is not recurrent.unfused and (
            is_unknown or any(named.get(name) not in (None, False) for name in _STATES)
        ):
            return stock(*args, **kwargs)
        return function(self, stock, *args, **named)

    def _lightning(self, module: nn.Module, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return recurrent.lightning(self, module, *args, **kwargs)

    def _slide(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        window = recurrent.Window(module, forward, by_name(module, args, kwargs))
        x = window.input
        if self.tracer is None:
            return window.results(self.halo(x, 1, window.reach, window))
        # An adapter may have dropout.
        self.tracer.trace.draws_when_trusted |= any(isinstance(each, nn.Dropout) for each in module.modules())
        with no_modes():
            width = window(ShapeOnly(Spec.of(x).resized((len(x), window.reach + 2, x.shape[2])))).shape[2]
        return window.results(self.tracer.exchange("a convolution", [x], 1, (), x, width))

    def _pick(self, indexer: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Tensor:
        kwargs = by_name(indexer, args, kwargs)
        self._has_picked = True
        if self.tracer is None:
            return indexed.pick(indexer, forward, kwargs, self.layout_of(kwargs["hidden_states"].shape[1]))
        keys, _ = indexed.keys_of(indexer, forward, kwargs)
        return self.tracer.exchange("an indexer", [keys], 1, (), keys, getattr(indexer, "index_topk", 2), torch.int32)

    def _expand(self, stock: Callable[..., Any], /, *compressed: Tensor) -> Any:
        self._expanded = *(made := stock(*compressed)), stock, compressed
        return made

    def _mask(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(stock).bind(*args, **kwargs).arguments
        picked, expanded, self._expanded = given["topk_indices"], self._expanded, None
        if picked.ndim != 3 or not (self._has_picked or _follows_an_indexer(self.layer)):
            return stock(*args, **kwargs)

        def attend(q: Tensor, k: Tensor, v: Tensor, _: Layout, options: Options) -> Tensor:
            layout = self.layout_of(q.shape[2])
            if self.tracer is not None:
                self.tracer.exchange("picked keys", [picked], 1, (), picked)
                return self.tracer.attend(q, k, v, {"sinks": options.sinks, "scale": options.scale})
            is_as_made = expanded is not None and k is expanded[0] and v is expanded[1]
            expand, compressed = expanded[2:] if expanded and is_as_made else (lambda *kv: kv, (k, v))
            return indexed.attend_picked(q, compressed, expand, picked, layout, self.whole.mesh, options)

        return LayerMask(self.layout, self.how, lambda: None, attend)


@uncompiled
def _through(
    entered: tuple, through: Callable[..., Any], stock: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Other threads, and code after a backward pass that failed, get the stock function."""
    if found := split_in((args, kwargs)):
        return found[0].runner.on_whole(partial(_through, entered, through, stock), args, kwargs, _ON_ALL_TOKENS)
    is_ours = entered[0] == threading.get_ident() and entered[1] in (-1, backward_pass_number())
    return through(stock, *args, **kwargs) if is_ours else stock(*args, **kwargs)


def _follows_an_indexer(layer: nn.Module) -> bool:
    """Whether the layer has no indexer of its own, and so takes an earlier layer's picks."""
    return any(getattr(module, "indexer", True) is None for module in layer.modules())


def _is_stock(file: dict[str, Any], name: str) -> bool:
    """A function of the user's under the same name may do anything."""
    return name in file and package_of(file[name]) in ("transformers", "kernels")


def _is_stock_inside(module: nn.Module) -> bool:
    """The verifier does not look into a sliding window, so one with code of the user's is left to be gathered."""
    is_known = all(package_of(inspect.unwrap(each.forward)) in _LIBRARIES for each in module.modules())
    return is_known and all(map(belongs_to_an_engine, hooks_inside(module)))


def _like_a_fused_kernel(values: int | None, *tensors: Tensor | None, **state: Any) -> Any:
    """For `seqpar plan`: it keeps its inputs, and takes no step for each token."""
    given = [x for x in tensors if x is not None]
    y = _KeepsInputs.apply(values or 0, *given)
    return y if values is None else (y, y[:, :1].transpose(1, 2).expand(-1, -1, given[0].shape[3], -1))


class _KeepsInputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, like: int, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return torch.empty_like(tensors[like])

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return None, *map(torch.empty_like, ctx.saved_tensors)
