"""The verifier: whether a call can run on shards, and which modules inside it have to be gathered for that."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from seqpar.models.placement import Placement, Placements
from seqpar.models.plan import BY_THE_PLAN
from seqpar.models.verify.dataflow import savings_of, shared_by
from seqpar.models.verify.follow import follow
from seqpar.models.verify.footprint import keeps_of
from seqpar.models.verify.functions import Communicates
from seqpar.models.verify.lengths import HUGE
from seqpar.models.verify.records import Fault, Findings, Trace
from seqpar.models.verify.trace import Subject, trace

# The tokens of each sequence in a call: one, and a second for the keys of cross attention.
Lengths = tuple[int, ...]
_MOST_BRANCHES = 16


@dataclass
class Verdict:
    inputs: Placements
    # Why the call as a whole cannot run on shards. Its results are then unknown, unless it was traced as gathered.
    fault: Fault | None = None
    found: Findings = field(default_factory=Findings)
    gathered: dict[str, Fault] = field(default_factory=dict)  # by the module's name within the call
    whole: Trace = field(default_factory=Trace)  # at the whole length, without its steps
    lengths: set[Lengths] = field(default_factory=set)  # at which it is known to hold
    holds_at_any_length: bool | None = None  # None until that is asked
    is_open: bool = False  # the call has code that may do something else than it did in the trace
    keeps_rows_apart: dict[int, bool] = field(default_factory=dict)  # by the number of rows, once that is asked
    rotations: list[Any] | None = None  # all that it does with its positions, once that is asked

    @property
    def runs_on_shards(self) -> bool:
        return self.fault is None and "" not in self.gathered and not self.is_open

    @property
    def is_tileable(self) -> bool:
        """Whether it may also run a few tokens at a time."""
        found = self.found
        is_plain = not (
            self.changes_inside
            or self.whole.mixes
            or self.shares_draws
            or found.changed_inputs
            or found.masks_attention
        )
        fit = all(x is None or x[1:3] == (1, 1) for x in self.inputs) and set(found.outputs) == {Placement(1)}
        return self.runs_on_shards and is_plain and fit

    @property
    def shares_draws(self) -> bool:
        """Whether it draws numbers that must be alike on all ranks."""
        return bool(self.found.sample_draws or self.found.shared_dropout or self.whole.draws_when_gathered)

    @property
    def changes_inside(self) -> bool:
        return bool(self.gathered or self.found.positions or (self.shares_draws and self.found.token_draws))


@dataclass(frozen=True)
class Verifier:
    subject: Subject
    styles: Mapping[str, str]  # of the modules that are not to be looked into
    # For `wrap`, whose modules know that they hold a shard: they may keep it, and what changes a result is refused.
    on_shards: bool = False

    def verdict(self, whole: Lengths, shards: Collection[Lengths]) -> Verdict:
        """A module at fault is taken as gathered and the call examined again, until all the rest is safe."""
        given = Fault("", "unknown", BY_THE_PLAN)
        gathered = {path: given._replace(module=path) for path, style in self.styles.items() if style == "gather"}
        while True:
            verdict = self._attempt(whole, shards, gathered)
            fault = verdict.fault
            if fault is None or "" in gathered or (self.on_shards and fault.matters):
                return verdict
            path = "" if fault.kind == "dims" else fault.module
            while path in gathered:
                path = path.rpartition(".")[0]
            if not path and not (self.on_shards and (fault.kind != "dims" or gathered)):
                return verdict
            inside = [each for each in gathered if each.startswith(f"{path}.") or not path]
            first = next((gathered[each] for each in inside if gathered[each].reason != given.reason), fault)
            gathered = {each: why for each, why in gathered.items() if each not in inside} | {path: first}

    def extend(self, verdict: Verdict, lengths: Collection[Lengths]) -> bool:
        """Whether `verdict` also holds at `lengths`, because the call does not look at its length."""
        if verdict.holds_at_any_length is None and not verdict.lengths.issuperset(lengths):
            short = min(verdict.lengths, key=lambda each: (min(each) < 2, each))
            huge = tuple(HUGE * (1 + place) for place in range(len(short)))
            found, long = self._examine(huge, short, verdict.gathered)
            verdict.whole.savings = shared_by(verdict.whole.savings, long.savings)
            verdict.holds_at_any_length = found == verdict.found and not (
                long.looked_at_length or verdict.found.has_margins
            )
        return verdict.lengths.issuperset(lengths) or bool(verdict.holds_at_any_length)

    def _attempt(self, whole: Lengths, shards: Collection[Lengths], gathered: dict[str, Fault]) -> Verdict:
        # In a dim of one token, some operators are left out; and the two traces have to differ in every sequence.
        long = tuple(max(n, 3) for n in whole)
        usable = [each for each in shards if all(1 < n < m for n, m in zip(each, long, strict=True))]
        short = max(usable, default=tuple(max(n // 2, 2) for n in long))
        found, traced = self._examine(long, short, gathered)
        traced.steps = []
        if isinstance(found, Fault):
            return Verdict(self.subject.shards, found, whole=traced)
        verdict = Verdict(self.subject.shards, None, found, gathered, traced, {long, short})
        rest = {each for each in (whole, *shards) if all(each)} - verdict.lengths
        for each in () if self.extend(verdict, rest) else sorted(rest):
            other = self._examine(
                tuple(max(n, m + 1) if n == m else n for n, m in zip(long, each, strict=True)), each, gathered
            )[0]
            traced.savings = ()  # at this length, it may use other tensors
            if other != found:
                differs = Fault("", "length", "it does something else at another length", True)
                return Verdict(self.subject.shards, other if isinstance(other, Fault) else differs, whole=traced)
            verdict.lengths.add(each)
        return verdict

    def _examine(self, long: Lengths, short: Lengths, gathered: Collection[str]) -> tuple[Findings | Fault, Trace]:
        """Along every branch that the values of tensors decide."""
        opaque = dict(self.styles) | dict.fromkeys(gathered, "gather")
        waiting: list[tuple[int, ...]] = [()]
        results: list[tuple[Any, Trace]] = []
        while waiting:
            picks = waiting.pop()
            traces = trace(self.subject, long, opaque, picks), trace(self.subject, short, opaque, picks)
            found = follow(*traces, list(zip(long, short, strict=True)), self.on_shards)
            if isinstance(traces[0].error, Communicates) and isinstance(found, Fault):
                found = found._replace(matters=True)
            # Made-up values may fail in ways that real ones never do.
            is_made_up = (
                bool(picks) and all(each.error for each in traces) and isinstance(found, Fault) and found.kind == "dims"
            )
            if isinstance(found, Fault) and not is_made_up:
                return found, traces[0]
            if not (is_made_up or self.on_shards or self.subject.module is None):
                traces[0].savings, traces[0].keeps = savings_of(traces[0]), keeps_of(traces, (long[0], short[0]))
            results += [] if is_made_up else [(found, traces[0])]
            options = traces[0].options
            for place in range(len(picks), len(options)):
                start = (*picks, *[0] * (place - len(picks)))
                waiting += [(*start, option) for option in range(1, options[place])]
            if (
                len(results) + len(waiting) > _MOST_BRANCHES * max(len(options) // 4, 1)
                or len(results) > 4 * _MOST_BRANCHES
            ):
                return Fault("", "unknown", "it has too many branches that depend on the values of tensors"), traces[0]
        return _merged(results)


def _merged(results: list[tuple[Findings, Trace]]) -> tuple[Findings | Fault, Trace]:
    (found, traced), *others = results
    for other, each in others:
        if other.outputs != found.outputs or any(found.boundaries.get(p, b) != b for p, b in other.boundaries.items()):
            return Fault("", "unknown", "its branches put the tokens in different dims"), traced
        found.boundaries |= other.boundaries
        found.positions |= other.positions
        traced.mixes |= each.mixes
        found.token_draws |= other.token_draws
        found.sample_draws |= other.sample_draws
        found.changed_inputs |= other.changed_inputs
        for name in (
            "masks_attention",
            "has_margins",
            "has_bare_halo",
            "calls_flex",
            "calls_seqpar",
            "may_be_a_prompt",
            "shared",
            "shared_dropout",
            "whole_keys",
        ):
            setattr(found, name, getattr(found, name) | getattr(other, name))
        traced.attends |= each.attends
        traced.savings = shared_by(traced.savings, each.savings)
        traced.bytes_made = each.bytes_made | traced.bytes_made
        traced.drops_attention |= each.drops_attention
        traced.reads_numbers |= each.reads_numbers
        traced.looked_at_length |= each.looked_at_length
        traced.draws_when_gathered |= each.draws_when_gathered
    return found, traced
