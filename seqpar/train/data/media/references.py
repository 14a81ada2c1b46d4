"""Where in a chat its images and videos stand, and which files they are, in the forms that data sets have.

A message's text holds a mark for each. Marks look like tags, so that the search for the assistant's turns passes them.
"""

import base64
import binascii
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse

from seqpar.errors import SeqparError

KINDS = "image", "video"
FIELDS = {"image": ("images", "image"), "video": ("videos", "video")}
PART_TYPES = {name: kind for kind in KINDS for name in (kind, f"{kind}_url", f"input_{kind}")}
SOURCES = "image", "video", "url", "path", "image_url", "video_url", "base64"
MARK = re.compile("<\ue001(image|video)([0-9]*)>")
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")


@dataclass(frozen=True)
class Reference:
    """One of the last four is given."""

    kind: str
    path: str | None = None
    url: str | None = None
    data: bytes | None = None  # of a file that the record itself holds
    frames: tuple["Reference", ...] = ()


def mark(kind: str, number: int | str = "") -> str:
    """With a `number`, it stands for that one of the sources that the chat's own parts have named."""
    return f"<\ue001{kind}{number}>"


@dataclass
class Finder:
    """For one record. A relative path starts in the first of `folders` that has such a file."""

    where: str
    folders: Sequence[Path]
    fetches_urls: bool

    def bind(self, messages: list[dict[str, Any]], named: list[Any], listed: dict[str, list[Any]]) -> list[Reference]:
        """Give each message plain marks, and return what they stand for. `listed` has the record's fields, by kind."""
        for kind, sources in listed.items():
            self._mark_places(messages, kind, len(sources))
        left, found = {kind: iter(listed.get(kind, ())) for kind in KINDS}, []

        def taken(match: re.Match) -> str:
            kind, number = match.groups()
            source = named[int(number)] if number and int(number) < len(named) else next(left[kind], None)
            if source is None:
                raise SeqparError(f"{self.where} has a place for one {kind} more than it names. List it under {kind}s.")
            found.append(self._reference(kind, source))
            return mark(kind)

        for message in messages:
            message["content"], count = MARK.subn(taken, message["content"])
            if count and message["role"] == "assistant":
                raise SeqparError(f"{self.where} has an image or a video in an answer, and only text can be learned.")
        return found

    def _mark_places(self, messages: list[dict[str, Any]], kind: str, count: int) -> None:
        def places(text: str) -> int:
            return sum(message["content"].count(text) for message in messages if message["role"] != "assistant")

        asking = [message for message in messages if message["role"] != "assistant"]
        if not places(mark(kind)):
            for message in messages if count and not places(f"<{kind}>") else asking:
                message["content"] = message["content"].replace(f"<{kind}>", mark(kind))
        if any(mark(kind) in message["content"] for message in messages if message["role"] == "assistant"):
            return  # which `bind` refuses
        if not places(mark(kind)) and (first := next((x for x in asking if x["role"] == "user"), None)):
            first["content"] = mark(kind) * count + first["content"]
        if places(mark(kind)) != count:
            raise SeqparError(
                f"{self.where} has {count} {kind}(s), and {places(mark(kind))} place(s) for them. Give each an "
                f'<{kind}> in the text or a part {{"type": "{kind}"}}; with none, they come before the first question.'
            )

    def _reference(self, kind: str, source: Any) -> Reference:
        if isinstance(source, dict):
            source = next((source[name] for name in ("bytes", "path", "url") if source.get(name)), source)
        if isinstance(source, list) and source and kind == "video":
            return Reference(kind, frames=tuple(self._reference("image", frame) for frame in source))
        if isinstance(source, bytes):
            return Reference(kind, data=source)
        if not isinstance(source, str) or not source.strip() or "\0" in source:
            raise SeqparError(f"{self.where} has the {kind} {source!r:.60}. Give a file's path, its bytes or a URL.")
        if source.startswith("data:"):
            try:
                return Reference(kind, data=base64.b64decode(source.partition(",")[2]))
            except (binascii.Error, ValueError) as error:
                raise SeqparError(f"{self.where} has an {kind} that is not valid base64: {error}. Mend it.") from None
        if source.startswith("file://"):
            source = unquote(urlparse(source).path)
        elif _URL.match(source):
            if not self.fetches_urls:
                raise SeqparError(
                    f"{self.where} has the {kind} {source!r:.200}, which is a URL. Download it and give its path, or "
                    "set data.fetch_urls=true if you trust every address in the data."
                )
            return Reference(kind, url=source)
        spellings = dict.fromkeys((source, source.strip(), source.strip().replace("\\", "/")))
        paths = [os.path.abspath(folder / os.path.expanduser(name)) for name in spellings for folder in self.folders]
        if (path := next(filter(os.path.isfile, paths), None)) is None:
            start = "" if os.path.isabs(source) else f" in {' or '.join(dict.fromkeys(map(str, self.folders)))}"
            raise SeqparError(
                f"{self.where} has the {kind} {source!r:.200}, and there is no such file{start}. Mend the record, or "
                "set data.media_root to the folder in which its paths start."
            )
        return Reference(kind, path=path)
