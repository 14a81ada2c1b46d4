"""A chat as text, and where in that text the assistant's turns lie, in time linear in its length.

The chat is rendered twice: as it is, and with a mark in each text that it holds. A mark that is missing shows what the
template leaves out. The marks of the other roles fence the assistant's turns in, and `Template` says how much at each
end of such a gap is the neighbours'.
"""

import re
from bisect import bisect_right
from itertools import groupby, pairwise
from typing import Any

from seqpar.errors import SeqparError
from seqpar.train.data.messages import REASONING, Chat, Message
from seqpar.train.data.tally import Tally
from seqpar.train.data.template import TAG, Template, shared_start

Spans = list[tuple[int, int]]
# Digits pass unchanged through every filter and escape that templates use.
_MARK = re.compile(r"40719365([0-9]{7})([0-9]{4})8256")
_START, _END, _THOUGHT, _CALL = range(4)
_MARGIN = re.compile(rf"(?:\s|{TAG})*")
_MARGIN_BACKWARDS = re.compile(r"(?:\s|>[^<>\s]{1,60}<)*")
_READ_BY_US = "role", "content", "tool_calls", "tool_call_id", *REASONING


class ChatRenderer:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._templates: dict[str, tuple[Template, bool]] = {}

    def render(self, where: str, chat: Chat, tally: Tally) -> tuple[str, Spans]:
        if not self.tokenizer.chat_template:
            raise SeqparError(
                f"{where} is a chat, but the tokenizer has no chat template. Set model.chat_template, or "
                "model.tokenizer to one that has, such as the instruct model's, or write the records as prompt and "
                "completion alone."
            )
        # How a turn opens and closes does not depend on which tools there are, unless it follows their list.
        after_list = any(
            a["role"] in ("system", "developer") and b["role"] == "assistant" for a, b in pairwise(chat.messages)
        )
        key = repr((chat.options, chat.tools if after_list else bool(chat.tools)))
        if key not in self._templates:
            if len(self._templates) > 100:
                self._templates.clear()
            template = Template(self.tokenizer, chat.options, chat.tools)
            self._templates[key] = template, not chat.tools or template.shows_tools()
        template, shows_tools = self._templates[key]
        try:
            rendering = _Rendering(where, chat, chat.messages, template)
        except SeqparError:
            if not (count := sum(message["role"] == "developer" for message in chat.messages)):
                raise
            renamed = [m | {"role": "system"} if m["role"] == "developer" else m for m in chat.messages]
            rendering = _Rendering(where, chat, renamed, template)
            tally.note("developer", where, count)
        if not shows_tools:
            tally.note("tools", where)
        source = str(self.tokenizer.chat_template)
        for message in chat.messages:
            for name in message.keys() - {*_READ_BY_US, *["name"] * (message["role"] == "tool")}:
                if not re.search(rf"""\.{re.escape(name)}\b|['"]{re.escape(name)}['"]""", source):
                    tally.note("message field", where, detail=name)
        for remark in rendering.left_out:
            tally.note(remark, where)
        return rendering.with_spans()


