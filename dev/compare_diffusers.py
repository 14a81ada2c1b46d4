"""Time a forward pass of Wan and of Flux, split by seqpar and by diffusers' own context parallelism, in turns.

torchrun --master-addr 127.0.0.1 --nproc-per-node 2 dev/compare_diffusers.py [SECONDS]
"""

import copy
import statistics
import sys
import time
from unittest import mock

import diffusers
import torch
import torch.distributed as dist

import seqpar
from seqpar.tools.check.diffusers import inputs_for, table

WIDE = {"num_attention_heads": 8, "attention_head_dim": 64}
# diffusers needs token counts that the ranks divide.
WAN, FLUX = WIDE | {"ffn_dim": 2048}, WIDE | {"num_single_layers": 1, "axes_dims_rope": [16, 24, 24]}
CASES = {
    "Wan, 1,024 tokens": ("WanTransformer3DModel", WAN, {"f": 4, "h": 16, "w": 16, "t": 128}),
    "Wan, 8,192 tokens": ("WanTransformer3DModel", WAN, {"f": 8, "h": 32, "w": 32, "t": 128}),
    "Flux, 4,096 tokens": ("FluxTransformer2DModel", FLUX, {"h": 64, "w": 64, "t": 128}),
}


@torch.no_grad()
def compare(case: str, seconds: float) -> str:
    torch.manual_seed(0)
    name, settings, sizes = CASES[case]
    stock = getattr(diffusers, name).from_config(table()[name]["config"] | settings).eval()
    inputs = {key: x if key.endswith("_ids") else x[:1] for key, x in inputs_for(stock, **sizes).items()}
    inputs["return_dict"] = False
    models = {"seqpar": seqpar.parallelize(copy.deepcopy(stock)), "diffusers": copy.deepcopy(stock)}
    with mock.patch("torch.accelerator.device_count", return_value=1):  # diffusers divides by it
        models["diffusers"].enable_parallelism(
            config=diffusers.ContextParallelConfig(ulysses_degree=dist.get_world_size())
        )
    expected, times = stock(**inputs)[0], {each: [] for each in models}
    for model in models.values():
        torch.testing.assert_close(model(**inputs)[0], expected, rtol=1e-3, atol=1e-3)
    spent = torch.zeros(())
    while spent < seconds:
        for each, model in models.items():
            dist.barrier()
            start = time.perf_counter()
            model(**inputs)
            dist.barrier()
            times[each].append(time.perf_counter() - start)
        dist.broadcast(spent.fill_(sum(map(sum, times.values()))), 0)
    ours, theirs = (1000 * statistics.median(each) for each in times.values())
    return (
        f"{case}: seqpar {ours:.0f} ms, diffusers {theirs:.0f} ms, {theirs / ours:.2f}x ({len(times['seqpar'])} turns)"
    )


if __name__ == "__main__":
    diffusers.logging.set_verbosity_error()
    mesh = seqpar.init(device="cpu")
    for name in CASES:
        line = compare(name, float(sys.argv[1]) if sys.argv[1:] else 20)
        if mesh.sp_rank == 0:
            print(line, flush=True)
    seqpar.destroy()
