"""How the layers of a parallelized model save memory: in tiles, recomputed, offloaded."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from seqpar._compat.torch import version_of
from seqpar._runtime.randomness import draw_seed, seeded
from seqpar.errors import SeqparWarning
from seqpar.memory.offloading import Offloader
from seqpar.memory.recompute import checkpoint
from seqpar.memory.settings import Settings, checkpoint_of
from seqpar.memory.tiles import autocast_as_now, gather_as_one, hooks_inside, in_tiles, tile_length
from seqpar.models.transformers.anatomy import Anatomy
from seqpar.models.transformers.layers import ALWAYS_PER_TOKEN, TokenDims, hidden_of
from seqpar.models.transformers.probe import Plan
from seqpar.models.transformers.staging import can_stage, run_staged

# What runs a layer or a norm, given the module, its own forward and its arguments.
Runner = Callable[[nn.Module, Callable[..., Any], tuple, dict], Any]
runner: ContextVar[Runner | None] = ContextVar("seqpar_runner", default=None)


def modules_to_enter(anatomy: Anatomy, settings: Settings) -> list[nn.Module]:
    """The layers, and the norms around them, whose forward has to go through `runner`."""
    if not _changes_layers(settings):
        return []
    if not settings.tile_layers:
        return list(anatomy.stack)
    for layer in anatomy.stack:
        gather_as_one(layer)
    return [*anatomy.stack, *(child for child in anatomy.trunk.children() if type(child).__name__.endswith("Norm"))]


def entered(module: nn.Module) -> Callable[..., Any]:
    return update_wrapper(partial(_enter, module, module.forward), module.forward, updated=())


def forward_inside(module: nn.Module) -> Callable[..., Any] | None:
    """What `entered` was put around, if it was."""
    forward: Any = module.forward
    return forward.args[1] if getattr(forward, "func", None) is _enter else None


def _enter(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    run = runner.get()
    return forward(*args, **kwargs) if run is None else run(module, forward, args, kwargs)


@contextmanager
def saving(anatomy: Anatomy, plan: Plan, settings: Settings, kwargs: dict[str, Any]) -> Iterator[None]:
    """For one pass through the trunk, with these arguments."""
    token = runner.set(
        _Saver(anatomy, plan, settings, recorded=_records(anatomy, kwargs)) if _changes_layers(settings) else None
    )
    try:
        yield
    finally:
        runner.reset(token)


def _records(anatomy: Anatomy, kwargs: dict[str, Any]) -> bool:
    """Whether transformers collects results from inside the layers."""
    asked = {**vars(anatomy.config), **{name: value for name, value in kwargs.items() if value is not None}}
    inside = set(getattr(anatomy.trunk, "_can_record_outputs", None) or ()) - {"hidden_states"} | {"router_logits"}
    return any(asked.get(f"output_{name}") for name in inside)


def _changes_layers(settings: Settings) -> bool:
    return bool(settings.tile_layers or settings.checkpoint != "off" or settings.offload)


class _Saver:
    """Runs the layers of one forward pass."""

    def __init__(self, anatomy: Anatomy, plan: Plan, settings: Settings, *, recorded: bool) -> None:
        self.plan, self.settings, self.recorded = plan, settings, recorded
        self.numbers = {layer: number for number, layer in enumerate(anatomy.stack)}
        self.store = None if settings.offload is None else Offloader(settings.offload)
        self.checkpoint = checkpoint_of(settings)
        for layer in self.numbers:
            # transformers' own checkpoint would sit inside or around ours, depending on its version.
            if vars(layer).get("gradient_checkpointing") or vars(layer).get("_seqpar_checkpointing"):
                vars(layer).update(gradient_checkpointing=False, _seqpar_checkpointing=True)
                self.checkpoint = "layers" if self.checkpoint == "off" else self.checkpoint
        # The last layer's output, its version, and the way to compute it again.
        self._latest: tuple[Tensor, int, _Replay] | None = None

    def __call__(self, module: nn.Module, forward: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
        hooks = nullcontext() if self.store is None else saved_tensors_hooks(self.store.pack, self.store.unpack)
        with hooks:
            if module in self.numbers:
                return self._layer(module, forward, args, kwargs)
            if (
                not (self.plan.cut_inputs and self.settings.tile_layers)
                or kwargs
                or len(args) != 1
                or args[0].ndim != 3
                or hooks_inside(module)
            ):
                return forward(*args, **kwargs)
            length = tile_length(self.settings.tile_layers, args[0])
            return in_tiles(lambda _, x: [forward(x)], args, [1], length, module.parameters())[0]

    def _layer(self, layer: nn.Module, forward: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
        hidden, dims = hidden_of(args, kwargs), self._tile_dims(layer, args, kwargs)
        seed, length = draw_seed(), tile_length(self.settings.tile_layers, hidden)
        run = partial(_run, seed, dims, length, layer, forward)
        latest, self._latest = self._latest, None
        if self.checkpoint == "off" or not torch.is_grad_enabled() or (self.checkpoint == "keep_attention" and dims):
            return run(*args, **kwargs)  # stages keep their inputs and no more
        if self.checkpoint != "halves" or not args:
            return checkpoint(run, *args, keep_attention=self.checkpoint == "keep_attention", **kwargs)

        source = latest[2] if latest is not None and _is_unchanged(hidden, *latest[:2]) else _Saved(hidden)
        del latest
        # Autograd holds on to hooks, so these know the input by its id alone.
        with saved_tensors_hooks(partial(_pack, id(hidden), source), _get):
            out = checkpoint(run, *args, **kwargs)
        first = out[0] if isinstance(out, tuple) else out
        if self.numbers[layer] + 1 < len(self.numbers) // 2 and isinstance(first, Tensor):
            again = partial(_run, seed, dims, length)
            self._latest = first, version_of(first), _Replay(source, layer, again, args[1:], kwargs, hidden.device)
        return out

    def _tile_dims(self, layer: nn.Module, args: tuple, kwargs: dict) -> TokenDims | None:
        """The token dims of the layer's arguments, if it is to run in tiles."""
        number = self.numbers[layer]
        if not self.settings.tile_layers or (found := self.plan.layer_dims[number]) is None:
            return None
        dims = {**ALWAYS_PER_TOKEN, **found}
        if self.recorded:
            reason = "the router loss needs results from inside them"
        elif any(getattr(hook, "__name__", "") != "output_capturing_hook" for hook in hooks_inside(layer)):
            reason = "modules inside them have forward hooks (shard whole layers; parallelize before ZeRO-3 starts)"
        elif number in self.plan.untiled or not can_stage(args, kwargs, dims):
            reason = "they take or make a tensor that is not per token"
        else:
            return dims
        warnings.warn(f"The layers run untiled, and save less memory: {reason}.", SeqparWarning, stacklevel=2)
        return None


