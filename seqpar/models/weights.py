"""Weights across ranks: whether an engine shards them, and whether the ranks' own copies are the same."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from seqpar._compat.torch import hook_tables, in_fake_mode, no_modes
from seqpar._runtime.agreement import Summary, agree
from seqpar.errors import SeqparError, SeqparWarning
from seqpar.memory.settings import Auto, Settings
from seqpar.mesh import Mesh

S = TypeVar("S", bound=Settings)
_DIFFER = "Ranks disagree in the model's weights"
_ENGINES = "torch.distributed", "deepspeed"
_INTEGERS = {1: torch.int8, 2: torch.int16}
# Elements that are summed at once, since a CPU widens them first.
_BLOCK = 1 << 22


def is_sharded(module: nn.Module) -> bool:
    """Whether an engine gathers the module's weights for each call."""
    owners = type(module), *hook_tables(module).before_forward.values()
    return any((getattr(each, "__module__", None) or "").startswith(_ENGINES) for each in owners)


def is_shared_with_other_groups(modules: Iterable[nn.Module], mesh: Mesh) -> bool:
    """Return whether a call that one group made alone would wait for other groups to gather these modules' weights."""
    return dist.get_world_size() != mesh.sp_size and any(map(is_sharded, modules))


def in_step_with_other_groups(memory: S, blocks: Iterable[nn.Module], mesh: Mesh) -> S:
    """A recomputation gathers again what is sharded inside a block, so "auto" may not choose it for one group alone."""
    if not isinstance(memory, Auto) or "checkpoint" in memory.given:
        return memory
    if not is_shared_with_other_groups((x for block in blocks for x in block.modules() if x is not block), mesh):
        return memory
    return replace(memory, checkpoint="layers", given=(*memory.given, "checkpoint"))


def compare_weights(model: nn.Module, group: ProcessGroup) -> None:
    """Refuse, on all ranks of `group`, weights that differ. Those that an engine shards are one model's anyway."""

    def describe() -> Summary:
        if in_fake_mode() or any(map(is_sharded, model.modules())):
            return Summary({})
        with no_modes():
            plain = {name: p.data for name, p in model.named_parameters() if _is_whole(p)}
            return Summary({name: f"checksum {total:08x}" for name, total in _checksums(plain).items()})

    try:
        agree(group, "the model's weights", describe)
    except SeqparError as error:
        heading, *lines = str(error).splitlines()
        if not heading.startswith(_DIFFER):
            raise
        more = [f"  and {len(lines) - 4} more"] * (len(lines) > 4)
        fix = (
            "Each rank would run its tokens through another model. Load the same checkpoint on all ranks, and seed "
            "them alike before making new weights or adapters; DistributedDataParallel also copies the first rank's."
        )
        raise SeqparError("\n".join([heading, *lines[:-1][:3], *more, fix])) from None


def take_first_ranks_weights(model: nn.Module, group: ProcessGroup) -> None:
    """Where the ranks have drawn different weights, give all those of the first, as DistributedDataParallel does."""
    try:
        return compare_weights(model, group)
    except SeqparError as error:
        if not str(error).startswith(_DIFFER):
            raise
    plain = {name: p.data for name, p in model.named_parameters() if _is_whole(p)}
    agree(group, "the sizes of the weights", lambda: Summary({name: (x.dtype, x.shape) for name, x in plain.items()}))
    with no_modes():
        for x in plain.values():
            dist.broadcast(shared := x.contiguous(), group=group, group_src=0)
            x.copy_(shared)
    warnings.warn(
        f"The ranks had different weights in {type(model).__name__}, and all have now taken the first rank's. To "
        "choose them yourself, seed the ranks alike or load the same checkpoint on all.",
        SeqparWarning,
        stacklevel=2,
    )


def _is_whole(p: Tensor) -> bool:
    is_plain = type(p.data) is Tensor and p.layout == torch.strided and not p.is_meta
    return is_plain and p.numel() > 0 and not hasattr(p, "_fsdp_flattened")


def _checksums(weights: dict[str, Tensor]) -> dict[str, int]:
    """Sum each one's bits as integers, which gives one result in any order and on any device."""
    totals = []
    for x in weights.values():
        bits = x.contiguous().view(-1).view(_INTEGERS.get(x.element_size(), torch.int32))
        totals.append(torch.stack([block.sum() for block in bits.split(_BLOCK)]).sum())
    return {name: int(total) % 2**32 for name, total in zip(weights, totals, strict=True)}
