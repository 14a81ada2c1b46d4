"""Laying documents into rows of one length, straight into the cache's files."""

import hashlib
from collections import Counter
from typing import BinaryIO

import numpy as np

from seqpar.train.data.tokens import Piece

# Each token has a byte of these.
REAL, START, TARGET = 1, 2, 4


class Packer:
    """Plain text runs on from row to row. A prompt or a chat that does not fit begins a new row instead."""

    def __init__(self, seq_len: int, ids_file: BinaryIO, flags_file: BinaryIO, counts: Counter[str]) -> None:
        self.ids, self.flags = np.zeros(seq_len, "<i4"), np.zeros(seq_len, np.uint8)
        self.files, self.counts = (ids_file, flags_file), counts
        self.used, self.largest, self.digest = 0, 0, hashlib.blake2b(digest_size=16)
        self._cut = False

    def add(self, piece: Piece) -> None:
        seq_len = len(self.ids)
        if piece.first:
            self.counts["documents"] += 1
            self._cut = False
        if piece.example and self.used + len(piece.ids) > seq_len:
            self.end_row()
        done = 0
        while done < len(piece.ids):
            size = min(seq_len - self.used, len(piece.ids) - done)
            opens = piece.first and done == 0
            if self.used == 0 and not opens and not self._cut:
                self._cut = True
                self.counts["cut examples" if piece.example else "cut texts"] += 1
            place = slice(self.used, self.used + size)
            self.ids[place] = piece.ids[done : done + size]
            self.flags[place] = REAL + TARGET * piece.targets[done : done + size]
            if opens or self.used == 0:  # nothing before it predicts it
                self.flags[self.used] = REAL | START
            self.used, done = self.used + size, done + size
            if self.used == seq_len:
                self.end_row()

    def end_row(self) -> None:
        self.ids[self.used :], self.flags[self.used :] = 0, 0
        if targets := np.count_nonzero(self.flags & TARGET):
            for file, values in zip(self.files, (self.ids, self.flags), strict=True):
                file.write(values.tobytes())
                self.digest.update(values.tobytes())
            self.counts.update(rows=1, tokens=self.used, targets=int(targets))
            self.largest = max(self.largest, int(self.ids.max()))
        else:
            self.counts["dropped tokens"] += self.used
        self.used = 0
