"""The longest sequence that fits, and the fastest ways to train on a given one."""

import json
import math
import sys
from dataclasses import astuple, dataclass
from typing import Any

from seqpar.mesh import init
from seqpar.tools.plan.cluster import MEMORY, WITH_OPTIMIZER, Arrangement, Cluster
from seqpar.tools.plan.timing import Clock, Cost
from seqpar.tools.plan.tracing import Footprint, MemoryTracer
from seqpar.train.config import Config

# Tracing takes seconds, so a choice is passed over if one like it predicts that it needs this much of the memory.
_HOPELESS = 1.15
_MOST_TRACES = 12
# The share of a device from which moving the weights and the optimizer to the host is considered.
_LARGE_STATE = 0.4
# For the longest: how far a trace aims past the edge, and the widest ratio of lengths to draw a line over.
_OVERSHOOT, _NEAR = 1.1, 1.5


@dataclass(frozen=True)
class Option:
    choice: Arrangement
    config: Config
    footprint: Footprint
    cost: Cost
    layers: str  # what they keep

    def changes_to(self, start: Config) -> list[str]:
        """The overrides that turn `start` into this run."""
        before, after = (each.model_dump(mode="json") for each in (start, self.config))
        return [
            f"{section}.{key}={value if isinstance(value, str) else json.dumps(value)}"
            for section in ("parallel", "memory", "train", "data")
            for key, value in after[section].items()
            if value != before[section][key]
        ]


class Search:
    """Use it inside a `fake_job` of `cluster.devices` ranks."""

    def __init__(self, config: Config, architecture: Any, cluster: Cluster, image_share: float = 0) -> None:
        self.config, self.cluster = config, cluster
        self.tracer = MemoryTracer(config, architecture, cluster, image_share)
        self.clock = Clock(self.tracer)

    def option(self, choice: Arrangement, seq_len: int) -> Option:
        return self._option(choice, seq_len, self.tracer.trace(choice.applied_to(self.config, seq_len)))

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
        """With all devices on one sequence; None if not even a short one fits.

        The peak is the largest of several moments, each linear in the length. So between two traces it lies on or
        below the line that joins them, and two on either side of the edge are enough.
        """
        devices = self.cluster.devices
        ulysses = self._widths(devices)[0]
        choice = Arrangement(ulysses, devices // ulysses, 1, self._engines(memory)[-1], memory)
        if (state := self._state(choice)).total >= self.cluster.usable:
            return None

        def rounded(length: float) -> int:
            step = devices * 128
            return min(max(int(length) // step, 1) * step, limit or sys.maxsize)

        traces: dict[int, Footprint] = {}
        length = rounded(self._first_guess(memory, self.cluster.usable - state.total))
        while length not in traces:
            traces[length] = used = self.tracer.trace(choice.applied_to(self.config, length))
            low = max((n for n, each in traces.items() if self.fits(each)), default=0)
            high = min((n for n, each in traces.items() if not self.fits(each)), default=0)
            if low and high:
                length = max(rounded(low + (high - low) * self._room(traces[low], traces[high])), low)
                if high < _NEAR * low or len(traces) >= _MOST_TRACES:
                    return self._option(choice, length, _between(traces[low], traces[high], length - low, high - low))
            elif not 1 <= (scale := self._room(state, used)) < 1.01:
                # Some of the peak does not grow with the length, so the edge is further off than this scale says.
                length = rounded(length * min(scale, 100) * (_OVERSHOOT if low else 1 / _OVERSHOOT))
        return self._option(choice, low, traces[low]) if low else None

    def _first_guess(self, memory: str, free: float) -> float:
        """From the hidden states that layers keep, and some for one layer's work."""
        train, layers = self.config.train, self.tracer.layers
        hidden = self.tracer.text.hidden_size * (2 if train.dtype == "bfloat16" else 4)
        per_token = hidden * train.micro_batch_size / self.cluster.devices
        if MEMORY[memory].offload is None:
            return free / (per_token * (layers / 2 + 16))
        return min(free / 16, self.cluster.host_memory / layers) / per_token

    def _room(self, start: Footprint, end: Footprint) -> float:
        """How far one can go along the line from `start` to `end`, which is 1, until the device or its host is full."""
        limits = (self.cluster.usable, start.total, end.total), (self.cluster.host_memory, start.host, end.host)
        return min(((limit - a) / (b - a) for limit, a, b in limits if b > a), default=math.inf)

    def _option(self, choice: Arrangement, seq_len: int, footprint: Footprint) -> Option:
        config = choice.applied_to(self.config, seq_len)
        return Option(choice, config, footprint, self._cost(choice, seq_len), str(self.tracer.choice(config)))

    def _cost(self, choice: Arrangement, seq_len: int) -> Cost:
        config = choice.applied_to(self.config, seq_len)
        mesh = init(choice.sp, choice.ring, overlap=config.parallel.overlap, device="cpu")
        return self.clock.cost(choice, config, self.tracer.chunks(config, mesh, self.tracer.choice(config).layers[0]))

    def _widths(self, sp: int) -> list[int]:
        """The Ulysses sizes worth trying: the widest within a node and the heads, the widest of all, and none."""
        heads = self.clock.heads
        widths = [n for n in range(min(sp, heads), 0, -1) if sp % n == 0]
        even = [n for n in widths if math.ceil(heads / n) * n <= 1.15 * heads]
        return list(dict.fromkeys([next(n for n in even if self.cluster.per_node % n == 0), even[0], 1]))

    def _choices(self) -> list[Arrangement]:
        devices, settings = self.cluster.devices, self.memory_settings()
        return [
            Arrangement(ulysses, sp // ulysses, devices // sp, engine, memory)
            for sp in range(1, devices + 1)
            if devices % sp == 0
            for ulysses in self._widths(sp)
            for memory in settings
            for engine in self._engines(memory)
        ]

    def memory_settings(self) -> list[str]:
        """Return the names of those that are worth a trace."""
        if self.cluster.cpu:
            return [name for name, memory in MEMORY.items() if not memory.offload]
        state = self._state(Arrangement(self.cluster.devices, 1, 1, "fsdp", "save"))
        return [name for name in MEMORY if name != WITH_OPTIMIZER or state.total > _LARGE_STATE * self.cluster.usable]

    def _engines(self, memory: str) -> list[str]:
        parallel = self.config.parallel
        if parallel.ep > 1 or parallel.offload_optimizer or memory == WITH_OPTIMIZER:
            return ["fsdp"]
        return ["ddp", "fsdp"][: 1 + (self.cluster.devices > 1)]

    def _state(self, choice: Arrangement) -> Footprint:
        return self.tracer.state(choice.applied_to(self.config, 2))

    def _at_least(self, choice: Arrangement, seen: dict[str, list[Option]]) -> float:
        """A guess from below, from the traces of the same memory settings."""
        state = self._state(choice).total
        # "auto" fills the memory that it has, so only its leanest choice says what another split needs.
        like = [o for o in seen[choice.memory] if choice.memory != "auto" or not self.fits(o.footprint)]
        guesses = [
            (o.footprint.kept + o.footprint.working * (o.choice.sp >= choice.sp) / 2) * o.choice.sp / choice.sp
            for o in like
        ]
        same = [
            o.footprint.total - o.footprint.state
            for o in like
            if o.choice.sp >= choice.sp and o.choice.engine in ("ddp", choice.engine)
        ]
        return state + max(guesses + same, default=0)


def _between(start: Footprint, end: Footprint, part: int, whole: int) -> Footprint:
    return Footprint(*(a + (b - a) * part // whole for a, b in zip(astuple(start), astuple(end), strict=True)))
