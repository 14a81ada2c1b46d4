"""Experts that are spread over ranks. Those ranks exchange tokens in each call, so all must make the same calls."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from seqpar.partition.spans import spans, split_evenly


def expert_group(module: nn.Module) -> ProcessGroup | None:
    """Return the ranks that share out the experts in `module`, if any do."""
    grids = (getattr(p, "device_mesh", None) for p in module.parameters())
    groups = (grid.get_group("ep") for grid in grids if grid is not None and "ep" in (grid.mesh_dim_names or ()))
    group = next(groups, None)
    return None if group is None or group.size() == 1 else group


def common_tiles(group: ProcessGroup, hidden: Tensor, length: int, can_tile: bool) -> list[range] | None:
    """Return tiles of about `length` tokens, equally many on all ranks; or None if any rank cannot use tiles."""
    tokens = hidden.shape[1]
    own = torch.tensor([-(-tokens // length), -tokens, not can_tile], device=hidden.device)
    dist.all_reduce(own, dist.ReduceOp.MAX, group)
    wanted, fewest, refused = own.tolist()
    return None if refused else spans(split_evenly(tokens, max(min(wanted, -fewest), 1)))
