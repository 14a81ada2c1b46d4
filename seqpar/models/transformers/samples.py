"""Made-up inputs for a model."""

import inspect
from typing import Any

import torch

from seqpar.models.shapes import ShapeOnly, Spec
from seqpar.models.transformers.anatomy import Anatomy

# A prime that no head size or width is likely to equal.
_LENGTH = 23


def sample_batch(anatomy: Anatomy) -> dict[str, Any] | None:
    """Text or an image, for a pass with no values; None for a model that takes neither."""
    model, config = anatomy.model, anatomy.config
    accepted = inspect.signature(type(model).forward).parameters
    weight = Spec.of(next(p for p in anatomy.trunk.parameters() if p.is_floating_point()))
    if "input_ids" in accepted:
        length = max(min(_LENGTH, (anatomy.position_limit or 2 * _LENGTH) - 2), 4)
        return {"input_ids": ordinary_tokens(model.config, (1, length)).to(weight.device)}
    if "pixel_values" not in accepted or not hasattr(config, "image_size"):
        return None
    sides = [config.image_size] * 2 if isinstance(config.image_size, int) else config.image_size
    return {"pixel_values": ShapeOnly(weight.resized((1, config.num_channels, *sides)))}


def ordinary_tokens(config: Any, shape: tuple[int, int]) -> torch.Tensor:
    """Random ids that stand for no image, padding or other special thing."""
    text = config.get_text_config()
    settings = [*vars(config).items(), *vars(text).items()]
    special = {
        value for name, value in settings if name.endswith(("token_id", "token_index")) and isinstance(value, int)
    }
    size = min(text.vocab_size, 1000)
    ordinary = torch.tensor([token for token in range(size) if token not in special] or [0], device="cpu")
    return ordinary[torch.randint(len(ordinary), shape, device="cpu")]
