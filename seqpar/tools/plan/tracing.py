"""A rank's memory in one training pass, from the trainer's own code on fake tensors.

The first layers are traced, until each kind has been seen. Each further one adds what its kind was seen to keep.
"""

import copy
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from seqpar.errors import SeqparError, SeqparWarning
from seqpar.kernels import Mask
from seqpar.memory.settings import Settings, checkpoint_of
from seqpar.memory.tiles import DEVICE_TILE
from seqpar.mesh import Mesh, init
from seqpar.models.parallelize import parallelize
from seqpar.models.transformers.anatomy import Anatomy
from seqpar.models.transformers.mixers import Mixers, has_mixers
from seqpar.parallel.overlap import head_chunks
from seqpar.parallel.scan import shape_of
from seqpar.partition.pieces import Recurrence
from seqpar.tools.plan.cluster import Cluster
from seqpar.tools.plan.pretend import FusedKernel, Ledger
from seqpar.train.config import Config
from seqpar.train.engines.native import Ddp, Fsdp
from seqpar.train.loading import build_skeleton
from seqpar.train.prepare import add_lora, memory_settings

_LEAST_LAYERS = 4


@dataclass(frozen=True)
class Footprint:
    """Bytes on one rank at the peak."""

    weights: int
    gradients: int
    optimizer: int
    kept: int  # activations that the layers keep for backward
    working: int  # all else: one layer's work, the loss, gathered weights, messages
    host: int  # offloaded, and no part of the total

    @property
    def state(self) -> int:
        return self.weights + self.gradients + self.optimizer

    @property
    def total(self) -> int:
        return self.state + self.kept + self.working


