"""Attention masks that a model builds as S x S tensors, read a few rows at a time to see whether they need to exist."""

from collections.abc import Sequence
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.fx import Node

from seqpar.compiler.capture import Captured
from seqpar.compiler.follow import is_known_number, trace_needs
from seqpar.compiler.nodes import Frame, Split, is_random, operands, shape
from seqpar.compiler.rewrite import Writer
from seqpar.compiler.rules import Way
from seqpar.compiler.watch import ATTENTION, DROPOUT

ROWS = 1024
# What to pass for attn_mask and for causal.
Reading = tuple[Tensor | None, bool]


def readable_masks(captured: Captured, sharded: dict[Node, Way], learned: set[Node]) -> dict[Node, Node]:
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
        nodes, self._size, self._length = list(captured.module.graph.nodes), shape(mask)[-1], captured.length
        by_rows = Split(len(shape(mask)) - 2, Frame(self._size))
        needs = trace_needs(nodes, {}, [(mask, by_rows)])
        self._rows = Writer(captured, {}, {}).write(needs, [(mask, by_rows)])
        self._whole = Writer(captured, {}, {}).write(trace_needs(nodes, {}, [(mask, None)]), [(mask, None)])
        self._by_length: dict[int, bool] | None = (
            None if any(node.op in ("placeholder", "get_attr") for node in needs) else {}
        )
        self.verdict = "not read yet"

    def read(self, tensors: Sequence[Tensor], length: int, device: torch.device) -> Reading:
        if self._by_length is not None and length in self._by_length:
            return None, self._by_length[length]
        reading = self._describe(tensors, length, device)
        if reading is None:
            self.verdict = "no simpler form, so every rank builds all of it"
            return self._whole(tensors, length, [], [])[0], False
        keys, causal = reading
        self.verdict = " and ".join(["causal"] * causal + ["key padding"] * (keys is not None)) or "hides nothing"
        if self._by_length is not None and keys is None:
            self._by_length[length] = causal
        return reading

    def _describe(self, tensors: Sequence[Tensor], length: int, device: torch.device) -> Reading | None:
        """The mask as one row for all queries, with or without the causal rule, if it is exactly that."""
        positions = torch.arange(int(self._size.subs(self._length, length)), device=device)

        def rows(which: Tensor) -> Tensor:
            return self._rows(tensors, length, [SimpleNamespace(positions=which)], [])[0]

        # Never one row alone, which a squeeze in the model's code would take for a dim to drop.
        keys = rows(positions[-2:])[..., 1:, :]
        shown, hidden = (True, False) if keys.dtype == torch.bool else (0.0, -torch.inf)
        causal = plain = True
        for which in positions.tensor_split(-(-len(positions) // ROWS)):
            tile = rows(which)
            plain = plain and bool((tile == keys).all())
            causal = causal and bool((tile == keys.where(positions <= which[:, None], hidden)).all())
            if not (plain or causal):
                return None
        return None if bool((keys == shown).all()) else keys, not plain
