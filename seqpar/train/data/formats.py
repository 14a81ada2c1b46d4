"""A file's records, one at a time and in constant memory, each with its place.

datasets reads Parquet and Arrow. It does not read JSON here, because it goes through Arrow's types: "2024-01-01" would
become a date, 1 would become 1.0 beside 1.5, and a broken line would lose its number.
"""

import glob
import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from seqpar.errors import SeqparError
from seqpar.train.config import Data
from seqpar.train.data.delimited import delimited_rows
from seqpar.train.data.tally import Tally
from seqpar.train.text import read_lines

_FORMATS = {".jsonl": "json", ".ndjson": "json"} | {f".{name}": name for name in "json csv tsv parquet arrow".split()}
_UNREAD = ".zip .tar .tgz .7z .rar .pdf .docx .xlsx .xls .pkl .pt .npy .npz".split()
_POINTERS = {b"version https://git-lfs": "git lfs pull", b"/annex/objects/": "git annex get"}
_SPACE = re.compile(r"\s*")


@dataclass
class Record:
    where: str  # ends in a comma, and begins a sentence
    value: Any
    from_table: bool = False  # which writes a null for whatever a record lacks
    all_text: bool = False  # its file has no other way to hold a list than as text


class WrittenNumber(float):
    """A number of a JSON file. As an answer, 1.50 must not become 1.5."""

    def __init__(self, text: str) -> None:
        self.text = text


def format_of(path: Path, data: Data) -> str:
    """As in datasets, any suffix may tell: a.jsonl.gz and a.jsonl.1 are JSON. Refuses what holds no data to read."""
    try:
        with path.open("rb") as file:
            head = file.read(32)
    except OSError as error:
        raise SeqparError(f"{path} cannot be read: {error.strerror}.") from None
    for start, command in _POINTERS.items():
        if head.removeprefix(b"\xef\xbb\xbf").startswith(start):
            raise SeqparError(
                f"{path} is a Git LFS or git-annex pointer, not the data that it stands for. Run `{command}` there."
            )
    suffixes = [suffix.lower() for suffix in reversed(path.suffixes)]
    if ".tar" in suffixes or path.suffix.lower() in _UNREAD:
        raise SeqparError(
            f"{path} is not text, JSON Lines, CSV, Parquet or Arrow. Unpack it, or convert it to one of them."
        )
    return data.format or next((_FORMATS[suffix] for suffix in suffixes if suffix in _FORMATS), "text")


def read_records(path: Path, kind: str, data: Data, known: Collection[str], tally: Tally) -> Iterator[Record]:
    if kind not in ("csv", "tsv"):
        return _json(path) if kind == "json" else _table(path, kind)
    rows = delimited_rows(path, "\t" if kind == "tsv" else ",", data, known, tally)
    return (Record(f"{path}, line {line},", cells, from_table=True, all_text=True) for line, cells in rows)


def numbered(rows: Iterable[Any], where: str) -> Iterator[Record]:
    return (Record(f"{where} {number},", row, from_table=True) for number, row in enumerate(rows, 1))


def undecoded(rows: Any) -> Any:
    """Return a stream of datasets' rows in which an image is its file's path or bytes."""
    return rows.decode(False) if rows.features and hasattr(rows, "decode") else rows


@contextmanager
def through_datasets(fault: str) -> Iterator[Any]:
    """The library, with whatever it raises turned into a refusal that begins with `fault`."""
    import datasets

    level = datasets.logging.get_verbosity()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)  # it logs each error before it raises it
    try:
        yield datasets
    except SeqparError:
        raise
    except Exception as error:  # it passes on whatever its readers and its network client raise
        raise SeqparError(f"{fault} datasets said: {' '.join(str(error).split())[:400] or repr(error)}") from None
    finally:
        datasets.logging.set_verbosity(level)


def _json(path: Path) -> Iterator[Record]:
    lines = ((number, line) for number, line in enumerate(read_lines(path), 1) if line.strip())
    first = next(lines, None)
    if first is None:
        return
    if first[1].lstrip().startswith("[") or first[1].rstrip().endswith(("{", "[", ",")):  # values span lines
        values = _parsed(path, 1, "".join(read_lines(path)))
        listed = chain.from_iterable(value if isinstance(value, list) else [value] for value in values)
        yield from (Record(f"{path}, record {number},", value) for number, value in enumerate(listed, 1))
        return
    for number, line in chain([first], lines):
        yield from (Record(f"{path}, line {number},", value) for value in _parsed(path, number, line.rstrip()))


def _parsed(path: Path, number: int, text: str) -> list[Any]:
    """Return the values that follow each other in `text`, which begins on the line `number`."""

    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = dict(pairs)
        if len(fields) < len(pairs) and (twice := [name for name, value in pairs if fields[name] != value]):
            raise SeqparError(f"{path}, from line {number}, gives the field {twice[0]!r:.60} twice. Keep one.")
        return fields

    decoder = json.JSONDecoder(strict=False, object_pairs_hook=once_each, parse_float=WrittenNumber)
    values, end = [], 0
    try:
        while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
            value, end = decoder.raw_decode(text, start)
            values.append(value)
        return values
    except json.JSONDecodeError as error:
        fault = f"line {number + error.lineno - 1}, is not valid JSON: {error.msg}, column {error.colno}"
    except (ValueError, RecursionError):
        fault = f"line {number}, is nested too deeply, or holds too long a number"
    raise SeqparError(
        f"{path}, {fault}. Mend or remove it; JSON Lines has one whole object on each line. If the file is plain "
        "text, set data.format=text."
    )


def _table(path: Path, kind: str) -> Iterator[Record]:
    with through_datasets(f"{path} cannot be read as {kind.title()}. Copy or export it again.") as datasets:
        if kind == "parquet":
            rows = datasets.IterableDataset.from_parquet(glob.escape(str(path)), batch_size=64)
        else:
            rows = datasets.IterableDataset.from_file(str(path))
        yield from numbered(undecoded(rows), f"{path}, row")
