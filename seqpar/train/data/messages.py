"""A chat's messages, from any of the usual dialects, in the one form that chat templates take."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from seqpar.errors import SeqparError
from seqpar.train.data.marks import MARKS, wishes
from seqpar.train.data.media.references import PART_TYPES, SOURCES, Reference, mark
from seqpar.train.data.tally import Tally

Message = dict[str, Any]
REASONING = "reasoning_content", "thinking", "reasoning"

_ROLES = {"human": "user", "prompter": "user"}
_ROLES |= dict.fromkeys("gpt chatgpt bot model ai function_call tool_call".split(), "assistant")
_ROLES |= dict.fromkeys("observation function function_response tool_response".split(), "tool")
_USUAL_ROLES = "system", "developer", "user", "assistant", "tool", "ipython"
_DIALECT = "from", "value", "function_call", *MARKS
_PART_TEXTS = "text", "value", "content"


@dataclass
class Chat:
    messages: list[Message]
    learned: list[bool]  # of each message
    tools: Any = None
    options: dict[str, Any] = field(default_factory=dict)
    is_whole: bool = True  # and not a prompt with its answer
    media: list[Reference] = field(default_factory=list)  # for the marks in the messages, in order


def text_in(where: str, name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise SeqparError(f"{where} has {name} = {value!r:.40}, which is not text. Write it as a string.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise SeqparError(
            f"{where} has half of a character, {value[error.start]!a}, in {name}. Mend or remove the record."
        ) from None
    return value


def unpacked(where: str, name: str, value: Any) -> Any:
    """Tables, and OpenAI's format, keep lists and objects as JSON in a string."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, strict=False) if value.strip() else None
    except (ValueError, RecursionError) as error:
        raise SeqparError(f"{where} has {name} = {value!r:.40}, which is not JSON: {error}. Mend it.") from None


