"""Measures what a pass of a small DeepSeek V3.2 adds to a rank's resident memory, at a length and at ten times that.

MALLOC_MMAP_THRESHOLD_=65536 torchrun --standalone --nproc-per-node 2 dev/trial_indexed.py [TOKENS]
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import seqpar
from seqpar.tools.bench.measure import watch_memory
from seqpar.tools.check.shrink import VOCAB, shrink


def main(tokens: str = "1024") -> None:
    mesh = seqpar.init()
    torch.manual_seed(0)
    config = shrink(AutoConfig.for_model("deepseek_v32"))
    config.index_topk = 64
    model = seqpar.parallelize(AutoModelForCausalLM.from_config(config).to(mesh.device).train())
    peaks = []
    for length in (128, int(tokens), 10 * int(tokens)):  # the first pass loads code, and makes the gradients
        ids, added = torch.randint(VOCAB, (1, length)).to(mesh.device), watch_memory(mesh.device)
        model(ids, labels=ids).loss.backward()
        peaks.append(added())
    if None in peaks:
        sys.exit("On a CPU this needs Linux, and MALLOC_MMAP_THRESHOLD_=65536.")
    _, short, long = peaks
    print(f"rank {mesh.sp_rank}: {short / 1e6:.1f} MB, then {long / 1e6:.1f} MB: {long / short:.1f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
