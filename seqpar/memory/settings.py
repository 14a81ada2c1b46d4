"""What `save_memory` switches."""

import os
from dataclasses import dataclass
from typing import Literal, get_args

from seqpar.errors import SeqparError

# "halves" is an earlier name of "two_level".
Recompute = Literal["off", "keep_attention", "layers", "two_level", "halves"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The parts of `parallelize(model, save_memory=...)`. The defaults are those of `save_memory=False`.

    Args:
        tile_loss: Logits exist for one tile of tokens at a time. A number gives the tokens per tile.
        tile_layers: The same for all of a layer but its attention: norms, projections and the MLP.
        head_chunks: Attention runs in this many chunks of heads, where a rank has as many.
        checkpoint: What a layer keeps for backward. "off": everything. "keep_attention": its input, and what spares
            attention and its exchange a second run. "layers": its input. "two_level": the same, but the first half of
            the layers keep nothing, and run once more when the second half has freed its inputs; not with offload.
        offload: Where what is kept waits: "host" for pinned host memory, or a folder.

    Example:
        >>> settings = seqpar.memory.Settings(tile_layers=2048, checkpoint="layers", offload="host")
    """

    tile_loss: bool | int = True
    tile_layers: bool | int = False
    head_chunks: int | None = None
    checkpoint: Recompute = "off"
    offload: str | os.PathLike | None = None

    def __post_init__(self) -> None:
        for name in ("tile_loss", "tile_layers", "head_chunks"):
            value, off = getattr(self, name), None if name == "head_chunks" else False
            if value is not off and not (isinstance(value, int) and value >= 1):
                raise SeqparError(f"{name}={value!r} is not a count. Use a whole number from 1 up, or {off}.")
        if self.checkpoint not in get_args(Recompute):
            raise SeqparError(f"checkpoint={self.checkpoint!r} is not one of {', '.join(get_args(Recompute))}.")
        if not isinstance(self.offload, str | os.PathLike | None):
            raise SeqparError(f"offload={self.offload!r} is not a place. Use 'host', a folder, or None.")


LEAN = Settings(tile_layers=True, head_chunks=8, checkpoint="two_level")


def checkpoint_of(settings: Settings) -> Recompute:
    if settings.checkpoint not in ("two_level", "halves"):
        return settings.checkpoint
    # With offload, computing the first half again would bring all its inputs to the device at once.
    return "two_level" if settings.offload is None else "layers"


def settings_for(save_memory: bool | Settings) -> Settings:
    if isinstance(save_memory, Settings):
        return save_memory
    if not isinstance(save_memory, bool):
        raise SeqparError(f"save_memory={save_memory!r} must be True, False or a seqpar.memory.Settings.")
    return LEAN if save_memory else Settings()