def _run(
    seed: int,
    dims: TokenDims | None,
    length: int,
    layer: nn.Module,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    with seeded(hidden_of(args, kwargs).device, seed):
        return forward(*args, **kwargs) if dims is None else run_staged(layer, forward, args, kwargs, dims, length)


class _Saved:
    def __init__(self, x: Tensor) -> None:
        self.value = x.detach()

    def get(self) -> Tensor:
        return self.value


class _Replay:
    """A layer's output, which is computed again from its input when backward first asks for it."""

    def __init__(
        self,
        source: "_Saved | _Replay",
        layer: nn.Module,
        run: Callable[..., Any],
        rest: tuple,
        kwargs: dict,
        device: torch.device,
    ) -> None:
        self.source, self.layer, self.run, self.rest, self.kwargs = source, layer, run, rest, kwargs
        self.autocast = autocast_as_now(device)
        self.value: Tensor | None = None

    def get(self) -> Tensor:
        # From the earliest that is missing, in a loop: a model may have more layers than Python has frames.
        missing, link = [], self
        while isinstance(link, _Replay) and link.value is None:
            missing.append(link)
            link = link.source  # type: ignore[assignment]
        for link in reversed(missing):
            link.value = link._compute(link.source.get())
        assert self.value is not None
        return self.value

    def _compute(self, x: Tensor) -> Tensor:
        token = runner.set(lambda layer, forward, args, kwargs: self.run(layer, forward, *args, **kwargs))
        try:
            # Through the layer's own call, whose hooks gather sharded weights.
            with torch.no_grad(), self.autocast():
                out = self.layer(x, *self.rest, **self.kwargs)
        finally:
            runner.reset(token)
        return out[0] if isinstance(out, tuple) else out


def _is_unchanged(x: Tensor, output: Tensor, version: int) -> bool:
    """Whether `x` is the last layer's `output` as it left it, or an alias such as FSDP2 makes."""
    same = x.untyped_storage() is output.untyped_storage() and x.storage_offset() == output.storage_offset()
    return same and (x.shape, x.stride(), version_of(output)) == (output.shape, output.stride(), version)


def _pack(hidden_id: int, source: _Saved | _Replay, x: Tensor) -> _Saved | _Replay:
    return source if id(x) == hidden_id else _Saved(x)


def _get(saved: _Saved | _Replay) -> Tensor:
    return saved.get()
