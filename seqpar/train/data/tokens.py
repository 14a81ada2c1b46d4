"""Passages as tokens, each marked as a target or not."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np

from seqpar.errors import SeqparError
from seqpar.train.config import Data
from seqpar.train.data.chats import ChatRenderer, Spans
from seqpar.train.data.media.processing import Processing
from seqpar.train.data.media.samples import Sample, expanded
from seqpar.train.data.messages import Chat, text_in
from seqpar.train.data.passage import Passage
from seqpar.train.data.tally import Tally

# Each token has a byte of these.
REAL, START, TARGET = 1, 2, 4


@dataclass
class Encoded:
    """A document's tokens, or some of a long plain one's. A pair has two lanes, and its shorter side is padded."""

    where: str
    ids: np.ndarray  # [lanes, length]
    flags: np.ndarray
    example: bool  # a prompt or a chat, which loses its sense when it is cut
    first: bool = True
    last: bool = True
    spelled: bool = False  # it names a special token, as text
    media: Sequence[Sample] = ()  # for each lane, if it has images or videos

    def __len__(self) -> int:
        return self.ids.shape[1]


def _piece(passage: Passage, ids: Any, targets: Any, *, example: bool, spelled: bool = False) -> Encoded:
    ids = np.asarray(ids, np.int32)[None]
    flags = np.broadcast_to(REAL + TARGET * np.asarray(targets), ids.shape).astype(np.uint8)
    return Encoded(passage.where, ids, flags, example, passage.first, passage.last, spelled)


def special_tokens_unclear(fault: str) -> SeqparError:
    return SeqparError(
        f"{fault}, as text that has been through a chat template does. Set data.special_tokens=keep to read the names "
        "of special tokens as those tokens, or text to spell them out."
    )


class Encoder:
    def __init__(self, tokenizer: Any, data: Data, processing: Processing | None = None) -> None:
        self.processing, self.chats_in_parts = processing, ChatRenderer(processing)
        self.tokenizer, self.chats, self.keeps_special = (
            tokenizer,
            ChatRenderer(tokenizer),
            data.special_tokens == "keep",
        )
        self.asks = data.special_tokens is None
        bare, full = (tokenizer("a", add_special_tokens=flag)["input_ids"] for flag in (False, True))
        self.opening = full[: full.index(bare[0])] if bare and bare[0] in full else []
        self.closing = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self.control = re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "(?!)")
        marker = "|".join(map(re.escape, special - {tokenizer.unk_token} | {tokenizer.eos_token} - {None})) or "(?!)"
        self.at_an_edge = re.compile(f"(?m)^(?:{marker})|(?:{marker})$")
        self.size = max(tokenizer.get_vocab().values()) + 1

    def encode(self, passages: Sequence[Passage]) -> tuple[list[Encoded], Tally]:
        """The tally has what was skipped or left out, and why."""
        pieces: list[Encoded] = []
        tally = Tally()
        for plain, group in groupby(passages, _is_plain):
            if plain:
                pieces += self._plain(list(group), tally)
            else:
                found = (self._pair(p, p.rejected, tally) if p.rejected else self._example(p, tally) for p in group)
                pieces += [piece for piece in found if piece is not None]
        return pieces, tally

    def _tokenize(self, text: str | list[str], **options: bool) -> Any:
        return self.tokenizer(text, add_special_tokens=False, return_attention_mask=False, verbose=False, **options)

    def _plain(self, passages: list[Passage], tally: Tally) -> Iterator[Encoded]:
        # A text that merely mentions "<|endoftext|>" must not get that token.
        encoded = self._tokenize([passage.text for passage in passages], split_special_tokens=not self.keeps_special)
        for passage, body in zip(passages, encoded["input_ids"], strict=True):
            if passage.first and passage.last and not passage.text.strip():
                tally.note("blank", passage.where)
            else:
                opening, closing = self._ends(passage, body)
                yield _piece(passage, opening + body + closing, True, example=False, spelled=self._spells(passage))

    def _spells(self, passage: Passage) -> bool:
        if self.keeps_special or not self.control.search(passage.text):
            return False
        if self.asks and (found := self.at_an_edge.search(passage.text)):
            raise special_tokens_unclear(f"{passage.where} has {found[0]} at a line's start or end")
        return True

    def _ends(self, passage: Passage, body: list[int]) -> tuple[list[int], list[int]]:
        """The start and end tokens to add. A text that has been through a template may have them already."""
        opens, closes = passage.first, passage.last
        if self.keeps_special:
            opens &= body[: len(self.opening)] != self.opening
            closes &= not (self.closing and passage.text.rstrip().endswith(self.tokenizer.eos_token))
        return self.opening * opens, self.closing * closes

    def _example(self, passage: Passage, tally: Tally) -> Encoded | None:
        if passage.chat is not None:
            return self._chat(passage, tally)
        if passage.ids is not None:
            return self._ready(passage, passage.ids, tally)
        if not passage.text.strip():
            tally.note("blank", passage.where)
            return None
        spans = [(passage.learn_from or 0, len(passage.text))]
        ids, targets = self._marked(passage.text, spans, as_text=not self.keeps_special)
        opening, closing = self._ends(passage, ids)
        targets = np.concatenate([np.zeros(len(opening), bool), targets, np.ones(len(closing), bool)])
        return _piece(passage, opening + ids + closing, targets, example=True, spelled=self._spells(passage))

    def _ready(self, passage: Passage, ids: np.ndarray, tally: Tally) -> Encoded | None:
        if len(wrong := ids[(ids < 0) | (ids >= self.size)]):
            raise SeqparError(
                f"{passage.where} has the token id {wrong[0]}, but the tokenizer's run from 0 to {self.size - 1}. "
                "Make the ids with this model's tokenizer."
            )
        if len(ids) < 2 or (passage.targets is not None and not passage.targets[1:].any()):
            tally.note("unlabelled", passage.where)
            return None
        masked = passage.targets is not None
        return _piece(passage, ids, passage.targets if masked else True, example=masked)

    def _chat(self, passage: Passage, tally: Tally) -> Encoded | None:
        chat = passage.chat
        assert chat is not None
        # Once the template has run, nothing tells a quoted "<|im_end|>" from a real one.
        if not self.keeps_special and any(map(self.control.search, _strings([chat.messages, chat.tools]))):
            tally.note("control", passage.where)
            return None
        if not any(chat.learned) and (self.tokenizer.chat_template or chat.media):
            tally.note("unanswered", passage.where)
            return None
        text, spans = self._rendered(passage.where, chat, tally)
        ids, targets = self._marked(text_in(passage.where, "the chat", text), spans, as_text=False)
        if not chat.media or self.processing is None:
            return _piece(passage, ids, targets, example=True)
        whole, targets, sample = expanded(self.processing, passage.where, chat.media, text, np.array(ids), targets)
        return replace(_piece(passage, whole, targets, example=True), media=[sample])

    def _rendered(self, where: str, chat: Chat, tally: Tally) -> tuple[str, Spans]:
        """A model that takes images may have a template only in its processor, or one that needs lists of parts."""
        try:
            if not chat.media:
                return self.chats.render(where, chat, tally)
        except SeqparError:
            if self._why_no_processor():
                raise
        if reason := self._why_no_processor():
            raise SeqparError(f"{where} has {chat.media[0].kind}s, but {reason}")
        return self.chats_in_parts.render(where, chat, tally)

    def _why_no_processor(self) -> str | None:
        try:
            return None if self.processing and self.processing.processor else "only text is taken."
        except SeqparError as error:
            return str(error)

    def _pair(self, passage: Passage, other: Passage, tally: Tally) -> Encoded | None:
        if (chosen := self._example(passage, tally)) is None or (rejected := self._example(other, tally)) is None:
            return None
        if np.array_equal(chosen.ids, rejected.ids):
            tally.note("tied", passage.where)
            return None
        shape = 2, max(len(chosen), len(rejected))
        pair = Encoded(passage.where, np.zeros(shape, np.int32), np.zeros(shape, np.uint8), example=True)
        for lane, side in enumerate((chosen, rejected)):
            pair.ids[lane, : len(side)], pair.flags[lane, : len(side)] = side.ids[0], side.flags[0]
        pair.spelled, pair.media = chosen.spelled or rejected.spelled, [*chosen.media, *rejected.media]
        if len(pair.media) == 1:
            raise SeqparError(f"{passage.where} has images on one side only. Put them into the prompt.")
        return pair

    def _marked(self, text: str, spans: Spans, *, as_text: bool) -> tuple[list[int], np.ndarray]:
        """The text is tokenised whole, as at inference. A token that reaches into a span is a target."""
        if not self.tokenizer.is_fast:
            raise SeqparError(
                f"{type(self.tokenizer).__name__} cannot say where its tokens lie, which prompts and chats need. Set "
                "model.tokenizer to a folder with a tokenizer.json."
            )
        encoded = self._tokenize(text, split_special_tokens=as_text, return_offsets_mapping=True)
        starts, ends = np.array(encoded["offset_mapping"], np.int64).reshape(-1, 2).T
        inside = np.zeros(len(text) + 2, bool)
        for start, end in spans:
            inside[start + 1 : end + 1] = True
        before = inside.cumsum()  # how many of the first i characters lie in a span
        return encoded["input_ids"], before[np.maximum(ends, starts + 1)] > before[starts]


def _is_plain(passage: Passage) -> bool:
    return passage.learn_from is None and passage.chat is None and passage.ids is None


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _strings(inner)
