"""Times a step with the tower split, in turns with one in which every rank runs it whole. Use an idle machine.

OMP_NUM_THREADS=1 torchrun --standalone --nproc-per-node 2 -m dev.trial_towers
"""

import copy
import time
from functools import partial
from statistics import median

import torch
import torch.distributed as dist

import seqpar
from seqpar.models.transformers.anatomy import Anatomy
from tests.models.towers import batch_for, build, grid_batch, shares_of

WIDE = {"hidden_size": 256, "intermediate_size": 1024}
CASES = {
    "Qwen3-VL, 16 frames of 256 patches": ("qwen3_vl", {"depth": 6}, [(16, 16)] * 16),
    "Qwen3-VL, 5 images of 120 to 1,280": (
        "qwen3_vl",
        {"depth": 6},
        [(32, 40), (10, 12), (24, 36), (16, 30), (28, 28)],
    ),
    "Qwen2.5-VL, 1 image of 3,072": ("qwen2_5_vl", {"depth": 6, "window_size": 32}, [(48, 64)]),
    "Gemma 3, 32 images of 144": ("gemma3", {"num_hidden_layers": 6}, 32),
    "SmolVLM, 3 images of 1,024": ("smolvlm", {"num_hidden_layers": 6, "image_size": 128}, 3),
}
ROUNDS = 5


def seconds(model: torch.nn.Module, batch: dict) -> float:
    dist.barrier()
    start = time.perf_counter()
    model(**batch).loss.backward()
    dist.barrier()
    return time.perf_counter() - start


def main() -> None:
    mesh = seqpar.init(device="cpu")
    for name, (family, sizes, media) in CASES.items():
        stock = build(family, **WIDE, **sizes)
        batch = batch_for(stock, media) if isinstance(media, int) else grid_batch(stock, media)
        split = seqpar.parallelize(copy.deepcopy(stock))
        whole = seqpar.parallelize(copy.deepcopy(stock), plan=dict.fromkeys(Anatomy(stock).towers, "gather"))
        rounds = [list(map(partial(seconds, batch=batch), (whole, split))) for _ in range(1 + ROUNDS)][1:]
        work, peak = seqpar.collectives.gather(torch.tensor([shares_of(split, stock, batch)]), 0).amax(0).tolist()
        if mesh.sp_rank == 0:
            times = " | ".join(f"{median(each):.2f} s" for each in zip(*rounds, strict=True))
            print(
                f"| {name} | {work:.0%} | {peak:.0%} | {times} | {median(a / b for a, b in rounds):.2f}x |", flush=True
            )


if __name__ == "__main__":
    main()
