"""How the layers of a parallelized model save memory: in tiles, recomputed, offloaded."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from seqpar._compat.deepspeed import is_partitioned
from seqpar._compat.torch import version_of
from seqpar._compat.transformers import collected_outputs, is_output_recorder, recordable_outputs
from seqpar._runtime.changes import Changes
from seqpar._runtime.randomness import draw_seed, seeded
from seqpar.errors import SeqparWarning
from seqpar.memory.auto import Choice
from seqpar.memory.offloading import Offloader
from seqpar.memory.recompute import checkpoint, checkpoint_as
from seqpar.memory.settings import Auto, Settings, checkpoint_of
from seqpar.memory.tiles import autocast_as_now, hooks_inside, in_tiles, tile_length
from seqpar.models.arguments import mapped, tensors_in
from seqpar.models.placement import Placement
from seqpar.models.switches import as_now, has_own_hooks
from seqpar.models.transformers.anatomy import Anatomy
from seqpar.models.transformers.experts import common_tiles, expert_group
from seqpar.models.transformers.masks import LayerMask
from seqpar.models.transformers.staging import ROUTER_LOGITS, Tiling, can_stage, run_staged
from seqpar.models.verify.verdicts import Verdict

_NOT_PER_TOKEN = "they take, make or draw a tensor that is not per token"


def records_inside(anatomy: Anatomy, kwargs: dict[str, Any], *, beyond_tiles: bool = False) -> bool:
    """Return whether a pass with these arguments collects results from inside the layers, or any that tiles cannot."""
    asked = {**vars(anatomy.config), **{name: value for name, value in kwargs.items() if value is not None}}
    hooked = recordable_outputs(anatomy.trunk)
    inside = (hooked | {ROUTER_LOGITS}) - {"hidden_states"} - (hooked & {ROUTER_LOGITS} if beyond_tiles else set())
    return any(asked.get(f"output_{name}") for name in inside)


def why_untiled(layer: nn.Module, verdict: Verdict, is_recorded: bool) -> str | None:
    """Return the reason that a layer which runs on shards cannot run in tiles, if there is one."""
    if is_recorded:
        return "the call asks for results from inside them"
    if not all(map(is_output_recorder, hooks_inside(layer))):
        return "modules inside them have forward hooks (shard whole layers; parallelize before ZeRO-3 starts)"
    if verdict.whole.mixes:
        return "they have a convolution, a recurrence or an indexer"
    if verdict.whole.attends_in_checkpoint:
        return "they have a checkpoint of their own, which save_memory makes needless"
    return None if verdict.is_tileable else _NOT_PER_TOKEN


class Saver:
    """For one pass. Its changes last for one call, and lie inside the module's hooks, which gather sharded weights."""

    def __init__(self, choice: Choice, asked: Settings, is_recorded: bool) -> None:
        self.choice, self.is_recorded, self._replays = choice, is_recorded, len(choice.layers) // 2
        self.is_auto = isinstance(asked, Auto)
        place = next((each.offload for each in choice.layers if each.offload is not None), None)
        self.store = None if place is None else Offloader(place)
        # The last layer's output, its version, and the way to compute it again.
        self._latest: tuple[Tensor, int, _Recomputed] | None = None

    def around(
        self,
        place: int,
        layer: nn.Module,
        verdict: Verdict,
        has_mixers: bool,
        boundary: Callable[..., Any] | None = None,
    ) -> Changes:
        """Return the changes for a layer's call. `boundary(save, forward, ...)` lets it save plain tensors."""
        changes, settings = Changes(), self.choice.layers[place]
        kind = checkpoint_of(settings)
        saves = bool(settings.tile_layers or kind != "off" or settings.offload or boundary)
        # transformers' own checkpoint would sit inside or around ours, depending on its version.
        if vars(layer).get("gradient_checkpointing") and (saves or self.is_auto):
            changes.set(layer, "gradient_checkpointing", False)
            kind = "layers" if kind == "off" and not self.is_auto else kind
            changes.around(layer, "forward", without_checkpoint, layer)
        # A replay runs at any point of backward, without the changes that the layer had for its call.
        kind = "layers" if kind == "two_level" and (verdict.changes_inside or has_mixers or boundary) else kind
        if has_mixers and not verdict.whole.mixes:  # its verdict does not speak for the lengths of tiles
            settings = replace(settings, tile_layers=False)
        if saves or self.is_auto:
            save = partial(self._layer, layer, verdict, replace(settings, checkpoint=kind))
            changes.around(layer, "forward", save if boundary is None else partial(boundary, save))
        return changes

    def with_its_masks(self, place: int, given: Any) -> Any:
        """Return a layer's arguments, with masks that tell attention how lean it has to be."""
        if not (self.is_auto and self.choice.lean):
            return given
        chunks = self.choice.layers[place].head_chunks
        return mapped(lambda x: x.leaner(chunks), given, LayerMask)

    def around_part(self, part: nn.Module, verdict: Verdict) -> Changes:
        """A norm after the layers saves memory as the last of them does."""
        changes, is_norm = Changes(), type(part).__name__.endswith("Norm") and verdict.inputs == (Placement(1),)
        if self.is_auto and is_partitioned(part) and len([*part.parameters()]) > 1:
            return changes  # tiles in one group alone could swap the gradients that ZeRO-3 sums by their order
        if is_norm and self.choice.layers[-1].tile_layers and verdict.is_tileable and not hooks_inside(part):
            changes.around(part, "forward", self._norm, part)
        return changes

    def _offloaded(self, settings: Settings) -> AbstractContextManager:
        return nullcontext() if self.store is None or settings.offload is None else self.store.for_a_layer()

    def _norm(self, norm: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1:
            return forward(*args, **kwargs)
        length = tile_length(self.choice.layers[-1].tile_layers, args[0])
        with self._offloaded(self.choice.layers[-1]):
            return in_tiles(lambda _, x: [forward(x)], args, [1], length, norm.parameters())[0]

    def _layer(
        self,
        layer: nn.Module,
        verdict: Verdict,
        settings: Settings,
        forward: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        hidden, kind = tensors_in((args, kwargs))[0], settings.checkpoint
        tiled = self._tiling(layer, verdict, settings.tile_layers, args, kwargs) if settings.tile_layers else None
        runs_again = torch.is_grad_enabled() and bool(tiled or kind != "off")
        run = partial(_run, draw_seed(), as_now(layer) if runs_again else None, tiled, layer)
        latest, self._latest = self._latest, None
        self._replays -= 1
        with self._offloaded(settings):
            if kind == "off" or not torch.is_grad_enabled() or (kind == "keep_attention" and tiled):
                return run(forward, *args, **kwargs)  # stages keep their inputs and no more
            if kind != "two_level" or not args:
                return checkpoint_as(kind, partial(run, forward, **kwargs), *args)
        source = latest[2] if latest is not None and _is_unchanged(hidden, *latest[:2]) else _Saved(hidden)
        del latest
        # Autograd holds on to hooks, so these know the input by its id alone.
        with saved_tensors_hooks(partial(_pack, id(hidden), source), _get):
            out = checkpoint(partial(run, forward), *args, **kwargs)
        first = out[0] if isinstance(out, tuple) else out
        if self._replays > 0 and isinstance(first, Tensor) and not has_own_hooks(layer):
            self._latest = first, version_of(first), _Recomputed(source, layer, run, args[1:], kwargs, hidden.device)
        return out

    def _tiling(self, layer: nn.Module, verdict: Verdict, tokens: int, args: tuple, kwargs: dict) -> Tiling | None:
        hidden, can_tile = tensors_in((args, kwargs))[0], self._can_tile(layer, verdict, args, kwargs)
        length, group = tile_length(tokens, hidden), expert_group(layer)
        tiles = length if group is None else common_tiles(group, hidden, length, can_tile)
        return Tiling(verdict, tiles, ROUTER_LOGITS in (collected_outputs() or ())) if can_tile and tiles else None

    def _can_tile(self, layer: nn.Module, verdict: Verdict, args: tuple, kwargs: dict) -> bool:
        if not verdict.runs_on_shards:
            return False
        reason = why_untiled(layer, verdict, self.is_recorded)
        reason = reason or (None if can_stage(args, kwargs, verdict.inputs) else _NOT_PER_TOKEN)
        if reason:
            warnings.warn(f"The layers run untiled, and save less memory: {reason}.", SeqparWarning, stacklevel=2)
        return not reason


def without_checkpoint(layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Also when it runs again in backward."""
    with Changes() as changes:
        changes.set(layer, "gradient_checkpointing", False)
        return forward(*args, **kwargs)


def _run(
    seed: int,
    as_then: Callable[..., Any] | None,
    tiled: Tiling | None,
    layer: nn.Module,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    forward = forward if as_then is None else partial(as_then, forward)
    with seeded(tensors_in((args, kwargs))[0].device, seed):
        return forward(*args, **kwargs) if tiled is None else run_staged(layer, forward, args, kwargs, tiled)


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
