"""The few tokens that the probe runs a model on."""

import inspect
from typing import Any

import torch

from seqpar.errors import SeqparError
from seqpar.models.transformers.anatomy import Anatomy

# A prime that no head size or width is likely to equal, so that token dims can be told by their size.
LENGTH = 13


def sample_batches(anatomy: Anatomy, device: torch.device, dtype: torch.dtype) -> list[dict[str, Any]]:
    """A padded batch and a packed one of text, or one of images."""
    model, config = anatomy.model, anatomy.config
    accepted = inspect.signature(type(model).forward).parameters
    flags = {
        name: False for name in ("use_cache", "output_hidden_states", "output_router_logits") if hasattr(config, name)
    }
    flags["return_dict"] = True
    if "input_ids" not in accepted:
        if "pixel_values" not in accepted or not hasattr(config, "image_size"):
            raise SeqparError("it takes neither input_ids nor pixel_values of a fixed size")
        sides = [config.image_size] * 2 if isinstance(config.image_size, int) else config.image_size
        return [{"pixel_values": torch.randn(2, config.num_channels, *sides).to(device, dtype), **flags}]

    length = max(min(LENGTH, (anatomy.position_limit or 2 * LENGTH) - 2), 4)
    ids = ordinary_tokens(model.config, (2, length)).to(device)
    mask = torch.ones_like(ids)
    # Not on the left: eager attention turns a query that sees no key into NaN in float64.
    mask[1, 1] = mask[1, -1] = 0
    padded = {"input_ids": ids, "attention_mask": mask, **flags}
    if "position_ids" not in accepted:
        return [padded, {"input_ids": ids, **flags}]
    positions = torch.stack([torch.arange(length) % (length // 2 - 1 or 1), torch.arange(length)]).to(device)
    return [padded, {"input_ids": ids, **flags}, {"input_ids": ids, "position_ids": positions, **flags}]


def ordinary_tokens(config: Any, shape: tuple[int, int]) -> torch.Tensor:
    """Random ids that stand for no image, padding or other special thing."""
    text = config.get_text_config()
    settings = [*vars(config).items(), *vars(text).items()]
    special = {
        value for name, value in settings if name.endswith(("token_id", "token_index")) and isinstance(value, int)
    }
    size = min(text.vocab_size, 1000)
    ordinary = torch.tensor([token for token in range(size) if token not in special] or [0])
    return ordinary[torch.randint(len(ordinary), shape)]
