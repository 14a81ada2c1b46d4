"""Check every image-text-to-text model of transformers and those that hear, tiny, and write the table.

torchrun --standalone --nproc-per-node 2 dev/sweep_towers.py [--output docs/tower-classes.md] [MODEL_TYPE ...]

With model types, only their rows of the table are written again.
"""

import argparse
import copy
import sys
import warnings
from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from sweep_models import SETTINGS, brief, rows_of, with_random_weights
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

import seqpar
from seqpar.memory import Settings
from seqpar.models.shapes import ShapeOnly
from seqpar.models.transformers.anatomy import Anatomy
from seqpar.models.transformers.model import ParallelModel
from seqpar.tools.check.media import Maker
from seqpar.tools.check.shrink import shrink

HEARING = {
    "audioflamingo3": "AudioFlamingo3ForConditionalGeneration",
    "glmasr": "GlmAsrForConditionalGeneration",
    "qwen2_audio": "Qwen2AudioForConditionalGeneration",
    "voxtral": "VoxtralForConditionalGeneration",
}
# What a default config leaves out, though the released models have it.
GIVEN = {
    "blip-2": {"image_token_index": 255},
    "gemma4": {"vision_config": {}},
    "gemma4_unified": {"vision_config": {}},
    "instructblip": {"image_token_index": 255},
    "instructblipvideo": {"video_token_index": 255},
    "voxtral": {"audio_token_id": 255},
    "idefics": {"additional_vocab_size": 2, "use_resampler": True},
}
# These apply once it is shrunk, by the part of the config.
SIZES = {
    "kimi_k25": {"": {"projection_hidden_size": 64}},
    "mllama": {
        "vision_config": {"intermediate_layers_indices": [0], "num_global_layers": 1, "vision_output_dim": 128},
        "text_config": {"cross_attention_layers": [1]},
    },
    "step3p7": {"text_config": {"sliding_window": 6}},
    "qwen2_5_omni_thinker": {"": {"vision_start_token_id": 240}},
    "qwen3_omni_moe_thinker": {"": {"vision_start_token_id": 240}},
    "voxtral": {"audio_config": {"intermediate_size": 128}},
}
# A tower counts as split if the busiest of the ranks does at most this many times its share of the products.
SPLIT = 1.2


def by_hand(model_type: str, config: Any) -> dict | None:
    """A batch of four images for the models that take them beside the text, or need more than `Maker` knows."""
    ids, side = torch.randint(5, 200, (4, 80)), getattr(getattr(config, "vision_config", None), "image_size", 1)
    text, pixels = {"input_ids": ids, "labels": ids}, torch.randn(4, 3, *[side if isinstance(side, int) else 1] * 2)
    ones, first = torch.ones(4, 1, 4).long(), torch.arange(80).expand(4, -1)
    if model_type == "git":
        return text | {"pixel_values": pixels}
    if model_type == "idefics":
        return text | {"pixel_values": pixels[:, None], "image_attention_mask": torch.ones(4, 80, 1).long()}
    if model_type == "kosmos-2":
        places = (first > 1) & (first < 2 + config.latent_query_num)
        return text | {"pixel_values": pixels, "image_embeds_position_mask": places.long()}
    if model_type == "mllama":
        tiles = {"aspect_ratio_ids": ones[..., 0] * 6, "aspect_ratio_mask": ones}
        tiles["pixel_values"] = torch.randn(4, 1, 4, *pixels.shape[1:])
        return text | tiles | {"cross_attention_mask": ones[:, None].repeat(1, 80, 1, 1)}
    if model_type == "instructblip":
        ids = ids.masked_fill(first < config.num_query_tokens, config.image_token_id)
        return {"input_ids": ids, "labels": ids, "pixel_values": pixels, "qformer_input_ids": ids[:, -9:]}
    return None


def build(model_type: str, class_name: str) -> torch.nn.Module:
    config = shrink(transformers.AutoConfig.for_model(model_type, **GIVEN.get(model_type, {})))
    config.get_text_config().update(SETTINGS.get(model_type, {}))
    for part, settings in SIZES.get(model_type, {}).items():
        (getattr(config, part) if part else config).update(settings)
    return with_random_weights(getattr(transformers, class_name), config)


