"""The ways in which a pass may pack its batch: with prefixes shared, padding left out and documents dealt out."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from seqpar.layout import Layout, is_dealt
from seqpar.models.layouts import Layouts
from seqpar.models.transformers.blind import blind_queries
from seqpar.models.transformers.masks import LayerMask
from seqpar.models.transformers.packing import Packing, layout_of
from seqpar.models.transformers.padding import Kept, Needed
from seqpar.models.transformers.prefixes import trees_for
from seqpar.partition.prefixes import Arrangement, side_by_side
from seqpar.partition.runs import count


class Wish(NamedTuple):
    """What a call's arguments allow."""

    needed: Needed | None  # None if every token is
    arguments: dict[str, Any] | None  # those of a call whose rows may share tokens


class Setting(NamedTuple):
    """What a pass knows at its first layer, for which the model has made its masks."""

    batch: Layout
    rows: int
    masks: Sequence[LayerMask]
    mixers: Layout | None  # the documents and padding of convolutions and recurrences, which run over padding
    is_trial: bool
    may_shift: bool


def packings(wish: Wish, setting: Setting, layouts: Layouts) -> Iterator[Packing]:
    """Yield those that gain something, the best first."""
    batch, rows, masks, mixers, is_trial, may_shift = setting
    described = [mask.layout for mask in masks] + ([] if mixers is None else [mixers])
    windows = sorted({(mask.options.causal, mask.options.window) for mask in masks}, key=repr)
    causal, is_alike = all(each[0] for each in windows), len({each.doc_lens for each in described}) == 1
    every = Kept.of_all(described[0].doc_lens if is_alike else None, rows, batch.seq_len)
    meant, least = every, batch.mesh.sp_size
    if wish.needed is not None:
        meant = wish.needed.under(every, causal=causal, from_the_start=mixers is not None, least=least)
    # Under eager attention, a token that sees no key reads all of its row.
    blind = [x for mask in masks if (x := blind_queries(mask.layout, mask.options)) is not None]

    def kept_for(meant: Kept) -> Kept | None:
        kept = every if is_trial else meant
        return None if any(map(kept.holds_any, blind)) else kept

    def packing(row: Arrangement, meant: Kept) -> Packing:
        key = "packed", batch, row.sources, row.parents, row.longest, *windows
        return Packing(row, meant, batch, layouts.get(key, partial(layout_of, row, batch, windows)))

    if wish.arguments is not None and causal and is_alike and (kept := kept_for(meant)):
        real: Tensor | None = described[-1].padding_mask
        apart = None if mixers is not None else real
        for tree in trees_for(wish.arguments, kept.with_padding_apart(apart), real, may_shift and mixers is None):
            if count(tree.sources) >= least:
                yield packing(tree, meant.with_padding_apart(apart))
    meant = meant if meant.saves_enough else every
    if (meant is not every or every.documents is not None) and (kept := kept_for(meant)):
        found = packing(side_by_side(kept.sequences(), every.tokens), meant)
        if meant is not every or is_dealt(found.layout):
            yield found
