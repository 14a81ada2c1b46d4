"""What a person looks at: memory in use, TensorBoard events and the plot."""

import json
import resource
import sys
from pathlib import Path
from typing import Any

import torch

from seqpar.train import files


def peak_memory(device: torch.device) -> int:
    """In bytes: what the device's allocator has handed out, or on a CPU the process's resident size."""
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Board:
    """Events after `step`, which an earlier attempt may have written, are hidden."""

    def __init__(self, output: Path, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.folder = output / "tensorboard"
        with files.writing(self.folder):
            self.writer = SummaryWriter(str(self.folder), purge_step=step + 1, max_queue=1000, flush_secs=10)

    def add(self, metrics: dict[str, Any]) -> None:
        values = {name: value for name, value in metrics.items() if name not in ("step", "routes")}
        by_position = values.pop("eval_loss_by_position", {})
        with files.writing(self.folder):
            for name, value in values.items():
                self.writer.add_scalar("eval/loss" if name == "eval_loss" else f"train/{name}", value, metrics["step"])
            for span, value in by_position.items():
                self.writer.add_scalar(f"eval_loss_by_position/{span}", value, metrics["step"])

    def close(self) -> None:
        try:
            self.writer.close()
        except OSError as error:  # often a second symptom of the full disk that is ending the run
            sys.stderr.write(f"seqpar: the last events did not reach {self.folder}: {error}\n")


def plot(metrics: Path, picture: Path) -> None:
    """The loss by step and, if there was an evaluation, the last one's loss by position."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    with files.writing(picture), metrics.open() as file:
        lines = [json.loads(line) for line in file]
    evaluated = [line for line in lines if "eval_loss" in line]
    figure = Figure(figsize=(12 if evaluated else 7, 4), layout="constrained")
    curve, *beside = figure.subplots(1, 2 if evaluated else 1, squeeze=False)[0]
    for name, chosen, marker in (("loss", lines, "." if len(lines) < 50 else ""), ("eval_loss", evaluated, "o")):
        if chosen:
            label = "training" if name == "loss" else "held out"
            curve.plot([line["step"] for line in chosen], [line[name] for line in chosen], marker=marker, label=label)
    curve.set(xlabel="step", ylabel="loss (nats per token)")
    curve.xaxis.set_major_locator(MaxNLocator(integer=True))
    if evaluated:
        curve.legend()
        spans = evaluated[-1]["eval_loss_by_position"]
        beside[0].plot([int(span.partition("-")[2]) for span in spans], list(spans.values()), marker="o", color="C1")
        beside[0].set_xscale("log", base=2)
        beside[0].set(xlabel="tokens of context, up to", ylabel=f"held-out loss at step {evaluated[-1]['step']}")
    with files.writing(picture):
        figure.savefig(picture, dpi=120)
