"""The tensors among a call's arguments or results, and where their tokens lie."""

import copy
import dataclasses
import itertools
from collections import UserDict
from collections.abc import Callable, Iterator, Sequence
from operator import is_
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqpar.collectives.moves import paired
from seqpar.layout import Layout

PLAIN = bool, int, float, complex, str, bytes, type(None), type(...), torch.dtype, torch.device, torch.memory_format
LEAF = Tensor, *PLAIN
_SEQUENCES = list, tuple
_MOST_GUESSES = 12


class Shard(NamedTuple):
    """A tensor's `dim` is [outer, tokens, inner] flattened. `sequence` is 1 for the keys of cross attention."""

    dim: int
    outer: int = 1
    inner: int = 1
    sequence: int = 0
    # In a wrapped module: how many tokens stand before and after the rank's own. Every rank holds the same ones, unless
    # they are the neighbours of a halo.
    margins: tuple[int, int] = (0, 0)
    is_halo: bool = False

    @property
    def margin(self) -> int:
        return sum(self.margins)

    def shape_at(self, shape: Sequence[int], lengths: Sequence[int]) -> tuple[int, ...]:
        tokens = lengths[self.sequence] + self.margin
        return *shape[: self.dim], self.outer * tokens * self.inner, *shape[self.dim + 1 :]

    def cut(self, whole: Tensor, layout: Layout) -> Tensor:
        """This rank's tokens. In backward, every rank gets the gradient of `whole` that one device has."""

        def there(x: Tensor) -> Tensor:
            return self._along_tokens(layout.shard, x, layout.seq_len)

        if not (whole.requires_grad and torch.is_grad_enabled()):
            return there(whole)
        return paired(whole, there, lambda grad: self.gather(grad, layout) / layout.mesh.sp_size)

    def gather(self, part: Tensor, layout: Layout) -> Tensor:
        return self._along_tokens(layout.gather, part, layout.local_len)

    def _along_tokens(self, move: Callable[[Tensor, int], Tensor], x: Tensor, tokens: int) -> Tensor:
        if self.outer == self.inner == 1:
            return move(x, self.dim)
        moved = move(x.unflatten(self.dim, (self.outer, tokens, self.inner)), self.dim + 1)
        return moved.flatten(self.dim, self.dim + 2)


# For each tensor of a call or a result; None for one that is alike on all ranks.
Shards = tuple[Shard | None, ...]


def mapped(convert: Callable[[Any], Any], tree: Any) -> Any:
    """`tree` with each leaf converted. A container with no change is itself, since code may share state through it."""
    if isinstance(tree, LEAF):
        return convert(tree)
    if isinstance(tree, _SEQUENCES):
        new = [mapped(convert, x) for x in tree]
        if all(map(is_, new, tree)):
            return tree
        return type(tree)(*new) if hasattr(tree, "_fields") else type(tree)(new)
    fields: Any
    if isinstance(tree, dict | UserDict):
        fields = tree
    elif isinstance(tree, SimpleNamespace) or (dataclasses.is_dataclass(tree) and _is_record(tree)):
        fields = vars(tree)
    else:
        return convert(tree)
    changed = {name: new for name, x in fields.items() if (new := mapped(convert, x)) is not x}
    if changed:
        tree = copy.copy(tree)
        for name, x in changed.items():
            (tree if isinstance(tree, dict | UserDict) else vars(tree))[name] = x
    return tree


def _is_record(value: Any) -> bool:
    return (
        not isinstance(value, type) and hasattr(value, "__dict__") and not type(value).__module__.startswith("seqpar.")
    )


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    mapped(lambda x: found.append(x) or x, tree)  # type: ignore[func-returns-value]
    return found


def tensors_in(tree: Any) -> list[Tensor]:
    return [x for x in leaves(tree) if isinstance(x, Tensor)]


def with_tensors(tree: Any, tensors: Sequence[Any]) -> Any:
    """`tree` with other values in the place of its tensors."""
    given = iter(tensors)
    return mapped(lambda x: next(given) if isinstance(x, Tensor) else x, tree)


def guesses(options: Sequence[Sequence[Shard | None]]) -> Iterator[Shards]:
    """Choices of one option for each tensor, the likeliest first. Tensors with the same options choose alike."""
    kinds = list(dict.fromkeys(map(tuple, options)))
    for place, choice in enumerate(itertools.islice(itertools.product(*kinds), _MOST_GUESSES)):
        if place == 0 or any(choice):  # with no tokens at all, anything would pass
            yield tuple(choice[kinds.index(tuple(each))] for each in options)


def dims_of_size(shape: Sequence[int], tokens: int, sequence: int = 0) -> list[Shard]:
    """The dims that could hold `tokens`, the likeliest first."""
    likely = [1, 0] if len(shape) < 4 else [2, 1, 0]
    order = dict.fromkeys(dim for dim in (*likely, *range(len(shape))) if dim < len(shape))
    return [Shard(dim, sequence=sequence) for dim in order if shape[dim] == tokens]


def likely_shards(tensors: Sequence[Tensor], tokens: int) -> Shards:
    return tuple(next(iter(dims_of_size(x.shape, tokens)), None) for x in tensors)
