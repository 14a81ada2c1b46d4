"""Rows of tokens in a memory-mapped cache, and an order that depends on the seed alone."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from seqpar.memory.tiles import IGNORED
from seqpar.train.data.packing import REAL, START, TARGET

_REMARKS = {
    "cut texts": "{:,} text(s) run on into a later sequence, which does not see their start",
    "cut examples": "{:,} prompt(s) or chat(s) are longer than data.seq_len, and were split",
    "blank": "{:,} blank document(s) were skipped",
    "unanswered": "{:,} chat(s) with no assistant message were skipped",
    "control": "{:,} chat(s) that quote one of the tokenizer's special tokens were skipped",
    "dropped tokens": "{:,} token(s) were left out, in sequences with nothing to predict",
}


class Rows:
    """The rows of one cache folder, or a `part` of them."""

    def __init__(self, folder: Path, part: slice = slice(None)) -> None:
        self.folder, self.summary = folder, json.loads((folder / "summary.json").read_text())
        shape = self.summary["counts"]["rows"], self.summary["seq_len"]
        self.ids = np.asarray(np.memmap(folder / "ids", "<i4", "r", shape=shape))[part]
        self.flags = np.asarray(np.memmap(folder / "flags", np.uint8, "r", shape=shape))[part]
        self.count, self.seq_len = self.ids.shape

    def order(self, seed: int, start: int, size: int) -> list[int]:
        """`size` rows, after `start` have been taken. Each epoch takes every row once, in a new order."""
        places = (divmod(place, self.count) for place in range(start, start + size))
        return [shuffled(index, self.count, seed, epoch) for epoch, index in places]

    def batch(self, rows: Sequence[int]) -> dict[str, Tensor]:
        """A model's inputs. Documents do not see or predict each other, and padding has no labels."""
        ids, flags = torch.from_numpy(self.ids[list(rows)].astype(np.int64)), torch.from_numpy(self.flags[list(rows)])
        batch, starts = {"input_ids": ids, "labels": ids.masked_fill(flags & TARGET == 0, IGNORED)}, flags & START != 0
        if starts[:, 1:].any():
            places = torch.arange(self.seq_len)
            edges = torch.cat([starts.flatten().nonzero().flatten(), torch.tensor([starts.numel()])]).int()
            batch |= {
                "position_ids": places - (places * starts).cummax(1).values,
                "cu_seq_lens_q": edges,
                "cu_seq_lens_k": edges,
            }
        return batch

    def targets(self, rows: Sequence[int]) -> int:
        return sum(int(np.count_nonzero(self.flags[row] & TARGET)) for row in rows)

    def real_tokens(self, rows: Sequence[int]) -> int:
        return sum(int(np.count_nonzero(self.flags[row] & REAL)) for row in rows)

    def describe(self) -> str:
        counts = self.summary["counts"]
        head = "{documents:,} document(s), {tokens:,} tokens ({targets:,} targets) in {rows:,} sequence(s)"
        remarks = [text.format(counts[name]) for name, text in _REMARKS.items() if counts.get(name)]
        return "\n  ".join([f"{head.format(**counts)} of {self.seq_len:,}", *remarks])


def shuffled(index: int, count: int, seed: int, epoch: int) -> int:
    """A random permutation of range(count) at `index`, with no table. Checkpoints rely on these very values.

    A Feistel network permutes the next power of four, and is applied until the result is in range.
    """
    bits = max(((count - 1).bit_length() + 1) // 2, 2)
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for turn in range(6):
            noise = hashlib.blake2b(f"{seed} {epoch} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise) & mask)
        index = left << bits | right
        if index < count:
            return index
