"""Passages as tokens, each marked as a target or not."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from seqpar.errors import SeqparError
from seqpar.train.data.records import PASSAGE, Passage

Spans = list[tuple[int, int]]
_MARK = "\ue000"


@dataclass
class Piece:
    ids: np.ndarray
    targets: np.ndarray  # bool
    first: bool  # of its document
    example: bool  # a prompt or a chat, which loses its sense when it is cut


class Encoder:
    """`counts` gets the number of documents that are skipped, by reason."""

    def __init__(self, tokenizer: Any, counts: Counter[str]) -> None:
        self.tokenizer, self.counts = tokenizer, counts
        bare, full = (tokenizer("a", add_special_tokens=flag)["input_ids"] for flag in (False, True))
        self.opening = full[: full.index(bare[0])] if bare and bare[0] in full else []
        self.closing = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self.control = re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "(?!)")

    def encode(self, passages: Iterable[Passage]) -> Iterator[Piece | None]:
        """None stands for a skipped document."""
        plain: list[Passage] = []
        size = 0
        for passage in passages:
            if passage.learn_from is not None or size >= PASSAGE or len(plain) >= 1024:
                yield from self._plain(plain)
                plain, size = [], 0
            if not passage.messages and passage.first and passage.last and not passage.text.strip():
                self.counts["blank"] += 1
                yield None
            elif passage.learn_from is None:
                plain.append(passage)
                size += len(passage.text)
            else:
                yield self._chat(passage) if passage.messages else self._completion(passage)
        yield from self._plain(plain)

    def _tokenize(self, text: str | list[str], **options: bool) -> Any:
        return self.tokenizer(text, add_special_tokens=False, return_attention_mask=False, verbose=False, **options)

    def _plain(self, passages: list[Passage]) -> Iterator[Piece]:
        if not passages:
            return
        # A text that merely mentions "<|endoftext|>" must not get that token.
        encoded = self._tokenize([passage.text for passage in passages], split_special_tokens=True)["input_ids"]
        for passage, body in zip(passages, encoded, strict=True):
            ids = np.array(self.opening * passage.first + body + self.closing * passage.last, np.int32)
            yield Piece(ids, np.ones(len(ids), bool), passage.first, example=False)

    def _completion(self, passage: Passage) -> Piece:
        ids, targets = self._marked(passage.text, [(passage.learn_from or 0, len(passage.text))], as_text=True)
        targets = np.concatenate([np.zeros(len(self.opening), bool), targets, np.ones(len(self.closing), bool)])
        return Piece(np.array(self.opening + ids + self.closing, np.int32), targets, first=True, example=True)

    def _chat(self, passage: Passage) -> Piece | None:
        if not self.tokenizer.chat_template:
            raise SeqparError(
                f"{passage.where} is a chat, but the tokenizer has no chat template. Set model.tokenizer to one that "
                "has, such as the instruct model's, or write the records as prompt and completion."
            )
        # Once the template has run, nothing tells a quoted "<|im_end|>" from a real one.
        if any(self.control.search(message["content"]) for message in passage.messages):
            self.counts["control"] += 1
            return None
        text = self._render(passage, passage.messages)
        spans = [
            self._answer(passage, text, index)
            for index, message in enumerate(passage.messages)
            if message["role"] == "assistant" and index >= (passage.learn_from or 0)
        ]
        if not spans:
            self.counts["unanswered"] += 1
            return None
        ids, targets = self._marked(text, spans, as_text=False)
        return Piece(np.array(ids, np.int32), targets, first=True, example=True)

    def _answer(self, passage: Passage, text: str, index: int) -> tuple[int, int]:
        """Where in `text` a message lies: after its header, and up to the token that ends its turn."""
        messages = passage.messages
        if index:
            before = self._render(passage, messages[:index], add_generation_prompt=True)
            through = self._render(passage, messages[: index + 1]).rstrip()
            header = before.removeprefix(self._render(passage, messages[:index]))
            if header and text.startswith(through) and through.startswith(before):
                return len(before), len(through)
        # Some templates write a turn differently once another follows, or have no header to prompt with.
        marked = [*messages[:index], messages[index] | {"content": _MARK}, *messages[index + 1 :]]
        other = self._render(passage, marked)
        start = _shared(text, other)
        end = len(text) - _shared(text[start:][::-1], other[start:][::-1])
        closing = self.control.search(text, end)
        return start, closing.end() if closing and not text[end : closing.start()].strip() else end

    def _render(self, passage: Passage, messages: list[dict[str, Any]], **options: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(messages, tools=passage.tools, tokenize=False, **options)
        except Exception as error:  # a template is a program, and raises what it likes
            raise SeqparError(
                f"{passage.where} does not fit the tokenizer's chat template: {error}. Mend or remove the record."
            ) from None

    def _marked(self, text: str, spans: Spans, *, as_text: bool) -> tuple[list[int], np.ndarray]:
        """The text is tokenised whole, as at inference. A token that reaches into a span is a target."""
        if not self.tokenizer.is_fast:
            raise SeqparError(
                f"{type(self.tokenizer).__name__} cannot say where its tokens lie, which prompts and chats need. Set "
                "model.tokenizer to a folder with a tokenizer.json."
            )
        encoded = self._tokenize(text, split_special_tokens=as_text, return_offsets_mapping=True)
        starts, ends = np.array(encoded["offset_mapping"]).reshape(-1, 2).T
        targets = np.zeros(len(starts), bool)
        for start, end in spans:
            targets |= ((ends > start) | (starts >= start)) & (starts < end)
        return encoded["input_ids"], targets


def _shared(a: str, b: str) -> int:
    """The length of the common start."""
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
