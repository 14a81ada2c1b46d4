"""Tokenising a run's data once. The first rank does it, and all ranks map the result."""

import hashlib
import json
import shutil
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from seqpar.errors import SeqparError
from seqpar.train import files
from seqpar.train.config import Config, Data
from seqpar.train.data.packing import Packer
from seqpar.train.data.records import Passage, check_kind, read_dataset, read_file
from seqpar.train.data.rows import Rows
from seqpar.train.data.tokens import Encoder
from seqpar.train.ranks import from_first, together
from seqpar.train.text import find_files

_VERSION = 1


@dataclass(frozen=True)
class Source:
    key: str  # the setting that names it
    paths: list[Path]
    split: str | None = None

    def passages(self, data: Data) -> Iterator[Passage]:
        if data.dataset and self.split:
            yield from read_dataset(data.dataset, data.subset, self.split, data.text_field)
        else:
            for path in self.paths:
                yield from read_file(path, data.text_field)


def find_sources(data: Data) -> tuple[Source, Source | None]:
    """The training data and, if it is a separate one, the held-out set."""
    paths, eval_paths = find_files(data.files), find_files(data.eval_files, "data.eval_files")
    for path in paths + eval_paths:
        check_kind(path)
    if shared := sorted(set(paths) & set(eval_paths)):
        raise SeqparError(f"{shared[0]} is in both data.files and data.eval_files. Keep held-out data out of training.")
    folder = Path(data.dataset or "").expanduser()
    inside = sorted(filter(Path.is_file, folder.rglob("*"))) if data.dataset and folder.is_dir() else []
    train = Source("data.dataset", inside, data.split) if data.dataset else Source("data.files", paths)
    if data.eval_split:
        return train, Source("data.eval_split", inside, data.eval_split)
    return train, Source("data.eval_files", eval_paths) if eval_paths else None


def load_rows(config: Config, tokenizer: Any, say: Callable[[str], None]) -> tuple[Rows, Rows | None]:
    """The rows to train on and those held out. All ranks call this."""
    train, separate = from_first("finding the data", lambda: find_sources(config.data))
    rows = _rows_of(train, config, tokenizer, say)
    if separate is not None:
        return rows, _rows_of(separate, config, tokenizer, say)
    if not config.data.eval_fraction:
        return rows, None
    edge = rows.count - max(round(rows.count * config.data.eval_fraction), 1)
    if edge < 1:
        raise SeqparError(
            f"data.eval_fraction={config.data.eval_fraction} leaves none of the {rows.count} sequence(s) to train on. "
            "Lower it, or add data."
        )
    say(f"The last {rows.count - edge:,} sequence(s) are held out")
    return Rows(rows.folder, slice(edge)), Rows(rows.folder, slice(edge, None))


def _rows_of(source: Source, config: Config, tokenizer: Any, say: Callable[[str], None]) -> Rows:
    root = Path(config.data.cache).expanduser() if config.data.cache else config.folder / "tokens"
    folder = root / from_first("finding the data", lambda: _name(source, config.data, tokenizer))
    # The ranks meet every second, so that hours of tokenising do not look like a dead peer.
    with closing(build(source, config.data, tokenizer, folder)) as work:
        said = time.monotonic()
        while (tokens := from_first("reading the data", lambda: next(work, None))) is not None:
            if time.monotonic() > said + 10:
                say(f"Tokenising {source.key}: {tokens:,} tokens so far")
                said = time.monotonic()
    rows = together("opening the tokenised data", lambda: _open(folder))
    say(f"{source.key}: {rows.describe()}")
    return rows


def _open(folder: Path) -> Rows:
    try:
        return Rows(folder)
    except (OSError, ValueError, KeyError) as error:
        raise SeqparError(
            f"The tokenised data in {folder} cannot be opened: {error}. All machines must see that folder. If they "
            "do, delete it, and it is made again."
        ) from None


def _name(source: Source, data: Data, tokenizer: Any) -> str:
    stamps = [(str(path), (stat := path.stat()).st_size, stat.st_mtime_ns) for path in source.paths]
    vocabulary = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    dataset = source.split and (data.dataset, data.subset, source.split)
    facts = _VERSION, stamps, dataset, data.text_field, data.seq_len, tokenizer.eos_token_id, tokenizer.chat_template
    return hashlib.blake2b(repr((facts, vocabulary)).encode(), digest_size=12).hexdigest()


def build(source: Source, data: Data, tokenizer: Any, folder: Path) -> Generator[int, None, None]:
    """Make `folder` unless it exists, and give the count of tokens about once a second."""
    if folder.exists():
        return
    with files.writing(folder.parent):
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.with_suffix(".lock"))
        while not lock.is_locked:  # runs may share data.cache
            try:
                lock.acquire(timeout=1)
            except Timeout:
                yield 0
        try:
            if not folder.exists():
                yield from _write(source, data, tokenizer, files.start_folder(folder))
                files.commit(folder)
        finally:
            shutil.rmtree(files.partial_of(folder), ignore_errors=True)
            lock.release()


def _write(source: Source, data: Data, tokenizer: Any, folder: Path) -> Iterator[int]:
    counts: Counter[str] = Counter()
    with (folder / "ids").open("wb") as ids, (folder / "flags").open("wb") as flags:
        packer, due = Packer(data.seq_len, ids, flags, counts), time.monotonic() + 1
        for piece in Encoder(tokenizer, counts).encode(source.passages(data)):
            if piece is not None:
                packer.add(piece)
            if time.monotonic() > due:
                yield counts["tokens"]
                due = time.monotonic() + 1
        packer.end_row()
    if not counts["rows"]:
        raise SeqparError(
            f"{source.key} holds no token to predict: {counts['blank']} document(s) are blank, {counts['unanswered']} "
            f"chat(s) have no assistant message and {counts['control']} quote a special token. Add some data."
        )
    summary = {"seq_len": data.seq_len, "digest": packer.digest.hexdigest(), "largest": packer.largest}
    (folder / "summary.json").write_text(json.dumps(summary | {"counts": counts}))
