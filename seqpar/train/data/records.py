"""What a record means: plain text, a prompt with its answer, a chat, token ids or a preference pair."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from seqpar.errors import SeqparError
from seqpar.train.config import Data
from seqpar.train.data.fields import (
    ANSWERS,
    CHATS,
    CONTEXTS,
    LEADING_FIELDS,
    MEDIA,
    PROMPTS,
    RENAMED,
    SOUNDS,
    SYSTEMS,
    Fields,
    spelled,
)
from seqpar.train.data.formats import Record
from seqpar.train.data.marks import record_wishes
from seqpar.train.data.media.references import FIELDS, MARK, Finder
from seqpar.train.data.messages import Chat, ChatReader, text_in, unpacked
from seqpar.train.data.passage import Passage
from seqpar.train.data.ready import ready_passages, refuse_unread_masks
from seqpar.train.data.tally import Tally
from seqpar.train.data.template import shared_start

# A tokenizer needs hundreds of bytes for each character that it is given at once.
PASSAGE = 2**18
# Between a line's end and the next line's first word, few tokenizers join characters.
_SEAM = re.compile(r"(?s).*\S\n(?=\S)|.*\S(?=\s)")


@dataclass
class Interpreter:
    data: Data
    tally: Tally
    has_template: bool
    pairs: bool = False
    folder: Path | None = None  # of the file that is being read

    def __post_init__(self) -> None:
        if unknown := sorted(self.data.fields.keys() - RENAMED):
            raise SeqparError(
                f"data.fields names {unknown[0]}, which is no field that seqpar reads. Write OURS: YOURS, with ours "
                f"one of {', '.join(sorted(RENAMED))}."
            )

    @property
    def names(self) -> set[str]:
        """The fields of which a record needs one."""
        return {*LEADING_FIELDS, *ANSWERS, "rejected", self.data.text_field, *self.data.fields.values()}

    def passages(self, record: Record) -> Iterator[Passage]:
        where, name = record.where, self.data.text_field
        if not isinstance(record.value, dict):
            raise SeqparError(f'{where} is {record.value!r:.40}, not an object. Write a record as {{"{name}": "..."}}.')
        fields = Fields(record, self.data)
        try:
            passages = list(islice(rest := self._read(fields), 1))
            has_answer = any(x.chat is not None or x.learn_from is not None or x.ids is not None for x in passages)
            marks = record_wishes(where, fields.left, has_answer=has_answer)
            if against := [mark for mark, learns in marks.items() if not learns]:
                self.tally.note("unwanted", where, detail=against[0])
                return
            refuse_unread_masks(fields)
            yield from (x for x in chain(passages, rest) if self._keeps_answer(x))
        except RecursionError:
            raise SeqparError(f"{where} is nested too deeply. Mend or remove the record.") from None
        for unread, value in fields.left.items():
            if unread not in marks and (not isinstance(value, str | list | dict) or value):
                self.tally.note("unseen" if unread in MEDIA else "field", where, detail=unread)

    def _keeps_answer(self, passage: Passage) -> bool:
        """Apply data.empty_prompts."""
        if passage.chat is not None:
            asked = passage.chat.messages[: passage.chat.learned.index(True)] if any(passage.chat.learned) else None
            # A whole chat may open with the assistant's greeting.
            if asked is None or any(m["content"].strip() for m in asked) or (not asked and passage.chat.is_whole):
                return True
        elif passage.learn_from is None or not passage.text or passage.text[: passage.learn_from].strip():
            return True
        if self.data.empty_prompts == "refuse":
            raise SeqparError(
                f"{passage.where} has an answer with an empty prompt. Mend it, or set data.empty_prompts to skip such "
                "records or to learn them."
            )
        self.tally.note("unasked" if self.data.empty_prompts == "learn" else "no prompt", passage.where)
        return self.data.empty_prompts == "learn"

    def _read(self, fields: Fields) -> Iterator[Passage]:
        name, renamed = self.data.text_field, self.data.fields.keys()
        # A record that has several forms at once is read as the first of these.
        paired = (fields.has("prompt") and fields.has("completion")) or bool(renamed & {*PROMPTS, *ANSWERS})
        answered = fields.all.keys() & PROMPTS and fields.all.keys() & ANSWERS
        if self.pairs:
            yield self._pair(fields)
        elif isinstance(fields.left.get(name), list) and isinstance(fields.all[name], str) and not paired:
            yield self._chat(fields, fields.take(name), [], whole=True)
        elif name != "text" and name in fields.all:
            yield from self._plain(fields)
        elif name != "text":
            raise self._unknown(fields)
        elif fields.has(*CHATS[:2]) or (fields.has(*CHATS) and not fields.has("text") and not paired):
            chat = unpacked(fields.where, "messages", fields.take(*CHATS))
            last = chat[-1] if isinstance(chat, list) and chat and isinstance(chat[-1], dict) else {}
            if last.get("role", last.get("from")) in ("user", "human") and fields.has(*ANSWERS):
                yield self._answered(fields, chat, fields.take(*ANSWERS), as_chat=True)
            else:
                yield self._chat(fields, chat, [], whole=True)
        elif fields.has("text") and not paired:
            yield from self._plain(fields)
        elif fields.has("input_ids") and not paired:
            yield from ready_passages(fields)
        elif fields.has("chosen", "rejected") and not fields.has(*ANSWERS):
            raise SeqparError(
                f"{fields.where} is a preference pair. Add `dpo: {{beta: 0.1}}` to the config to train on pairs, or "
                "set data.fields.completion=chosen to learn the chosen answers alone."
            )
        elif answered and (fields.has(*PROMPTS, *ANSWERS) or "text" not in fields.all):
            prompt, as_chat = self._prompt(fields)
            answer = fields.take(*ANSWERS)
            if isinstance(answer, int) and (listed := [x for x in ("choices", "options") if fields.has(x)]):
                raise SeqparError(
                    f"{fields.where} has the answer {answer} beside {listed[0]}, which the prompt would lack. Write "
                    f"those into the prompt, or set data.ignore_fields=[{listed[0]}] to learn the number alone."
                )
            yield self._answered(fields, prompt, answer, as_chat)
        elif "text" in fields.all:
            yield from self._plain(fields)
        else:
            raise self._unknown(fields)

    def _unknown(self, fields: Fields) -> SeqparError:
        names = list(fields.all)
        fix = "For plain text in another field, set data.text_field; for other names, data.fields"
        needs = (
            f"{self.data.text_field}, or prompt and completion, or instruction and output, or messages, or input_ids"
        )
        needs = "chosen and rejected, since dpo is set" if self.pairs else needs
        return SeqparError(f"{fields.where} has the fields {names!r:.200}. A record needs {needs}. {fix}.")

    def _plain(self, fields: Fields) -> Iterator[Passage]:
        name = self.data.text_field
        text = text_in(fields.where, name, fields.left.pop(name, ""))
        return plain_passages(fields.where, (text[start : start + PASSAGE] for start in range(0, len(text), PASSAGE)))

    def _prompt(self, fields: Fields) -> tuple[Any, bool]:
        """The prompt, and whether it goes through the chat template."""
        if isinstance(next((fields.left[name] for name in PROMPTS if name in fields.left), None), list | dict):
            return fields.take(*PROMPTS), True
        if fields.has("prompt") or not fields.has(*PROMPTS):
            as_chat = self.data.as_chat or any(fields.left.get(name) for name in (*SYSTEMS, "history", "tools"))
            return fields.text("prompt"), as_chat
        # An instruction or a question has no markup of its own, so something must show where the answer begins.
        parts = [fields.text(*PROMPTS), fields.text(*CONTEXTS)]
        if self.has_template or self.data.as_chat or fields.left.get("history") or fields.left.get("tools"):
            return "\n".join(filter(None, parts)), True
        return "".join(f"{part}\n\n" for part in (fields.text(*SYSTEMS), *parts) if part), False

    def _answered(self, fields: Fields, prompt: Any, answer: Any, as_chat: bool) -> Passage:
        if not isinstance(answer, list | dict):
            answer = "" if answer is None else text_in(fields.where, "an answer", spelled(answer))
            if not answer.strip():
                return Passage(fields.where, learn_from=0)
            if not as_chat and not any(fields.left.get(name) for name in (*MEDIA, *SOUNDS)):
                return Passage(fields.where, prompt + answer, learn_from=len(prompt))
            answer = [{"role": "assistant", "content": answer}]
        if isinstance(prompt, str):
            # An answer may be the whole chat, and then has its question already.
            asked = {"role": "user", "content": prompt}
            prompt = [] if not prompt or (isinstance(answer, list) and asked in answer) else [asked]
        return self._chat(fields, prompt, answer, whole=False)

    def _chat(self, fields: Fields, prompt: Any, answer: Any, *, whole: bool) -> Passage:
        """Unless `whole`, only the turns of `answer` are learned."""
        where, tools = fields.where, fields.take("tools", "functions")
        reader = ChatReader(where, fields.from_table, self.tally, tools, self.data.ignore_fields)
        (before, learned), (after, learned_after) = reader.read(prompt), reader.read(answer)
        if history := unpacked(where, "history", fields.take("history")):
            if not isinstance(history, list) or not all(isinstance(x, list) and len(x) == 2 for x in history):
                raise SeqparError(f"{where} has history = {history!r:.40}. Give a list of [question, answer] pairs.")
            roles = "user", "assistant"
            earlier = [{"role": r, "content": text} for pair in history for r, text in zip(roles, pair, strict=True)]
            turns, answered = reader.read(earlier)
            before, learned = turns + before, [x and not self.pairs for x in answered] + learned
        kept = len(learned) if whole else 2 * len(history or ())
        learned = learned[:kept] + [False] * (len(learned) - kept)
        if system := fields.text(*SYSTEMS):
            if not before or before[0]["role"] != "system":
                before, learned = [{"role": "system", "content": system}, *before], [False, *learned]
            elif before[0]["content"].strip() != system.strip():
                raise SeqparError(f"{where} has both a system field and another system message. Keep one.")
        options = unpacked(where, "chat_template_kwargs", fields.take("chat_template_kwargs")) or {}
        if not isinstance(options, dict):
            raise SeqparError(f"{where} has chat_template_kwargs = {options!r:.40}. Give an object.")
        options = self.data.template_options | {name: value for name, value in options.items() if value is not None}
        chat = Chat(before + after, learned + learned_after, reader.tools, options, whole)
        chat.media = self._media(fields, chat, reader.named)
        return Passage(where, chat=chat)

    def _media(self, fields: Fields, chat: Chat, named: list[Any]) -> list[Any]:
        where, listed = fields.where, dict[str, list[Any]]()
        if sounds := [name for name in SOUNDS if fields.left.get(name)]:
            raise SeqparError(
                f"{where} has {sounds[0]}, but only text, images and videos are trained on, so its answer would lack "
                "what it is about. Remove the record, or that field."
            )
        for kind, names in FIELDS.items():
            if (name := next((x for x in names if fields.left.get(x)), None)) is not None:
                given = fields.take(name)
                given = (
                    unpacked(where, name, given)
                    if isinstance(given, str) and given.startswith(('["', "[[", "[]"))
                    else given
                )
                # One video may be a list of its frames.
                listed[kind] = given if isinstance(given, list) and name != "video" else [given]
            elif fields.all.keys() & names:
                listed[kind] = []
        if not (listed or any(MARK.search(message["content"]) for message in chat.messages)):
            return []
        if any(listed.values()) and fields.left.get("objects"):
            raise SeqparError(f"{where} has objects, whose boxes are not filled in. Write them into the text.")
        root = self.data.media_root
        folders = [Path(root).expanduser()] if root else [*filter(None, [self.folder]), Path.cwd()]
        return Finder(where, folders, self.data.fetch_urls).bind(chat.messages, named, listed)

    def _pair(self, fields: Fields) -> Passage:
        if not {"chosen", "rejected"} <= fields.all.keys():
            raise self._unknown(fields)
        answers: list[Any] = [spelled(fields.take(name)) or "" for name in ("chosen", "rejected")]
        listed = all(isinstance(x, list) and x and isinstance(x[0], dict) for x in answers)
        if listed and answers[0][0] == answers[1][0] and len(answers[0]) > 1 < len(answers[1]):
            # Each side is a whole chat, or goes on from the prompt with the same turns.
            both = zip(answers[0][:-1], answers[1][:-1], strict=False)
            shared = next((i for i, (a, b) in enumerate(both) if a != b), min(map(len, answers)) - 1)
            given, prompt = fields.take("prompt"), answers[0][:shared]
            if isinstance(given, list) and prompt[: len(given)] != given:
                prompt = given + prompt
            elif isinstance(given, str) and not any(given in m.values() for m in prompt if isinstance(m, dict)):
                self.tally.note("field", fields.where, detail="prompt")
            answers, as_chat = [side[shared:] for side in answers], True
        elif fields.has(*CHATS):
            prompt, as_chat = unpacked(fields.where, "messages", fields.take(*CHATS)), True
        elif fields.has(*PROMPTS):
            prompt, as_chat = self._prompt(fields)
        elif all(isinstance(side, str) for side in answers):
            prompt = shared_start(answers[0], answers[1]).rstrip()  # up to the word in which they part
            answers, as_chat = [side[len(prompt) :] for side in answers], False
        else:
            raise SeqparError(f"{fields.where} has no prompt, and its two sides share none. Add prompt.")
        left = dict(fields.left)
        chosen = self._answered(fields, prompt, answers[0], as_chat)
        fields.left = left
        chosen.rejected = self._answered(fields, prompt, answers[1], as_chat)
        return chosen


def plain_passages(where: str, parts: Iterator[str]) -> Iterator[Passage]:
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
