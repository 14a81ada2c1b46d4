"""A rank's memory in one training pass, from the trainer's own code on fake tensors.

Four layers are traced. Each further pair adds what the last two were seen to keep.
"""

import copy
import re
import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from seqpar.errors import SeqparError, SeqparWarning
from seqpar.kernels import Mask
from seqpar.memory.tiles import DEVICE_TILE
from seqpar.mesh import Mesh, init
from seqpar.models.explain import explain
from seqpar.models.parallelize import parallelize
from seqpar.models.transformers.anatomy import Anatomy
from seqpar.parallel.overlap import head_chunks
from seqpar.tools.plan.cluster import Cluster
from seqpar.tools.plan.pretend import FusedKernel, Ledger
from seqpar.train.config import Config
from seqpar.train.engines.native import Ddp, Fsdp
from seqpar.train.loading import build_skeleton
from seqpar.train.prepare import add_lora, memory_settings

LAYERS = 4
_IN_A_LAYER = re.compile(r"\.\d+(\.|$)")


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
        self.config, self.architecture, self.cluster = config, architecture, cluster
        self.text = architecture.get_text_config()
        self.whole = self._skeleton(architecture)
        self.layers = len(Anatomy(self.whole).stack)

    def state(self, engine: str) -> Footprint:
        """What does not depend on the length. Gradients count as present, as they are from a step's second pass on."""
        ranks = self.cluster.devices if engine == "fsdp" else 1
        sizes = [(4 * -(-len(p) // ranks) * p.shape[1:].numel(), p.requires_grad) for p in self.whole.parameters()]
        trained = sum(size for size, learns in sizes if learns)
        return Footprint(sum(size for size, _ in sizes), trained, 2 * trained, 0, 0, 0)

    def trace(self, config: Config) -> Footprint:
        try:
            with warnings.catch_warnings(action="ignore", category=SeqparWarning):
                return self._trace(config)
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
        q = torch.empty(rows, self.text.num_attention_heads, 0, 0, device="cpu" if self.cluster.cpu else "meta")
        return memory_settings(config).head_chunks or head_chunks(mesh, q, Mask(length, length, causal=True))

    def _trace(self, config: Config) -> Footprint:
        parallel, settings = config.parallel, memory_settings(config)
        mesh = init(parallel.sp, parallel.ring, overlap=parallel.overlap, device="cpu")
        if not self.cluster.cpu:
            tiles = {name: DEVICE_TILE for name in ("tile_loss", "tile_layers") if getattr(settings, name) is True}
            settings = replace(settings, **tiles, head_chunks=self.chunks(config, mesh))  # type: ignore[arg-type]
        model = self._skeleton(_with_layers(self.architecture, LAYERS)).train()
        parallelize(model, settings, kernel=FusedKernel(on_cpu=self.cluster.cpu), route=parallel.route, mesh=mesh)
        stack = Anatomy(model).stack
        if any(
            entry.style == "gather" and _IN_A_LAYER.search(name) for name, entry in explain(model, quiet=True).items()
        ):
            raise SeqparError(
                f"{type(model).__name__} has layers that mix tokens outside attention, and a plan assumes that its "
                "layers are alike. Try settings with `seqpar train` and train.steps=1."
            )

        ledger, marks = Ledger(), []
        engine = Fsdp(config, mesh) if parallel.engine == "fsdp" else _WithoutReducer(config, mesh)
        for layer in stack:  # before FSDP2's hooks gather the layer's weights
            layer.register_forward_hook(lambda *_: marks.append((ledger.held(), ledger.held(on_host=True))))
        with ledger:
            engine.start(model if isinstance(engine, Fsdp) else model.to_empty(device="cpu"), [])
            for p in model.parameters():
                p.grad = torch.zeros_like(p) if p.requires_grad else None
            ledger.peak = before = ledger.held()
            ids = torch.zeros(config.train.micro_batch_size, config.data.seq_len, dtype=torch.int64)
            engine.accumulate({"input_ids": ids, "labels": ids.clone()}, 1.0, last=True)
        pair, on_host = (b - a for a, b in zip(marks[1], marks[3], strict=True)) if len(stack) == LAYERS else (0, 0)
        added = ledger.peak - before + pair * (self.layers - len(stack)) // 2
        kept = min(pair * self.layers // 2, added)
        host = marks[-1][1] + on_host * (self.layers - len(stack)) // 2
        return replace(self.state(parallel.engine), kept=kept, working=added - kept, host=host)

    def _skeleton(self, architecture: Any) -> Any:
        model = build_skeleton(self.config.model, architecture)
        if self.config.model.lora is not None:
            add_lora(model, self.config.model.lora)
        return model


class _WithoutReducer(Ddp):
    """DDP's buckets are the gradients themselves, and its reducer needs real tensors."""

    def _replicated(self, model: nn.Module) -> None:
        return None


def _with_layers(architecture: Any, count: int) -> Any:
    """The last layers, since a model's first ones may be of a lighter kind."""
    architecture = copy.deepcopy(architecture)
    text = architecture.get_text_config()
    layers = text.num_hidden_layers
    for name, value in list(vars(text).items()):
        if isinstance(value, list) and len(value) == layers:
            setattr(text, name, value[-count:])
        elif name in ("first_k_dense_replace", "num_dense_layers") and layers > count:
            setattr(text, name, max(value - (layers - count), 0))
    text.num_hidden_layers = min(layers, count)
    return architecture
