"""Starting DeepSpeed itself, for the ZeRO engine and for benchmarks."""

import importlib.util
import os

import torch.distributed as dist

from seqpar.errors import SeqparError
from seqpar.mesh import Mesh


def require_deepspeed(what: str) -> None:
    if importlib.util.find_spec("deepspeed") is None:
        raise SeqparError(
            f"{what} needs DeepSpeed. Install it with: pip install --no-build-isolation 'deepspeed>=0.20.3' ninja"
        )


def start_deepspeed(mesh: Mesh) -> None:
    """On the process group that exists."""
    import deepspeed

    os.environ.setdefault("LOCAL_RANK", str(mesh.device.index or 0))
    # On a CPU, DeepSpeed would spend minutes compiling a shared-memory all-reduce that is meant for inference.
    if mesh.device.type == "cpu":
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, verbose=False)
