"""Running one module of a decoder: on plain shards if the verifier has cleared it, and otherwise on split tensors."""

import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from seqpar._compat.torch import version_of
from seqpar._runtime.agreement import Summary, agree
from seqpar.layout import Layout
from seqpar.memory.losses import token_losses
from seqpar.memory.settings import Settings, may_tile_layers
from seqpar.memory.tiles import tile_tokens
from seqpar.models.apply import run_on_shards
from seqpar.models.arguments import mapped, tensors_in, with_tensors
from seqpar.models.blocks import call_as_styled, call_together
from seqpar.models.placement import PACKED, Placement, dims_of_size, guesses, likely_placements
from seqpar.models.shapes import result_like
from seqpar.models.tensor.runner import CODE_DIFFERS, Runner
from seqpar.models.tensor.split import SplitTensor, placement_of, shard_of, split_in
from seqpar.models.transformers.interface import attend_gathered, attend_on_shards
from seqpar.models.transformers.logits import RESHAPES, Head, Logits, LogProbs, Scored
from seqpar.models.transformers.packed_calls import Call
from seqpar.models.transformers.packing import is_packed
from seqpar.models.transformers.subjects import (
    OF_THE_BATCH,
    CallIn,
    as_shapes,
    described_call,
    is_of_the_batch,
    subject_of,
    traced_attention,
    with_attention,
)
from seqpar.models.verify.planner import Planner, Question, kind_of
from seqpar.models.verify.records import Fault
from seqpar.models.verify.verdicts import Verdict

_USES_OF_LOGITS = {*RESHAPES, F.cross_entropy, Tensor.__getitem__}
_MOST_CUTS = 16


