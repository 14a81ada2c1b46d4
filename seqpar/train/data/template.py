"""A chat template as a function, and what a few tiny chats show of how it opens and closes the assistant's turns."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from seqpar.train.data.messages import Message

TAG = r"<[^<>\s]{1,60}>|\[/?[A-Z_a-z]{1,40}\]"
# Two renderings are compared a unit at a time, so that `<think>` and `<tool_call>` share nothing.
_UNIT = re.compile(rf"(?s){TAG}|\w+|.")
_A, _B, _C = "5810372941", "6920483152", "7031594263"
_ASKING, _ANSWER = {"role": "user", "content": "q"}, {"role": "assistant", "content": _B}


def shared_start(a: str, b: str, start: int = 0) -> str:
    """The whole units that `a` and `b[start:]` begin with."""
    end = 0
    for x, y in zip(_UNIT.finditer(a), _UNIT.finditer(b, start), strict=False):
        if x[0] != y[0]:
            break
        end = x.end()
    return a[:end]


@dataclass(frozen=True)
class Lead:
    """What stands between a message's text and the assistant's turn after it."""

    prompt: str  # as the model is prompted with it
    least: str  # the part of that which earlier turns have too


class Template:
    """For one set of options and tools."""

    def __init__(self, tokenizer: Any, options: dict[str, Any], tools: Any) -> None:
        self.tokenizer, self.options, self.tools = tokenizer, options, tools
        self._leads: dict[str, Lead | None] = {}
        self.wants_text = False
        calling = _calling({"name": "f", "id": "123456789"})
        # Some templates add `arguments` to a string, or print it as Python would.
        if (text := self._try([_ASKING, calling])) is None or "{'x': " in text:
            self.wants_text = True
            self.wants_text = _B in (self._try([_ASKING, calling]) or "")
        self._find_closings(calling)

    def render(self, messages: Sequence[Message], tools: Any, prompt: bool = False) -> str:
        if self.wants_text:
            messages = [_with_text_arguments(message) for message in messages]
        fixed = {"tools": tools, "tokenize": False, "add_generation_prompt": prompt}
        return self.tokenizer.apply_chat_template(list(messages), **self.options | fixed)

    def shows_tools(self) -> bool:
        return self._try([_ASKING, _ANSWER]) != self._try([_ASKING, _ANSWER], with_tools=False)

    def lead(self, message: Message, around: tuple[str, str], call: Message | None) -> Lead | None:
        """After `message`, whose text lies between the two strings `around`. `call` is the one that it answers."""
        stand_in = message | {"content": _A.join(around)}
        called = {"name": call["function"]["name"], "id": call.get("id", "123456789")} if call else {}
        key = repr((stand_in, called))
        if key not in self._leads:
            if len(self._leads) > 1000:
                self._leads.clear()
            before = [_ASKING, _calling(called)] if call else [_ASKING, _ANSWER]
            self._leads[key] = self._lead([*before * (message["role"] not in ("user", "system")), stand_in])
        return self._leads[key]

    def _lead(self, chat: list[Message]) -> Lead | None:
        prompt, bare = (self._between(chat, _A, prompt=flag) for flag in (True, False))
        earlier = self._between([*chat, _ANSWER | {"content": _C}, _ASKING], _A, _C)
        if prompt is None or earlier is None:
            return None
        prompt = earlier if prompt == bare else prompt  # the template has no header to prompt with
        return Lead(prompt, shared_start(prompt, earlier).rstrip())

    def _find_closings(self, calling: Message) -> None:
        """`closings`: the last unit of an answer, and of a call. `stops`: what a chat that ends in one still lacks."""
        result = {"role": "tool", "name": "f", "tool_call_id": "123456789", "content": _A}
        asked = self._between([_ASKING | {"content": _A}], _A) or ""
        always_prompts = asked == self._between([_ASKING | {"content": _A}], _A, prompt=True)
        self.closings: dict[bool, list[str]] = {}
        self.stops, self.trailer, runs_on = {False: "", True: ""}, "", False
        for calls, turn, following in ((False, _ANSWER, _ASKING | {"content": _A}), (True, calling, result)):
            last = self._between([_ASKING, turn], _B) or ""
            earlier = self._between([_ASKING, turn, following], _B, _A) or last
            tags = list(re.finditer(TAG, last))
            if not calls and always_prompts and len(tags) > 1 and last == asked:
                self.trailer = last[tags[0].end() :]
            last = last.removesuffix(self.trailer)
            shared = shared_start(last, earlier).rstrip()
            # Some families have no token to end a turn: the model stops by writing the next one's.
            runs_on = runs_on if calls else not last.strip()
            after = re.compile(rf"\s*({TAG})").match(earlier, len(shared))
            if after and (runs_on or not re.search(rf"({TAG})\Z", shared)):
                units = [after[1], *_UNIT.findall(last.rstrip())[-1:] * (not runs_on)]
                self.stops[calls] = after[1] * (runs_on and after[1] in self.tokenizer.get_added_vocab())
            else:
                units = [unit for text in (shared, last.rstrip()) for unit in _UNIT.findall(text)[-1:]]
            self.closings[calls] = [unit for unit in dict.fromkeys(units) if re.fullmatch(TAG, unit)]
            if not calls:
                # For templates of plain words: what lies between an answer and the next question.
                self.opening = earlier[len(shared) :]
        header = self._between([_ASKING, _ANSWER | {"content": _A}, _ANSWER, _ASKING], _A, _B) or ""
        closing = max((header.find(unit) + len(unit) for unit in self.closings[False] if unit in header), default=0)
        #: Between two turns of the assistant in a row.
        self.header = header[closing:]
        prompt = self._between([_ASKING | {"content": _A}], _A, prompt=True) or ""
        if (added := prompt.removeprefix(asked)) and (own := shared_start(self.header.lstrip(), added.lstrip())):
            self.header = self.header[: self.header.index(own) + len(own)]

    def _between(self, chat: list[Message], start: str, end: str | None = None, prompt: bool = False) -> str | None:
        _, found, rest = (self._try(chat, prompt) or "").rpartition(start)
        return None if not found or (end and end not in rest) else rest.partition(end)[0] if end else rest

    def _try(self, chat: list[Message], prompt: bool = False, with_tools: bool = True) -> str | None:
        try:
            return self.render(chat, self.tools if with_tools else None, prompt)
        except Exception:  # a template is a program, and may refuse any chat
            return None


def _calling(called: Message) -> Message:
    call = {"id": called["id"], "type": "function", "function": {"name": called["name"], "arguments": {"x": _B}}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _with_text_arguments(message: Message) -> Message:
    def as_text(call: Message) -> Message:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return message | {"tool_calls": list(map(as_text, message["tool_calls"]))} if "tool_calls" in message else message
