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


def require_same_accelerator(mesh: Mesh) -> None:
    """An engine moves the model to the kind of device that DeepSpeed found when it was imported."""
    from deepspeed.accelerator import get_accelerator

    if (theirs := get_accelerator().device_name()) != mesh.device.type:
        raise SeqparError(
            f"This run is on {mesh.device.type}, but DeepSpeed would put the model on {theirs}. Set "
            f"DS_ACCELERATOR={mesh.device.type} in the environment."
        )


def start_deepspeed(mesh: Mesh) -> None:
    """On the process group that exists."""
    import deepspeed

    if mesh.device.type == "cpu":
        os.environ.setdefault("LOCAL_RANK", "0")
    else:
        # DeepSpeed takes this variable for the index of its device, also in mid-run, and wants Open MPI's to match.
        for name in {"LOCAL_RANK", *os.environ.keys() & {"OMPI_COMM_WORLD_LOCAL_RANK"}}:
            os.environ[name] = str(mesh.device.index)
    # On a CPU, DeepSpeed would spend minutes compiling a shared-memory all-reduce that is meant for inference.
    if mesh.device.type == "cpu":
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, verbose=False)
