"""Direct preference optimisation, with no second model: the reference's log-probabilities are found beforehand."""

import hashlib
import time
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from seqpar._runtime.agreement import share
from seqpar.train import files
from seqpar.train.config import Dpo
from seqpar.train.data.rows import Mix, RowSet
from seqpar.train.engines import Engine
from seqpar.train.passes import Objective, on_device, passes, summed
from seqpar.train.ranks import from_first, on_first

_SAVE_SECONDS, _SAY_SECONDS = 120, 10


def without_dropout(model: nn.Module) -> None:
    """Dropout would part the model from its reference before the first step. An adapter's own stays."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout) and "lora_dropout" not in name:
            module.p = 0.0
        for key, value in vars(module).items():
            if "dropout" in key and isinstance(value, float):
                vars(module)[key] = 0.0


def margins(log_probs: Tensor, rows: RowSet, mine: Sequence[int]) -> list[Tensor]:
    """For each row, by how much each of its pairs' chosen answers is likelier than the rejected one."""
    wide = torch.float32 if log_probs.device.type == "mps" else torch.float64
    chosen, rejected = log_probs.to(wide).unflatten(0, (-1, 2)).unbind(1)
    totals = F.pad((chosen - rejected).cumsum(1), (1, 0))
    return [total[torch.from_numpy(rows.edges(row))].diff() for total, row in zip(totals, mine, strict=True)]


class Preferences(Objective):
    """The mean over a step's pairs. `reference` holds the starting weights' margins, by row."""

    def __init__(self, settings: Dpo, rows: Mix) -> None:
        super().__init__(rows)
        self.settings, self.digest = settings, f"{rows.digest} {[part.count for part in rows.sets]}"
        self.reference: dict[int, np.ndarray] = {}

    def size(self, chosen: Sequence[int]) -> int:
        return self.rows.documents(chosen)

    def inputs(self, chosen: Sequence[int]) -> dict[str, Any]:
        return self.rows.inputs(chosen) | {"return_log_probs": True}

    def values(self, output: Any, chosen: Sequence[int]) -> Tensor:
        policy = torch.cat(margins(output.log_probs, self.rows, chosen))
        reference = torch.from_numpy(np.concatenate([self.reference[row] for row in chosen])).to(policy)
        rewards, wrong = self.settings.beta * (policy - reference), self.settings.label_smoothing
        losses = -(1 - wrong) * F.logsigmoid(rewards) - wrong * F.logsigmoid(-rewards)
        return torch.stack([losses.mean(), (rewards > 0).to(losses).mean(), rewards.mean()]).float()

    names = "loss", "reward_accuracy", "reward_margin"

    def evaluate(self, engine: Engine, chosen: Sequence[int]) -> dict[str, Any]:
        totals = torch.zeros(len(self.names), device=engine.mesh.device)
        for _, mine in passes(self.rows, chosen, engine):
            taken = mine or chosen[:1]
            output = engine.infer(on_device(self.inputs(taken), engine.mesh))
            totals += self.values(output, taken) * self.size(mine)
        means = summed(totals, engine.mesh) / self.size(chosen)
        return {f"eval_{name}": value for name, value in zip(self.names, means.tolist(), strict=True)}

    def find_reference(
        self, engine: Engine, wanted: Sequence[int], folder: Path, model: object, say: Callable[[str], None]
    ) -> None:
        """While the engine still holds the starting weights, which `model` names. What is found is kept in `folder`."""
        name = hashlib.blake2b(repr((self.digest, model)).encode(), digest_size=12).hexdigest()
        path = folder / f"reference-{name}.npz"
        self.reference = from_first("reading the reference's log-probabilities", lambda: _read(path))
        missing = [row for row in dict.fromkeys(wanted) if row not in self.reference]
        size = 16 * engine.config.train.micro_batch_size * engine.mesh.dp_size
        saved = said = time.monotonic()
        for start in range(0, len(missing), size):
            if start == 0 or time.monotonic() > said + _SAY_SECONDS:
                say(f"Scoring the pairs with the starting weights: {start:,} of {len(missing):,} sequence(s)")
                said = time.monotonic()
            self._score(engine, missing[start : start + size])
            due = start + size >= len(missing) or time.monotonic() > saved + _SAVE_SECONDS
            on_first(
                "saving the reference's log-probabilities", (lambda: _write(path, self.reference)) if due else bool
            )
            saved = time.monotonic() if due else saved

    def _score(self, engine: Engine, chosen: Sequence[int]) -> None:
        found: dict[int, np.ndarray] = {}
        for _, mine in passes(self.rows, chosen, engine):
            taken = mine or chosen[:1]
            log_probs = engine.infer(on_device(self.inputs(taken), engine.mesh)).log_probs
            found |= {row: x.cpu().numpy() for row, x in zip(mine, margins(log_probs, self.rows, taken), strict=False)}
        assert dist.group.WORLD is not None
        for part in share(dist.group.WORLD, found if engine.mesh.sp_rank == 0 else {}):
            self.reference |= part


def _read(path: Path) -> dict[int, np.ndarray]:
    try:
        with np.load(path) as saved:
            return dict(zip(saved["rows"].tolist(), np.split(saved["margins"], saved["ends"][:-1]), strict=True))
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):  # absent or damaged, so it is found again
        return {}


def _write(path: Path, reference: dict[int, np.ndarray]) -> None:
    parts = list(reference.values())
    with files.writing(path.parent):
        path.parent.mkdir(exist_ok=True)
        with files.partial_of(path).open("wb") as file:
            np.savez(file, rows=list(reference), ends=np.cumsum([len(x) for x in parts]), margins=np.concatenate(parts))
        files.commit(path)
