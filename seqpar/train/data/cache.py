"""Tokenising a run's data once. The first rank does it, and all ranks map the result."""

import hashlib
import json
import shutil
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from seqpar.errors import SeqparError
from seqpar.train import files
from seqpar.train.config import Config, Data
from seqpar.train.data.media.processing import Processing
from seqpar.train.data.media.store import MediaWriter
from seqpar.train.data.packing import BestFitPacker, Packer, new_digest
from seqpar.train.data.records import Interpreter
from seqpar.train.data.rows import Mix, Rows
from seqpar.train.data.sources import Source, all_sources, find_sources
from seqpar.train.data.tally import Tally, remarks
from seqpar.train.data.tokens import Encoder, special_tokens_unclear
from seqpar.train.data.workers import encoded
from seqpar.train.ranks import from_first, together

__all__ = ["VERSION", "Source", "Tokeniser", "build", "find_sources", "released_digests"]

VERSION = 3  # the files are laid out alike in all versions, and records are read differently
# By the version, the settings that a folder's name rests on.
_SETTINGS = {1: [], 2: "format delimiter fields as_chat template_options special_tokens too_long packing".split()}
_SETTINGS[3] = [*_SETTINGS[2], "quotes", "ignore_fields", "chats_as_text", "empty_prompts"]
_MEDIA_SETTINGS = "media_root", "fetch_urls", "image_options", "video_options"
_PROGRESS_SECONDS = 5


