"""Times the trainer's steps against a bare loop's on the same model and batches, taking turns. Use an idle machine.

python dev/trial_overhead.py [STEPS [key=value ...]]
torchrun --standalone --nproc-per-node 2 dev/trial_overhead.py
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar
from trial_run import write_run

import seqpar
from seqpar.train.config_file import load_config
from seqpar.train.loop import Run
from seqpar.train.ranks import from_first

WARM_UP = 3


def compare(run: Run) -> dict[str, list[float]]:
    train, device = run.config.train, run.mesh.device
    model = seqpar.parallelize(AutoModelForCausalLM.from_pretrained(run.config.model.name, dtype=torch.float32))
    model = model.to(device).train()
    if dist.get_world_size() > 1:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer, steps = torch.optim.AdamW(model.parameters(), train.lr, fused=True), run.steps()

    def bare() -> None:
        loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    contenders = [("bare loop", bare), ("trainer", lambda: next(steps))]
    times: dict[str, list[float]] = {name: [] for name, _ in contenders}
    for step in range(train.steps):
        batch = {name: x.to(device) for name, x in run.rows.batch(run.rows.order(train.seed, step, 1)).items()}
        for name, work in contenders if step % 2 else contenders[::-1]:
            dist.barrier()
            start = time.perf_counter()
            work()
            if device.type != "cpu":
                torch.accelerator.synchronize()
            times[name].append(time.perf_counter() - start)
    return {name: seconds[WARM_UP:] for name, seconds in times.items()}


def main(steps: str = "60", *overrides: str) -> None:
    disable_progress_bar()
    seqpar.init()
    with tempfile.TemporaryDirectory() as folder:
        path = from_first("making a run", lambda: write_run(Path(folder), width=192, layers=4))
        settings = f"train={{steps: {steps}, batch_size: 1}}", "data.seq_len=1024", "checkpoint.every=null"
        with Run(load_config(str(path), (*settings, *overrides))) as run:
            run.load()
            times = compare(run)
    ratios = [ours / bare for ours, bare in zip(times["trainer"], times["bare loop"], strict=True)]
    low, middle, high = (ratio - 1 for ratio in statistics.quantiles(ratios, n=4))
    if dist.get_rank() == 0:
        for name, seconds in times.items():
            print(f"{name}: median {1000 * statistics.median(seconds):.1f} ms a step")
        print(f"trainer over bare loop: median {middle:+.1%}, quartiles {low:+.1%} to {high:+.1%}")
    sys.exit(middle > 0.03)


if __name__ == "__main__":
    main(*sys.argv[1:])
