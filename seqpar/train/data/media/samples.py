"""A chat's tokens with its images' places filled in, and what the cache keeps so that the pixels can be made again."""

import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Any

import fsspec
import numpy as np
import xxhash

from seqpar.errors import SeqparError
from seqpar.train.data.media.processing import Arrays, Processing, joined
from seqpar.train.data.media.references import Reference

File = dict[str, Any]
# A processor may change so many tokens beside an image, as when it adds a line end that joins the text's own.
_FRINGE = 2
_PATIENCE = 60


@dataclass
class Sample:
    """It is stored as JSON. A unit is the files that the processor has to see together, and their number of values."""

    where: str
    units: list[tuple[list[File], int]]
    by_token: dict[str, list[tuple[int, int]]]  # the model's other inputs for each token: values, and how often
    end: int  # no later token stands for pixels
    tokens: int  # that its images and videos take


def expanded(
    processing: Processing, where: str, references: Sequence[Reference], text: str, ids: np.ndarray, targets: np.ndarray
) -> tuple[np.ndarray, np.ndarray, Sample]:
    """`ids` and `targets` are those of `text`, which has a placeholder for each reference."""
    places = _places(processing, where, references, text)
    references = [_fetched(where, x) for x in references]
    media = processing.decoded(where, references)
    by_token, pixels = processing.run(where, media, text)
    whole = by_token.pop("input_ids").astype(np.int32)
    files = list(map(_described, references))
    units = [(files, _size(pixels))]
    if len(media) > 1:
        apart = [processing.run(where, [each])[1] for each in media]
        if all(_adds_up([each[name] for each in apart if name in each], x) for name, x in pixels.items()):
            units = [([file], _size(each)) for file, each in zip(files, apart, strict=True)]
        elif len({kind for kind, _ in media}) > 1 and _size(pixels) < sum(map(_size, apart)) and _has_one_input(apart):
            raise SeqparError(
                f"{where} has images and videos, and the model's processor takes only one kind. Part them."
            )
    runs = {name: [(value, len(list(run))) for value, run in groupby(x.tolist())] for name, x in by_token.items()}
    end = len(whole) - max(len(ids) - places[-1] - 1 - _FRINGE, 0)
    sample = Sample(where, units, runs, int(end), len(whole) - len(ids) + len(places))
    return whole, _carried_over(where, ids, targets, places, whole), sample


def _places(processing: Processing, where: str, references: Sequence[Reference], text: str) -> list[int]:
    """Return the numbers of the tokens that spell the placeholders."""
    inside = np.zeros(len(text) + 1, bool)
    for kind in dict.fromkeys(x.kind for x in references):
        if (token := processing.placeholder(kind)) is None:
            raise SeqparError(f"{where} has a {kind}, which {processing.model.name} does not take. Remove the record.")
        if text.count(token) != (count := sum(x.kind == kind for x in references)):
            raise SeqparError(
                f"{where} has {count} {kind}(s), but the chat template writes {token} {text.count(token)} time(s). Put "
                "them into the user's turns, or set model.chat_template."
            )
        for found in re.finditer(re.escape(token), text):
            inside[found.start() + 1 : found.end() + 1] = True
    offsets = processing.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    starts, ends = inside.cumsum()[np.array(offsets["offset_mapping"]).T]
    return np.flatnonzero(ends > starts).tolist()


def _carried_over(where: str, ids: np.ndarray, targets: np.ndarray, places: list[int], whole: np.ndarray) -> np.ndarray:
    """Find the text between the images again, in order, and give its tokens their marks."""
    found, haystack, cursor = np.zeros(len(whole), bool), _as_text(whole), 0
    for before, after in pairwise([-1, *places, len(ids)]):
        start, stop = before + 1 + _FRINGE * (before >= 0), after - _FRINGE * (after < len(ids))
        if len(learned := before + 1 + np.flatnonzero(targets[before + 1 : after])):
            start, stop = min(start, learned[0]), max(stop, learned[-1] + 1)
        if (at := haystack.find(_as_text(ids[start:stop]), cursor) if start < stop else -1) >= 0:
            cursor = at + stop - start
            found[at:cursor] = targets[start:stop]
        elif len(learned):
            raise SeqparError(
                f"{where} has an answer that the model's processor tokenises otherwise than its tokenizer does. Leave "
                "model.tokenizer out, or remove the record."
            )
    return found


def _as_text(ids: np.ndarray) -> str:
    """One character for each token, so that a search takes linear time."""
    return ids.astype("<u4").tobytes().decode("utf-32-le", "surrogatepass")


def _adds_up(parts: list[np.ndarray], whole: np.ndarray) -> bool:
    """Some processors put a sample's images along the second dim."""
    if not parts or any(x.ndim != whole.ndim for x in parts):
        return False
    if whole.ndim > 3 and len(whole) == 1 and all(len(x) == 1 for x in parts):
        parts, whole = [x[0] for x in parts], whole[0]
    return np.array_equal(joined(parts), whole)


def _has_one_input(apart: list[Arrays]) -> bool:
    """Return whether images and videos go to the model under the same names."""
    return len({frozenset(each) for each in apart}) == 1


def _size(pixels: Arrays) -> int:
    return sum(x.size for x in pixels.values() if x.dtype.kind == "f") or 1


def _fetched(where: str, reference: Reference) -> Reference:
    if reference.url is None:
        return replace(reference, frames=tuple(_fetched(where, frame) for frame in reference.frames))
    try:
        system, path = fsspec.url_to_fs(reference.url, skip_instance_cache=True)
        options = {"timeout": _PATIENCE} if reference.url.startswith("http") else {}
        return replace(reference, data=system.cat_file(path, **options))
    except Exception as error:  # each protocol has errors of its own
        raise SeqparError(
            f"{where} has the {reference.kind} {reference.url!r:.200}, which cannot be fetched: {error!r:.200}. Mend "
            "or remove the record."
        ) from None


def _described(reference: Reference) -> File:
    if reference.frames:
        return {"kind": reference.kind, "frames": list(map(_described, reference.frames))}
    if reference.path is None:
        return {"kind": reference.kind, "data": reference.data, "hash": xxhash.xxh3_64_hexdigest(reference.data or b"")}
    return {
        "kind": reference.kind,
        "path": reference.path,
        "stamp": stamp_of(reference.path),
        "hash": hash_of(reference.path),
    }


def stamp_of(path: str) -> list[int]:
    return [(stat := os.stat(path)).st_size, stat.st_mtime_ns]


def hash_of(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()  # type: ignore[arg-type]
