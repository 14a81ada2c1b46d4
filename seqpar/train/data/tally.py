"""What became of a data set's records, counted while it is prepared and told before the first step."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

# A remark's name may carry a detail after a colon.
_REMARKS = {
    "cut texts": "{n:,} text(s) run on into a later sequence, which does not see their start",
    "cut examples": "{n:,} prompt(s) or chat(s) are longer than data.seq_len, and were split",
    "truncated": "{n:,} prompt(s) or chat(s) are longer than data.seq_len, and lost their end (data.too_long)",
    "no room": "{n:,} prompt(s) or chat(s) were skipped, because data.seq_len ends before their first target",
    "cut media": "{n:,} chat(s) were skipped, because data.seq_len ends before their last image or video does",
    "too long": "{n:,} prompt(s) or chat(s) are longer than data.seq_len, and were skipped (data.too_long)",
    "lost tokens": "{n:,} token(s) went with what was too long",
    "dropped tokens": "{n:,} token(s) were left out, in sequences with nothing to predict",
    "blank": "{n:,} blank document(s) were skipped",
    "unanswered": "{n:,} chat(s) with no assistant message to learn were skipped",
    "unasked": "{n:,} answer(s) have an empty prompt, and are learned without one (data.empty_prompts)",
    "no prompt": "{n:,} answer(s) have an empty prompt, and were skipped (data.empty_prompts)",
    "unwanted": "{n:,} record(s) were skipped, because their field {detail} says not to learn them",
    "silent": "{n:,} assistant turn(s) are empty, and are no targets",
    "title": "{n:,} line(s) above a table's header were skipped",
    "header": "{n:,} row(s) repeat or underline a table's header, and were skipped",
    "unlabelled": "{n:,} record(s) of token ids with no target were skipped",
    "tied": "{n:,} pair(s) whose two answers are the same were skipped",
    "control": (
        "{n:,} chat(s) that quote one of the tokenizer's special tokens were skipped; data.special_tokens=keep "
        "reads those as tokens"
    ),
    "spelled": (
        "{n:,} text(s) name a special token, which was spelled out as ordinary text; if a chat template has been "
        "applied to them, set data.special_tokens=keep"
    ),
    "muted": "{n:,} assistant turn(s) are marked as not to be learned, and are no targets",
    "role": "{n:,} message(s) have the role {detail}, and are no targets",
    "developer": "{n:,} developer message(s) became system messages, since the chat template lacks that role",
    "reasoning": "{n:,} assistant turn(s) have reasoning that the chat template leaves out",
    "aside": "{n:,} assistant turn(s) have text beside a tool call that the chat template leaves out",
    "tools": "{n:,} chat(s) have a list of tools that the chat template leaves out",
    "nulls": "{n:,} tool call(s) had null arguments, which a table writes for absent ones; those were left out",
    "field": "{n:,} record(s) have the field {detail}, which is not read",
    "unseen": "{n:,} record(s) are no prompt with an answer, so they are learned WITHOUT their {detail}",
    "message field": "{n:,} message(s) have the field {detail}, which is not read",
    "files": "{n:,} file(s) in the folder belong to no split, and were not read",
    "lines": "datasets reads these text files with each line as a document; data.files reads a file as one",
}
_MOST_REMARKS = 60
_SPREAD = {"shortest": 0, "median": 0.5, "90%": 0.9, "99%": 0.99, "longest": 1}


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    places: dict[str, str] = field(default_factory=dict)  # of each remark's first case
    lengths: Counter[int] = field(default_factory=Counter)

    def note(self, remark: str, where: str = "", count: int = 1, *, detail: object = None) -> None:
        self._add(remark if detail is None else f"{remark}:{detail!r:.60}", where.rstrip(","), count)

    def merge(self, other: "Tally") -> None:
        for name, count in other.counts.items():
            self._add(name, other.places.get(name, ""), count)

    def _add(self, name: str, where: str, count: int) -> None:
        if ":" in name and name not in self.counts and len(self.counts) >= _MOST_REMARKS:
            name = name.partition(":")[0] + ":of yet another name"  # records may all have names of their own
        self.counts[name] += count
        if where:
            self.places.setdefault(name, where)

    def spread(self) -> dict[str, int]:
        """Of the documents' lengths, before any was cut."""
        found: dict[str, int] = {}
        total, seen = self.lengths.total(), 0
        for length, count in sorted(self.lengths.items()):
            seen += count
            found |= {name: length for name, share in _SPREAD.items() if name not in found and seen >= share * total}
        return found


def remarks(counts: dict[str, int], places: dict[str, str]) -> list[str]:
    lines = []
    for kind, text in _REMARKS.items():
        for name in sorted(name for name in counts if name.partition(":")[0] == kind and counts[name]):
            first = f" (first: {places[name]})" if name in places else ""
            lines.append(text.format(n=counts[name], detail=name.partition(":")[2]) + first)
    return lines


def describe(summary: dict[str, Any], places: dict[str, str]) -> str:
    counts, lanes = summary["counts"], summary.get("lanes", 1)
    padding = 1 - counts["tokens"] / (counts["rows"] * lanes * summary["seq_len"])
    lines = [
        f"{counts['documents']:,} {'document' if lanes == 1 else 'pair'}(s), {counts['tokens']:,} tokens "
        f"({counts['targets']:,} targets) in {counts['rows']:,} sequence(s) of {'2 x ' * (lanes - 1)}"
        f"{summary['seq_len']:,}, with {padding:.1%} padding"
    ]
    if media := summary.get("media"):
        files = " and ".join(f"{count:,} {kind}(s)" for kind, count in sorted(media["counts"].items()))
        lines.append(f"{files} take {media['tokens'] / counts['tokens']:.0%} of the tokens")
    if spread := summary.get("lengths"):
        lines.append("lengths in tokens: " + ", ".join(f"{name} {length:,}" for name, length in spread.items()))
    if padding > 0.1 and counts["rows"] > 10 and summary.get("packing") != "best_fit":
        lines.append("data.packing=best_fit would leave less padding")
    return "\n  ".join(lines + remarks(counts, places))
