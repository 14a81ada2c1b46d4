"""How the blocks of a model on spread tensors save memory. No trace sees them, so "auto" measures them once."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from seqpar._compat.torch import base_of, has_storage, saved_tensor_hooks
from seqpar.memory.auto import Choice, Layer, Needs, same_in_all
from seqpar.memory.offloading import Offloader
from seqpar.memory.recompute import checkpoint_as
from seqpar.memory.room import choose
from seqpar.memory.settings import Auto, Settings
from seqpar.mesh import Mesh
from seqpar.models.arguments import tensors_in
from seqpar.models.weights import in_step_with_other_groups

# In units of a block's input: its q, k and v, the outputs of self and cross attention, and the inside of its MLP.
_QKV, _OUT, _LARGEST = 3, 2, 4


@dataclass
class Measured:
    """The bytes of each block's input and of all that it saves, in a call whose inputs had these `sizes`."""

    sizes: Sequence[int]
    blocks: dict[str, tuple[int, int]] = field(default_factory=dict)

    def needs(self, names: Sequence[str], sizes: Sequence[int], at_the_end: float) -> Needs | None:
        """Return None for a call that is larger in any input, whose needs may grow faster than it does."""
        scale = max((now / max(then, 1) for now, then in zip(sizes, self.sizes, strict=True)), default=1)
        if scale > 1 or not self.blocks:
            return None
        layers = []
        for hidden, saved in ([scale * n for n in self.blocks.get(name, (0, 0))] for name in names):
            rest = max(saved - (_QKV + _OUT) * hidden, 0)
            layers.append(Layer(hidden, rest, qkv=_QKV * hidden, out=_OUT * hidden, largest=_LARGEST * hidden))
        widest = max(layer.hidden for layer in layers)
        # The whole inputs and outputs, and the work before and after the blocks.
        return Needs(layers, beside=4 * sum(sizes) + 4 * widest, at_the_end=at_the_end + 4 * widest)


class BlockSaver:
    """For one pass with gradients."""

    def __init__(self, choice: Choice, names: Sequence[str], measuring: Measured | None = None) -> None:
        self.choice, self.measuring = choice, measuring
        self.settings = dict(zip(names, choice.layers, strict=True))
        place = next((each.offload for each in choice.layers if each.offload is not None), None)
        self.store = None if place is None else Offloader(place)

    def offloaded(self, name: str) -> AbstractContextManager:
        return nullcontext() if self.store is None or self.settings[name].offload is None else self.store.for_a_layer()

    def checkpoint_for(self, name: str) -> Callable[..., Any] | None:
        kind = self.settings[name].checkpoint
        if kind == "off":
            return None
        if self.measuring is None:
            return partial(checkpoint_as, kind)
        return lambda run, *args: checkpoint_as("layers", partial(self._counting, name, run), *args)

    def _counting(self, name: str, run: Callable[..., Any], /, *args: Any) -> Any:
        """Count what the block hands to the checkpoint around it, which keeps none of that."""
        assert self.measuring is not None
        hooks: Any = saved_tensor_hooks()
        seen, sizes = WeakSet[torch.UntypedStorage](), list[int]()

        def pack(x: Tensor) -> Any:
            if has_storage(x) and not isinstance(base_of(x), nn.Parameter) and x.untyped_storage() not in seen:
                seen.add(x.untyped_storage())
                sizes.append(x.untyped_storage().nbytes())
            return hooks[0](x)

        with saved_tensors_hooks(pack, hooks[1]):
            result = run(*args)
        self.measuring.blocks[name] = sum(x.nbytes for x in tensors_in(result)), sum(sizes)
        return result


def saver_for(
    asked: Settings,
    model: nn.Module,
    blocks: Mapping[str, nn.Module],
    is_checkpointed: bool,
    kwargs: dict[str, Any],
    at_the_end: float,
    mesh: Mesh,
    known: dict[Hashable, Measured],
) -> BlockSaver | None:
    """All ranks of the group call this. `known` holds the model's measurements, by the kind of call."""
    asked = in_step_with_other_groups(asked, blocks.values(), mesh)
    is_auto, names = isinstance(asked, Auto), list(blocks)
    if is_checkpointed and asked.offload and asked.checkpoint == "off" and not is_auto:
        asked = replace(asked, checkpoint="layers")
    if not (names and torch.is_grad_enabled() and (is_auto or asked.checkpoint != "off" or asked.offload)):
        return None
    if not isinstance(asked, Auto) or "checkpoint" in asked.given:
        return BlockSaver(same_in_all(asked, len(names)), names)
    tensors, device = tensors_in(kwargs), mesh.device.type
    casts = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    trained = sum(p.requires_grad for p in model.parameters())
    kind, sizes = (model.training, casts, trained, *(x.dtype for x in tensors)), [x.numel() for x in tensors]
    if kind in known and (needs := known[kind].needs(names, sizes, at_the_end)) is not None:
        return BlockSaver(choose(asked, needs, model, mesh), names)
    known[kind] = Measured(sizes)
    return BlockSaver(same_in_all(Settings(checkpoint="layers"), len(names)), names, known[kind])
