"""Rows as text, with their targets in brackets."""

import re
from itertools import groupby, pairwise

from seqpar.train.data.tokens import TARGET

# Short, so that a whole chat fits in an assertion. It has every field that a chat may have.
TEMPLATE = (
    "{% for t in tools or [] %}tool {{ t | tojson }}|{% endfor %}"
    "{% for m in messages if m.role in ('system', 'user', 'assistant', 'tool') %}"
    "[{{ m.role }}]{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}<end>"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(name, arguments, content=None):
    call = {"id": "call00001", "type": "function", "function": {"name": name, "arguments": arguments}}
    return say("assistant", content, tool_calls=[call])


def documents(rows, tokenizer):
    found = []
    for row in range(rows.count):
        for start, end in pairwise(rows.edges(row)):
            for ids, flags in zip(*rows.row(row), strict=True):
                tokens = [
                    (int(i), bool(f & TARGET)) for i, f in zip(ids[start:end], flags[start:end], strict=True) if f
                ]
                runs = [(key, tokenizer.decode([i for i, _ in run])) for key, run in groupby(tokens, lambda x: x[1])]
                found.append("".join(f"⟦{text}⟧" if is_target else text for is_target, text in runs))
    return found


def targets(document):
    return re.findall(r"(?s)⟦(.*?)⟧", document)