def judge(model_type: str, class_name: str) -> tuple[str, ...]:
    """The result, the inputs, the tower's share, and a note."""
    try:
        stock = build(model_type, class_name)
        maker = Maker(stock)
        kinds = [kind for kind in ("image", "video", "audio") if maker.takes(kind)]
        if (batch := by_hand(model_type, stock.config)) is not None:
            kinds = ["image"]
        elif kinds:
            batch = maker.batch(**{"sounds" if kinds[0] == "audio" else f"{kinds[0]}s": 4})
        if kinds:
            copy.deepcopy(stock)(**batch, use_cache=False).loss.backward()
    except Exception as error:
        return "could not be built", "", "", f"{type(error).__name__} with no seqpar involved"
    try:
        with mock.patch.object(ParallelModel, "_plan_without_values"):  # the first pass plans anyway
            model = seqpar.parallelize(copy.deepcopy(stock))
            if not kinds:
                return "not tried", "", "", "its images could not be made up"
            rows = [row for each in (batch, *maker.batches().values()) for row in seqpar.check(model, each).rows]
            lean = seqpar.parallelize(copy.deepcopy(stock).train(), Settings(checkpoint="keep_output"))
            rows += seqpar.check(lean, batch).rows
        for verdict, result in (("differs", "WRONG"), ("refused", "refused")):
            for row in (row for row in rows if row.verdict == verdict):
                return result, ", ".join(kinds), "", f"{row.batch} batch: {brief(row.detail)}"
        share = max(seqpar.collectives.gather(torch.tensor([products(model, batch) / products(stock, batch)]), 0))
    except seqpar.SeqparError as error:
        return "refused", ", ".join(kinds), "", brief(error)
    except Exception as error:
        return "fails", ", ".join(kinds), "", brief(f"{type(error).__name__}: {error}")
    towers = tuple(Anatomy(stock).towers)
    plan = seqpar.explain(model, quiet=True)
    gathered = [x.reason for name, x in plan.items() if name.startswith(towers) and x.style == "gather"]
    is_split = share <= SPLIT / seqpar.get_mesh().sp_size
    return "exact, split" if is_split else "exact", ", ".join(kinds), f"{share:.0%}", brief("".join(gathered[:1]))


class Products(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op.overloadpacket in flop_registry and all(type(x) is not ShapeOnly for x in args):
            self.total += flop_registry[op.overloadpacket](*args, **kwargs or {}, out_val=result)
        return result


def products(model: torch.nn.Module, batch: dict) -> int:
    """Of the forward pass, before the text's first layer."""
    found, layer = [], type(Anatomy(model).stack[0])

    def entered(self, *args, **kwargs):
        found.append(counter.total)
        return torch.nn.Module.__call__(self, *args, **kwargs)

    with torch.no_grad(), Products() as counter, mock.patch.object(layer, "__call__", entered, create=True):
        model(**batch, use_cache=False)
    return max(found[0], 1)


def page(rows: list[tuple[str, ...]], summary: str, ranks: int) -> str:
    head = f"""# Models with towers, class by class

Every image-text-to-text class in transformers {transformers.__version__}, and {len(HEARING)} that take sound:
{summary}.

Each is built from its default config, shrunk, with random weights, and put through `seqpar.check` on {ranks} CPU ranks
in float32: with one, three and four inputs, of unequal sizes where the model takes those, with a video, and once in
training mode under a checkpoint. "Exact" means that the loss and every gradient are within 1e-3 relative. "Products"
is what the busiest rank multiplies before the text's first layer, for four inputs, as a share of one device's; up to
{SPLIT / ranks:.0%} counts as [split](vision.md). "Not tried" means that `parallelize` takes the model, and that
`seqpar check` cannot make up its images: give it a batch of your own. "Could not be built" means that the shrunken
model does not train on one process either.

```sh
torchrun --standalone --nproc-per-node {ranks} dev/sweep_towers.py --output docs/tower-classes.md
```

| Model type | Class | Result | Inputs | Products | Note |
|---|---|---|---|---|---|
"""
    return head + "".join(f"| `{kind}` | `{name}` | {' | '.join(rest)} |\n" for kind, name, *rest in sorted(rows))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*")
    parser.add_argument("--output", type=Path)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    mesh, rows = seqpar.init(device="cpu", timeout=60), []
    for model_type, class_name in (dict(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES) | HEARING).items():
        if not args.model_types or model_type in args.model_types:
            rows.append((model_type, class_name, *judge(model_type, class_name)))
            if mesh.sp_rank == 0:
                print(*rows[-1], sep=" | ", flush=True)
    if args.model_types and args.output and args.output.exists():
        rows += [row for row in rows_of(args.output.read_text()) if row[0] not in args.model_types]
    summary = ", ".join(f"{count} {result}" for result, count in Counter(row[2] for row in rows).most_common())
    if mesh.sp_rank == 0:
        print(summary)
        if args.output:
            args.output.write_text(page(rows, summary.replace("exact, split", "exact and split"), mesh.sp_size))
    return int(any(row[2] in ("WRONG", "fails") for row in rows))


if __name__ == "__main__":
    sys.exit(main())
