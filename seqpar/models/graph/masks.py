"""Attention masks that a model builds as S x S tensors, read a few rows at a time to see whether they need to exist."""

from collections.abc import Callable, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.fx import Node

from seqpar.collectives.moves import all_reduce
from seqpar.layout import Layout, in_order_of
from seqpar.models.graph.capture import Captured
from seqpar.models.graph.follow import is_known_number, trace_needs
from seqpar.models.graph.nodes import Frame, GraphSplit, is_random, operands, shape, source_of
from seqpar.models.graph.patterns import Pattern, add_rows, empty_outline, is_odd, recognize
from seqpar.models.graph.rewrite import Writer
from seqpar.models.graph.runtime import Reading
from seqpar.models.graph.strategies import Strategy
from seqpar.models.graph.watch import ATTENTION, DROPOUT

ROWS = 256


def readable_masks(captured: Captured, sharded: dict[Node, Strategy], learned: set[Node]) -> dict[Node, Node]:
    """For each attention, its square mask if that follows from inputs and buffers with no communication or chance."""
    tainted = set(learned)
    for node in captured.module.graph.nodes:
        behind = not is_known_number(node) and not tainted.isdisjoint(node.all_input_nodes)
        if behind or node in sharded or is_random(node) or node.target in (DROPOUT, ATTENTION):
            tainted.add(node)
    found = {}
    for node, way in sharded.items():
        q, _, _, *masks = operands(node) if way.kind == "attention" else (node,) * 3
        if masks and masks[0] not in tainted and shape(masks[0])[-2:] == [shape(q)[2]] * 2:
            mask = masks[0]
            while mask.target is torch.ops.aten.alias.default:
                (mask,) = operands(mask)
            found[node] = mask
    return found


class MaskReader:
    def __init__(self, captured: Captured, mask: Node) -> None:
        nodes, self.frame = list(captured.module.graph.nodes), Frame(shape(mask)[-1])
        by_rows = GraphSplit(len(shape(mask)) - 2, self.frame)
        needs = trace_needs(nodes, {}, [(mask, by_rows)])
        self._rows = Writer(captured, {}, {}).write(needs, [(mask, by_rows)])
        self._whole = Writer(captured, {}, {}).write(trace_needs(nodes, {}, [(mask, None)]), [(mask, None)])
        self._follows_from_length = not any(node.op in ("placeholder", "get_attr") for node in needs)
        squares = (x for x, need in needs.items() if need.whole_for and _is_square(x, captured))
        self._square = next(squares, None)  # a step of the mask's making that cannot be done by rows
        self._known: WeakKeyDictionary[Layout, tuple[Reading, str] | None] = WeakKeyDictionary()
        self.verdict = "not read yet"

    def read(self, tensors: Sequence[Tensor], length: int, layout: Layout) -> Reading:
        """The mask of one call, for the tokens that `layout` has cut. All ranks of the group call this."""

        @cache
        def whole() -> Tensor:
            return self._whole(tensors, length, [], [])[0]

        def rows(queries: Tensor) -> Tensor:
            if self._square is None:
                tile = self._rows(tensors, length, [SimpleNamespace(positions=queries)], [])[0]
            else:
                tile = whole().index_select(-2, queries)
            return tile[(None,) * (4 - tile.ndim)]

        found = (
            self._known[layout] if layout in self._known else _as_pattern(rows, layout) or _as_key_bias(rows, layout)
        )
        if self._follows_from_length:
            self._known[layout] = found
        if found is None:
            self.verdict = "no simpler form, so every rank builds all of it"
            return Reading(layout, attn_mask=whole())
        reading, self.verdict = found
        if self._square is not None:
            self.verdict += f", but every rank builds all of it for a moment, at {source_of(self._square)}"
        return reading


def _is_square(node: Node, captured: Captured) -> bool:
    return sum(size.has(captured.length) for size in shape(node)) > 1


def _tiles(queries: Tensor) -> Sequence[Tensor]:
    """Never one row alone, which a squeeze in the model's code would take for a dim to drop."""
    return queries.tensor_split(-(-len(queries) // ROWS))


def _as_pattern(rows: Callable[[Tensor], Tensor], layout: Layout) -> tuple[Reading, str] | None:
    """Each rank outlines the rows of its own tokens."""
    mesh, outline = layout.mesh, None
    for index, queries in enumerate(_tiles(layout.positions)):
        tile = rows(queries)
        outline = empty_outline(len(tile), layout.seq_len, tile.device) if outline is None else outline
        add_rows(outline, queries, tile)
        if index == 0 and is_odd(outline):  # later tiles are not worth a wait for the device
            break
    assert outline is not None
    pattern = recognize(outline if mesh.sp_size == 1 else all_reduce(outline, mesh.sp_group))
    return None if pattern is None else (_reading_of(pattern, layout), str(pattern))


def _reading_of(pattern: Pattern, layout: Layout) -> Reading:
    options: dict[str, Any] = {"window": pattern.window} | ({"causal": True} if pattern.causal else {})
    docs: Any = pattern.doc_lens
    docs = docs[0] if docs is not None and len(docs) == 1 else docs  # one row of a mask holds for the whole batch
    if pattern.real_keys is not None:
        # Padding of the keys alone: a layout's own leaves the output at a padded place open, and the model may read it.
        options["kv_layout"] = in_order_of(layout, docs, pattern.real_keys)
    return Reading(in_order_of(layout, docs, None), **options)


def _as_key_bias(rows: Callable[[Tensor], Tensor], layout: Layout) -> tuple[Reading, str] | None:
    """The mask as one row for all queries, with or without the causal rule, if it is exactly that."""
    positions = torch.arange(layout.seq_len, device=layout.mesh.device)
    keys = rows(positions[-2:])[:, :, 1:]
    hidden = False if keys.dtype == torch.bool else -torch.inf
    causal = plain = True
    for queries in _tiles(positions):
        tile = rows(queries)
        plain = plain and bool((tile == keys).all())
        causal = causal and bool((tile == keys.where(positions <= queries[:, None], hidden)).all())
        if not (plain or causal):
            return None
    own = in_order_of(layout, None, None)
    if plain:
        return Reading(own, attn_mask=keys), "a bias for each key"
    return Reading(own, attn_mask=keys, causal=True), "causal and a bias for each key"