@dataclass(eq=False, kw_only=True)
class Dispatcher(Runner):
    planner: Planner
    memory: Settings
    size: tuple[int, int] | None = None  # rows and tokens, where the inputs tell
    layout: Layout | None = None  # the latest
    has_labels: bool = False
    wants_log_probs: LogProbs | None = None
    compares_plans: bool = False  # with the other ranks, as long as one of them may have planned otherwise
    keeps_shards: tuple[bool, ...] = (True, True)  # between modules in the trunk, and outside it
    untiled: Collection[str] = ()  # the layers that never run in tiles, and need no verdict at their lengths
    is_dry: bool = False  # it plans, on tensors with no values, and runs no layer
    in_trunk: bool = False
    plans_differ: bool = False
    scored: list[Scored] = field(default_factory=list)
    _cuts: dict[tuple, tuple[Tensor, Tensor, int]] = field(default_factory=dict)

    def call(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        """What is on its way to a cross entropy is treated as logits, even where they are computed already."""
        kwargs = kwargs or {}
        if self.has_labels and not self.in_trunk and func in _USES_OF_LOGITS and self.layout is not None:
            x, *others = split_in((args, kwargs))
            is_usual = x.ndim == 3 and x.placement._replace(sequence=0) == Placement(1).under(self.layout)
            if is_usual and not others and "was_deferred" not in vars(x) and _flattens_or_picks(func, args, kwargs):
                head = Head(len(x), self.layout, self, partial(needed, x), partial(_losses_of, shard_of(x)))
                head.packing = self.packing if is_packed(x) else None
                logits = Logits.of(head, x.described.spec)
                result = logits.deferred(func, *mapped(lambda _: logits, (args, kwargs), SplitTensor))
                if result is not None:
                    return result
        return super().call(func, types, args, kwargs)

    def placed(self, at: Placement | None, layout: Layout) -> Placement | None:
        """Return a verdict's placement as it is under `layout`. One for a single rank splits nothing."""
        if at is None or layout.mesh is not self.mesh:
            return None
        if (at, layout) not in self.memo:
            in_row = self.packing is not None and layout is self.packing.layout
            self.memo[at, layout] = (
                at._replace(sequence=PACKED).under(self.packing.batch) if in_row else at.under(layout)
            )
        return self.memo[at, layout]

    def _verdict(
        self,
        name: str,
        module: nn.Module,
        given: tuple[tuple, dict],
        layout: Layout,
        known: tuple[Placement | None, ...] = (),
        call_in: CallIn | None = None,
    ) -> Verdict:
        """`known` has the placements of the first tensors. `call_in` gives what a trace calls in place of `module`."""

        def options(x: Tensor) -> list[Placement | None]:
            if is_of_the_batch(x, given):
                return [None]
            if (at := placement_of(x)) is not None and at.spread == Placement(0).under(layout).spread:
                return [Placement(*at[:3])]
            found = dims_of_size(x.shape, layout.seq_len)
            return [None, *found] if x.shape[2:] == (layout.seq_len,) * 2 else [*found, None]  # a mask stays whole

        def ask() -> Question:
            choices = [[at] for at in known] + list(map(options, tensors_in(given)[len(known) :]))
            tiles = () if name in self.untiled else self._tile_lengths(layout)
            lengths = {layout.seq_len // 2} if self.is_dry else {*layout.shard_lens, *tiles}
            return Question(described_call(given), guesses(choices), (layout.seq_len,), [(n,) for n in lengths])

        def subject_for(guess: Any) -> Any:
            described = described_call(given)
            return subject_of(module, described, call_in, lambda tracer: partial(traced_attention, tracer), guess)

        key = kind_of(
            (given[0], given[1] | {name: type(given[1][name]).__name__ for name in given[1].keys() & OF_THE_BATCH})
        )
        key = key and (
            key,
            layout.shard_lens,
            layout.mesh is self.mesh,
            known,
            self.in_trunk,
            self.has_labels,
            self.size,
            name in self.untiled,
        )
        verdict = self.planner.verdict(name, module, self.planner.question(key, ask), subject_for)
        return self._agreed(name, verdict) if self.compares_plans else verdict

    def _tile_lengths(self, layout: Layout) -> set[int]:
        wanted = may_tile_layers(self.memory) if self.in_trunk else self.has_labels and self.memory.tile_loss
        if not wanted or self.size is None:
            return set()
        rows = 1 if self.packing is not None and layout is self.packing.layout else self.size[0]
        tile = max(tile_tokens(wanted, self.mesh.device.type) // rows, 1)
        return {part for n in layout.shard_lens if n > tile for part in (tile, n % tile) if part}

    def _votes(self, name: str, value: int) -> list[int]:
        if self.is_guarded:
            return self.meet(f"the plan of {name}", value)
        return [vote for (vote,) in agree(self.mesh.sp_group, "a plan", lambda: Summary({"module": name}, [value]))]

    def _agreed(self, name: str, verdict: Verdict) -> Verdict:
        """Ranks may have different hooks, such as one that logs on the first."""
        facts = verdict.is_open, verdict.runs_on_shards, sorted(verdict.gathered), verdict.inputs, verdict.shares_draws
        if len(set(self._votes(name, zlib.crc32(repr(facts).encode())))) == 1:
            return verdict
        self.plans_differ = True
        self.planner.latest[name] = Verdict(verdict.inputs, Fault("", "unknown", CODE_DIFFERS), whole=verdict.whole)
        return self.planner.latest[name]

    def _fits(self, verdict: Verdict, tensors: list[Tensor]) -> bool:
        """Return whether a call can run on shards. A change in place to a cut of a whole tensor would be lost."""
        changed = [tensors[place] for place in verdict.found.changed_inputs if verdict.inputs[place]]
        return verdict.runs_on_shards and any(verdict.inputs) and all(type(x) is SplitTensor for x in changed)

    def _run(self, module: nn.Module, call: Callable[..., Any], given: Any, verdict: Verdict, layout: Layout) -> Any:
        tensors, parts = tensors_in(given), []
        for place, (x, at) in enumerate(zip(tensors, verdict.inputs, strict=True)):
            is_read = type(x) is Tensor and x.requires_grad and place not in verdict.found.changed_inputs
            parts.append(self._cut(self.local(x, None) if is_read else x, at, layout))
        local = with_attention(attend_on_shards, with_tensors(given, parts))
        result = run_on_shards(module, call, local, verdict, [layout], partial(with_attention, attend_gathered))
        for place in verdict.found.changed_inputs:
            if type(x := tensors[place]) is SplitTensor:
                x.after_a_change()
        return self._as_split(result, verdict, layout, zip(tensors, parts, strict=True))

    def _as_split(self, result: Any, verdict: Verdict, layout: Layout, sources: Any = ()) -> Any:
        """Return a module's result on shards as its caller expects it. `sources` has each input, with its shard."""
        made, placements = tensors_in(result), verdict.found.outputs
        if len(placements) != len(made):  # a module that was taken on trust
            placements = likely_placements(made, layout.local_len)
        by_memory = {id(part.untyped_storage()): x for x, part in sources if type(x) is SplitTensor and part is x.local}
        for place, (y, at) in enumerate(zip(made, placements, strict=True)):
            if (placed := self.placed(at, layout)) is not None:
                source = by_memory.get(id(y.untyped_storage()))
                x = source if source is not None and source.local is y else self.split(y, placed, source)
                made[place] = x if self.keeps_shards[not self.in_trunk] else x.whole()
        return with_tensors(result, made)

    def _cut(self, x: Tensor, at: Placement | None, layout: Layout) -> Tensor:
        """Return the plain tensor that a module on shards gets. Tables of positions are cut and kept once."""
        placed = None if at is None else self.placed(at, layout)
        is_split, in_row = type(x) is SplitTensor, placed is not None and placed.sequence == PACKED
        if placed is None:
            return x.whole() if is_split else x  # type: ignore[attr-defined]
        if is_split and (not in_row or is_packed(x)):
            return self.local(x, placed)

        def cut() -> Tensor:
            if not in_row:
                return placed.own_part(x, self.mesh)
            packing, in_batch = self.packing, placed._replace(sequence=0)
            if not (is_split or x.requires_grad):
                return packing.shard(x, placed.dim, id(x) in packing.by_depth)
            self.meet(f"the packing of {x.dtype} {placed[:3]}")
            local = self.local(x, in_batch) if is_split else in_batch.own_part(x, self.mesh)
            return packing.fetched(local, placed.dim, id(x) in packing.by_depth)

        if x.requires_grad or x.is_inference():
            return cut()
        key = id(x), version_of(shard_of(x)), placed
        if key not in self._cuts or version_of(self._cuts[key][1]) != self._cuts[key][2]:
            if len(self._cuts) >= _MOST_CUTS:
                del self._cuts[next(iter(self._cuts))]
            part = cut()
            self._cuts[key] = x, part, version_of(part)
        return self._cuts[key][1]

    def _follow(self, name: str, module: nn.Module, call: Callable[..., Any], placed: Call) -> Any:
        """Call a module whose code no trace can speak for. It gets its first tensor split."""
        given, verdict, layout = placed
        tensors = tensors_in(given)
        if tensors and type(tensors[0]) is not SplitTensor and (at := self.placed(verdict.inputs[0], layout)):
            given = with_tensors(given, [self.cut(tensors[0], at), *tensors[1:]])
        args, kwargs = given

        def run() -> Any:
            if name in self.parted:
                return call_as_styled(self, name, module, "gather", call, *args, **kwargs)
            return call(*args, **kwargs)

        result = call_together(self, name, module, run, given)
        return result if self.keeps_shards[not self.in_trunk] else mapped(SplitTensor.whole, result, SplitTensor)


def _flattens_or_picks(func: Any, args: tuple, kwargs: dict) -> bool:
    if func is Tensor.__getitem__:
        parts = args[1] if isinstance(args[1], tuple) else (args[1],)
        return not all(x is ... or (isinstance(x, slice) and x in (slice(None), slice(0, None))) for x in parts)
    given, named = as_shapes((args, kwargs))
    return func is F.cross_entropy or len(result_like(func, *given, **named).shape) == 2


def _losses_of(logits: Tensor, pick: Callable[[Tensor], Tensor], *rest: Any) -> Tensor:
    return token_losses(pick(logits), *rest)


def needed(logits: Any) -> Tensor:
    vars(logits)["was_deferred"] = True
    return logits
