"""The pixels of a pass. Each file is decoded by one rank of a group, in a worker, while earlier passes run."""

import inspect
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqpar._runtime.agreement import share
from seqpar.mesh import Mesh
from seqpar.models.transformers.towers.dealing import in_turn
from seqpar.models.transformers.towers.held import HeldRows
from seqpar.partition.runs import joined as as_runs
from seqpar.partition.spans import spans
from seqpar.partition.spread import Spread
from seqpar.train.data.media.processing import Arrays, Processing, joined
from seqpar.train.data.media.samples import File, Sample
from seqpar.train.data.media.store import reference_to
from seqpar.train.data.workers import Workers
from seqpar.train.ranks import together

# The passes whose pixels are made ahead of the one that runs.
_AHEAD = 2


class Located(NamedTuple):
    line: int  # of the batch
    start: int
    sample: Sample
    folder: Path  # of its cache


class _Large(NamedTuple):
    """What the other ranks learn of an array that stays on its own."""

    shape: tuple[int, ...]
    dtype: np.dtype


class _Started(NamedTuple):
    samples: list[Located]
    owners: list[int]  # of each unit
    futures: dict[int, Future]  # of this rank's


class Loader:
    """All ranks make the same calls, each for its own group's rows. `find` gives the samples of some rows."""

    def __init__(
        self, find: Callable[[Sequence[int]], list[Located]], workers: Workers, model: Any, mesh: Mesh
    ) -> None:
        self.find, self.workers, self.mesh = find, workers, mesh
        self._rope_index = next((x.get_rope_index for x in model.modules() if hasattr(x, "get_rope_index")), None)
        self._coming, self._started = deque[tuple[int, ...]](), dict[tuple[int, ...], _Started]()

    def expect(self, passes: Iterable[Sequence[int]]) -> None:
        """Name the rows of the next passes, in order."""
        self._coming = deque(map(tuple, passes))
        self._started = {rows: x for rows, x in self._started.items() if rows in self._coming}
        self._look_ahead()

    def completed(self, rows: Sequence[int], batch: dict[str, Any]) -> dict[str, Any]:
        """Return the text's `batch` with the pixels, and with the positions that they give its tokens."""
        key = tuple(rows)
        samples, owners, futures = self._started.pop(key) if key in self._started else self._start(key)
        if self._coming and self._coming[0] == key:
            self._coming.popleft()
        self._look_ahead()
        mine = together("loading the images", lambda: {n: self.workers.result(x) for n, x in futures.items()})
        if not samples:
            return batch
        told = {n: {name: _told(x) for name, x in arrays.items()} for n, arrays in mine.items()}
        known = {n: x for each in share(self.mesh.sp_group, told) for n, x in each.items()}
        units = [known[number] for number in range(len(owners))]
        for name in dict.fromkeys(name for unit in units for name in unit):
            batch[name] = self._joined(name, units, owners, mine)
        for line, start, sample, _ in samples:
            for name, runs in sample.by_token.items():
                values = torch.from_numpy(np.repeat(*np.array(runs).T))[: batch["input_ids"].shape[1] - start]
                batch.setdefault(name, torch.zeros_like(batch["input_ids"]))[line, start : start + len(values)] = values
        return batch if self._rope_index is None else batch | {"position_ids": self._positions(batch, samples, units)}

    def _look_ahead(self) -> None:
        for rows in islice(self._coming, _AHEAD):
            if rows not in self._started:
                self._started[rows] = self._start(rows)

    def _start(self, rows: Sequence[int]) -> _Started:
        samples = self.find(rows)
        units = [(each, files, size) for each in samples for files, size in each.sample.units]
        hands = in_turn([size for *_, size in units], self.mesh.sp_size)
        futures = {
            n: self.workers.submit(_load, units[n][0].sample.where, units[n][1], units[n][0].folder)
            for n in hands[self.mesh.sp_rank]
        }
        return _Started(samples, [rank for rank, hand in enumerate(hands) for _ in hand], futures)

    def _joined(self, name: str, units: list[dict[str, Any]], owners: list[int], mine: dict[int, Arrays]) -> Any:
        numbers = [number for number, unit in enumerate(units) if name in unit]
        parts = [units[number][name] for number in numbers]
        if not isinstance(parts[0], _Large):
            return torch.from_numpy(joined(parts))
        shape, places = np.max([x.shape[1:] for x in parts], 0).tolist(), spans(x.shape[0] for x in parts)
        own = [mine[number][name] for number in numbers if number in mine] or [np.zeros((0, *shape), parts[0].dtype)]
        local, ranks = torch.from_numpy(joined(own, shape)), range(self.mesh.sp_size)
        runs = (as_runs(run for n, run in zip(numbers, places, strict=True) if owners[n] == rank) for rank in ranks)
        return local if len(ranks) == 1 else HeldRows(local, Spread(places[-1].stop, tuple(runs)))

    def _positions(self, batch: dict[str, Any], samples: list[Located], units: list[dict[str, Any]]) -> Tensor:
        """Each sample has those that the model gives it alone: on several axes, which advance apart in an image."""
        assert self._rope_index is not None
        ids, taken = batch["input_ids"], inspect.signature(self._rope_index).parameters
        plain, positions = batch.get("position_ids", torch.arange(ids.shape[1])).expand_as(ids), None
        for (line, start, sample, _), numbers in zip(samples, spans(len(x.sample.units) for x in samples), strict=True):
            edges = [*(plain[line] == 0).nonzero().flatten().tolist(), ids.shape[1]]
            place = slice(line, line + 1), slice(start, dict(pairwise(edges))[start])
            own = units[numbers.start : numbers.stop]
            given = {name: batch[name][place] for name in ("input_ids", *sample.by_token)}
            given["attention_mask"] = torch.ones_like(given["input_ids"])
            for name in taken.keys() & {name for unit in own for name in unit}:
                given[name] = torch.from_numpy(joined([unit[name] for unit in own if name in unit]))
            found = self._rope_index(**{name: x for name, x in given.items() if name in taken})[0]
            positions = plain.to(found).repeat(len(found), 1, 1) if positions is None else positions
            positions[:, *place] = found
        assert positions is not None
        return positions


def _told(x: np.ndarray) -> np.ndarray | _Large:
    """Grids and sizes go to all ranks, and pixels with their masks do not."""
    return _Large(x.shape, x.dtype) if x.ndim > (1 if x.dtype.kind == "f" else 3) else x


def _load(processing: Processing, where: str, files: list[File], folder: Path) -> Arrays:
    references = [reference_to(where, file, folder) for file in files]
    return processing.run(where, processing.decoded(where, references))[1]
