"""Finding a run's data, and reading it as a stream of passages. For the first rank alone."""

import glob
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from seqpar.errors import SeqparError
from seqpar.train.config import Data
from seqpar.train.data import records
from seqpar.train.data.fields import LEADING_FIELDS
from seqpar.train.data.formats import format_of, numbered, read_records, through_datasets, undecoded
from seqpar.train.data.passage import Passage
from seqpar.train.data.records import Interpreter
from seqpar.train.text import find_files, read_lines

_NOT_DATA = "readme", "license", "licence", "dataset_info", "."


@dataclass(frozen=True)
class Source:
    key: str  # the setting that names it
    paths: list[Path]
    split: str | None = None

    def passages(self, reader: Interpreter) -> Iterator[Passage]:
        if reader.data.dataset and self.split:
            yield from self._dataset(reader.data.dataset, reader)
        else:
            for path in self.paths:
                yield from _file(path, reader)

    def _dataset(self, name: str, reader: Interpreter) -> Iterator[Passage]:
        folder, subset = Path(name).expanduser(), reader.data.subset
        fault = f"{self.key}={name} cannot be read. Give a hub name or a folder, and a split that it has."
        with through_datasets(fault) as datasets, ExitStack() as stack:
            if (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file():
                saved = datasets.load_from_disk(str(folder))
                rows = self._pick(saved if isinstance(saved, datasets.DatasetDict) else {"train": saved})
                rows = rows.with_format(None)  # a format that was saved with it may hide columns
                rows = rows.to_iterable_dataset() if len(rows) else rows
            else:
                root = _without_brackets(folder.resolve(), stack) if folder.is_dir() else None
                builder = datasets.load_dataset_builder(str(root or name), subset)
                if root is not None and (paths := self._plain_files(builder, root, folder, reader)):
                    for path in paths:
                        yield from _file(path, reader)
                    return
                if builder.name == "text" and builder.config.sample_by == "line":
                    reader.tally.note("lines")
                rows = builder.as_streaming_dataset(self.split)
            reader.folder = folder if folder.is_dir() else None
            for record in numbered(undecoded(rows), f"{name}, {self.split} record"):
                yield from reader.passages(record)

    def _pick(self, splits: Any) -> Any:
        if self.split not in splits:
            raise ValueError(f"it has no split {self.split}, only {', '.join(map(str, splits))}")
        return splits[self.split]

    def _plain_files(self, builder: Any, root: Path, folder: Path, reader: Interpreter) -> list[Path]:
        """datasets says which files make up the split. Unless a card says how to read them, they read as data.files."""

        def local(names: Any) -> list[Path]:
            return [folder / os.path.relpath(name, root) for name in names]

        splits, card = builder.config.data_files, folder / "README.md"
        if card.is_file() and card.read_bytes().startswith(b"---"):
            defaults = type(builder.config)()
            options = "sample_by", "field", "sep", "names", "encoding", "columns", "filters"
            if any(getattr(builder.config, name, None) != getattr(defaults, name, None) for name in options):
                return []
        else:
            used = set(local(chain.from_iterable(splits.values())))
            for path in self.paths:
                hidden = any(part.lower().startswith(_NOT_DATA) for part in path.relative_to(folder).parts)
                if path not in used and not hidden:
                    reader.tally.note("files", str(path))
        paths = local(self._pick(splits))
        known = builder.name in ("text", "json", "csv", "parquet")
        return paths if known and all(path.is_file() and path.suffix != ".zip" for path in paths) else []


def _without_brackets(folder: Path, stack: ExitStack) -> Path:
    """datasets takes a folder's name for a pattern, so one such as `data [v2]` is shown to it as links."""
    if glob.escape(str(folder)) == str(folder):
        return folder
    links = Path(stack.enter_context(tempfile.TemporaryDirectory())).resolve() / "data"
    return shutil.copytree(folder, links, copy_function=os.symlink)


def find_sources(data: Data, key: str = "data") -> tuple[Source, Source | None]:
    """The training data of one data set and, if it is a separate one, the held-out set."""
    paths, eval_paths = find_files(data.files, f"{key}.files"), find_files(data.eval_files, "data.eval_files")
    folder = Path(data.dataset or "").expanduser()
    inside = sorted(filter(Path.is_file, folder.rglob("*"))) if data.dataset and folder.is_dir() else []
    for path in paths + eval_paths:
        format_of(path, data)
    held_out = {path.resolve() for path in eval_paths}
    if shared := [path for path in (paths if held_out else []) if path.resolve() in held_out]:
        raise SeqparError(
            f"{shared[0]} is in both {key}.files and data.eval_files. Keep held-out data out of training."
        )
    train = Source(f"{key}.dataset", inside, data.split) if data.dataset else Source(f"{key}.files", paths)
    if data.eval_split:
        return train, Source("data.eval_split", inside, data.eval_split)
    return train, Source("data.eval_files", eval_paths) if eval_paths else None


def all_sources(data: Data) -> tuple[list[tuple[Source, Data]], Source | None]:
    """Each data set with its settings, and the held-out set."""
    sets = data.sets()
    found = [find_sources(own, f"data.mix.{index}" if data.mix else "data") for index, own in enumerate(sets)]
    return [(train, own) for (train, _), own in zip(found, sets, strict=True)], found[0][1]


def _file(path: Path, reader: Interpreter) -> Iterator[Passage]:
    kind, reader.folder = format_of(path, reader.data), path.parent
    if kind != "text":
        for record in read_records(path, kind, reader.data, reader.names, reader.tally):
            yield from reader.passages(record)
        return
    if reader.pairs:
        raise SeqparError(f"{path} is plain text, but dpo needs records with chosen and rejected. Name such a file.")
    if reader.data.format is None and _begins_with_a_record(path, reader.data):
        raise SeqparError(
            f"{path}, line 1, looks like a JSON record, but the file's name says plain text. Set data.format to json "
            "or to text."
        )
    yield from records.plain_passages(str(path), read_lines(path, records.PASSAGE))


def _begins_with_a_record(path: Path, data: Data) -> bool:
    """Only ever a reason to ask: JSON that is trained on as text looks like a healthy run."""
    head = ""
    for line in read_lines(path, 1000):
        head += line.strip()
        if len(head) >= 1000 or head[:1] not in "[{":
            break
    names = (*LEADING_FIELDS, data.text_field, *data.fields.values())
    return head.lstrip("[").startswith('{"') and any(f"{json.dumps(name)}:" in head for name in names)
