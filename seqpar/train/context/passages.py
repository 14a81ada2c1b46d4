"""The tokens that a long context is made of, and the passages and needles that are cut from them."""

import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from seqpar.errors import SeqparError
from seqpar.train.data.rows import RowSet
from seqpar.train.text import find_files, read_lines

#: Some 150,000 tokens of English that every Python has. Most models have seen them.
DEFAULT_TEXT = "stdlib:pydoc_data/topics.py"
_RECORDS = {".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow"}
_CHARACTERS = 1 << 16  # that are tokenised at once
_NAMES = "harbour", "orchard", "lantern", "glacier", "compass", "meadow", "violin", "tunnel"


class Needle(NamedTuple):
    """A text that holds a fact and ends in the question for it. Its last `answer` tokens are the answer."""

    ids: list[int]
    answer: int


def text_files(patterns: Sequence[str], key: str) -> list[Path]:
    paths = find_files(patterns, key)
    for path in (path for path in paths if _RECORDS & {suffix.lower() for suffix in path.suffixes[-2:]}):
        raise SeqparError(
            f"{key} takes plain text, and {path} holds records. Name text files; or make it the data.eval_files of a "
            "run, whose held-out data is the default."
        )
    return paths


def tokens_of_files(paths: Iterable[Path], tokenizer: Any) -> Iterator[list[int]]:
    def tokens(lines: list[str]) -> list[int]:
        return tokenizer("".join(lines), add_special_tokens=False, split_special_tokens=True, verbose=False).input_ids

    for path in paths:
        lines, size = [], 0
        for line in read_lines(path, _CHARACTERS):
            lines.append(line)
            if (size := size + len(line)) >= _CHARACTERS:
                yield tokens(lines)
                lines, size = [], 0
        yield tokens(lines)


def tokens_of_rows(rows: RowSet) -> Iterator[list[int]]:
    """Yield each row's tokens without its padding; of a pair, the chosen side."""
    for ids, flags in map(rows.row, range(rows.count)):
        yield ids[0][flags[0] != 0].tolist()


class Passages:
    """It reads as much of a text as `samples` passages of the `longest` length can use. They overlap if it is short."""

    def __init__(self, text: Iterable[list[int]], tokenizer: Any, longest: int, samples: int) -> None:
        self.tokenizer, self.samples, self.longest = tokenizer, samples, longest
        self.start = [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]
        self.tokens: list[int] = []
        for piece in text:
            self.tokens += piece
            if len(self.tokens) >= samples * longest:
                break
        del self.tokens[samples * longest :]
        if len(self.tokens) < longest:
            raise SeqparError(
                f"The text to evaluate on has {len(self.tokens):,} tokens, and the longest length is {longest:,}. A "
                "text that repeats would be easy to predict, so give more of it, or shorter lengths."
            )

    def passage(self, sample: int, length: int) -> list[int]:
        first = (len(self.tokens) - self.longest) * sample // max(self.samples - 1, 1)
        return [*self.start, *self.tokens[first : first + length - len(self.start)]]

    def needle(self, sample: int, length: int, depth: float) -> Needle:
        """Return `length` tokens, with the fact after this share of the passage. Every model gets the same facts."""
        draw = random.Random(f"{sample} {length} {depth}")
        name, number = draw.choice(_NAMES), draw.randrange(100_000, 1_000_000)
        claim = f"The secret number of the {name} is"
        texts = f"\n{claim} {number}.\n", f"\nWhat is the secret number of the {name}?\n{claim}"
        fact, question, end = (
            self.tokenizer(text, add_special_tokens=False).input_ids for text in (*texts, f"{texts[1]} {number}")
        )
        if (room := length - len(fact) - len(end)) < len(self.start):
            raise SeqparError(f"A needle with its question takes {length - room} tokens, so {length} is too short.")
        passage = self.passage(sample, room)
        at = max(round(depth * room), len(self.start))
        asked = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(question, end, strict=False))))
        return Needle([*passage[:at], *fact, *passage[at:], *end], len(end) - asked)
