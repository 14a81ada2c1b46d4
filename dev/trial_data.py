"""Measures how preparing data scales, and how well chats of log-normal lengths pack and balance. Linux only.

python dev/trial_data.py [CHATS]

It uses SmolLM2's tokenizer, and the Qwen3 template that TRL ships.
"""

import importlib.util
import json
import multiprocessing
import random
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from seqpar.train.config import Data
from seqpar.train.data import cache
from seqpar.train.data.order import deal
from seqpar.train.data.rows import Mix, Rows

WORDS = "a long context needs the same gradient on every rank of one group".split()


def write(path: Path, chats: Iterable[list[dict]]) -> Path:
    with path.open("w") as file:
        for messages in chats:
            print(json.dumps({"messages": messages}), file=file)
    return path


def with_tools(turns: int) -> list[dict]:
    messages = []
    for n in range(turns // 4):
        call = {"id": f"call{n:05}", "function": {"name": "look", "arguments": {"at": n}}}
        messages += [
            {"role": "user", "content": " ".join(WORDS * 3)},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": " ".join(WORDS)},
            {"role": "assistant", "content": " ".join(WORDS * 3)},
        ]
    return messages


def log_normal(count: int) -> Iterator[list[dict]]:
    """A median of 400 words, and a sigma of 1."""
    chance = random.Random(0)
    for _ in range(count):
        size = 400 * chance.lognormvariate(0, 1)
        parts = ("user", size / 4), ("assistant", 3 * size / 4)
        yield [{"role": role, "content": " ".join(chance.choices(WORDS, k=1 + int(k)))} for role, k in parts]


def prepare(tokenizer: Any, path: Path, **settings: Any) -> tuple[Rows, float, float, float]:
    """In a process of its own: the rows, seconds on the clock and on all cores, and the largest process's peak MiB."""
    data, folder = Data(files=[str(path)], **settings), Path(tempfile.mkdtemp(dir=path.parent)) / "rows"
    ours, theirs = multiprocessing.Pipe()

    def work() -> None:
        start = time.perf_counter()
        list(cache.build(cache.find_sources(data)[0], data, tokenizer, folder))
        usage = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
        busy, peak = sum(x.ru_utime + x.ru_stime for x in usage), max(x.ru_maxrss for x in usage) / 1024
        theirs.send((time.perf_counter() - start, busy, peak))

    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(1)
    return Rows(folder), *ours.recv()


def slowest(mix: Mix, batch: int, dealt: bool = True) -> list[float]:
    """In each step, the slowest of 4 groups over their mean, or over the one sequence that costs more than that."""
    ratios = []
    for step in range(mix.count // batch):
        costs = [mix.cost([row]) for row in mix.order(0, step * batch, batch)]
        hands = deal(costs, 4) if dealt else [range(group, batch, 4) for group in range(4)]
        ratios.append(max(sum(costs[index] for index in hand) for hand in hands) / max(sum(costs) / 4, max(costs)))
    return ratios


def main(chats: str = "3000") -> None:
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    templates = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    tokenizer.chat_template = (templates / "qwen3.jinja").read_text()
    tokenizer.apply_chat_template(with_tools(4), tokenize=False)  # compiles it
    with tempfile.TemporaryDirectory() as name:
        for turns in (200, 2000):
            path = write(Path(name) / "turns.jsonl", [with_tools(turns)] * 10)
            _, _, busy, _ = prepare(tokenizer, path, seq_len=2**17, workers=1)
            print(f"a chat of {turns:,} turns: {busy / 10:.3f} s of processor time", flush=True)
        for count, workers, packing in [(1, 1, "in_order"), (1, 2, "best_fit"), (10, 2, "best_fit")]:
            path = write(Path(name) / "chats.jsonl", log_normal(count * int(chats)))
            rows, clock, busy, peak = prepare(tokenizer, path, seq_len=4096, packing=packing, workers=workers)
            print(f"{packing}, {workers} worker(s): {clock:.1f} s, {busy:.1f} s of processor time, {peak:.0f} MiB")
            print(f"  {rows.describe().splitlines()[0]}", flush=True)
        for batch in (4, 8, 32):
            plain, by_cost = Mix([rows]), Mix([rows], batch=batch)
            ways = {"in turn": (plain, batch, False), "dealt": (plain, batch), "dealt, by_cost": (by_cost, batch)}
            for way, arguments in ways.items():
                ratios = [ratio - 1 for ratio in slowest(*arguments)]
                print(f"batch {batch}, {way}: {statistics.mean(ratios):.1%} on average, {max(ratios):.1%} at worst")


if __name__ == "__main__":
    main(*sys.argv[1:])
