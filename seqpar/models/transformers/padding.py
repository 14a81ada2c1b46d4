"""When a pass leaves out the padding of its batch: only if nothing but a loss comes of it, and no code reads it."""

import re
from collections.abc import Hashable
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqpar.errors import SeqparError
from seqpar.layout import Layout
from seqpar.memory.losses import IGNORED
from seqpar.mesh import Mesh
from seqpar.models.origins import package_of, users_code_in
from seqpar.models.transformers.anatomy import Anatomy
from seqpar.models.transformers.interface import uses_standard_attention
from seqpar.models.transformers.marks import Marks, documents_of, main_input, on_host
from seqpar.models.transformers.saving import records_inside
from seqpar.models.weights import is_shared_with_other_groups
from seqpar.partition.order import Documents

# With less to leave out, moving the tokens would cost more than it saves.
_LEAST_SHARE = 1 / 32
_RANDOM = re.compile("drop|jitter", re.IGNORECASE)
# In place of labels, a trainer may name the places [B, S] of the last hidden states that it reads.
SCORED = "seqpar_scored"
# A trainer's promise that it reads no output at a padded place.
SKIPS_PADDING = "seqpar_skips_padding"


class Mode(IntEnum):
    """The ranks of a group take the lowest that any of them asks for."""

    KEEP = 0
    TRY = 1
    DROP = 2


class Kept(NamedTuple):
    """For each document, or each row, a stretch of its tokens. They are numbered through the flattened batch."""

    documents: Documents | None
    edges: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    # Where each stretch's padding ends, if that is to stand apart from the tokens after it.
    firsts: np.ndarray | None = None

    @classmethod
    def of_all(cls, documents: Documents | None, rows: int, length: int) -> "Kept":
        edges = np.cumsum([0, *(n for row in documents or [[length]] * rows for n in row)])
        return cls(documents, edges, edges[:-1], edges[1:])

    @property
    def tokens(self) -> int:
        return int((self.stops - self.starts).sum())

    @property
    def is_all(self) -> bool:
        return self.tokens == self.edges[-1]

    @property
    def saves_enough(self) -> bool:
        return bool(self.tokens <= (1 - _LEAST_SHARE) * self.edges[-1])

    def with_padding_apart(self, real: Tensor | None) -> "Kept":
        """Leading padding sees nothing and is seen by nothing, so rows need not have as much of it to start alike."""
        if real is None:
            return self
        return self._replace(firsts=_within(real, self.edges)[0].clip(self.starts, self.stops))

    def sequences(self) -> list[range]:
        cuts = np.stack([self.starts, self.starts if self.firsts is None else self.firsts, self.stops], 1).tolist()
        return [run for start, first, stop in cuts for run in (range(start, first), range(first, stop)) if run]

    def holds_any(self, marked: Tensor) -> bool:
        return _among(marked, self.starts, self.stops) > 0

    def leaves_out(self, marked: Tensor) -> bool:
        """Return whether a token at which `marked` [B, S] is true is not kept."""
        return _among(marked, self.starts, self.stops) < int(marked.sum())

    def suits(self, layout: Layout, causal: bool, shares: bool) -> bool:
        """Return whether, under a mask with this layout, no kept token sees one outside of its own sequence."""
        if ((shares or self.documents) and layout.doc_lens != self.documents) or (shares and not causal):
            return False
        real, has_any = layout.padding_mask, self.stops > self.starts
        before = self.edges[:-1][has_any], (self.starts if self.firsts is None else self.firsts)[has_any]
        gaps = [before] if causal else [before, (self.stops[has_any], self.edges[1:][has_any])]
        return not any(
            (stops - starts).sum() if real is None else _among(real, starts, stops) for starts, stops in gaps
        )


class Needed(NamedTuple):
    """The tokens that a loss can depend on, bool [B, S]: those that attention may read, and those that it scores."""

    read: Tensor
    scored: Tensor

    def under(self, every: Kept, *, causal: bool, from_the_start: bool, least: int) -> Kept:
        """Return what to keep of `every` token. Each of `least` ranks gets one."""
        read, scored = self.read, self.scored
        if scored.sum() < least:
            scored = scored.clone()
            scored.view(-1)[:least] = True
            read = read | scored
        starts, stops = _within(read, every.edges)
        stops = _within(scored, every.edges)[1] if causal else stops
        starts = every.starts if from_the_start else np.minimum(starts, stops)
        return every._replace(starts=starts, stops=stops)


