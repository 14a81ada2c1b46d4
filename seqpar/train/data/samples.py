"""Documents as the model gets them, with their targets marked."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np

from seqpar.train.data.rows import Rows
from seqpar.train.data.tokens import TARGET


def samples(rows: Rows, tokenizer: Any, count: int, longest: int) -> Iterator[list[str]]:
    """The lines of `count` documents from all over the rows. A stretch beyond `longest` characters loses its middle.

    The mark stands in the margin, where no text of the data can imitate it.
    """
    shown = min(count, rows.count)
    for place in range(shown):
        row = place * rows.count // shown
        edges, (ids, flags) = rows.edges(row), rows.row(row)
        for number in range(min(len(edges) - 1, (count - place + shown - 1) // shown)):
            for lane, side in enumerate([""] if len(ids) == 1 else [", chosen", ", rejected"]):
                real = edges[number] + np.flatnonzero(flags[lane, edges[number] : edges[number + 1]])
                learned = flags[lane, real] & TARGET != 0
                lines = [f"sequence {row}, document {number}{side}: {len(real):,} tokens, {learned.sum():,} targets"]
                for is_target, run in groupby(zip(ids[lane, real].tolist(), learned, strict=True), lambda x: x[1]):
                    tokens = [token for token, _ in run]
                    text = _text(tokenizer, tokens) if rows.media else _decoded(tokenizer, tokens)
                    margin = "target  | " if is_target else "context | "
                    lines += [margin + line for line in _lines(text, longest)]
                yield lines


def _decoded(tokenizer: Any, tokens: list[int]) -> str:
    return tokenizer.decode(tokens, clean_up_tokenization_spaces=False)


def _text(tokenizer: Any, tokens: list[int]) -> str:
    """The places of an image's features are shown once, with their number."""
    special, parts, plain = tokenizer.added_tokens_decoder, list[str](), list[int]()
    for token, run in groupby(tokens):
        count = len(list(run))
        plain += [token] * (1 if token in special else count)
        if token in special and count > 1:
            parts, plain = [*parts, _decoded(tokenizer, plain), f"[x {count:,}]"], []
    return "".join(parts) + _decoded(tokenizer, plain)


def _lines(text: str, longest: int) -> list[str]:
    """A line end is shown, since it is a token like any other."""
    if longest and len(text) > longest:
        half = longest // 2
        text = f"{text[:half]} [... {len(text) - 2 * half:,} characters ...] {text[len(text) - half :]}"
    return text.replace("\n", "\\n\n").removesuffix("\n").split("\n")
