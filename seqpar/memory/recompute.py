"""Activation checkpointing that can spare attention, and its exchange, a second run."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from seqpar._compat.torch import saved_tensor_hooks, uncompiled
from seqpar._runtime.randomness import draw_seed, seeded
from seqpar.parallel.ulysses import Deferred, detour

T = TypeVar("T")


def checkpoint(function: Callable[..., T], /, *args: Any, keep_attention: bool = False, **kwargs: Any) -> T:
    """`function(*args, **kwargs)`, keeping only the arguments for backward, which runs it again.

    With `keep_attention`, seqpar's attention calls inside keep their results and are not run again.

    Example:
        >>> layout = seqpar.Layout(100)
        >>> q = torch.randn(1, 4, layout.local_len, 16)
        >>> block = lambda x: seqpar.attention(x, x, x, layout).tanh()
        >>> seqpar.memory.checkpoint(block, q.requires_grad_(), keep_attention=True).sum().backward()
    """
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    run = _keeping_attention if keep_attention else torch.utils.checkpoint.checkpoint
    return run(lambda *xs: function(*xs, **kwargs), *args, use_reentrant=False)


@uncompiled
def _keeping_attention(function: Callable[..., T], *args: Any, **options: Any) -> T:
    return torch.utils.checkpoint.checkpoint(function, *args, context_fn=_KeptAttention().contexts, **options)


class _KeptAttention:
    def __init__(self) -> None:
        # Attention saves its tensors as it would outside the checkpoint.
        self._hooks: Any = saved_tensor_hooks() or (Tensor.detach, lambda x: x)
        self._results: list[tuple[Any, list[bool]]] = []
        self._next = 0

    def contexts(self) -> tuple[AbstractContextManager, AbstractContextManager]:
        return _Detour(self, self._record), _Detour(self, self._replay)

    def _record(self, attend: Deferred, device: torch.device) -> Sequence[Tensor]:
        # On a stream of its own, so that skipping it later leaves the same random state.
        with seeded(device, draw_seed()), saved_tensors_hooks(*self._hooks):
            outs = attend()
        self._results.append(([self._hooks[0](x) for x in outs], [x.requires_grad for x in outs]))
        return [x.clone() for x in outs]

    def _replay(self, attend: Deferred, device: torch.device) -> Sequence[Tensor]:
        draw_seed()
        packed, learned = self._results[self._next]
        self._next += 1
        outs = (self._hooks[1](x).detach().requires_grad_(flag) for x, flag in zip(packed, learned, strict=True))
        return [x.clone() for x in outs]  # the caller may work in place


class _Detour(AbstractContextManager):
    """Unlike a generator's context, it can be entered again, for a second backward pass."""

    def __init__(self, owner: _KeptAttention, through: Callable[[Deferred, torch.device], Sequence[Tensor]]) -> None:
        self.owner, self.through = owner, through

    def __enter__(self) -> None:
        self.owner._next, self._token = 0, detour.set(self.through)

    def __exit__(self, *_: object) -> None:
        detour.reset(self._token)
