"""How much memory a pass may use for its activations, on the device and on the host."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from seqpar._runtime.agreement import Summary, agree
from seqpar._runtime.world import local_ranks
from seqpar.memory.auto import Choice, Ladder, Needs, Rung
from seqpar.memory.settings import Auto
from seqpar.mesh import Mesh

# The share of a device that is left for the allocator, NCCL and kernels' workspaces.
RESERVE = 0.1
# The share of a rank's host memory that offloaded activations may take. Pinned memory cannot be swapped out.
HOST_SHARE = 0.75
_WHAT = "the choice of memory settings"
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def choose(auto: Auto, needs: Needs, model: nn.Module, mesh: Mesh, *, with_all_groups: bool = False) -> Choice:
    """All ranks of the group call this, and take the leanest settings that any of them needs."""
    is_at_home = auto.offload == "host" and mesh.device.type == "cpu"
    ladder = Ladder(replace(auto, offload=None) if is_at_home else auto, needs)
    room = device_room(model, mesh.device, auto.limit)
    rung = ladder.lowest_that_fits(room, host_room(mesh.device))
    claim = Summary(counts=[*rung, not ladder.judged(rung, room).fits])
    group = dist.group.WORLD if with_all_groups else mesh.sp_group
    height, offloaded, is_over = map(max, zip(*agree(group, _WHAT, lambda: claim), strict=True))
    choice = ladder.choice(Rung(height, offloaded))
    kept = sum(layer.kept(each) for layer, each in zip(needs.layers, choice.layers, strict=True) if not each.offload)
    return replace(choice, fits=not is_over, kept=kept)


def capacity(device: torch.device, sharing: int) -> int:
    """Return the bytes that one rank may use, on a machine that `sharing` ranks share."""
    if device.type != "cpu":
        return torch.get_device_module(device).get_device_properties(device).total_memory
    size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    return min(size, int(limit) if limit.isdigit() else size) // sharing


def device_room(model: nn.Module, device: torch.device, limit: int | None) -> float:
    """Return what is left of `limit`, or of the device, beside what is in use and the gradients to come."""
    weights, total = list(model.parameters()), capacity(device, local_ranks())
    trained, own_bytes = [p for p in weights if p.requires_grad], partial(_own_bytes, _fsdp_share(model))
    if device.type == "cpu":  # Nothing counts a CPU's tensors, so this takes the optimizer to be AdamW.
        used = sum(map(own_bytes, weights)) + 3 * sum(map(own_bytes, trained))
        return (limit or (1 - RESERVE) * total) - used
    module: Any = torch.get_device_module(device)
    # FSDP2 keeps the gradients of offloaded shards on the host too.
    is_offloaded = any(hasattr(p, "to_local") and p.device.type == "cpu" for p in trained)
    used = module.memory_allocated(device) + sum(own_bytes(p) for p in trained if p.grad is None and not is_offloaded)
    # Other programs may hold a part of the device.
    within_reach = module.mem_get_info(device)[0] + module.memory_reserved(device) - RESERVE / 2 * total
    return min(limit or (1 - RESERVE) * total, within_reach) - used


def host_room(device: torch.device) -> float:
    return 0 if device.type == "cpu" else HOST_SHARE * capacity(torch.device("cpu"), local_ranks())


def whole_size(p: Tensor) -> int:
    """Return the number of a weight's elements, also while ZeRO-3 has cut it up."""
    return getattr(p, "ds_numel", p.numel())


def _fsdp_share(model: nn.Module) -> float | None:
    """Return the bytes that a rank stores for each element of a weight under FSDP2, or None without it."""
    units = (each for each in model.modules() if hasattr(each, "unshard"))
    shards: Any = (p for unit in units for p in unit.parameters() if hasattr(p, "to_local"))
    return next((p.to_local().nbytes / p.numel() for p in shards if p.to_local().numel()), None)


def _own_bytes(fsdp_share: float | None, p: Any) -> float:
    if hasattr(p, "to_local") or fsdp_share is None:
        part = p.to_local() if hasattr(p, "to_local") else getattr(p, "ds_tensor", p)
        return part.numel() * part.element_size()
    return p.numel() * fsdp_share  # FSDP2 has gathered it for this pass