@dataclass
class Tokeniser:
    """All ranks make the same calls. Only the first looks at the files, or holds their list."""

    config: Config
    tokenizer: Any
    say: Callable[[str], None]
    #: For a run that an earlier release began: of the tokens that it has trained on. It goes on with those, if it can.
    digests: Sequence[str] = ()
    began_with_first_release: bool = False

    @cached_property
    def processing(self) -> Processing:
        return Processing(self.config.model, self.config.data, self.tokenizer)

    def load(self) -> tuple[Mix, Mix | None]:
        """The rows to train on and those held out."""
        data = self.config.data
        if self.digests:  # the release answered these questions itself
            answers: dict[str, str] = {"special_tokens": data.special_tokens or "text"}
            answers |= {"empty_prompts": "learn"} if data.empty_prompts == "refuse" else {}
            data = data.model_copy(update=answers)
        found: list[tuple[Source, Data]] = []

        def find() -> list[tuple[str, Path]]:
            sets, separate = all_sources(data)
            found.extend([*sets, *([(separate, data)] if separate else [])])
            return [(source.key, self._folder(source, own, source is separate)) for source, own in found]

        folders = from_first("finding the data", find)
        sets = [self._rows(key, folder, found[index : index + 1]) for index, (key, folder) in enumerate(folders)]
        is_other = sets[0].summary["digest"] not in self.digests and "lost tokens" in sets[0].summary["counts"]
        if self.digests and self.began_with_first_release and is_other:
            self.say("seqpar 0.1 began this run, and split what is too long, so the data is read that way again")
            config = self.config.model_copy(update={"data": data.model_copy(update={"too_long": "split"})})
            return Tokeniser(config, self.tokenizer, self.say, self.digests).load()
        held_out = [sets.pop()] if data.eval_files or data.eval_split else []
        if data.eval_fraction:
            edges = [self._edge(rows) for rows in sets]
            held_out = [Rows(rows.folder, slice(edge, None)) for rows, edge in zip(sets, edges, strict=True)]
            sets = [Rows(rows.folder, slice(edge)) for rows, edge in zip(sets, edges, strict=True)]
            self.say(f"The last {' + '.join(f'{rows.count:,}' for rows in held_out)} sequence(s) are held out")
        weights = [entry.weight for entry in data.mix if entry.weight is not None]
        mix = Mix(sets, weights, self.config.train.batch_size if data.order == "by_cost" else None)
        for index, rows in enumerate(sets if data.mix else ()):
            share = float(mix.weights[index] / sum(mix.weights))
            self.say(
                f"data.mix.{index} gives {share:.1%} of the sequences, and is read "
                f"{share * mix.count / rows.count:.2f} time(s) in an epoch of {mix.count:,}"
            )
        return mix, Mix(held_out) if held_out else None

    def _edge(self, rows: Rows) -> int:
        fraction = self.config.data.eval_fraction
        edge = rows.count - max(round(rows.count * fraction), 1)
        if edge < 1:
            raise SeqparError(
                f"data.eval_fraction={fraction} leaves none of the {rows.count} sequence(s) to train on. Lower it, or "
                "add data."
            )
        return edge

    def _folder(self, source: Source, data: Data, is_held_out: bool) -> Path:
        pairs, root = self.config.dpo is not None, _root(self.config)
        as_released = Data.model_construct(special_tokens="text", empty_prompts="learn")
        for version in (2, 1) if self.digests else ():
            later = set(_SETTINGS[VERSION]) - set(_SETTINGS[version])
            if (pairs and version == 1) or any(getattr(data, x) != getattr(as_released, x) for x in later):
                continue
            folder = root / folder_name(source, data, self.tokenizer, pairs=pairs, version=version)
            if (digest := _stated_digest(folder)) and (is_held_out or digest in self.digests):
                self.say(
                    f"{source.key}: going on with the tokens that an earlier release made, and with its targets. A new "
                    "run would leave out what is marked as not to be learned"
                )
                return folder
        return root / folder_name(source, data, self.tokenizer, pairs=pairs)

    def _rows(self, key: str, folder: Path, mine: list[tuple[Source, Data]]) -> Rows:
        def building() -> Generator[str, None, None]:
            ((source, data),) = mine
            if folder.exists() and (fault := (yield from self._fault(folder))):
                self.say(f"The tokenised data in {folder} {fault}, so it is made again")
                with files.writing(folder.parent):
                    files.discard(folder)
            pairs = self.config.dpo is not None
            yield from build(source, data, self.tokenizer, folder, pairs=pairs, processing=self.processing)

        # The ranks meet every second, so that hours of tokenising do not look like a dead peer.
        with closing(building()) as work:
            said = time.monotonic()
            while (progress := from_first("reading the data", lambda: next(work, None))) is not None:
                if time.monotonic() > said + _PROGRESS_SECONDS:
                    self.say(f"Tokenising {key}: {progress}")
                    said = time.monotonic()
        rows = together("opening the tokenised data", lambda: _open(folder))
        self.say(f"{key}: {rows.describe()}")
        return rows

    def _fault(self, folder: Path) -> Generator[str, None, str | None]:
        if not (yield from _is_whole(folder)):
            return "is damaged"
        if (rows := Rows(folder)).media is None:
            return None
        try:
            if rows.summary["media"]["processor"] != self.processing.checksum:
                return "was made by another processor"
        except SeqparError as error:
            raise SeqparError(f"The data has images, but {error}") from None
        return None if (yield from rows.media.are_current(rows.summary["media"])) else "has files that have changed"


def _root(config: Config) -> Path:
    return Path(config.data.cache).expanduser() if config.data.cache else config.folder / "tokens"


def released_digests(config: Config) -> list[str]:
    """Of the caches that seqpar 0.1 has left."""
    summaries = [_open(path.parent).summary for path in sorted(_root(config).glob("*/summary.json"))]
    return [summary["digest"] for summary in summaries if "version" not in summary]


def _stated_digest(folder: Path) -> str | None:
    try:
        return json.loads((folder / "summary.json").read_bytes())["digest"]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _is_whole(folder: Path) -> Generator[str, None, bool]:
    """Return whether the rows have the digest that they were written with, and say how far it is once a second."""
    try:
        rows = Rows(folder)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return False
    digest, due = new_digest(), time.monotonic() + 1
    for number, (ids, flags) in enumerate(zip(rows.ids, rows.flags, strict=True)):
        digest.update(ids.data)
        digest.update(flags.data)
        if time.monotonic() > due:
            yield f"checking the {rows.count:,} sequence(s) that were made before, at {number:,}"
            due = time.monotonic() + 1
    return digest.hexdigest() == rows.summary.get("digest")