def _within(marked: Tensor, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first marked token of each document, and the one after its last; with none, its end and its start."""
    places = np.concatenate([[-1], np.flatnonzero(marked.numpy()), edges[-1:]])
    at = places.searchsorted(edges)
    return np.minimum(places[at[:-1]], edges[1:]), np.maximum(places[at[1:] - 1] + 1, edges[:-1])


def _among(marked: Tensor, starts: np.ndarray, stops: np.ndarray) -> int:
    before = np.append(0, marked.numpy().cumsum())
    return int((before[stops] - before[starts]).sum())


def needed_in(anatomy: Anatomy, asked: dict[str, Any], marks: Marks, shares: bool) -> Needed | None:
    """Return None for a call with no padding, and for one that returns what the model computes there.

    Little padding counts as none, unless the call `shares` tokens: it may be much beside those that are left.
    """
    labels, main, mask = asked.get(SCORED, asked.get("labels")), main_input(asked), asked.get("attention_mask")
    is_per_token = isinstance(labels, Tensor) and main is not None and labels.shape == main.shape[:2]
    wishes = ("return_logits", "return_shards", "logits_to_keep")
    if not is_per_token or any(isinstance(asked.get(name), Tensor) or asked.get(name) for name in wishes):
        return None
    if not (mask is None or (isinstance(mask, Tensor) and mask.ndim == 2)):
        return None
    scored = on_host(asked[SCORED] if SCORED in asked else asked["labels"] != IGNORED)
    if SCORED not in asked:
        scored[:, :-1] |= scored[:, 1:].clone()  # a causal model scores a label one place earlier
    if isinstance(shifted := asked.get("shift_labels"), Tensor) and shifted.numel() == scored.numel():
        scored |= on_host(shifted != IGNORED).view_as(scored)
    if scored.all():
        return None
    found = Needed(torch.ones_like(scored) if marks.real is None else scored | marks.real, scored)
    documents = documents_of(marks.likely, len(scored))
    every = Kept.of_all(None if documents is None else tuple(map(tuple, documents)), *scored.shape)
    if not (shares or found.under(every, causal=True, from_the_start=False, least=1).saves_enough):
        return None
    has_states = asked.get("output_hidden_states")
    has_states = getattr(anatomy.config, "output_hidden_states", False) if has_states is None else has_states
    return None if has_states or records_inside(anatomy, asked) else found


class Gain(NamedTuple):
    """What a packed row may gain for a call, beside leaving tokens out."""

    shares: bool
    deals: bool
    has_rows: bool


class History:
    """Whether each kind of call of one model has read its tokens only where they were packed."""

    def __init__(self) -> None:
        self.known: dict[Hashable, bool] = {}
        self.apart: set[Hashable] = set()  # those whose code has mixed other tensors into shared tokens
        self._is_standard: dict[str, bool] = {}  # the layers' attention, by its name

    def mode(self, kind: Hashable, anatomy: Anatomy, attention: str, mesh: Mesh, gain: Gain) -> Mode:
        if self.known.get(kind) is False:  # a trial still shares tokens and deals them out
            return Mode.TRY if gain.shares or gain.deals else Mode.KEEP
        # Rows that become one take more graphs, which only sharing is worth.
        is_worth_a_graph = gain.shares or (gain.deals and not gain.has_rows)
        if not is_worth_a_graph and any("_seqpar_compiled" in vars(layer) for layer in anatomy.stack):
            return Mode.KEEP
        # An attention function of the model's own reads the stock mask.
        if attention not in self._is_standard or not self.known.get(kind):
            self._is_standard[attention] = all(uses_standard_attention(layer, attention) for layer in anatomy.stack)
        if not self._is_standard[attention]:
            return Mode.KEEP
        if kind in self.known or (_is_stock(anatomy) and _may_restart(anatomy, mesh)):
            return Mode.DROP
        # A trial has other tokens to draw for than later passes, so a resumed run would not repeat its dropout.
        return Mode.KEEP if has_dropout(anatomy) else Mode.TRY

    def before_a_restart(self, kind: Hashable, anatomy: Anatomy, mesh: Mesh) -> None:
        self.known[kind] = False
        if not _may_restart(anatomy, mesh):
            raise SeqparError(
                f"{type(anatomy.model).__name__} reads tokens of padding in this batch, and read none in earlier ones, "
                "so they were left out. The pass cannot start again while other groups share its weights. Pass "
                "return_logits=True, which computes all tokens."
            )


def _is_stock(anatomy: Anatomy) -> bool:
    """Such a language model hardly ever reads its padding, and a second start of its pass would go unnoticed."""
    model = anatomy.model
    is_plain = package_of(type(model).forward) == "transformers" and model.get_output_embeddings() is not None
    return is_plain and not users_code_in(model)


def has_dropout(anatomy: Anatomy) -> bool:
    return any(
        isinstance(rate, float) and rate > 0 and _RANDOM.search(f"{type(module).__name__} {name}")
        for module in anatomy.model.modules()
        if module.training
        for name, rate in vars(module).items()
    )


def _may_restart(anatomy: Anatomy, mesh: Mesh) -> bool:
    """A second start gathers sharded weights again, which the other groups would not."""
    return not is_shared_with_other_groups([anatomy.model, *anatomy.stack], mesh)
