"""One optimizer step, and one evaluation, as forward passes shared out over the SP groups."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from seqpar._runtime.randomness import seeded
from seqpar.errors import SeqparError
from seqpar.mesh import Mesh
from seqpar.train.config import Train
from seqpar.train.data.rows import IGNORED, Rows
from seqpar.train.engines import Engine

_FIRST_SPAN = 16


def learning_rate(train: Train, step: int) -> float:
    """Of a step counted from 1. The decay would reach its floor one step after the last, so no step is wasted."""
    if step <= train.warmup_steps:
        return train.lr * step / train.warmup_steps
    done = (step - 1 - train.warmup_steps) / (train.steps - train.warmup_steps)
    left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[train.schedule]
    return train.lr * (1 - (1 - train.min_lr_ratio) * (1 - left))


def train_step(engine: Engine, rows: Rows, chosen: Sequence[int], step: int) -> dict[str, float]:
    """Every target of the step weighs the same, whichever pass and group it falls to."""
    train, mesh = engine.config.train, engine.mesh
    targets, loss = rows.targets(chosen), torch.zeros((), device=mesh.device)
    shares = list(_shares(chosen, train.micro_batch_size, mesh))
    for number, mine in enumerate(shares):
        weight = rows.targets(mine) / targets
        # Dropout draws from a stream named by the pass, so a checkpoint has no generator state to carry.
        with seeded(mesh.device, train.seed, step, number * mesh.dp_size + mesh.dp_rank):
            # The engine takes the mean over groups, and the step's loss is their sum.
            batch = _on_device(rows.batch(mine or chosen[:1]), mesh)
            loss += weight * engine.accumulate(batch, weight * mesh.dp_size, last=number == len(shares) - 1)
    if mesh.dp_size > 1:
        dist.all_reduce(loss, group=mesh.dp_group)
    value, lr = loss.item(), learning_rate(train, step)
    norm = engine.update(lr) if math.isfinite(value) else math.nan
    if not math.isfinite(norm):
        raise SeqparError(
            f"Step {step} has the loss {value} and the gradient norm {norm}, so the run stops before the update. Run "
            "it again with a lower train.lr, or train.dtype=float32: it resumes from its last checkpoint."
        )
    return {"loss": value, "grad_norm": norm, "lr": lr}


def evaluate(engine: Engine, model: torch.nn.Module, rows: Rows) -> dict[str, Any]:
    """The mean loss per target, and the same by how many tokens of its own document a target could see."""
    config, mesh = engine.config, engine.mesh
    count = min(config.eval.max_sequences or rows.count, rows.count)
    ends = [_FIRST_SPAN]
    while ends[-1] < rows.seq_len - 1:
        ends.append(2 * ends[-1])
    ends[-1] = rows.seq_len - 1
    totals = torch.zeros(2, len(ends), dtype=torch.float64)
    model.eval()
    for mine in _shares([index * rows.count // count for index in range(count)], config.train.micro_batch_size, mesh):
        batch = rows.batch(mine or [0])
        with torch.no_grad():
            losses = -engine.infer(_on_device(batch, mesh) | {"return_log_probs": True}).log_probs.cpu().double()
        if mine:
            counted = batch["labels"] != IGNORED
            context = batch.get("position_ids", torch.arange(rows.seq_len)).expand_as(counted)[counted]
            spans = torch.bucketize(context, torch.tensor(ends))
            totals.index_add_(1, spans, torch.stack([losses[counted], torch.ones_like(losses[counted])]))
    model.train()
    totals = totals.to(mesh.device)
    dist.all_reduce(totals, group=mesh.dp_group)
    sums, counts = totals.tolist()
    names = (f"{start + 1}-{end}" for start, end in zip([0, *ends], ends, strict=False))
    by_position = {name: total / n for name, total, n in zip(names, sums, counts, strict=True) if n}
    return {"eval_loss": sum(sums) / sum(counts), "eval_loss_by_position": by_position}


def _shares(rows: Sequence[int], size: int, mesh: Mesh) -> Iterator[Sequence[int]]:
    """This group's rows in each pass. A group with none still runs, with a weight of 0, since the engine waits for it.

    The same rows share a pass whatever the number of groups, because a router's loss depends on who they are.
    """
    for start in range(0, len(rows), size * mesh.dp_size):
        yield rows[start + mesh.dp_rank * size : start + (mesh.dp_rank + 1) * size]


def _on_device(batch: dict[str, Tensor], mesh: Mesh) -> dict[str, Any]:
    return {name: x.to(mesh.device) for name, x in batch.items()}
