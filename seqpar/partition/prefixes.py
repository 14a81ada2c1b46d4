"""From sequences that start alike to the tree that holds each of their distinct tokens once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from seqpar.partition.runs import count, index_of
from seqpar.partition.tree import NO_PARENT

# Sequences that share next to nothing, such as a first token, stay apart if all of that adds this share of tokens.
_NEGLIGIBLE = 1 / 64


class Arrangement(NamedTuple):
    """Some tokens of a batch as one row of documents. Tokens are numbered through the flattened batch."""

    sources: tuple[range, ...]  # the tokens of each document
    parents: tuple[int, ...] | None
    places: np.ndarray  # for each token of the batch, the one in the row that stands for it, or -1
    # The same depths as `sources`, in the longest sequence of each document's family.
    longest: tuple[range, ...] = ()


@dataclass(eq=False)
class _Node:
    """The `depths` at which all sequences below it are alike. `sequence` is the first of them."""

    depths: range
    sequence: range
    children: list["_Node"] = field(default_factory=list)
    leaves: int = 1
    longest: range = range(0)


def side_by_side(sequences: Sequence[range], tokens: int) -> Arrangement:
    """Return the arrangement that shares nothing, for a batch of so many `tokens`."""
    places = np.full(tokens, -1)
    places[index_of(sequences).numpy()] = np.arange(count(sequences))
    return Arrangement(tuple(sequences), None, places)


def as_tree(sequences: Sequence[range], keys: np.ndarray) -> Arrangement:
    """Return the tree of `sequences`. Two tokens are alike if their rows of `keys` are, and those of all before."""
    order = sorted(sequences, key=lambda each: keys[each.start : each.stop].tobytes())
    shared = _pruned([0, *(_alike(keys, a, b) for a, b in pairwise(order))], count(order))
    sources, parents, longest = list[range](), list[int](), list[range]()
    waiting = [
        (root, NO_PARENT, root.longest) for root in sorted(_roots(order, shared), key=lambda x: -x.sequence.start)
    ]
    while waiting:
        node, parent, family = waiting.pop()
        # The child with most leaves goes on where its parent ends, so a path has few runs.
        waiting += [(child, len(sources), family) for child in sorted(node.children, key=lambda x: x.leaves)]
        sources.append(node.sequence[node.depths.start : node.depths.stop])
        longest.append(family[node.depths.start : node.depths.stop])
        parents.append(parent)
    places = side_by_side(sources, len(keys)).places
    for before, sequence, length in zip(order, order[1:], shared[1:], strict=False):
        places[sequence.start : sequence.start + length] = places[before.start : before.start + length]
    return Arrangement(tuple(sources), tuple(parents), places, tuple(longest))


def _alike(keys: np.ndarray, a: range, b: range) -> int:
    """Return the number of tokens with which both start."""
    length = min(len(a), len(b))
    differs = (keys[a.start : a.start + length] != keys[b.start : b.start + length]).any(1)
    return int(differs.argmax()) if differs.any() else length


def _pruned(shared: list[int], tokens: int) -> list[int]:
    rising = np.sort(shared)
    too_many = np.flatnonzero(rising.cumsum() > _NEGLIGIBLE * (tokens - rising.sum()))
    return [length if len(too_many) and length >= rising[too_many[0]] else 0 for length in shared]


def _roots(order: Sequence[range], shared: Sequence[int]) -> list[_Node]:
    """`shared[i]` is the number of tokens that sequence i has in common with the one before."""
    path = [top := _Node(range(0), range(0))]
    for sequence, length in zip(order, shared, strict=True):
        while len(path) > 1 and path[-1].depths.start >= length:
            path.pop()
        if (node := path[-1]).depths.stop > length:
            lower = _Node(range(length, node.depths.stop), node.sequence, node.children)
            node.depths, node.children = range(node.depths.start, length), [lower]
        if len(sequence) > length:
            path.append(_Node(range(length, len(sequence)), sequence))
            node.children.append(path[-1])
    nodes = list(top.children)
    for node in nodes:
        nodes += node.children
    for node in reversed(nodes):
        node.leaves = sum(child.leaves for child in node.children) or 1
        node.longest = max([node.sequence, *(child.longest for child in node.children)], key=len)
    return top.children
