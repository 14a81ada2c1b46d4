"""Laying documents into rows of one length, straight into the cache's files."""

import hashlib
from bisect import bisect_left, insort
from dataclasses import replace
from typing import BinaryIO

import numpy as np

from seqpar.errors import SeqparError
from seqpar.train.config import Data
from seqpar.train.data.media.store import MediaWriter, Placed
from seqpar.train.data.tally import Tally
from seqpar.train.data.tokens import REAL, START, TARGET, Encoded

# Best fit chooses among this many rows' worth of documents at a time, so that its memory does not grow with the data.
# The rows depend on these numbers, and checkpoints on the rows.
_WINDOW_ROWS, _WINDOW_TOKENS = 256, (2**18, 2**26)


def new_digest() -> hashlib.blake2b:
    """Return the hash that is fed each row's ids and then its flags."""
    return hashlib.blake2b(digest_size=16)


class Packer:
    """In the data's order. Plain text runs on from row to row, and an example that does not fit begins a new row."""

    def __init__(
        self, data: Data, lanes: int, ids_file: BinaryIO, flags_file: BinaryIO, tally: Tally, media: MediaWriter
    ) -> None:
        self.seq_len, self.too_long, self.files, self.tally = data.seq_len, data.too_long, (ids_file, flags_file), tally
        self.ids, self.flags = np.zeros((lanes, self.seq_len), "<i4"), np.zeros((lanes, self.seq_len), np.uint8)
        self.used, self.largest, self.digest = 0, 0, new_digest()
        self._length, self._cut, self._spelled = 0, False, False  # of the present document
        self.media, self._placed = media, Placed()

    def add(self, piece: Encoded) -> None:
        if piece.first:
            self._length, self._cut, self._spelled = 0, False, False
        if piece.spelled and not self._spelled:
            self._spelled = True
            self.tally.note("spelled", piece.where)
        self._length += len(piece)
        if piece.last:
            self.tally.lengths[self._length] += 1
        fitted = self._fitted(piece) if piece.example and len(piece) > self.seq_len else piece
        if fitted is not None:
            self.tally.counts["documents"] += piece.first
            for sample in fitted.media:
                self.media.keep(sample)
            self._place(fitted)

    def finish(self) -> None:
        self._end_row()

    def _fitted(self, piece: Encoded) -> Encoded | None:
        """In a later row, an answer would be learned without its prompt."""
        if self.too_long == "split" and not piece.media:
            return piece
        if self.too_long == "refuse":
            raise SeqparError(
                f"{piece.where} has {len(piece):,} tokens, more than data.seq_len={self.seq_len}. Raise that, or set "
                "data.too_long to truncate or skip."
            )
        kept = _part(piece, 0, self.seq_len)
        has_targets = bool((kept.flags[:, 1:] & TARGET).any(1).all())
        stays = self.too_long != "skip" and has_targets and all(x.end <= self.seq_len for x in piece.media)
        lost = "too long" if self.too_long == "skip" else "cut media" if has_targets else "no room"
        self.tally.note("truncated" if stays else lost, piece.where)
        self.tally.note("lost tokens", count=int(np.count_nonzero(piece.flags[:, self.seq_len * stays :])))
        return kept if stays else None

    def _place(self, piece: Encoded) -> None:
        if piece.example and self.used + len(piece) > self.seq_len:
            self._end_row()
        done = 0
        while done < len(piece):
            size, opens = min(self.seq_len - self.used, len(piece) - done), piece.first and done == 0
            if self.used == 0 and not opens:
                self._note_cut(piece)
            self._lay(_part(piece, done, done + size), opens)
            done += size

    def _note_cut(self, piece: Encoded) -> None:
        if not self._cut:
            self._cut = True
            self.tally.note("cut examples" if piece.example else "cut texts", piece.where)

    def _lay(self, piece: Encoded, opens: bool) -> None:
        place = slice(self.used, self.used + len(piece))
        self.ids[:, place], self.flags[:, place] = piece.ids, piece.flags
        if opens or self.used == 0:  # nothing before it predicts it
            self.flags[:, self.used] = REAL | START
        self._placed += [(lane, self.used, sample) for lane, sample in enumerate(piece.media)]
        self.used += len(piece)
        if self.used == self.seq_len:
            self._end_row()

    def _end_row(self) -> None:
        self.ids[:, self.used :], self.flags[:, self.used :] = 0, 0
        tokens = int(np.count_nonzero(self.flags))
        if targets := int(np.count_nonzero(self.flags & TARGET)):
            for file, values in zip(self.files, (self.ids, self.flags), strict=True):
                file.write(values.tobytes())
                self.digest.update(values.tobytes())
            self.media.add_row(self._placed)
            self.tally.counts.update(rows=1, tokens=tokens, targets=targets)
            self.largest = max(self.largest, int(self.ids.max()))
        elif tokens:
            self.tally.note("dropped tokens", count=tokens)
        self.used, self._placed = 0, []


