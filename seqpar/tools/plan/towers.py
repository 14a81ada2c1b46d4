"""What a vision tower adds to a pass, from its sizes. Its code reads values, so it cannot be traced."""

from dataclasses import dataclass
from typing import Any, Self

from torch import nn

from seqpar.errors import SeqparError
from seqpar.memory.settings import Auto, checkpoint_of
from seqpar.models.blocks import blocks_in
from seqpar.train.config import Config
from seqpar.train.prepare import memory_settings
from seqpar.train.towers import seeing_parts

# The names under which configs give the side of the square of patches that becomes one token.
_MERGES = "spatial_merge_size", "scale_factor", "pooling_kernel_size", "downsample_factor"
# The patches of an image, for a tower that takes any size.
_USUAL_IMAGE = 1024


@dataclass(frozen=True)
class TowerLoad:
    """The numbers are for one patch."""

    patches: float  # for each token of a sequence
    blocks: int
    width: int
    saved: int  # the numbers that one block keeps for backward
    pixels: int
    flops: float  # of a forward pass
    learns: bool

    @classmethod
    def of(cls, model: Any, share: float) -> Self:
        """`share` of a sequence's tokens stand for images."""
        stacks = [list(blocks_in(part).values()) for part in seeing_parts(model).values()]
        if not (blocks := max(stacks, key=len, default=[])):
            raise SeqparError(f"--image-share is given, but {type(model).__name__} has no vision tower. Leave it out.")
        whole, sight = model.config, getattr(model.config, "vision_config", None)
        patch, side = getattr(sight, "patch_size", 14), getattr(sight, "image_size", None)
        image = (side // patch) ** 2 if isinstance(side, int) and isinstance(patch, int) else _USUAL_IMAGE
        merge = next((n for name in _MERGES for each in (whole, sight) if (n := getattr(each, name, None))), 1)
        per_token = image / whole.mm_tokens_per_image if hasattr(whole, "mm_tokens_per_image") else merge**2
        layers = [x for name, x in blocks[0].named_modules() if type(x) is nn.Linear and "lora_" not in name]
        width = min(x.in_features for x in layers)
        # Each product's result, the activation's, and those of the two norms and of attention.
        saved = sum(x.out_features for x in layers) + max(x.in_features for x in layers) + 3 * width
        flops = len(blocks) * (2 * sum(x.in_features * x.out_features for x in layers) + 4 * image * width)
        pixels = 3 * patch**2 * getattr(sight, "temporal_patch_size", 1)
        learns = any(p.requires_grad for block in blocks for p in block.parameters())
        return cls(share * per_token, len(blocks), width, saved, pixels, flops, learns)

    def memory(self, config: Config, sp: int) -> tuple[int, int]:
        """Return the bytes that a rank keeps while the text's layers run, and those that one block works with."""
        patches, size = self._on_a_rank(config, sp), 2 if config.train.dtype == "bfloat16" else 4
        kept = self.blocks * (self.width if self._recomputes(config) else self.saved) * self.learns
        # Beside the gradients of its widest tensors, a block holds what it has not kept.
        working = self.saved * (1 / 3 + (self._recomputes(config) or not self.learns))
        return int(patches * (4 * self.pixels + size * kept)), int(patches * size * working)

    def work(self, config: Config, sp: int) -> tuple[float, float]:
        """Return a rank's useful operations in a pass, and those with the recomputation."""
        forward = self._on_a_rank(config, sp) * self.flops
        return forward * (1 + 2 * self.learns), forward * (1 + (2 + self._recomputes(config)) * self.learns)

    def _on_a_rank(self, config: Config, sp: int) -> float:
        return self.patches * config.train.micro_batch_size * config.data.seq_len / sp

    def _recomputes(self, config: Config) -> bool:
        settings = memory_settings(config)
        return isinstance(settings, Auto) or checkpoint_of(settings) != "off"
