"""Measures a run's memory with ten times the data, and a rank's memory while it loads a sharded model. Linux only.

python dev/trial_memory.py [DOCUMENTS]
"""

import os
import re
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from transformers.utils.logging import disable_progress_bar
from trial_run import finish, metrics, start, write_corpus, write_run

MIB = 2**20


def peak_allocated(processes: list, until: Path) -> int:
    """The largest rank's anonymous memory until a file appears. Mapped files are left out: the system can drop them."""
    peak = 0
    while processes[0].is_alive() and not until.exists():
        for process in processes:
            with suppress(OSError, TypeError):  # it has just ended
                peak = max(
                    peak, int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])
                )
        time.sleep(0.005)
    for process in processes:
        process.kill()
        process.join()
    if not until.exists():
        sys.exit("The ranks ended before they had loaded the model.")
    return peak * 1024


def data(folder: Path, documents: int) -> bool:
    run, peaks = write_run(folder), []
    for count in (documents, 10 * documents):
        write_corpus(folder / "text.jsonl", count)
        finish(start(1, run, f"output={folder}/{count}"))
        peaks.append(metrics(folder / str(count))[-1]["peak_memory"])
        size = (folder / "text.jsonl").stat().st_size
        print(f"{size / MIB:.0f} MiB of text, a token per byte: peak resident {peaks[-1] / MIB:.0f} MiB", flush=True)
    return peaks[1] < 1.05 * peaks[0]


def loading(folder: Path) -> bool:
    # LoRA, so that the weights are nearly all that a rank holds.
    settings = "model.lora.rank=1", "train={steps: 1}", "data.seq_len=16"
    runs = [write_run(folder / name, *shape) for name, shape in (("small", (48, 2)), ("large", (768, 24)))]
    size = sum(path.stat().st_size for path in (folder / "large" / "model").glob("*.safetensors"))
    shares = {}
    for name, engine in {"ddp": "ddp", "fsdp": "fsdp", "zero3": "deepspeed, zero_stage: 3"}.items():
        peaks = []
        for run in runs:
            ranks = start(4, run, *settings, f"parallel={{engine: {engine}}}", f"output={run.parent / name}")
            peaks.append(peak_allocated(ranks, until=run.parent / name / "config.yaml"))
        shares[name] = (peaks[1] - peaks[0]) / size
        print(f"{name} on 4 ranks: loading {size / MIB:.0f} MiB takes a rank {shares[name]:.0%} of that", flush=True)
    return max(shares["fsdp"], shares["zero3"]) < 0.6


def main(documents: str = "3000") -> None:
    disable_progress_bar()
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # or glibc keeps freed tensors resident in the ranks
    with tempfile.TemporaryDirectory() as name:
        sys.exit(not all([data(Path(name), int(documents)), loading(Path(name))]))


if __name__ == "__main__":
    main(*sys.argv[1:])
