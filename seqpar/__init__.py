"""Sequence parallelism for PyTorch, with the loss and gradients of one device."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from seqpar import collectives, kernels, memory
from seqpar.errors import SeqparError, SeqparWarning
from seqpar.integrations.deepspeed import DistributedAttention
from seqpar.integrations.sampler import GroupSampler
from seqpar.layout import Layout
from seqpar.mesh import Mesh, destroy, get_mesh, init, is_initialized
from seqpar.models.auto import auto_parallelize, explain_rewrite
from seqpar.models.explain import explain
from seqpar.models.generate import generate
from seqpar.models.modules.wrap import wrap
from seqpar.models.parallelize import compile_blocks, parallelize
from seqpar.models.plan import register_rule
from seqpar.parallel.attention import attention, explain_kernel, explain_route
from seqpar.parallel.halo import halo
from seqpar.parallel.joint import Joint
from seqpar.parallel.module import UlyssesAttention
from seqpar.parallel.scan import scan
from seqpar.parallel.swap import all_to_all
from seqpar.tools.check.check import check

if TYPE_CHECKING:
    from seqpar.integrations.accelerator import Accelerator as Accelerator
    from seqpar.integrations.trainer import Trainer as Trainer
    from seqpar.integrations.trainer import TrainerMixin as TrainerMixin

__version__ = "0.2.0"

__all__ = [
    "DistributedAttention",
    "GroupSampler",
    "Joint",
    "Layout",
    "Mesh",
    "SeqparError",
    "SeqparWarning",
    "UlyssesAttention",
    "all_to_all",
    "attention",
    "auto_parallelize",
    "check",
    "collectives",
    "compile_blocks",
    "destroy",
    "explain",
    "explain_kernel",
    "explain_rewrite",
    "explain_route",
    "generate",
    "get_mesh",
    "halo",
    "init",
    "is_initialized",
    "kernels",
    "memory",
    "parallelize",
    "register_rule",
    "scan",
    "wrap",
]


# These import transformers or accelerate, so they are loaded on first use and left out of __all__.
_LAZY = {"Accelerator": "accelerator", "Trainer": "trainer", "TrainerMixin": "trainer"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'seqpar' has no attribute {name!r}")
    return getattr(import_module(f"seqpar.integrations.{_LAZY[name]}"), name)