class BestFitPacker(Packer):
    """Longest first, each document goes to the fullest row that has room. Only one beyond a row's length is cut."""

    def __init__(
        self, data: Data, lanes: int, ids_file: BinaryIO, flags_file: BinaryIO, tally: Tally, media: MediaWriter
    ) -> None:
        super().__init__(data, lanes, ids_file, flags_file, tally, media)
        least, most = _WINDOW_TOKENS
        self.window = max(min(max(_WINDOW_ROWS * self.seq_len, least), most), 8 * self.seq_len)
        self._open: Encoded | None = None  # what is left of a document whose end is still to come
        self._waiting: list[Encoded] = []
        self._held = 0

    def _place(self, piece: Encoded) -> None:
        if self._open is not None:
            ids, flags = (
                np.concatenate([getattr(x, name) for x in (self._open, piece)], 1) for name in ("ids", "flags")
            )
            piece = replace(piece, ids=ids, flags=flags)
        while len(piece) > self.seq_len:
            self._note_cut(piece)
            self._wait(_part(piece, 0, self.seq_len))
            piece = _part(piece, self.seq_len, len(piece))
        self._open = None if piece.last else piece
        if piece.last and len(piece):
            self._wait(piece)

    def finish(self) -> None:
        self._write(final=True)

    def _wait(self, piece: Encoded) -> None:
        self._waiting.append(replace(piece, where="", ids=piece.ids.copy(), flags=piece.flags.copy()))
        self._held += max(len(piece), 64)  # a tiny document takes more memory than its tokens
        if self._held >= self.window:
            self._write(final=False)

    def _write(self, *, final: bool) -> None:
        pieces = self._waiting
        rows = best_fit([len(piece) for piece in pieces], self.seq_len)
        # The emptiest rows stay behind, for later documents to fill.
        kept: list[int] = []
        self._held = 0
        room = {row[0]: self.seq_len - sum(len(pieces[index]) for index in row) for row in rows}
        for row in [] if final else sorted(rows, key=lambda row: -room[row[0]]):
            size = sum(max(len(pieces[index]), 64) for index in row)
            if room[row[0]] * 200 > self.seq_len and self._held + size <= self.window // 2:
                kept += row
                self._held += size
                del room[row[0]]
        # In the order of their longest documents, so that the last rows, which may be held out, are like the rest.
        for row in sorted(row for row in rows if row[0] in room):
            for index in row:
                self._lay(pieces[index], opens=True)
            self._end_row()
        self._waiting = [pieces[index] for index in sorted(kept)]


def best_fit(lengths: list[int], size: int) -> list[list[int]]:
    """Rows of indices into `lengths`, by best fit decreasing."""
    rows: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # sorted: each row's room, and the row
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        place = bisect_left(rooms, (lengths[index], 0))
        room, row = rooms.pop(place) if place < len(rooms) else (size, len(rows))
        if row == len(rows):
            rows.append([])
        rows[row].append(index)
        if room > lengths[index]:
            insort(rooms, (room - lengths[index], row))
    return rows


def _part(piece: Encoded, start: int, end: int) -> Encoded:
    return replace(piece, ids=piece.ids[:, start:end], flags=piece.flags[:, start:end])
