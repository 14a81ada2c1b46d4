"""The other ways in which a model's ranks may be split, and whether the SP group lies across them."""

import torch.distributed as dist
from torch import nn

from seqpar._compat.transformers import loaded_mesh
from seqpar.errors import SeqparError
from seqpar.mesh import Mesh

# The axes whose ranks must get the same tokens, by the names that torch and transformers give them.
_SAME_TOKENS = {"tp": "tensor parallelism", "pp": "pipeline parallelism"}


def check_other_axes(model: nn.Module, mesh: Mesh) -> None:
    """Ranks that add up parts of one product would add up different tokens, and nothing else would fail."""
    if mesh.sp_size == 1:
        return
    grids = [loaded_mesh(model), *(getattr(p, "device_mesh", None) for p in model.parameters())]
    ours = set(dist.get_process_group_ranks(mesh.sp_group))
    for grid in {id(grid): grid for grid in grids if grid is not None}.values():
        for axis in _SAME_TOKENS.keys() & set(grid.mesh_dim_names or ()):
            both = ours & set(dist.get_process_group_ranks(grid.get_group(axis)))
            if len(both) > 1:
                raise SeqparError(
                    f"Ranks {sorted(both)} are in one SP group, and also share this model by {_SAME_TOKENS[axis]}, "
                    "which needs the same tokens on each. Give the two their own axes: grid = init_device_mesh(device, "
                    '(dp, sp, tp), mesh_dim_names=("dp", "sp", "tp")), and parallelize(model, mesh=grid).'
                )
