"""A record's fields, by the names that data sets give them."""

import math
import re
from typing import Any

from seqpar.errors import SeqparError
from seqpar.train.config import Data
from seqpar.train.data.formats import Record, WrittenNumber
from seqpar.train.data.messages import text_in, unpacked

CHATS = "messages", "conversations", "conversation"
PROMPTS = "prompt", "instruction", "question", "query", "input"
ANSWERS = "completion", "response", "output", "answer"
CONTEXTS = "input", "context"  # after an instruction or a question
SYSTEMS = "system", "system_prompt"
MASKS = "attention_mask", "completion_mask", "assistant_masks", "loss_mask"
MEDIA = "images", "image", "videos", "video"
SOUNDS = "audios", "audio"
LEADING_FIELDS = "text", "input_ids", "chosen", *CHATS, *PROMPTS
RENAMED = {*LEADING_FIELDS, *ANSWERS, *CONTEXTS, *SYSTEMS, *MASKS, "rejected", "labels", "history", "tools"}
RENAMED |= {"kto_tag", *MEDIA}
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[?\s*\{\s*(["'])(role|from|content)\1\s*:""")
_SPEAKER = re.compile(r"""(["'])(role|from)\1\s*:\s*["'](system|user|human|assistant|gpt)["']""")


class Fields:
    """A record's fields. Those that nothing takes are reported."""

    def __init__(self, record: Record, data: Data) -> None:
        self.where, self.from_table = record.where, record.from_table
        self.all = {name: value for name, value in record.value.items() if name not in data.ignore_fields}
        self.all |= {ours: self.all.pop(theirs) for ours, theirs in data.fields.items() if theirs in self.all}
        self.left = {name: value for name, value in self.all.items() if value is not None}
        for name in (data.text_field, *PROMPTS, *ANSWERS, "chosen", "rejected"):
            text = self.left.get(name)
            is_a_chat = isinstance(text, str) and _MESSAGES_AS_TEXT.match(text) and _SPEAKER.search(text)
            if data.chats_as_text or not is_a_chat:
                continue
            if data.chats_as_text is None and not record.all_text:
                raise SeqparError(
                    f"{self.where} has a chat's messages written out as a string, in {name}. Set "
                    "data.chats_as_text=false to read it as a chat, or true to learn that string itself."
                )
            self.left[name] = unpacked(self.where, name, text)

    def has(self, *names: str) -> bool:
        return any(name in self.left for name in names)

    def take(self, *names: str) -> Any:
        return next((self.left.pop(name) for name in names if name in self.left), None)

    def text(self, *names: str) -> str:
        name = next((name for name in names if name in self.left), None)
        return "" if name is None else text_in(self.where, name, spelled(self.left.pop(name)))


def spelled(value: Any) -> Any:
    """Return a number as its file writes it, and any other value as it is."""
    if isinstance(value, WrittenNumber):
        return value.text
    return str(value) if type(value) is int or (type(value) is float and math.isfinite(value)) else value
