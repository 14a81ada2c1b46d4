"""Reading files and datasets as a stream of passages, in constant memory."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from seqpar.errors import SeqparError
from seqpar.train.text import kind_of, read_lines

# A tokenizer needs hundreds of bytes for each character that it is given at once.
PASSAGE = 2**18
_JSON = ".jsonl", ".ndjson", ".json"
_UNREAD = ".csv", ".tsv", ".arrow", ".zst", ".zip", ".tar", ".pdf", ".docx", ".xlsx"
_SPEAKERS = {"human": "user", "gpt": "assistant"}
# Between a line's end and the next line's first word, few tokenizers join characters.
_SEAM = re.compile(r"(?s).*\S\n(?=\S)|.*\S(?=\s)")


@dataclass
class Passage:
    """A document, or a piece of a long plain one."""

    where: str
    text: str = ""
    learn_from: int | None = None  # for a prompt and its completion: the first character of the completion
    messages: list[dict[str, Any]] = field(default_factory=list)  # for a chat; `learn_from` then counts messages
    tools: Any = None
    first: bool = True
    last: bool = True


def check_kind(path: Path) -> None:
    if kind_of(path) in _UNREAD or (kind_of(path) == ".parquet" and path.suffix.lower() != ".parquet"):
        raise SeqparError(
            f"{path} is not text, JSON Lines or Parquet. Convert it to one of them, or name a folder that the "
            "datasets library opens with data.dataset."
        )


def read_file(path: Path, text_field: str) -> Iterator[Passage]:
    check_kind(path)
    if kind_of(path) not in (*_JSON, ".parquet"):
        yield from _plain(str(path), read_lines(path, PASSAGE))
        return
    for where, record in _parquet(path) if kind_of(path) == ".parquet" else _json(path):
        yield from _interpret(where, record, text_field)


def read_dataset(name: str, subset: str | None, split: str, text_field: str) -> Iterator[Passage]:
    import datasets

    folder = Path(name).expanduser()
    try:
        if (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file():
            data = datasets.load_from_disk(str(folder))
            splits = data if isinstance(data, datasets.DatasetDict) else {"train": data}
            if split not in splits:
                raise ValueError(f"it has no split {split}, only {', '.join(map(str, splits))}")
            data = splits[split]
        else:
            data = datasets.load_dataset(str(folder) if folder.is_dir() else name, subset, split=split, streaming=True)
        for number, record in enumerate(data, 1):
            yield from _interpret(f"{name}, {split} record {number},", record, text_field)
    except SeqparError:
        raise
    except Exception as error:  # the library passes on whatever its readers and its network client raise
        raise SeqparError(
            f"data.dataset={name} cannot be read. Give a hub name or a folder, and a split that it has. datasets "
            f"said: {' '.join(str(error).split())[:400]}"
        ) from None


def _json(path: Path) -> Iterator[tuple[str, Any]]:
    lines = ((number, line) for number, line in enumerate(read_lines(path), 1) if line.strip())
    first = next(lines, None)
    if first is None:
        return
    if first[1].lstrip().startswith("["):
        for number, record in enumerate(_parsed(path, 1, "".join(read_lines(path))), 1):
            yield f"{path}, record {number},", record
        return
    for number, line in chain([first], lines):
        yield f"{path}, line {number},", _parsed(path, number, line.rstrip())


def _parsed(path: Path, number: int, text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        fault = f"line {number + error.lineno - 1}, is not valid JSON: {error.msg}, column {error.colno}"
    except (ValueError, RecursionError):
        fault = f"line {number}, is nested too deeply, or holds too long a number"
    raise SeqparError(f"{path}, {fault}. Mend or remove it; JSON Lines has one whole object on each line.")


def _parquet(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            batches = file.iter_batches(batch_size=64)
            for number, record in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
                yield f"{path}, row {number},", record
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise SeqparError(f"{path} cannot be read as Parquet. Copy or export it again. pyarrow said: {error}") from None


def _interpret(where: str, record: Any, text_field: str) -> Iterator[Passage]:
    if not isinstance(record, dict):
        raise SeqparError(f'{where} is {record!r:.40}, not an object. Write a record as {{"{text_field}": "..."}}.')
    # Tables fill the fields that a record lacks with null.
    given = {name: value for name, value in record.items() if value is not None}
    chat, paired = given.get("messages", given.get("conversations")), {"prompt", "completion"} <= given.keys()
    if text_field in record and (text_field != "text" or (chat is None and not paired)):
        text = _text(where, text_field, given.get(text_field, ""))
        yield from _plain(where, (text[start : start + PASSAGE] for start in range(0, len(text), PASSAGE)))
    elif text_field == "text" and chat is not None:
        yield Passage(where, learn_from=0, messages=_messages(where, chat), tools=given.get("tools"))
    elif text_field == "text" and paired and isinstance(given["prompt"], list):
        prompt, completion = (_messages(where, given[name]) for name in ("prompt", "completion"))
        yield Passage(where, learn_from=len(prompt), messages=prompt + completion, tools=given.get("tools"))
    elif text_field == "text" and paired:
        prompt_text, answer = (_text(where, name, given[name]) for name in ("prompt", "completion"))
        yield Passage(where, prompt_text + answer if answer.strip() else "", learn_from=len(prompt_text))
    else:
        raise SeqparError(
            f"{where} has the fields {list(given)!r:.200}. A record needs {text_field}, or prompt and completion, or "
            "messages. For plain text in another field, set data.text_field."
        )


def _text(where: str, name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise SeqparError(f"{where} has {name} = {value!r:.40}, which is not text. Write it as a string.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise SeqparError(
            f"{where} has half of a character, {value[error.start]!a}, in {name}. Mend or remove the record."
        ) from None
    return value


def _messages(where: str, chat: Any) -> list[dict[str, Any]]:
    if not isinstance(chat, list) or not all(isinstance(message, dict) for message in chat):
        raise SeqparError(f"{where} has the messages {chat!r:.40}. Give a list of objects with role and content.")
    messages = []
    for given in chat:
        message = {name: value for name, value in given.items() if value is not None}
        role, content = message.get("role", message.get("from")), message.get("content", message.get("value"))
        if isinstance(content, list) and all(isinstance(part, dict) and part.get("text") for part in content):
            content = "".join(_text(where, "content", part["text"]) for part in content)
        if content is None and "tool_calls" in message:
            content = ""
        role = _text(where, "role", role).strip().lower()
        messages.append(message | {"role": _SPEAKERS.get(role, role), "content": _text(where, "content", content)})
    return messages


def _plain(where: str, parts: Iterator[str]) -> Iterator[Passage]:
    held: list[str] = []
    size, first = 0, True
    for part in parts:
        if size >= PASSAGE:
            text = "".join(held)
            seam = _SEAM.match(text, len(text) - PASSAGE // 4)
            cut = seam.end() if seam else len(text)
            yield Passage(where, text[:cut], first=first, last=False)
            held, size, first = [text[cut:]], len(text) - cut, False
        held.append(part)
        size += len(part)
    yield Passage(where, "".join(held), first=first)