class MemoryTracer:
    """For one model, inside a `fake_job`."""

    def __init__(self, config: Config, architecture: Any, cluster: Cluster) -> None:
        self.config, self.cluster, self.text = config, cluster, architecture.get_text_config()
        if getattr(self.text, "is_heterogeneous", False):  # the last layer's sizes stand for all in the arithmetic
            self.text = self.text.per_layer_config[-1]
        self.whole = build_skeleton(config.model, architecture)
        if config.model.lora is not None:
            add_lora(self.whole, config.model.lora)
        self.kinds = kinds = _kinds(self.whole, self.text)
        self.layers, self.has_mixers = len(kinds), has_mixers(Anatomy(self.whole).stack)
        # What the first layer keeps cannot be told from what comes before it.
        enough = (n for n in range(_LEAST_LAYERS, self.layers) if set(kinds[n:]) <= set(kinds[1:n]))
        self.traced = next(enough, self.layers)

    def state(self, engine: str) -> Footprint:
        """What does not depend on the length. Gradients count as present, as they are from a step's second pass on."""
        ranks = self.cluster.devices if engine == "fsdp" else 1
        sizes = [(4 * -(-len(p) // ranks) * p.shape[1:].numel(), p.requires_grad) for p in self.whole.parameters()]
        trained = sum(size for size, learns in sizes if learns)
        return Footprint(sum(size for size, _ in sizes), trained, 2 * trained, 0, 0, 0)

    def trace(self, config: Config) -> Footprint:
        with self._explained():
            return self._trace(config)

    def recurrences(self) -> Counter[Recurrence]:
        """How many calls of each shape one forward pass makes."""
        if not self.has_mixers:
            return Counter()
        calls: dict[nn.Module, list[Recurrence]] = {}

        def note(site: Mixers, fn: Any, *tensors: Tensor, values: int | None = None, **options: Any) -> Tensor:
            if site.tracer is None:
                calls.setdefault(site.layer, []).append(shape_of(tensors, values))
            return scan(site, fn, *tensors, values=values, **options)

        scan, ids = Mixers.scan, torch.zeros(1, 16, dtype=torch.int64)
        with self._explained(), mock.patch.object(Mixers, "scan", note), torch.no_grad():
            model = self._first_layers(Settings(), "auto", init(1, device="cpu"))
            with Ledger():
                model.to_empty(device="cpu")(input_ids=ids)
        by_kind = {kind: calls.get(layer, []) for kind, layer in zip(self.kinds, Anatomy(model).stack, strict=False)}
        return Counter(shape for kind in self.kinds for shape in by_kind[kind])

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings(action="ignore", category=SeqparWarning):
                yield
        except SeqparError:
            raise
        except Exception as error:
            said = (str(error).strip() or repr(error)).splitlines()[0]
            raise SeqparError(
                f"{type(self.whole).__name__} cannot run without the values of its tensors, so it cannot be planned. "
                f"Try settings with `seqpar train` and train.steps=1. torch said: {said}"
            ) from error

    def chunks(self, config: Config, mesh: Mesh) -> int:
        """The head chunks that the real devices would take."""
        rows, length = config.train.micro_batch_size, config.data.seq_len
        heads = getattr(self.text, "num_attention_heads", 1)
        q = torch.empty(rows, heads, 0, 0, device="cpu" if self.cluster.cpu else "meta")
        return memory_settings(config).head_chunks or head_chunks(mesh, q, Mask(length, length, causal=True))

    def _trace(self, config: Config) -> Footprint:
        parallel, settings = config.parallel, memory_settings(config)
        mesh = init(parallel.sp, parallel.ring, overlap=parallel.overlap, device="cpu")
        if not self.cluster.cpu:
            tiles = {name: DEVICE_TILE for name in ("tile_loss", "tile_layers") if getattr(settings, name) is True}
            settings = replace(settings, **tiles, head_chunks=self.chunks(config, mesh))  # type: ignore[arg-type]
        model, ledger, marks = self._first_layers(settings, parallel.route, mesh), Ledger(), []
        engine = Fsdp(config, mesh) if parallel.engine == "fsdp" else _WithoutReducer(config, mesh)

        def leave(*_: Any) -> None:
            ledger.in_layer = False
            marks.append((ledger.held_by_layers(), ledger.held(on_host=True)))

        for layer in Anatomy(model).stack:  # FSDP2's hooks will lie around these
            layer.register_forward_pre_hook(lambda *_: setattr(ledger, "in_layer", True))
            layer.register_forward_hook(leave)
        with ledger:
            engine.start(model if isinstance(engine, Fsdp) else model.to_empty(device="cpu"), [])
            for p in model.parameters():
                p.grad = torch.zeros_like(p) if p.requires_grad else None
            ledger.peak = before = ledger.held()
            ids = torch.zeros(config.train.micro_batch_size, config.data.seq_len, dtype=torch.int64)
            engine.accumulate({"input_ids": ids, "labels": ids.clone()}, 1.0, last=True)
        on_device, on_host = (self._kept_by_each(held[: self.traced]) for held in zip(*marks, strict=True))
        if checkpoint_of(settings) == "two_level" and not self.has_mixers:  # the first half of the layers keep nothing
            on_device = [on_device[self.traced - 1] // 2] * self.layers
        added = ledger.peak - before + sum(on_device[self.traced :])
        kept, host = min(sum(on_device), added), marks[self.traced - 1][1] + sum(on_host[self.traced :])
        return replace(self.state(parallel.engine), kept=kept, working=added - kept, host=host)

    def _kept_by_each(self, held: tuple[int, ...]) -> list[int]:
        """For all layers, from the bytes held after each of the traced ones."""
        by_kind = {kind: b - a for kind, a, b in zip(self.kinds[1:], held, held[1:], strict=False)}
        return [max(by_kind.get(kind, 0), 0) for kind in self.kinds]

    def _first_layers(self, settings: Settings, route: str, mesh: Mesh) -> Any:
        rest = Anatomy(self.whole).stack[self.traced :]
        model = copy.deepcopy(self.whole, {id(layer): None for layer in rest}).train()
        del Anatomy(model).stack[self.traced :]
        return parallelize(model, settings, kernel=FusedKernel(on_cpu=self.cluster.cpu), route=route, mesh=mesh)


class _WithoutReducer(Ddp):
    """DDP's buckets are the gradients themselves, and its reducer needs real tensors."""

    def _replicated(self, model: nn.Module) -> None:
        return None


def _kinds(model: Any, text: Any) -> list[int]:
    """For each layer, the first one with the same type and weights."""
    stack = Anatomy(model).stack
    types = getattr(text, "layer_types", None) or [None] * len(stack)
    marks = [
        (kind, [(name, p.shape) for name, p in layer.named_parameters()])
        for kind, layer in zip(types, stack, strict=False)
    ]
    return [marks.index(mark) for mark in marks]
