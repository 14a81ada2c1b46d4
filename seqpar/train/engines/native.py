"""torch's own engines. They share an optimizer and a checkpoint format, so either resumes the other's run."""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from seqpar.models.transformers.anatomy import Anatomy
from seqpar.train.engines import dcp
from seqpar.train.engines.base import Engine, assign, make_optimizer
from seqpar.train.weights import Part

_MOMENTS = "exp_avg", "exp_avg_sq"


class _Native(Engine):
    format = "torch.distributed.checkpoint"

    def _adopt(self, model: nn.Module) -> None:
        self.model, self.optimizer = model, make_optimizer(model, self.config.train)
        self.trained = {name: p for name, p in model.named_parameters() if p.requires_grad}

    def update(self, lr: float) -> float:
        for p in self.trained.values():
            if p.grad is None:  # an expert that no token chose: ZeRO steps it with zeros, so all engines do
                p.grad = torch.zeros_like(p)
        norm = self.whole(nn.utils.get_total_norm([p.grad for p in self.trained.values() if p.grad is not None]))
        value, limit = norm.item(), self.config.train.max_grad_norm
        if math.isfinite(value):
            if limit is not None and value + 1e-6 > limit:
                for p in self.trained.values():
                    assert p.grad is not None
                    _local(p.grad).mul_(limit / (value + 1e-6))
            for group in self.optimizer.param_groups:
                group["lr"] = lr
            self.optimizer.step()
        self.optimizer.zero_grad()
        return value

    def whole(self, tensor: Tensor) -> Tensor:
        return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]

    def save(self, folder: Path) -> None:
        dcp.save(self._state(), folder)

    def load(self, folder: Path, step: int) -> None:
        for p in self.trained.values():
            moments = {name: torch.zeros_like(p) for name in _MOMENTS}
            self.optimizer.state[p] = moments | {"step": torch.tensor(float(step), device=p.device)}
        dcp.load(self._state(), folder)

    def _state(self) -> dict[str, Tensor]:
        buffers = dict(self.model.named_buffers())
        state = {f"model.{name}": buffers[name] for name in self.model.state_dict() if name in buffers}
        for name, p in self.trained.items():
            state[f"model.{name}"] = p.detach()
            state |= {f"{moment}.{name}": self.optimizer.state[p][moment] for moment in _MOMENTS}
        return state


class Ddp(_Native):
    def start(self, model: nn.Module, weights: Iterable[Part]) -> None:
        for part in weights:
            for slot, value in part:
                assign(slot, value, self.mesh.device)
        self._adopt(model)
        self.ddp = self._replicated(model)

    def _replicated(self, model: nn.Module) -> DistributedDataParallel | None:
        if dist.get_world_size() == 1:
            return None
        has_experts = any("expert" in name for name in self.trained)
        ddp = DistributedDataParallel(model, gradient_as_bucket_view=True, find_unused_parameters=has_experts)
        # Otherwise each forward pass waits for the first rank's rotary tables, which every rank has already.
        ddp.broadcast_buffers = False
        return ddp

    def accumulate(self, batch: dict[str, Tensor], scale: float, *, last: bool) -> Tensor:
        with nullcontext() if last or self.ddp is None else self.ddp.no_sync():
            with self._precision():
                loss = (self.model if self.ddp is None else self.ddp)(**batch).loss
            (loss * scale).backward()
        return loss.detach()

    def infer(self, batch: dict[str, Any]) -> Any:
        with self._precision():
            return self.model(**batch)

    def _precision(self) -> AbstractContextManager:
        return torch.autocast(self.mesh.device.type, torch.bfloat16, enabled=self.config.train.dtype == "bfloat16")


class Fsdp(_Native):
    def start(self, model: nn.Module, weights: Iterable[Part]) -> None:
        assert dist.group.WORLD is not None
        everyone = DeviceMesh.from_group(dist.group.WORLD, self.mesh.device.type)
        dtype = getattr(torch, self.config.train.dtype)
        policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for module in (*Anatomy(model).stack, model):  # type: ignore[arg-type]
            # Resharding the root too means that outside a pass the model always holds the optimizer's own shards.
            fully_shard(module, mesh=everyone, mp_policy=policy, reshard_after_forward=True)
        model.to_empty(device=self.mesh.device)
        for part in weights:
            for slot, value in part:
                if isinstance(slot.get(), DTensor):
                    shard = _local(slot.get().detach())
                    start = math.ceil(len(value) / everyone.size()) * dist.get_rank()
                    shard.copy_(value[start : start + len(shard)])
                else:
                    assign(slot, value, self.mesh.device)
        self._adopt(model)

    def accumulate(self, batch: dict[str, Tensor], scale: float, *, last: bool) -> Tensor:
        # Every pass reduces, since holding gradients back would leave each rank with all of them.
        loss = self.model(**batch).loss
        (loss * scale).backward()
        return loss.detach()

    def infer(self, batch: dict[str, Any]) -> Any:
        return self.model(**batch)


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
