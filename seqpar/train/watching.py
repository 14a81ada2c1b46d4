"""What a person looks at: memory in use, and the plot."""

import io
import json
import resource
import sys
from pathlib import Path

import torch


def peak_memory(device: torch.device) -> int:
    """In bytes: what the device's allocator has handed out, or on a CPU the process's resident size."""
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def plot(metrics: Path, per: str) -> bytes:
    """A PNG of the loss by step and, if there was an evaluation, the last one's loss by position."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    with metrics.open() as file:
        lines = [json.loads(line) for line in file]
    evaluated = [line for line in lines if "eval_loss" in line]
    spans = evaluated[-1].get("eval_loss_by_position") if evaluated else None
    figure = Figure(figsize=(12 if spans else 7, 4), layout="constrained")
    curve, *beside = figure.subplots(1, 2 if spans else 1, squeeze=False)[0]
    for name, chosen, marker in (("loss", lines, "." if len(lines) < 50 else ""), ("eval_loss", evaluated, "o")):
        if chosen:
            label = "training" if name == "loss" else "held out"
            curve.plot([line["step"] for line in chosen], [line[name] for line in chosen], marker=marker, label=label)
    curve.set(xlabel="step", ylabel=f"loss (nats per {per})")
    curve.xaxis.set_major_locator(MaxNLocator(integer=True))
    if evaluated:
        curve.legend()
    if spans:
        beside[0].plot([int(span.partition("-")[2]) for span in spans], list(spans.values()), marker="o", color="C1")
        beside[0].set_xscale("log", base=2)
        beside[0].set(xlabel="tokens of context, up to", ylabel=f"held-out loss at step {evaluated[-1]['step']}")
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=120)
    return picture.getvalue()