class ChatReader:
    """For one record."""

    def __init__(self, where: str, from_table: bool, tally: Tally, tools: Any, ignored: Collection[str]) -> None:
        self.where, self.from_table, self.tally, self.ignored = where, from_table, tally, ignored
        self.tools = self._tools(tools)
        self.named: list[Any] = []  # the images and videos that parts of messages name themselves

    def read(self, given: Any) -> tuple[list[Message], list[bool]]:
        """The messages, and whether each is to be learned."""
        given = [given] if isinstance(given, dict) else given
        if not isinstance(given, list) or not all(isinstance(message, dict) for message in given):
            raise SeqparError(
                f"{self.where} has the messages {given!r:.40}. Give a list of objects with role and content."
            )
        turns = [self._message(self._present(message)) for message in given]
        return [message for message, _ in turns], [learned for _, learned in turns]

    def _present(self, given: Message) -> Message:
        return {name: value for name, value in given.items() if value is not None and name not in self.ignored}

    def _message(self, given: Message) -> tuple[Message, bool]:
        speaker = text_in(self.where, "a message with role", given.get("role", given.get("from"))).strip().lower()
        role, content = _ROLES.get(speaker, speaker), given.get("content", given.get("value"))
        message = {name: value for name, value in given.items() if name not in _DIALECT} | {"role": role}
        calls = unpacked(self.where, "tool_calls", message.pop("tool_calls", None) or given.get("function_call"))
        if speaker in ("function_call", "tool_call"):
            calls, content = unpacked(self.where, speaker, content), ""
        if calls:
            if role != "assistant":
                raise SeqparError(f"{self.where} has tool calls in a {role!r:.40} message. Only the assistant calls.")
            message["tool_calls"] = [self._call(call) for call in (calls if isinstance(calls, list) else [calls])]
        if role == "tool" and content is not None and not isinstance(content, str) and not _are_parts(content):
            content = json.dumps(content, ensure_ascii=False, default=str)
        elif isinstance(content, list):
            content = self._joined(content, message)
        thoughts = {text_in(self.where, name, message.pop(name)) for name in REASONING if name in message} - {""}
        if len(thoughts) > 1:
            raise SeqparError(f"{self.where} has a message with two different kinds of reasoning. Keep one.")
        if thoughts:
            message |= dict.fromkeys(REASONING, thoughts.pop())  # each family's template reads one of these
        elif given.get("reasoning_content") == "":
            message["reasoning_content"] = ""  # stops a template from looking for it in the content
        if content is None and (calls or "thinking" in message or role == "assistant" or self.from_table):
            content = ""
        own = message.pop("images", [])  # as Ollama writes them
        marks = [self._mark("image", {"image": image}) for image in (own if isinstance(own, list) else [own])]
        message["content"] = "".join(marks) + text_in(self.where, "a message with content", content)
        if role not in _USUAL_ROLES:
            self.tally.note("role", self.where, detail=role)
        return message, self._is_learned(given, message)

    def _is_learned(self, given: Message, message: Message) -> bool:
        own, content = wishes(self.where, "a message", given), given.get("content", given.get("value"))
        if message["role"] != "assistant":
            for name in (name for name, learns in own.items() if learns):
                self.tally.note("message field", self.where, detail=f"{name} (on a turn that is not the assistant's)")
            return False
        parts = [self._present(x) if isinstance(x, dict) else {} for x in content] if isinstance(content, list) else []
        of_parts = {all(wishes(self.where, "a message part", part).values()) for part in parts}
        if len(of_parts) > 1 and all(own.values()):
            raise SeqparError(
                f"{self.where} has a message of which only some parts are to be learned. Only whole turns can be "
                "marked: give the record as input_ids and labels."
            )
        if not all([*own.values(), *of_parts]):
            self.tally.note("muted", self.where)
            return False
        if is_silent := not (message["content"].strip() or "tool_calls" in message or "thinking" in message):
            self.tally.note("silent", self.where)
        return not is_silent

    def _joined(self, parts: list[Any], message: Message) -> str:
        texts = []
        for part in parts:
            kind = (part.get("type") or "text") if isinstance(part, dict) else None
            text = next((part[name] for name in _PART_TEXTS if part.get(name) is not None), None) if kind else None
            if isinstance(part, str):
                texts.append(part)
            elif kind in ("text", "input_text", "output_text"):
                texts.append(text_in(self.where, "a message part with text", text))
            elif kind in ("thinking", "reasoning"):
                thought = text_in(self.where, "reasoning", part.get(kind) or text)
                message["reasoning_content"] = message.get("reasoning_content", "") + thought
            elif isinstance(kind, str) and kind in PART_TYPES:
                texts.append(self._mark(PART_TYPES[kind], self._present(part)))
            else:
                raise SeqparError(
                    f"{self.where} has a message part of the type {kind or part!r:.40}, and only text, images and "
                    "videos are read. Write calls as tool_calls and results as tool messages, or remove the record."
                )
        return "".join(texts)

    def _mark(self, kind: str, part: Message) -> str:
        for name in part.keys() - {"type", "index", *SOURCES}:
            if part[name] != "":
                self.tally.note("message field", self.where, detail=name)
        if (key := next((name for name in SOURCES if part.get(name)), None)) is None:
            return mark(kind)
        self.named.append(f"data:,{part[key]}" if key == "base64" else part[key])
        return mark(kind, len(self.named) - 1)

    def _call(self, call: Any) -> Message:
        call = unpacked(self.where, "a tool call", call)
        function = call.get("function") or call if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
            raise SeqparError(f"{self.where} has the tool call {call!r:.60}. Give an object with name and arguments.")
        given = next((function[n] for n in ("arguments", "parameters", "args") if function.get(n) is not None), None)
        arguments = unpacked(self.where, "arguments", unpacked(self.where, "arguments", given))  # often encoded twice
        if not isinstance(arguments, dict | None):
            raise SeqparError(f"{self.where} has arguments = {given!r:.40}. Give an object of names and values.")
        if isinstance(given, dict) and arguments:
            kept = _without_nulls(arguments) if self.from_table else self._declared(function["name"], arguments)
            if kept != arguments:
                self.tally.note("nulls", self.where)
            arguments = kept
        if function is call:
            call, function = {"id": call.get("id")}, {"name": function["name"]}
        call, function = ({k: v for k, v in level.items() if v is not None} for level in (call, function))
        return call | {"type": call.get("type", "function"), "function": function | {"arguments": arguments or {}}}

    def _declared(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """JSON that was exported from a table has its nulls too. They show as arguments that the tool lacks."""
        for tool in self.tools or ():
            function = tool.get("function", tool)
            schema = function.get("parameters") if isinstance(function, dict) and function.get("name") == name else None
            if isinstance(schema, dict) and isinstance(known := schema.get("properties"), dict):
                return {key: value for key, value in arguments.items() if value is not None or key in known}
        return arguments

    def _tools(self, given: Any) -> list[Message] | None:
        listed = unpacked(self.where, "tools", given)
        listed = [listed] if isinstance(listed, dict) else listed or []
        tools = [unpacked(self.where, "tools", tool) for tool in listed] if isinstance(listed, list) else [listed]
        if not all(isinstance(tool, dict) for tool in tools):
            raise SeqparError(f"{self.where} has tools = {given!r:.40}. Give a list of JSON schemas.")
        if isinstance(given, str):  # as LLaMA-Factory writes them
            tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
        filled = self.from_table and not isinstance(given, str)
        return _without_nulls(tools, () if filled else ("default", "const")) or None


def _are_parts(content: Any) -> bool:
    kinds = "text", "input_text", "output_text", "audio", *PART_TYPES
    return isinstance(content, list) and any(isinstance(x, dict) and x.get("type") in kinds for x in content)


def _without_nulls(value: Any, kept: tuple[str, ...] = ()) -> Any:
    if isinstance(value, dict):
        return {k: _without_nulls(v, kept) for k, v in value.items() if v is not None or k in kept}
    return [_without_nulls(inner, kept) for inner in value] if isinstance(value, list) else value
