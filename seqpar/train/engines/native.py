"""torch's own engines. They share an optimizer and a checkpoint format, so either resumes the other's run."""

import math
import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from seqpar.models.blocks import attends, blocks_in
from seqpar.models.transformers.anatomy import Anatomy
from seqpar.train.engines import dcp
from seqpar.train.engines.base import Engine, Values, assign, own_loss
from seqpar.train.engines.expert_parallel import spread_experts
from seqpar.train.optimizers import make_optimizers, set_rate
from seqpar.train.shards import local, own_rows
from seqpar.train.weights import Part


class _Native(Engine):
    format = "torch.distributed.checkpoint"

    def _adopt(self, model: nn.Module) -> None:
        self.model, self.optimizers = model, make_optimizers(model, self.config.train)
        self.trained = {name: p for name, p in model.named_parameters() if p.requires_grad}

    def update(self, lr: float) -> float:
        self._fill_gradients()
        norm = self._norm([local(p.grad) for p in self.trained.values() if p.grad is not None])
        value, limit = norm.item(), self.config.train.max_grad_norm
        if math.isfinite(value):
            if limit is not None and value + 1e-6 > limit:
                for p in self.trained.values():
                    assert p.grad is not None
                    local(p.grad).mul_(limit / (value + 1e-6))
            self._step(lr)
        self._clear_gradients()
        return value

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        return nn.utils.get_total_norm(gradients)

    def learned(self) -> Iterable[Tensor]:
        return (local(p.detach()) for p in self.trained.values())

    def optimizer_states(self) -> Iterable[dict[str, Any]]:
        return (state for optimizer in self.optimizers for state in optimizer.state.values())

    def _fill_gradients(self) -> None:
        for p in self.trained.values():
            if p.grad is None:  # an expert that no token chose: ZeRO steps it with zeros, so all engines do
                p.grad = torch.zeros_like(p)

    def _clear_gradients(self) -> None:
        self.model.zero_grad()

    def _step(self, lr: float) -> None:
        for optimizer in self.optimizers:
            set_rate(optimizer, lr)
            optimizer.step()

    def whole(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach().to(self.mesh.device)
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def save(self, folder: Path) -> None:
        dcp.save(self._state(), folder)

    def load(self, folder: Path, step: int) -> None:
        # An optimizer makes its state in its first step. All that this one changes is then overwritten.
        self._fill_gradients()
        self._step(0.0)
        self.model.zero_grad()
        for optimizer in self.optimizers:
            for state in (state for state in optimizer.state.values() if "step" in state):
                state["step"] = state["step"].fill_(step) if isinstance(state["step"], Tensor) else step
        dcp.load(self._state(), folder)

    def _state(self) -> dict[str, Tensor]:
        buffers = dict(self.model.named_buffers())
        state = {f"model.{name}": buffers[name] for name in self.model.state_dict() if name in buffers}
        for name, p in self.trained.items():
            state[f"model.{name}"] = p.detach()
            for optimizer in self.optimizers:
                kept = optimizer.state.get(p, {}).items()
                state |= {f"{key}.{name}": x for key, x in kept if key != "step" and isinstance(x, Tensor)}
        return state


class _Reaching(torch.autograd.Function):
    """Brings backward to every weight, with nothing to add. DDP would wait for one that the batch has not used."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *weights: Tensor) -> Tensor:
        ctx.count = len(weights)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return gradient, *[None] * ctx.count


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
        ddp = DistributedDataParallel(model, gradient_as_bucket_view=True)
        # Otherwise each forward pass waits for the first rank's rotary tables, which every rank has already.
        ddp.broadcast_buffers = False
        return ddp

    def accumulate(self, batch: dict[str, Tensor], scale: float, values: Values = own_loss, *, last: bool) -> Tensor:
        with nullcontext() if last or self.ddp is None else self.ddp.no_sync():
            with self._precision():
                output = (self.model if self.ddp is None else self.ddp)(**batch)
            found = values(output)
            del output
            loss = found[0] * scale
            if last and self.ddp is not None:
                self._fill_gradients()
                loss = _Reaching.apply(loss, *self.trained.values())
            loss.backward()
        return found.detach()

    def _clear_gradients(self) -> None:
        self.model.zero_grad(set_to_none=self.ddp is None)  # they are views of DDP's buckets, which stay anyway

    def infer(self, batch: dict[str, Any]) -> Any:
        with self._precision():
            return self.model(**batch)

    def _precision(self) -> AbstractContextManager:
        return torch.autocast(self.mesh.device.type, torch.bfloat16, enabled=self.config.train.dtype == "bfloat16")


class Fsdp(_Native):
    exchange = "all_to_all"  # transformers' name for the way in which tokens reach their experts

    def start(self, model: nn.Module, weights: Iterable[Part]) -> None:
        assert dist.group.WORLD is not None
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # nothing here writes to one
        parallel, device = self.config.parallel, self.mesh.device
        everyone, dtype = DeviceMesh.from_group(dist.group.WORLD, device.type), getattr(torch, self.config.train.dtype)
        options: dict[str, Any] = {
            "mp_policy": MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        }
        if parallel.offload_optimizer:
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=device.type != "cpu")
        if parallel.ep > 1:
            options["shard_placement_fn"] = spread_experts(model, parallel, device.type, self.exchange)
        anatomy = Anatomy(model)  # type: ignore[arg-type]
        in_towers = [
            block for tower in anatomy.towers.values() for block in blocks_in(tower).values() if attends(block)
        ]
        for module in (*in_towers, *anatomy.stack, model):
            # Resharding the root too means that outside a pass the model always holds the optimizer's own shards.
            unit = fully_shard(module, mesh=everyone, reshard_after_forward=True, **options)
            if parallel.ep > 1:  # an expert's gradient has terms from all ranks, though fewer reduce it
                unit.set_gradient_divide_factor(everyone.size())
                unit.set_force_sum_reduction_for_comms(parallel.ep < everyone.size())
        model.to_empty(device="cpu" if parallel.offload_optimizer else device)
        for part in weights:
            for slot, value in part:
                if isinstance(held := slot.get(), DTensor):
                    local(held.detach()).copy_(own_rows(value, held))
                else:
                    assign(slot, value, device)
        self._adopt(model)

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        """Each number is on one rank, whichever ranks share its weight."""
        square = super()._norm(gradients).to(self.mesh.device) ** 2
        dist.all_reduce(square)
        return square.sqrt()

    def accumulate(self, batch: dict[str, Tensor], scale: float, values: Values = own_loss, *, last: bool) -> Tensor:
        # Every pass reduces, since holding gradients back would leave each rank with all of them.
        found = values(self.model(**batch))
        (found[0] * scale).backward()
        return found.detach()

    def infer(self, batch: dict[str, Any]) -> Any:
        return self.model(**batch)
