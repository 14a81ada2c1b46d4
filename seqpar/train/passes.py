"""One optimizer step, and one evaluation, as forward passes shared out over the SP groups."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from seqpar._runtime.randomness import seeded
from seqpar.errors import SeqparError
from seqpar.mesh import Mesh
from seqpar.models.transformers.towers.held import HeldRows
from seqpar.train.data.order import deal
from seqpar.train.data.rows import IGNORED, RowSet
from seqpar.train.engines import Engine

Share = tuple[int, Sequence[int]]
_FIRST_SPAN = 16


class Objective:
    """What is learned from some rows: here, each next token. A step's loss is the mean over all of its targets."""

    names: tuple[str, ...] = ("loss",)

    def __init__(self, rows: RowSet) -> None:
        self.rows = rows

    def size(self, chosen: Sequence[int]) -> int:
        """How many terms the mean over these rows has."""
        return self.rows.targets(chosen)

    def inputs(self, chosen: Sequence[int]) -> dict[str, Any]:
        return self.rows.inputs(chosen)

    def values(self, output: Any, chosen: Sequence[int]) -> Tensor:
        """A mean for each of `names`."""
        return output.loss[None]

    def evaluate(self, engine: Engine, chosen: Sequence[int]) -> dict[str, Any]:
        """The mean loss per target, and the same by how many tokens of its own document a target could see."""
        rows, mesh, ends = self.rows, engine.mesh, span_ends(self.rows.seq_len)
        totals = torch.zeros(2, len(ends), dtype=torch.float64)
        for _, mine in passes(rows, chosen, engine):
            batch, inputs = rows.batch(mine or [0]), rows.inputs(mine or [0])
            losses = -engine.infer(on_device(inputs, mesh) | {"return_log_probs": True}).log_probs.cpu().double()
            if mine:
                counted = batch["labels"] != IGNORED
                context = batch.get("position_ids", torch.arange(rows.seq_len)).expand_as(counted)[counted]
                spans = torch.bucketize(context, torch.tensor(ends))
                totals.index_add_(1, spans, torch.stack([losses[counted], torch.ones_like(losses[counted])]))
        sums, counts = summed(totals.to(mesh.device), mesh).tolist()
        names = (f"{start + 1}-{end}" for start, end in zip([0, *ends], ends, strict=False))
        by_position = {name: total / n for name, total, n in zip(names, sums, counts, strict=True) if n}
        return {"eval_loss": sum(sums) / sum(counts), "eval_loss_by_position": by_position}


def span_ends(length: int) -> list[int]:
    """Return the most tokens of context in each span of a loss by position. The spans double."""
    ends = [_FIRST_SPAN]
    while ends[-1] < length - 1:
        ends.append(2 * ends[-1])
    return [*ends[:-1], length - 1]


def train_step(
    engine: Engine, objective: Objective, chosen: Sequence[int], step: int, lr: float, then: Sequence[int] = ()
) -> dict[str, float]:
    """Every term of the step weighs the same, whichever pass and group it falls to. `then` are the next step's rows."""
    mesh, size = engine.mesh, objective.size(chosen)
    totals, shares = torch.zeros(len(objective.names), device=mesh.device), passes(objective.rows, chosen, engine, then)
    for turn, (number, mine) in enumerate(shares):
        weight, taken = objective.size(mine) / size, mine or chosen[:1]
        # Dropout draws from a stream named by the pass, so a checkpoint has no generator state to carry.
        with seeded(mesh.device, engine.config.train.seed, step, number):
            batch, values = on_device(objective.inputs(taken), mesh), partial(objective.values, chosen=taken)
            # The engine takes the mean over groups, and the step's loss is their sum.
            totals += weight * engine.accumulate(batch, weight * mesh.dp_size, values, last=turn == len(shares) - 1)
    means = dict(zip(objective.names, summed(totals, mesh).tolist(), strict=True))
    norm = engine.update(lr) if math.isfinite(means["loss"]) else math.nan
    if not math.isfinite(norm):
        raise SeqparError(
            f"Step {step} has the loss {means['loss']} and the gradient norm {norm}, so the run stops before the "
            "update. Run it again with a lower train.lr, or train.dtype=float32: it resumes from its last checkpoint."
        )
    return means | {"grad_norm": norm, "lr": lr}


def evaluated_rows(rows: RowSet, most: int | None) -> list[int]:
    count = min(most or rows.count, rows.count)
    return [index * rows.count // count for index in range(count)]


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train()


def passes(rows: RowSet, chosen: Sequence[int], engine: Engine, then: Sequence[int] = ()) -> list[Share]:
    """Return this group's passes, and start loading their images, and after them those of the rows `then`."""
    mine = _dealt(rows, chosen, engine)
    if rows.loader is not None:
        rows.loader.expect(part for _, part in (*mine, *_dealt(rows, then, engine)) if part)
    return mine


def _dealt(rows: RowSet, chosen: Sequence[int], engine: Engine) -> list[Share]:
    """This group's passes, each with its number among all groups', dealt by the cost of their attention.

    The same rows share a pass, and it has the same number, whatever the number of groups: a router's loss depends on
    who they are, and dropout on the number. A group with too few runs empty ones, since the engine waits for it.
    """
    mesh, size = engine.mesh, engine.config.train.micro_batch_size
    every = [chosen[start : start + size] for start in range(0, len(chosen), size)]
    if mesh.dp_size == 1 or not every:
        return list(enumerate(every))
    hands = deal([rows.cost(part) for part in every], mesh.dp_size)
    mine: list[Share] = [(number, every[number]) for number in hands[mesh.dp_rank]]
    return mine + [(len(every), [])] * (-(-len(every) // mesh.dp_size) - len(mine))


def summed(values: Tensor, mesh: Mesh) -> Tensor:
    """Over the groups."""
    if mesh.dp_size > 1:
        dist.all_reduce(values, group=mesh.dp_group)
    return values


def on_device(batch: dict[str, Any], mesh: Mesh) -> dict[str, Any]:
    return {name: x.to(mesh.device) if isinstance(x, Tensor | HeldRows) else x for name, x in batch.items()}
