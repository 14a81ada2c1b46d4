"""A small random Qwen3-VL learns which of several images is the bright one. Its tower is split with its text.

torchrun --standalone --nproc-per-node 2 examples/many_images.py
"""

import torch
from torch.nn.parallel import DistributedDataParallel
from transformers import Qwen3VLConfig, Qwen3VLForConditionalGeneration

import seqpar

IMAGE, GAP = 63, 62
# Each image's height and width in patches. Four patches become one token.
GRIDS = [(8, 8), (4, 12), (12, 8), (4, 4)]


def build() -> Qwen3VLForConditionalGeneration:
    sizes = {"hidden_size": 64, "intermediate_size": 128}
    text = {"vocab_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    text |= {"head_dim": 16, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
    sight = {"depth": 2, "num_heads": 4, "patch_size": 4, "out_hidden_size": 64, "deepstack_visual_indexes": [0]}
    config = Qwen3VLConfig(text_config=sizes | text, vision_config=sizes | sight, image_token_id=IMAGE)
    return Qwen3VLForConditionalGeneration(config)


def sample(bright: int) -> dict[str, torch.Tensor]:
    """What the model's processor would give: all images' patches in one tensor, and their places in the text."""
    pixels = [torch.randn(h * w, 3 * 2 * 4 * 4) + 2 * (number == bright) for number, (h, w) in enumerate(GRIDS)]
    ids = torch.tensor([[*(x for h, w in GRIDS for x in [GAP, *[IMAGE] * (h * w // 4)]), GAP, bright]])
    return {
        "input_ids": ids,
        "labels": ids.masked_fill(ids >= GAP, -100),
        "mm_token_type_ids": (ids == IMAGE).long(),
        "pixel_values": torch.cat(pixels),
        "image_grid_thw": torch.tensor([[1, *grid] for grid in GRIDS]),
    }


def main() -> None:
    mesh = seqpar.init()
    torch.manual_seed(0)  # every rank of the group passes the same whole batch
    model = DistributedDataParallel(seqpar.parallelize(build().to(mesh.device)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for step, batch in enumerate([sample(number) for number in range(3)]):
        loss = model(**{name: x.to(mesh.device) for name, x in batch.items()}).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if mesh.sp_rank == 0:
            print(f"step {step}: loss {loss.item():.5f}")
    if mesh.sp_rank == 0:
        print(seqpar.explain(model.module, quiet=True))


if __name__ == "__main__":
    main()
