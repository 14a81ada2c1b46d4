"""Tiny random models with towers, and batches for them."""

import copy
from functools import cache

import torch
import transformers

from seqpar.tools.check.media import Maker, on
from seqpar.tools.check.shrink import shrink
from tests.memory.work import Counter, peak_of

FAMILIES = {
    "qwen3_vl": "Qwen3VL", "qwen2_5_vl": "Qwen2_5_VL", "qwen3_5": "Qwen3_5", "gemma3": "Gemma3", "gemma4": "Gemma4",
    "smolvlm": "SmolVLM", "qwen2_audio": "Qwen2Audio", "llava": "Llava", "llava_next": "LlavaNext",
    "mistral3": "Mistral3",
}  # fmt: skip


def build(family, attention="sdpa", **sight):
    """`sight` changes the config of its vision tower."""
    torch.manual_seed(0)
    return copy.deepcopy(_built(family, attention, tuple(sight.items())))


@cache
def _built(family, attention, sight):
    config = shrink(transformers.AutoConfig.for_model(family, **{"vision_config": {}} if family == "gemma4" else {}))
    if family != "qwen2_audio":
        config.vision_config.update(dict(sight, vision_use_head=False))  # as the released models have it
    kind = getattr(transformers, f"{FAMILIES[family]}ForConditionalGeneration")
    with torch.random.fork_rng(), torch.no_grad():
        model = kind._from_config(config, attn_implementation=attention)
        for parameter in model.parameters():  # some start at zero
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model.train()


def batch_for(model, count, videos=0, rows=1):
    """With `count` images, or sounds for a model that takes only those."""
    maker = Maker(model)
    if maker.takes("image"):
        return on(maker.batch(count, videos * maker.takes("video"), rows=rows), "cpu", model.dtype)
    return on(maker.batch(sounds=count, rows=rows), "cpu", model.dtype)


def grid_batch(model, grids):
    """For a Qwen, with images of so many patches in height and width."""
    sight, token = model.config.vision_config, model.config.image_token_id
    ids = torch.tensor([[5, 6, *(x for h, w in grids for x in [*[token] * (h * w // 4), 7]), 8, 9, 10]])
    pixels = torch.randn(sum(h * w for h, w in grids), 3 * sight.temporal_patch_size * sight.patch_size**2)
    text = {"input_ids": ids, "labels": ids.masked_fill(ids == token, -100), "mm_token_type_ids": (ids == token).long()}
    return text | {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, *grid] for grid in grids])}


def shares_of(model, stock, batch):
    """Return this rank's share of the stock model's matrix products, and of the peak of its activations."""

    def measured(model):
        def step():
            model(**batch, use_cache=False).loss.backward()

        step()
        with Counter() as counter:
            step()
        weights = [x for p in model.parameters() for x in (p, p.grad) if x is not None]
        return counter.products, peak_of(step, [*batch.values(), *weights])

    return [own / whole for own, whole in zip(measured(model), measured(stock), strict=True)]
