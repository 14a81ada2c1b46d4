"""transformers' expert parallelism, with the experts in the same FSDP2 unit as the rest of their layer."""

from collections.abc import Callable
from datetime import timedelta
from importlib.util import find_spec
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from seqpar._compat.torch import can_shard_on_own_mesh, give_timeout, on_own_mesh
from seqpar.errors import SeqparError
from seqpar.train.config import Parallel
from seqpar.train.experts import MadeWeights, experts_in

_DISPATCH = "ep_dispatch_experts"


def check_experts(model: Any, ep: int, ranks: int) -> None:
    if find_spec("transformers.distributed.expert_parallel") is None or not can_shard_on_own_mesh():
        raise SeqparError("parallel.ep needs torch 2.13 and transformers 5.27 or later. Upgrade them, or leave it out.")
    counts = {len(p) for module in experts_in(model).values() for p in module.parameters(recurse=False)}
    if not counts or _DISPATCH not in model.ep_plan.values():
        raise SeqparError(
            f"parallel.ep={ep}, but {type(model).__name__} has no experts that transformers can spread over ranks. "
            "Leave it out."
        )
    if ranks % ep or any(count % ranks for count in counts):
        raise SeqparError(
            f"parallel.ep={ep} must divide the {ranks} rank(s), and those the {min(counts)} experts of a layer. Use "
            "other numbers, or leave it out."
        )


def spread_experts(model: nn.Module, parallel: Parallel, device: str, how: str) -> Callable[[nn.Parameter], Any]:
    """Give each rank of a group its experts. Return FSDP2's rule, which shards those among the ranks that have them."""
    from transformers.distributed.expert_parallel import apply_expert_parallelism

    shape = dist.get_world_size() // parallel.ep, parallel.ep, 1
    grid = init_device_mesh(device, shape, mesh_dim_names=("copies", "ep", "tp"))
    for group in grid.get_all_groups():
        give_timeout(group, timedelta(seconds=parallel.timeout))
    plan: dict[str, str] = {}
    for path, module in experts_in(model).items():
        weights = dict(module.named_parameters(recurse=False))
        plan |= {f"{path}.{name}": "grouped_gemm" for name in weights} | {path: _DISPATCH}
        if (made := MadeWeights.find(module)) is not None:
            count, place = len(next(iter(weights.values()))) // parallel.ep, grid.get_local_rank("ep")
            made.own = slice(place * count, (place + 1) * count)
    apply_expert_parallelism(model, grid["ep"], grid["tp"], plan, how)
    among_copies = on_own_mesh(grid["copies"])
    return lambda p: among_copies if isinstance(p, DTensor) else None