class _Rendering:
    def __init__(self, where: str, chat: Chat, messages: list[Message], template: Template) -> None:
        self.where, self.chat, self.messages, self.template = where, chat, messages, template
        self.text = self._render(messages)
        marked = self._render([_with_marks(message, index) for index, message in enumerate(messages)])
        #: Of each mark, by message and kind, in `bare`: the marked text without its marks.
        self.places: dict[tuple[int, int], int] = {}
        for count, found in enumerate(_MARK.finditer(marked)):
            self.places[int(found[1]), int(found[2])] = found.start() - count * len(found[0])
        self.bare = _MARK.sub("", marked)
        self.fences = sorted(at for (index, _), at in self.places.items() if messages[index]["role"] != "assistant")
        self.left_out = [remark for index in range(len(messages)) for remark in self._check(index)]

    def _render(self, messages: list[Message]) -> str:
        try:
            return self.template.render(messages, self.chat.tools)
        except Exception as error:  # a template is a program, and raises what it likes
            raise SeqparError(
                f"{self.where} does not fit the tokenizer's chat template: {error}. Mend or remove the record."
            ) from None

    def _check(self, index: int) -> list[str]:
        """Refuse a turn or a call that the template drops. Remarks on the rest that it does."""
        message = self.messages[index]
        calls, (_, core, _) = message.get("tool_calls", ()), _parts(message["content"])
        start, end, thought = ((index, kind) in self.places for kind in (_START, _END, _THOUGHT))
        thinks_only = message["role"] == "assistant" and message["content"].rstrip().endswith("</think>")
        if any((index, _CALL + number) not in self.places for number in range(len(calls))):
            lost = "a tool call of message"
        elif core and not (start or end or calls or thinks_only):
            lost = f"the {message['role']!r:.40} turn that is message"
        else:
            inline = bool(core) and message["role"] == "assistant" and not start and (end or thinks_only)
            apart = bool(_parts(message.get("thinking", ""))[1]) and not thought
            return ["reasoning"] * (inline or apart) + ["aside"] * bool(core and calls and not (end or thinks_only))
        raise SeqparError(
            f"{self.where} would lose {lost} {index + 1}, which the tokenizer's chat template leaves out. Use roles "
            "and calls that it knows, or set model.chat_template to one that has them."
        )

    def with_spans(self) -> tuple[str, Spans]:
        spans: Spans = []
        call, cursor = None, 0
        for theirs, group in groupby(range(len(self.messages)), lambda i: self.messages[i]["role"] != "assistant"):
            run = list(group)
            if theirs:
                continue
            if any(self.chat.learned[index] for index in run):
                start = self._start(run[0], call)
                end = self._end(run[-1], start)
                if self.bare != self.text:  # the template looks into some text, and a mark changed what it saw
                    context = max(start - 8, 0)
                    cursor = self.text.find(self.bare[context:end], cursor)
                    if cursor < 0:
                        raise self._unclear(run[0])
                    start, end = cursor + start - context, cursor + end - context
                    cursor = end
                spans += self._learned(run, start, end)
            call = self.messages[run[-1]].get("tool_calls", [None])[-1]
        stop = self.template.stops["tool_calls" in self.messages[-1]] if self.chat.learned[-1] else ""
        if stop:
            return self.text.rstrip() + stop, [*spans, (spans[-1][0], len(self.text.rstrip() + stop))]
        return self.text, spans

    def _start(self, index: int, call: Message | None) -> int:
        """After the header of the turn at `index`."""
        at = self.places.get((index - 1, _END))
        if at is not None:
            before = self.messages[index - 1]
            head, _, tail = _parts(before["content"])
            lead = self.template.lead(before, (head, tail), call if before["role"] != "user" else None)
            if lead is not None and self.bare.startswith(lead.least, at):
                return at + len(shared_start(lead.prompt, self.bare, at))
        # No fence lies before it, or the template is an odd one: see where another answer would differ.
        other = [*self.messages[:index], {"role": "assistant", "content": "\ue000"}, *self.messages[index + 1 :]]
        changed = self._render(other) if self.bare == self.text else ""
        if "\ue000" not in changed:
            raise self._unclear(index)
        return len(shared_start(self.text, changed))

    def _end(self, index: int, start: int) -> int:
        """After the token that closes the turn at `index`."""
        fence = bisect_right(self.fences, start)
        if fence == len(self.fences):
            return len(self.bare.removesuffix(self.template.trailer).rstrip())
        gap, calls = self.bare[start : self.fences[fence]], "tool_calls" in self.messages[index]
        if head := _parts(self.messages[min(index + 1, len(self.messages) - 1)]["content"])[0].strip():
            gap = gap[: gap.rindex(head)] if gap.rstrip().endswith(head) else gap
        closings = self.template.closings[False] + self.template.closings[True] * calls
        if ends := [gap.rindex(unit) + len(unit) for unit in closings if unit in gap]:
            return start + max(ends)
        if self.template.opening.strip() and gap.rstrip().endswith(self.template.opening.rstrip()):
            return start + gap.rindex(self.template.opening.rstrip())
        own = [at for kind in (_END, _THOUGHT) if (at := self.places.get((index, kind))) is not None]
        if calls or not own:
            raise self._unclear(index)
        return max(own) + len(_parts(self.messages[index]["content"])[2].rstrip())

    def _learned(self, run: list[int], start: int, end: int) -> Spans:
        """Turns of the assistant in a row, each without its header."""
        header, learned = self.template.header, [self.chat.learned[index] for index in run]
        if len(run) > 1 and header.strip() and len(turns := self.text[start:end].split(header)) == len(run):
            spans = []
            for turn, wanted in zip(turns, learned, strict=True):
                spans += [(start, start + len(turn))] * wanted
                start += len(turn) + len(header)
            return spans
        if not all(learned):
            raise self._unclear(run[0])
        return [(start, end)]

    def _unclear(self, index: int) -> SeqparError:
        return SeqparError(
            f"{self.where} has an assistant turn, message {index + 1}, whose edges cannot be found in what the chat "
            "template writes. Give the record as input_ids and labels, or set model.chat_template."
        )


def _parts(text: str) -> tuple[str, str, str]:
    """A text without the spaces and tags at its ends, which templates trim and look for, and those ends."""
    start = _MARGIN.match(text).end()  # type: ignore[union-attr]
    end = len(text) - _MARGIN_BACKWARDS.match(text[start:][::-1]).end()  # type: ignore[union-attr]
    return text[:start], text[start:end], text[end:]


def _with_marks(message: Message, index: int) -> Message:
    def mark(kind: int) -> str:
        return f"40719365{index:07}{kind:04}8256"

    marked, (head, core, tail) = dict(message), _parts(message["content"])
    if core or message["role"] != "assistant":
        marked["content"] = head + mark(_START) + core + mark(_END) + tail
    head, core, tail = _parts(message.get("thinking", ""))
    if core:
        marked |= dict.fromkeys(REASONING, head + core + mark(_THOUGHT) + tail)
    if "tool_calls" in message:
        marked["tool_calls"] = [
            call | {"function": call["function"] | {"name": call["function"]["name"] + mark(_CALL + number)}}
            for number, call in enumerate(message["tool_calls"])
        ]
    return marked
