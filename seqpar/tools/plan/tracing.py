"""A rank's memory in one training pass, from the trainer's own code on fake tensors.

The first layers are traced, until each kind has been seen. Each further one adds what its kind was seen to keep.
"""

import copy
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import Tensor, nn

from seqpar.errors import SeqparError, SeqparWarning
from seqpar.kernels import Mask
from seqpar.memory.auto import Choice, Ladder, same_in_all
from seqpar.memory.room import HOST_SHARE
from seqpar.memory.settings import Auto, Settings, checkpoint_of
from seqpar.memory.tiles import DEVICE_TILE
from seqpar.mesh import Mesh, init
from seqpar.models.parallelize import parallelize
from seqpar.models.transformers import budget
from seqpar.models.transformers.anatomy import Anatomy
from seqpar.models.transformers.mixers import Mixers, has_mixers
from seqpar.parallel.overlap import head_chunks
from seqpar.parallel.scan import shape_of
from seqpar.partition.pieces import Recurrence
from seqpar.tools.plan.cluster import Cluster
from seqpar.tools.plan.fake_job import FusedKernel, Ledger, even_exchange
from seqpar.tools.plan.towers import TowerLoad
from seqpar.train.adam8bit import bytes_of_a_row
from seqpar.train.config import Config
from seqpar.train.engines.expert_parallel import check_experts
from seqpar.train.engines.native import Ddp, Fsdp
from seqpar.train.loading import build_skeleton, quantization_of
from seqpar.train.optimizers import matrices_for
from seqpar.train.prepare import choose_weights, memory_settings, narrow_frozen_weights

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

    def __init__(self, config: Config, architecture: Any, cluster: Cluster, image_share: float = 0) -> None:
        self.config, self.cluster, self.text = config, cluster, architecture.get_text_config()
        if getattr(self.text, "is_heterogeneous", False):  # the last layer's sizes stand for all in the arithmetic
            self.text = self.text.per_layer_config[-1]
        self.whole = build_skeleton(
            config.model, architecture, with_images=image_share > 0 and self.text is not architecture
        )
        if config.parallel.ep > 1:
            check_experts(self.whole, config.parallel.ep, cluster.devices)
        choose_weights(self.whole, config, None, with_images=image_share > 0)
        self.tower = TowerLoad.of(self.whole, image_share) if image_share else None
        #: Of each weight, before any is quantized.
        self.sizes = {name: p.numel() for name, p in self.whole.named_parameters()}
        narrow_frozen_weights(self.whole, config, partial(_stored, config, architecture))
        self.kinds = kinds = _kinds(self.whole, self.text)
        self.layers, self.has_mixers = len(kinds), has_mixers(Anatomy(self.whole).stack)
        # What the first layer keeps cannot be told from what comes before it.
        enough = (n for n in range(_LEAST_LAYERS, self.layers) if set(kinds[n:]) <= set(kinds[1:n]))
        self.traced = next(enough, self.layers)
        self._budgets: dict[str, budget.Budget] = {}  # by the engine

    def state(self, config: Config) -> Footprint:
        """What does not depend on the length. Gradients count as present, as they are from a step's second pass on."""
        ranks, weights, trained, moments = self.cluster.devices if config.parallel.engine == "fsdp" else 1, 0, 0, 0
        in_8_bits = matrices_for("adamw_8bit", self.whole) if config.train.optimizer == "adamw_8bit" else set()
        for p in self.whole.parameters():
            rows, width = -(-len(p) // ranks), p.shape[1:].numel() * p.element_size()
            weights, trained = weights + rows * width, trained + rows * width * p.requires_grad
            moments += rows * p.requires_grad * (bytes_of_a_row(p.shape) if id(p) in in_8_bits else 2 * width)
        if config.parallel.offload_optimizer and not self.cluster.cpu:
            return Footprint(0, 0, 0, 0, 0, weights + trained + moments)
        return Footprint(weights, trained, moments, 0, 0, 0)

    def trace(self, config: Config) -> Footprint:
        with self._explained():
            text = self._trace(config)
        kept, working = self._of_the_tower(config)
        return replace(text, kept=text.kept + kept, working=max(text.working, working - text.kept))

    def _of_the_tower(self, config: Config) -> tuple[int, int]:
        return self.tower.memory(config, config.parallel.sp or self.cluster.devices) if self.tower else (0, 0)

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
            model = self._first_layers(Settings(), "auto", init(1, device="cpu"), self.traced)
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

    def choice(self, config: Config) -> Choice:
        """Return the settings of each layer. For "auto", they are those that the run itself would choose."""
        settings, parallel, cluster = memory_settings(config), config.parallel, self.cluster
        if not isinstance(settings, Auto):
            return same_in_all(settings, self.layers)
        found, sp = self._budget(config), parallel.sp or cluster.devices
        # A run does not replay layers whose weights it shares with other groups.
        is_alone = parallel.engine != "fsdp" or sp == cluster.devices
        layers = [found.layers[kind] for kind in self.kinds]
        found = replace(found, layers=[each._replace(replays=each.replays and is_alone) for each in layers])
        ulysses = sp // (parallel.ring if isinstance(parallel.ring, int) else 1)
        ladder = Ladder(
            settings, found.needs(settings, config.data.seq_len, sp, ulysses, "cpu" if cluster.cpu else "cuda")
        )
        state = self.state(config)
        room = min(settings.limit or cluster.usable, cluster.usable) - state.total - self._of_the_tower(config)[0]
        on_host = 0 if cluster.cpu else min(HOST_SHARE * cluster.host_memory, cluster.host_memory - state.host)
        return ladder.judged(ladder.lowest_that_fits(room, on_host), room)

    def chunks(self, config: Config, mesh: Mesh, settings: Settings) -> int:
        """Return the head chunks that the real devices would take in a layer with these settings."""
        rows, length = config.train.micro_batch_size, config.data.seq_len
        heads = getattr(self.text, "num_attention_heads", 1)
        q = torch.empty(rows, heads, 0, 0, device="cpu" if self.cluster.cpu else "meta")
        mesh = replace(mesh, overlap=settings.head_chunks or mesh.overlap)
        return head_chunks(mesh, q, Mask(length, length, causal=True), lean=bool(settings.tile_layers))

    def _budget(self, config: Config) -> budget.Budget:
        """Run the first layers as far as the choice of "auto", for what that rests on."""

        def stop(_: Auto, found: budget.Budget, *rest: Any) -> NoReturn:
            self._budgets[config.parallel.engine] = found
            raise _Stopped

        if config.parallel.engine not in self._budgets:
            mesh = init(self.cluster.devices, device="cpu")
            with self._explained(), suppress(_Stopped), mock.patch.object(budget, "choice_for", stop):
                model = self._first_layers(Auto(), "auto", mesh, self.traced)
                self._one_pass(model, config, mesh, Ledger(), 16 * self.cluster.devices + 1)
        return self._budgets[config.parallel.engine]

    def _trace(self, config: Config) -> Footprint:
        parallel, settings, choice = config.parallel, memory_settings(config), self.choice(config)
        mesh = init(parallel.sp, parallel.ring, overlap=parallel.overlap, device="cpu")
        # Of each run of layers with the same settings, enough are traced to see each kind.
        few = [each for _, run in groupby(choice.layers) for each in list(run)[: self.traced]]
        as_traced = partial(self._as_on_the_devices, config, mesh)
        model = self._first_layers(as_traced(settings), parallel.route, mesh, len(few))
        ledger, marks = Ledger(), []

        def leave(*_: Any) -> None:
            ledger.in_layer = False
            marks.append((ledger.held_by_layers(), ledger.held(on_host=True)))

        for layer in Anatomy(model).stack:  # FSDP2's hooks will lie around these
            layer.register_forward_pre_hook(lambda *_: setattr(ledger, "in_layer", True))
            layer.register_forward_hook(leave)
        chosen = replace(choice, layers=tuple(map(as_traced, few)))
        with mock.patch.object(budget, "choice_for", return_value=chosen):
            peak = self._one_pass(model, config, mesh, ledger, config.data.seq_len)
        (on_device, untraced), (_, parked) = (
            self._kept_by_layers(held[: len(few)], few, choice.layers) for held in zip(*marks, strict=True)
        )
        if checkpoint_of(few[0]) == "two_level" and not self.has_mixers:  # the first half of the layers keep nothing
            each = max(marks[len(few) - 1][0] - marks[len(few) - 2][0], 0) // 2 if len(few) > 1 else 0
            on_device, untraced = each * self.layers, each * (self.layers - len(few))
        kept, host = min(on_device, peak + untraced), marks[len(few) - 1][1] + parked
        state = self.state(config)
        return replace(state, kept=kept, working=peak + untraced - kept, host=state.host + host)

    def _as_on_the_devices(self, config: Config, mesh: Mesh, settings: Settings) -> Settings:
        """The trace runs on a CPU, which would take other tiles and chunks."""
        if self.cluster.cpu:
            return settings
        tiles: Any = {name: DEVICE_TILE for name in ("tile_loss", "tile_layers") if getattr(settings, name) is True}
        return replace(settings, **tiles, head_chunks=self.chunks(config, mesh, settings))

    def _one_pass(self, model: Any, config: Config, mesh: Mesh, ledger: Ledger, length: int) -> int:
        """Return how far the bytes rise above the weights and gradients."""
        # What the host holds is in `state`.
        config = config.model_copy(update={"parallel": config.parallel.model_copy(update={"offload_optimizer": False})})
        engine = Fsdp(config, mesh) if config.parallel.engine == "fsdp" else _WithoutReducer(config, mesh)
        if isinstance(engine, Fsdp) and config.parallel.ep > 1:
            engine.exchange = even_exchange()
        with ledger:
            engine.start(model if isinstance(engine, Fsdp) else model.to_empty(device="cpu"), [])
            for p in model.parameters():
                p.grad = torch.zeros_like(p) if p.requires_grad else None
            ledger.peak = before = ledger.held()
            ids = torch.zeros(config.train.micro_batch_size, length, dtype=torch.int64)
            engine.accumulate({"input_ids": ids, "labels": ids.clone()}, 1.0, last=True)
        return ledger.peak - before

    def _kept_by_layers(
        self, held: Sequence[int], few: Sequence[Settings], every: Sequence[Settings]
    ) -> tuple[int, int]:
        """Return what all layers keep, and what the untraced ones do, from the bytes held after each traced one."""
        seen = {key: max(b - a, 0) for key, a, b in zip(zip(self.kinds[1:], few[1:]), held, held[1:], strict=False)}  # noqa: B905
        by_settings = {settings: size for (_, settings), size in seen.items()}

        def total(layers: Sequence[Settings]) -> int:
            return sum(seen.get(key, by_settings.get(key[1], 0)) for key in zip(self.kinds, layers, strict=False))

        return total(every), total(every) - total(few)

    def _first_layers(self, settings: Settings, route: str, mesh: Mesh, count: int) -> Any:
        rest = Anatomy(self.whole).stack[count:]
        model = copy.deepcopy(self.whole, {id(layer): None for layer in rest}).train()
        del Anatomy(model).stack[count:]
        kernel = FusedKernel(on_cpu=self.cluster.cpu)
        # Its made-up rows are alike, and a plan must hold for any.
        return parallelize(model, settings, kernel=kernel, route=route, share_prefixes=False, mesh=mesh)


class _Stopped(BaseException):
    pass


class _WithoutReducer(Ddp):
    """DDP's buckets are the gradients themselves, and its reducer needs real tensors."""

    def _replicated(self, model: nn.Module) -> None:
        return None


def _stored(config: Config, architecture: Any, name: str) -> tuple[torch.dtype, str | None]:
    """Say what the config tells of a weight in the model's files, which a plan does not read."""
    quantization, dtype = quantization_of(architecture), architecture.dtype or architecture.get_text_config().dtype
    is_linear = any(part.isdigit() for part in name.split(".")) and name.endswith(".weight")
    kind = quantization.get("bnb_4bit_quant_type", "fp4") if quantization.get("load_in_4bit") else "int8"
    if not config.model.pretrained:
        return torch.float32, None
    return dtype or torch.float32, kind if quantization.get("quant_method") == "bitsandbytes" and is_linear else None


def _kinds(model: Any, text: Any) -> list[int]:
    """For each layer, the first one with the same type and weights."""
    stack = Anatomy(model).stack
    types = getattr(text, "layer_types", None) or [None] * len(stack)
    marks = [
        (kind, [(name, p.shape) for name, p in layer.named_parameters()])
        for kind, layer in zip(types, stack, strict=False)
    ]
    return [marks.index(mark) for mark in marks]
