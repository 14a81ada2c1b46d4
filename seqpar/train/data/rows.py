"""Rows of tokens in memory-mapped caches, and an order that depends on the config alone."""

import json
from bisect import bisect_right
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqpar.memory.losses import IGNORED
from seqpar.train.data import tally
from seqpar.train.data.media.loader import Loader, Located
from seqpar.train.data.media.store import MediaRows, Placed
from seqpar.train.data.order import by_cost, draws, shuffled
from seqpar.train.data.tokens import START, TARGET

__all__ = ["IGNORED", "Mix", "Rows", "shuffled"]

_SORTED_STEPS = 256


class RowSet:
    """Rows that can be batched. A row has one lane, or a lane for each side of its pairs."""

    count: int
    seq_len: int
    loader: Loader | None = None  # of a run that has images

    def row(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Its ids and flags, [lanes, seq_len]."""
        raise NotImplementedError

    def batch(self, rows: Sequence[int]) -> dict[str, Tensor]:
        """A model's inputs, a line for each lane. Documents do not see or predict each other."""
        ids, flags = (torch.from_numpy(np.concatenate(part)) for part in zip(*map(self.row, rows), strict=True))
        ids, starts = ids.long(), flags & START != 0
        batch = {"input_ids": ids, "labels": ids.masked_fill(flags & TARGET == 0, IGNORED)}
        if starts[:, 1:].any():
            places = torch.arange(self.seq_len)
            edges = torch.cat([starts.flatten().nonzero().flatten(), torch.tensor([starts.numel()])]).int()
            batch |= {
                "position_ids": places - (places * starts).cummax(1).values,
                "cu_seq_lens_q": edges,
                "cu_seq_lens_k": edges,
            }
        return batch

    def inputs(self, rows: Sequence[int]) -> dict[str, Any]:
        """Return `batch` with its images. All ranks call this, each for its group's rows."""
        return self.batch(rows) if self.loader is None else self.loader.completed(rows, self.batch(rows))

    def targets(self, rows: Sequence[int]) -> int:
        return sum(int(np.count_nonzero(self.row(row)[1] & TARGET)) for row in rows)

    def real_tokens(self, rows: Sequence[int]) -> int:
        return sum(int(np.count_nonzero(self.row(row)[1])) for row in rows)

    def edges(self, row: int) -> np.ndarray:
        """Where each document starts, and then the row's end. Padding belongs to the document before it."""
        return np.append(np.flatnonzero(self.row(row)[1][0] & START), self.seq_len)

    def documents(self, rows: Sequence[int]) -> int:
        return sum(len(self.edges(row)) - 1 for row in rows)

    def cost(self, rows: Sequence[int]) -> int:
        """Of attention: the pairs of a query and a key that it sees."""
        lengths = (np.diff(self.edges(row)) for row in rows)
        return sum(int((n * (n + 1)).sum()) // 2 for n in lengths)


class Rows(RowSet):
    """The rows of one cache folder, or a `part` of them."""

    def __init__(self, folder: Path, part: slice = slice(None)) -> None:
        self.folder = folder
        self.summary: dict[str, Any] = json.loads((folder / "summary.json").read_text())
        self.places: dict[str, str] = self.summary.pop("places", {})
        shape = self.summary["counts"]["rows"], self.summary.get("lanes", 1) * self.summary["seq_len"]
        self.ids = np.asarray(np.memmap(folder / "ids", "<i4", "r", shape=shape))[part]
        self.flags = np.asarray(np.memmap(folder / "flags", np.uint8, "r", shape=shape))[part]
        self.count, self.seq_len = len(self.ids), self.summary["seq_len"]
        self.media, self._first = MediaRows(folder) if "media" in self.summary else None, part.start or 0

    @property
    def digest(self) -> str:
        return self.summary["digest"] + (f"-{self.summary['media']['digest']}" if self.media else "")

    def samples(self, index: int) -> Placed:
        """Those of a row's documents that have images or videos."""
        return [] if self.media is None else self.media.row(self._first + index)

    def row(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        return self.ids[index].reshape(-1, self.seq_len), self.flags[index].reshape(-1, self.seq_len)

    def order(self, seed: int, start: int, size: int) -> list[int]:
        """`size` rows, after `start` have been taken. Each epoch takes every row once, in a new order."""
        places = (divmod(place, self.count) for place in range(start, start + size))
        return [shuffled(index, self.count, seed, epoch) for epoch, index in places]

    def describe(self) -> str:
        return tally.describe(self.summary, self.places)


class Mix(RowSet):
    """One data set or several, with their rows numbered through. An epoch is as many rows as they hold together.

    With `batch`, each step of that many rows gets rows of about one cost.
    """

    def __init__(self, sets: Sequence[Rows], weights: Sequence[float] = (), batch: int | None = None) -> None:
        self.sets, self._batch = sets, batch
        self.starts = [0, *accumulate(rows.count for rows in sets)]
        self.count, self.seq_len = self.starts[-1], sets[0].seq_len
        self.weights = [Fraction(str(weight)) for weight in weights or [rows.count for rows in sets]]
        self._window: tuple[tuple[int, int], list[int]] | None = None

    @property
    def digest(self) -> str:
        return "+".join(rows.digest for rows in self.sets)

    @property
    def has_media(self) -> bool:
        return any(rows.media for rows in self.sets)

    @property
    def image_share(self) -> float:
        """Of all places in the rows, those that images and videos take."""
        places = sum(rows.summary["counts"]["rows"] * rows.ids.shape[1] for rows in self.sets)
        return sum(rows.summary["media"]["tokens"] for rows in self.sets if rows.media) / places

    def located(self, chosen: Sequence[int]) -> list[Located]:
        """Return the samples with images or videos, in the order of the batch's tokens."""
        found = []
        for number, index in enumerate(chosen):
            rows = self.sets[which := bisect_right(self.starts, index) - 1]
            first = number * rows.summary.get("lanes", 1)
            found += [
                Located(first + lane, at, x, rows.folder) for lane, at, x in rows.samples(index - self.starts[which])
            ]
        return sorted(found, key=lambda each: each[:2])

    @property
    def largest(self) -> int:
        return max(rows.summary["largest"] for rows in self.sets)

    def row(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        which = bisect_right(self.starts, index) - 1
        return self.sets[which].row(index - self.starts[which])

    def order(self, seed: int, start: int, size: int) -> list[int]:
        """`size` rows, after `start` have been taken."""
        if self._batch is None:
            return self._drawn(seed, start, size)
        return [self._by_cost(seed, place, self._batch) for place in range(start, start + size)]

    def _drawn(self, seed: int, start: int, size: int) -> list[int]:
        if len(self.sets) == 1:
            return self.sets[0].order(seed, start, size)
        places = islice(draws(self.weights, start), size)
        return [self.starts[which] + self.sets[which].order(seed + (which << 32), k, 1)[0] for which, k in places]

    def _by_cost(self, seed: int, place: int, batch: int) -> int:
        """Rows move only within a window of steps, and never into another epoch."""
        width = _SORTED_STEPS * batch
        start = max(place - place % width, place - place % self.count)
        if self._window is None or self._window[0] != (seed, start):
            end = min(place - place % width + width, place - place % self.count + self.count)
            rows = self._drawn(seed, start, end - start)
            self._window = (seed, start), by_cost(rows, [self.cost([row]) for row in rows], start, batch, seed)
        return self._window[1][place - start]
