"""The part of a token cache that says which files each row's samples have. It holds no pixels.

`media` has a line of JSON for each row, and `media.ends` where each line ends. `media.files` has, still compressed, the
files that exist nowhere else: those inside a table or a record, and those from URLs.
"""

import hashlib
import json
import time
from collections import Counter
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from seqpar.errors import SeqparError
from seqpar.train.data.media.references import Reference
from seqpar.train.data.media.samples import File, Sample, hash_of, stamp_of

# Each sample of a row, after its lane and the place of its first token.
Placed = list[tuple[int, int, Sample]]
_NAMES = "media", "media.ends", "media.files"


class MediaWriter:
    """It makes no file for data that has no media."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.counts, self.tokens = folder, Counter[str](), 0
        self._ends, self._kept = [0], dict[str, list[int]]()
        self._digest = hashlib.blake2b(digest_size=8)

    def keep(self, sample: Sample) -> None:
        """Move the bytes of its files to the disk."""
        for file in (file for file in files_of(sample) if "data" in file):
            data = file.pop("data")
            if file["hash"] not in self._kept:
                with (self.folder / "media.files").open("ab") as kept:
                    self._kept[file["hash"]] = [kept.tell(), kept.write(data)]
            file["at"] = self._kept[file["hash"]]

    def add_row(self, row: Placed) -> None:
        size = 0
        if row:
            with (self.folder / "media").open("ab") as lines:
                size = lines.write(json.dumps([(lane, at, vars(x)) for lane, at, x in row]).encode() + b"\n")
        self._ends.append(self._ends[-1] + size)
        for lane, at, sample in row:
            # What the model learns does not depend on where the files lie.
            self._digest.update(repr((len(self._ends), lane, at, [x["hash"] for x in files_of(sample)])).encode())
            self.counts.update(file["kind"] for files, _ in sample.units for file in files if not lane)
            self.tokens += sample.tokens

    def finish(self) -> dict[str, Any] | None:
        """Return what the cache's summary says of the media."""
        if not self._ends[-1]:
            return None
        np.array(self._ends, "<i8").tofile(self.folder / "media.ends")
        (self.folder / "media.files").touch()
        checksums = [hash_of(str(self.folder / name)) for name in _NAMES]
        return {
            "digest": self._digest.hexdigest(),
            "checksums": checksums,
            "counts": self.counts,
            "tokens": self.tokens,
        }


class MediaRows:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lines, self._ends = (
            np.memmap(folder / "media", np.uint8, "r"),
            np.memmap(folder / "media.ends", "<i8", "r"),
        )

    def row(self, index: int) -> Placed:
        line = self._lines[self._ends[index] : self._ends[index + 1]].tobytes()
        return [(lane, at, Sample(**sample)) for lane, at, sample in json.loads(line or b"[]")]

    def are_current(self, summary: dict[str, Any]) -> Generator[str, None, bool]:
        """Return whether all files are as they were, and say how far it is once a second. Refuses a missing one."""
        if [hash_of(str(self.folder / name)) for name in _NAMES] != summary["checksums"]:
            return False
        due = time.monotonic() + 1
        for number in range(len(self._ends) - 1):
            for _, _, sample in self.row(number):
                if not all(_is_current(sample.where, file) for file in files_of(sample)):
                    return False
            if time.monotonic() > due:
                yield f"checking the files of sequence {number:,}"
                due = time.monotonic() + 1
        return True


def files_of(sample: Sample) -> Iterator[File]:
    return (each for files, _ in sample.units for file in files for each in file.get("frames", [file]))


def reference_to(where: str, file: File, folder: Path) -> Reference:
    """Refuses a file that has changed since its tokens were counted."""
    if "frames" in file:
        return Reference(file["kind"], frames=tuple(reference_to(where, x, folder) for x in file["frames"]))
    data = None
    if "at" in file:
        data = np.fromfile(folder / "media.files", np.uint8, file["at"][1], offset=file["at"][0]).tobytes()
    if not _is_current(where, file) or (data is not None and xxhash.xxh3_64_hexdigest(data) != file["hash"]):
        raise SeqparError(f"{where} has {file.get('path', 'a file')}, which has changed during the run. Put it back.")
    return Reference(file["kind"], path=file.get("path"), data=data)


def _is_current(where: str, file: File) -> bool:
    try:
        return "path" not in file or stamp_of(file["path"]) == file["stamp"] or hash_of(file["path"]) == file["hash"]
    except OSError as error:
        raise SeqparError(
            f"{where} has the {file['kind']} {file['path']}, which cannot be read: {error.strerror}. Put it back, or "
            "remove the record."
        ) from None
