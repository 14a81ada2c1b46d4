"""The part of a pass that takes its calls onto the packed row, and their tokens back to the rows of the batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from seqpar._compat.transformers import collected_outputs
from seqpar.layout import Layout, runs_by_rank
from seqpar.models.arguments import mapped, tensors_in
from seqpar.models.layouts import Layouts
from seqpar.models.placement import Placement
from seqpar.models.tensor.split import SplitTensor, made_whole, placement_of, shard_of
from seqpar.models.transformers.arranging import Setting, Wish, packings
from seqpar.models.transformers.dispatch import Dispatcher
from seqpar.models.transformers.generation.cache import Recorder
from seqpar.models.transformers.masks import LayerMask
from seqpar.models.transformers.packed_calls import Call, as_packed_row, can_pack, keeps_rows_apart
from seqpar.models.transformers.packing import is_packed
from seqpar.models.transformers.prefixes import why_no_tree, why_not_for
from seqpar.models.transformers.subjects import CallIn
from seqpar.models.transformers.targets import Chosen
from seqpar.models.verify.verdicts import Verdict


@dataclass(eq=False, kw_only=True)
class PackedPass(Dispatcher):
    wish: Wish | None = None  # until the first layer
    asked_size: tuple[int, ...] = ()  # the rows and tokens of the call that it was made for
    users: frozenset[str] = frozenset()  # the modules beside and around the layers that run code of the user's
    head_takes_a_tree: bool = False  # what follows the trunk can work on shared tokens
    chosen: Tensor | None = None  # the places whose last hidden states the caller reads, if it has named them
    recorder: Recorder | None = None  # in the prefill of a generation
    is_trial: bool = False  # it packs all tokens, to see whether the model would read the padding
    why_apart: str | None = None  # why rows that start alike are not computed once, from some module on
    kept: Layouts = field(default_factory=Layouts)
    _masks: list[LayerMask] = field(default_factory=list)
    _made_mask: bool = False

    def _has_its_masks(self, verdict: Verdict) -> bool:
        """Return whether a layer's attention, if it has any, gets a mask that the model asked transformers for."""
        return self._made_mask or not verdict.whole.attends

    def _first_packed(
        self, wish: Wish, name: str, layer: nn.Module, call: Call, call_in: CallIn, mixers: Layout | None
    ) -> Call | None:
        """Choose the packing at the first layer, and return that layer's call under it."""
        self.wish, layout, hidden = None, call.layout, tensors_in(call.given)[0]
        if wish.arguments is not None:
            self.why_apart = f"since {why_no_tree(self._masks)}"
        is_usual = self._has_its_masks(call.verdict) and all(self.keeps_shards)
        if not (is_usual and layout.mesh is self.mesh and self.size == self.asked_size):
            self.why_apart = self.why_apart and f"since {name} does not get the batch's tokens and masks as usual"
            return None
        assert self.size is not None
        # Tables of positions are made in float32, whose rounding a model in float64 would tell from a shift.
        may_shift = hidden.dtype != torch.float64 and self.recorder is None
        setting = Setting(layout, self.size[0], self._masks, mixers, self.is_trial, may_shift)
        for packing in packings(wish, setting, self.kept):
            self.packing = packing
            if (packed := self._packed(name, layer, call, call_in)) is not None:
                self.why_apart = None if self.packing.shares else self.why_apart
                return packed
            self.packing.read()
        return None

    def _packed(self, name: str, module: nn.Module, call: Call, call_in: CallIn | None = None) -> Call | None:
        """Return the same call on the packed row, or None if it needs the batch as it stands."""
        packing, (given, verdict, layout) = self.packing, call
        if packing is None or packing.was_read or layout is not packing.batch:
            return None
        fits = can_pack(call, packing) and keeps_rows_apart(self.planner, packing, module, call, call_in)
        if not all(self._votes(name, fits) if self.compares_plans or self.is_trial else [fits]):
            return self._apart(name, "it needs the rows of the batch")
        if packing.shares and (reason := why_not_for(module, self.planner.styles[name], call, packing)):
            return self._apart(name, reason)
        given = mapped(packing.mask, given, LayerMask)
        row = as_packed_row(given, verdict, packing)
        inner = self._verdict(name, module, row, packing.layout, verdict.inputs, call_in)
        if not (inner.runs_on_shards and not inner.changes_inside and inner.found.outputs == verdict.found.outputs):
            return self._apart(name, "it needs the rows of the batch")
        packing.has_run = True
        return Call(given, inner, packing.layout)

    def _apart(self, name: str, reason: str) -> Any:
        if self.packing.shares:
            self.why_apart = f"from {name} on, since {reason}"

    def _unpacked(self, tree: Any) -> Any:
        """Return `tree` with each packed tensor split as the batch is, for code that needs its rows."""
        made: dict[int, Tensor] = {}

        def one(x: SplitTensor) -> Tensor:
            if is_packed(x) and id(x) not in made:
                placed = x.placement._replace(sequence=0)
                made[id(x)] = self.split(self.packing.spread(shard_of(x), placed.dim), placed)
            return made.get(id(x), x)

        self.packing.read()
        return mapped(one, tree, SplitTensor)

    def _keep_rows_apart(self, reason: str) -> None:
        if self.wish is not None and self.wish.arguments is not None:
            self.wish, self.why_apart = self.wish._replace(arguments=None), f"since {reason}"

    @contextmanager
    def _unpacking_records(self) -> Iterator[None]:
        """What transformers collects from inside a packed layer goes back to the rows of the batch."""
        records = [(each, len(each)) for each in (collected_outputs() or {}).values() if isinstance(each, list)]
        yield
        for each, known in records:
            each[known:] = mapped(self._in_batch, each[known:], Tensor)

    def _in_batch(self, x: Tensor) -> Tensor:
        if x.ndim == 2:  # rows and tokens in one dim
            return self.packing.spread(x[None], 1).flatten(0, 1)
        return self.packing.spread(x, token_dim(x, 1, self.packing.layout.local_len) or 1)

    def _at_chosen(self, x: Tensor, chosen: Chosen) -> Tensor:
        """Return this rank's share of those tokens as one row; or, in a prefill, each row's last token."""
        if is_packed(x):
            x = chosen.picks(runs_by_rank(self.packing.layout), self.packing.row.places)(shard_of(x)[0])[None]
        elif self.layout is not None and placement_of(x) == Placement(1).under(self.layout):
            x = chosen.picks(runs_by_rank(self.layout, len(x)))(shard_of(x).flatten(0, 1))[None]
        else:
            x = chosen.shard(self.local(made_whole(x), None), 0)
        return x if self.recorder is None else chosen.layout.gather(x, 1)[0, : len(chosen.places), None]


def token_dim(x: Tensor, rows: int, *lengths: int) -> int | None:
    """The first that follows a dim of the batch's rows."""
    return next((dim for dim in range(1, x.ndim - 1) if x.shape[dim - 1] == rows and x.shape[dim] in lengths), None)
