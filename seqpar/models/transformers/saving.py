"""How the layers of a parallelized model save memory: in tiles, recomputed, offloaded."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from seqpar._compat.torch import FORWARD_HOOK_TABLES, version_of
from seqpar._compat.transformers import belongs_to_an_engine, is_output_recorder, recordable_outputs
from seqpar._runtime.changes import Changes
from seqpar._runtime.randomness import draw_seed, seeded
from seqpar.errors import SeqparWarning
from seqpar.memory.offloading import Offloader
from seqpar.memory.recompute import checkpoint
from seqpar.memory.settings import Recompute, Settings, checkpoint_of
from seqpar.memory.tiles import autocast_as_now, hooks_inside, in_tiles, tile_length
from seqpar.models.arguments import Shard, Shards, tensors_in
from seqpar.models.transformers.anatomy import Anatomy
from seqpar.models.transformers.staging import can_stage, run_staged
from seqpar.models.verify import Verdict


def saver_for(anatomy: Anatomy, settings: Settings, kwargs: dict[str, Any]) -> "Saver | None":
    """For one pass through the trunk, with these arguments."""
    if not (settings.tile_layers or settings.checkpoint != "off" or settings.offload):
        return None
    asked = {**vars(anatomy.config), **{name: value for name, value in kwargs.items() if value is not None}}
    inside = recordable_outputs(anatomy.trunk) - {"hidden_states"} | {"router_logits"}
    return Saver(settings, len(anatomy.stack), any(asked.get(f"output_{name}") for name in inside))


class Saver:
    """Its changes last for one call, and lie inside the module's hooks, which gather sharded weights."""

    def __init__(self, settings: Settings, layers: int, is_recorded: bool) -> None:
        self.settings, self.is_recorded, self._replays = settings, is_recorded, layers // 2
        self.store = None if settings.offload is None else Offloader(settings.offload)
        # The last layer's output, its version, and the way to compute it again.
        self._latest: tuple[Tensor, int, _Recomputed] | None = None

    def around(self, layer: nn.Module, verdict: Verdict, has_mixers: bool) -> Changes:
        changes, kind = Changes(), checkpoint_of(self.settings)
        # transformers' own checkpoint would sit inside or around ours, depending on its version.
        if vars(layer).get("gradient_checkpointing"):
            changes.set(layer, "gradient_checkpointing", False)
            kind = "layers" if kind == "off" else kind
            changes.around(layer, "forward", without_checkpoint, layer)
        # A replay runs at any point of backward, without the changes that the layer had for its call.
        kind = "layers" if kind == "two_level" and (verdict.changes_inside or has_mixers) else kind
        changes.around(layer, "forward", self._layer, layer, verdict, kind)
        return changes

    def around_part(self, part: nn.Module, verdict: Verdict) -> Changes:
        changes, is_norm = Changes(), type(part).__name__.endswith("Norm") and verdict.inputs == (Shard(1),)
        if is_norm and self.settings.tile_layers and verdict.is_tileable and not hooks_inside(part):
            changes.around(part, "forward", self._norm, part)
        return changes

    def _offloaded(self) -> AbstractContextManager:
        return nullcontext() if self.store is None else saved_tensors_hooks(self.store.pack, self.store.unpack)

    def _norm(self, norm: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1:
            return forward(*args, **kwargs)
        length = tile_length(self.settings.tile_layers, args[0])
        with self._offloaded():
            return in_tiles(lambda _, x: [forward(x)], args, [1], length, norm.parameters())[0]

    def _layer(
        self,
        layer: nn.Module,
        verdict: Verdict,
        kind: Recompute,
        forward: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        hidden, shards = tensors_in((args, kwargs))[0], self._tiled(layer, verdict, args, kwargs)
        run = partial(
            _run, draw_seed(), _hooks_as_now(layer), shards, tile_length(self.settings.tile_layers, hidden), layer
        )
        latest, self._latest = self._latest, None
        self._replays -= 1
        with self._offloaded():
            if kind == "off" or not torch.is_grad_enabled() or (kind == "keep_attention" and shards):
                return run(forward, *args, **kwargs)  # stages keep their inputs and no more
            if kind != "two_level" or not args:
                return checkpoint(partial(run, forward), *args, keep_attention=kind == "keep_attention", **kwargs)
        source = latest[2] if latest is not None and _is_unchanged(hidden, *latest[:2]) else _Saved(hidden)
        del latest
        # Autograd holds on to hooks, so these know the input by its id alone.
        with saved_tensors_hooks(partial(_pack, id(hidden), source), _get):
            out = checkpoint(partial(run, forward), *args, **kwargs)
        first = out[0] if isinstance(out, tuple) else out
        if self._replays > 0 and isinstance(first, Tensor) and not _has_own_hooks(layer):
            self._latest = first, version_of(first), _Recomputed(source, layer, run, args[1:], kwargs, hidden.device)
        return out

    def _tiled(self, layer: nn.Module, verdict: Verdict, args: tuple, kwargs: dict) -> Shards | None:
        """The tokens of the layer's arguments, if it is to run in tiles."""
        if not self.settings.tile_layers or not verdict.runs_on_shards:
            return None
        if self.is_recorded:
            reason = "the router loss needs results from inside them"
        elif not all(map(is_output_recorder, hooks_inside(layer))):
            reason = "modules inside them have forward hooks (shard whole layers; parallelize before ZeRO-3 starts)"
        elif verdict.whole.mixes:
            reason = "they have a convolution, a recurrence or an indexer"
        elif verdict.whole.attends_in_checkpoint:
            reason = "they have a checkpoint of their own, which save_memory makes needless"
        elif not (verdict.is_tileable and can_stage(args, kwargs, verdict.inputs)):
            reason = "they take, make or draw a tensor that is not per token"
        else:
            return verdict.inputs
        warnings.warn(f"The layers run untiled, and save less memory: {reason}.", SeqparWarning, stacklevel=2)
        return None


def without_checkpoint(layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Also when it runs again in backward."""
    with Changes() as changes:
        changes.set(layer, "gradient_checkpointing", False)
        return forward(*args, **kwargs)


def _has_own_hooks(module: nn.Module) -> bool:
    return not all(
        belongs_to_an_engine(hook) for name in FORWARD_HOOK_TABLES[:2] for hook in vars(module)[name].values()
    )


def _hooks_as_now(layer: nn.Module) -> list[tuple[nn.Module, str, dict]]:
    """A hook may be gone by the time of a recomputation: PEFT adds some for one forward pass."""
    hooked = [module for module in layer.modules() if module is not layer and _has_own_hooks(module)]
    return [(module, name, vars(module)[name].copy()) for module in hooked for name in FORWARD_HOOK_TABLES]


def _run(
    seed: int,
    hooks: list,
    shards: Shards | None,
    length: int,
    layer: nn.Module,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    with seeded(tensors_in((args, kwargs))[0].device, seed), Changes() as changes:
        for module, name, table in hooks:
            if vars(module)[name] != table:
                changes.set(module, name, table)
        return forward(*args, **kwargs) if shards is None else run_staged(layer, forward, args, kwargs, shards, length)


class _Saved:
    def __init__(self, x: Tensor) -> None:
        self.value = x.detach()

    def get(self) -> Tensor:
        return self.value


class _Recomputed:
    """A layer's output, which is computed again from its input when backward first asks for it."""

    def __init__(
        self,
        source: "_Saved | _Recomputed",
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
        while isinstance(link, _Recomputed) and link.value is None:
            missing.append(link)
            link = link.source  # type: ignore[assignment]
        for link in reversed(missing):
            link.value = link._compute(link.source.get())
        assert self.value is not None
        return self.value

    def _compute(self, x: Tensor) -> Tensor:
        with Changes() as changes, torch.no_grad(), self.autocast():
            changes.set(self.layer, "gradient_checkpointing", False)
            changes.around(self.layer, "forward", self.run)
            # Through the layer's own call, whose hooks gather sharded weights.
            out = self.layer(x, *self.rest, **self.kwargs)
        return out[0] if isinstance(out, tuple) else out


def _is_unchanged(x: Tensor, output: Tensor, version: int) -> bool:
    """Whether `x` is the last layer's `output` as it left it, or an alias such as FSDP2 makes."""
    same = x.untyped_storage() is output.untyped_storage() and x.storage_offset() == output.storage_offset()
    return same and (x.shape, x.stride(), version_of(output)) == (output.shape, output.stride(), version)


def _pack(hidden_id: int, source: _Saved | _Recomputed, x: Tensor) -> _Saved | _Recomputed:
    return source if id(x) == hidden_id else _Saved(x)


def _get(saved: _Saved | _Recomputed) -> Tensor:
    return saved.get()
