"""The longest sequence that fits, and the fastest ways to train on a given one."""

import json
import math
import sys
from dataclasses import dataclass
from typing import Any

from seqpar.mesh import init
from seqpar.plan.cluster import MEMORY, Choice, Cluster
from seqpar.plan.timing import Clock, Cost
from seqpar.plan.tracing import Footprint, Tracer
from seqpar.train.config import Config

# Tracing takes seconds, so a choice is passed over if one like it predicts that it needs this much of the memory.
_HOPELESS = 1.15
_MOST_TRACES = 12


@dataclass(frozen=True)
class Option:
    choice: Choice
    config: Config
    footprint: Footprint
    cost: Cost

    def changes_to(self, start: Config) -> list[str]:
        """The overrides that turn `start` into this run."""
        before, after = (each.model_dump(mode="json") for each in (start, self.config))
        return [
            f"{section}.{key}={value if isinstance(value, str) else json.dumps(value)}"
            for section in ("parallel", "memory", "train", "data")
            for key, value in after[section].items()
            if value != before[section][key]
        ]


class Planner:
    """Use it inside a `fake_job` of `cluster.devices` ranks."""

    def __init__(self, config: Config, architecture: Any, cluster: Cluster) -> None:
        self.config, self.cluster, self.tracer = config, cluster, Tracer(config, architecture, cluster)
        self.clock = Clock(self.tracer)

    def option(self, choice: Choice, seq_len: int) -> Option:
        config = choice.applied_to(self.config, seq_len)
        return Option(choice, config, self.tracer.trace(config), self._cost(choice, seq_len))

    def fits(self, footprint: Footprint) -> bool:
        return footprint.total <= self.cluster.usable and footprint.host <= self.cluster.host_memory

    def ranked(self, seq_len: int, count: int) -> list[Option]:
        """The fastest that fit, at most one for each split of the devices."""
        choices = sorted(self._choices(), key=lambda choice: -self._cost(choice, seq_len).tokens_per_second)
        options: list[Option] = []
        seen: dict[str, list[Option]] = {name: [] for name in MEMORY}
        for choice in choices:
            if len(options) == count or (options and sum(map(len, seen.values())) >= _MOST_TRACES):
                break
            taken = any((o.choice.ulysses, o.choice.ring) == (choice.ulysses, choice.ring) for o in options)
            if not taken and self._at_least(choice, seen) <= _HOPELESS * self.cluster.usable:
                seen[choice.memory].append(option := self.option(choice, seq_len))
                options += [option] * self.fits(option.footprint)
        return options

    def longest(self, memory: str, limit: int | None = None) -> Option | None:
        """With all devices on one sequence; None if not even a short one fits."""
        devices = self.cluster.devices
        ulysses = self._widths(devices)[0]
        choice = Choice(ulysses, devices // ulysses, 1, "fsdp" if devices > 1 else "ddp", memory)
        step = devices * 128

        def excess(option: Option) -> float:
            used = option.footprint
            return max(used.total / self.cluster.usable, used.host / self.cluster.host_memory) - 1

        free = self.cluster.usable - self.tracer.state(choice.engine).total
        if free <= 0:
            return None
        # Memory is linear in the length, piece by piece, so secants find the edge in a few traces.
        row = self.tracer.text.hidden_size * (2 if self.config.train.dtype == "bfloat16" else 4)
        guess = devices * free / (row * (8 + self.tracer.layers / 2 * (MEMORY[memory].offload is None)))
        tried: dict[int, Option] = {}

        def rounded(length: float) -> int:
            return min(max(int(length) // step, 1) * step, limit or sys.maxsize)

        length = rounded(guess)
        while length not in tried and len(tried) < 8:
            tried[length] = latest = self.option(choice, length)
            if -0.01 < excess(latest) <= 0:
                break
            other = min(tried.keys() - {length}, key=lambda n: abs(n - length), default=0)
            base = excess(tried[other]) if other else -free / self.cluster.usable
            slope = (excess(latest) - base) / (length - other)
            length = rounded(length - (excess(latest) + 0.003) / slope if slope > 0 else 2 * length)
        fitting = [length for length, option in tried.items() if self.fits(option.footprint)]
        return tried[max(fitting)] if fitting else None

    def _cost(self, choice: Choice, seq_len: int) -> Cost:
        config = choice.applied_to(self.config, seq_len)
        mesh = init(choice.sp, choice.ring, overlap=config.parallel.overlap, device="cpu")
        return self.clock.cost(choice, config, self.tracer.chunks(config, mesh))

    def _widths(self, sp: int) -> list[int]:
        """The Ulysses sizes worth trying: the widest within a node and the heads, the widest of all, and none."""
        heads = self.clock.heads
        widths = [n for n in range(min(sp, heads), 0, -1) if sp % n == 0]
        even = [n for n in widths if math.ceil(heads / n) * n <= 1.15 * heads]
        return list(dict.fromkeys([next(n for n in even if self.cluster.per_node % n == 0), even[0], 1]))

    def _choices(self) -> list[Choice]:
        devices = self.cluster.devices
        return [
            Choice(ulysses, sp // ulysses, devices // sp, engine, memory)
            for sp in range(1, devices + 1)
            if devices % sp == 0
            for ulysses in self._widths(sp)
            for engine in ("ddp", "fsdp")[: 1 + (devices > 1)]
            for memory in MEMORY
            if not (self.cluster.cpu and MEMORY[memory].offload)
        ]

    def _at_least(self, choice: Choice, seen: dict[str, list[Option]]) -> float:
        """A guess from below, from the traces of the same memory settings."""
        state = self.tracer.state(choice.engine).total
        guesses = [
            (o.footprint.kept + o.footprint.working * (o.choice.sp >= choice.sp) / 2) * o.choice.sp / choice.sp
            for o in seen[choice.memory]
        ]
        same = [
            o.footprint.total - o.footprint.state
            for o in seen[choice.memory]
            if o.choice.sp >= choice.sp and o.choice.engine in ("ddp", choice.engine)
        ]
        return state + max(guesses + same, default=0)