def _open(folder: Path) -> Rows:
    try:
        return Rows(folder)
    except (OSError, ValueError, KeyError) as error:
        raise SeqparError(
            f"The tokenised data in {folder} cannot be opened: {error}. All machines must see that folder. If they "
            "do, delete it, and it is made again."
        ) from None


def folder_name(source: Source, data: Data, tokenizer: Any, *, pairs: bool = False, version: int = VERSION) -> str:
    """A digest of everything that the rows depend on."""
    stamps = [(str(path), (stat := path.stat()).st_size, stat.st_mtime_ns) for path in source.paths]
    vocabulary = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    dataset = source.split and (data.dataset, data.subset, source.split)
    facts: tuple[Any, ...] = version, stamps, dataset, data.text_field, data.seq_len
    facts += tokenizer.eos_token_id, tokenizer.chat_template
    if version > 1:
        facts += pairs, tokenizer.special_tokens_map, *(getattr(data, name) for name in _SETTINGS[version])
    if any(given := [getattr(data, name) for name in _MEDIA_SETTINGS]):
        facts += (given,)
    return hashlib.blake2b(repr((facts, vocabulary)).encode(), digest_size=12).hexdigest()


def build(
    source: Source,
    data: Data,
    tokenizer: Any,
    folder: Path,
    *,
    pairs: bool = False,
    processing: Processing | None = None,
) -> Generator[str, None, None]:
    """Make `folder` unless it exists, and say how far it is about once a second."""
    if folder.exists():
        return
    with files.writing(folder.parent):
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.with_suffix(".lock"))
        while not lock.is_locked:  # runs may share data.cache
            try:
                lock.acquire(timeout=1)
            except Timeout:
                yield "waiting for another job that is at it"
        try:
            if not folder.exists():
                yield from _write(source, data, tokenizer, files.start_folder(folder), pairs, processing)
                files.commit(folder)
        finally:
            shutil.rmtree(files.partial_of(folder), ignore_errors=True)
            lock.release()


def _write(
    source: Source, data: Data, tokenizer: Any, folder: Path, pairs: bool, processing: Processing | None
) -> Iterator[str]:
    media = MediaWriter(folder)
    tally, lanes, began = Tally(), 2 if pairs else 1, time.monotonic()
    passages = source.passages(Interpreter(data, tally, bool(tokenizer.chat_template), pairs))
    with (folder / "ids").open("wb") as ids, (folder / "flags").open("wb") as flags:
        packer = (BestFitPacker if data.packing == "best_fit" else Packer)(data, lanes, ids, flags, tally, media)
        due, tokens, where = began + 1, 0, ""
        for pieces, noted in encoded(passages, Encoder(tokenizer, data, processing), data.workers):
            tally.merge(noted)
            for piece in pieces:
                packer.add(piece)
                tokens, where = tokens + len(piece), piece.where.rstrip(",")
            if (now := time.monotonic()) > due:
                yield f"{tokens:,} tokens so far, {tokens / (now - began):,.0f} a second, at {where}"
                due = time.monotonic() + 1
        packer.finish()
    naming = tally.counts["spelled"] + tally.counts["control"]
    if data.special_tokens is None and naming > max((tally.counts["documents"] + tally.counts["control"]) // 2, 1):
        first = tally.places.get("spelled") or tally.places["control"]
        raise special_tokens_unclear(f"Most documents of {source.key} name a special token (first: {first})")
    if not tally.counts["rows"]:
        reasons = "".join(f"\n  {line}" for line in remarks(tally.counts, tally.places))
        raise SeqparError(
            f"{source.key} holds no token to predict. Add some data{' that is kept:' if reasons else '.'}{reasons}"
        )
    summary: dict[str, Any] = {"version": VERSION, "seq_len": data.seq_len, "lanes": lanes, "packing": data.packing}
    summary |= {"digest": packer.digest.hexdigest(), "largest": packer.largest, "lengths": tally.spread()}
    if processing is not None and (found := media.finish()):
        summary["media"] = found | {"processor": processing.checksum}
    (folder / "summary.json").write_text(json.dumps(summary | {"counts": tally.counts, "places": tally.places}))
