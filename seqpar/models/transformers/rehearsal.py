"""Playing one rank's part alone, against a recording of the whole sequence.

One token of the shard is set to NaN. Whatever mixes tokens spreads it, however small its weights and at any precision.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from seqpar._compat.torch import TorchDispatchMode
from seqpar.mesh import Mesh
from seqpar.models.transformers.pattern import Pattern
from seqpar.models.transformers.tokens import Tokens
from seqpar.parallel.options import Options


class Mismatch(Exception):
    """A shard does not give its part of the whole sequence's result."""


@dataclass
class Recording:
    """One call of a layer on the whole sequence."""

    arguments: dict[str, Any]
    attention: list[tuple[Tensor, Tensor, Tensor, Tensor]] = field(default_factory=list)  # q, k, v, out
    result: Any = None


def close(got: Tensor, expected: Tensor, precision: torch.dtype) -> bool:
    """Compare tensors [tokens, ...] token by token."""
    if got.shape != expected.shape:
        return False
    if not (got.is_floating_point() or got.is_complex()):
        return torch.equal(got, expected)
    got, expected = (
        x.reshape(len(x), -1).cpu().to(torch.complex128 if x.is_complex() else torch.float64) for x in (got, expected)
    )
    errors = (got - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    if precision in (torch.float32, torch.float64):
        return bool(errors.max() < 1e-4)
    # In 16 bits, rounding alone can send a few tokens to another expert.
    return bool(errors.isfinite().all() and errors.median() < 0.08)


class Rehearsal(Tokens):
    """A shard from the middle of the sequence, so that it has two edges and does not start at position 0."""

    def __init__(self, batch: int, length: int, mesh: Mesh, precision: torch.dtype, *, exact: bool) -> None:
        super().__init__(batch, length, mesh)
        self.start, self.local_len, self.precision = max(length // 4, 1), min(7, (length + 1) // 2), precision
        self.spoiled = self.local_len // 2
        self.attention: Iterator[tuple[Tensor, Tensor, Tensor, Tensor]] = iter(())
        # With dropout on, only the spread of NaN can be judged.
        self.exact = exact

    def shard(self, x: Tensor, dim: int = 1) -> Tensor:
        return x.narrow(dim, self.start, self.local_len).clone(memory_format=torch.contiguous_format)

    def spoil(self, x: Tensor, *, local: bool) -> Tensor:
        x = x.clone()
        x[:, self.spoiled if local else self.start + self.spoiled] = torch.nan
        return x

    def check(self, what: str, got: Tensor, whole: Tensor, dim: int = 1) -> None:
        """Raise unless `got` is this shard of `whole`, the spoiled token aside."""
        expected = self.shard(whole, dim)
        if got.ndim == expected.ndim and got.shape[dim] == self.local_len:
            clean = [token for token in range(self.local_len) if token != self.spoiled]
            got, expected = (x.movedim(dim, 0)[clean] for x in torch.broadcast_tensors(got, expected))
            if close(got, expected, self.precision) if self.exact else got.isfinite().all():
                return
        raise Mismatch(f"{what} depends on other tokens")

    def attend(self, q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, options: Options) -> Tensor:
        *inputs, out = next(self.attention)
        for name, got, whole in zip(("query", "key", "value"), (q, k, v), inputs, strict=True):
            self.check(f"a {name}", got, whole, dim=2)
        if options.attn_mask is not None and (
            self.local_len in options.attn_mask.shape[-2:] or options.attn_mask.isnan().any()
        ):
            raise Mismatch("it makes its mask from its input")
        return self.shard(out, 2)


class NoCounting(TorchDispatchMode):
    """Catches code that numbers the tokens it was given, whose effect may start only beyond the probe's length."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.tokens = tokens

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = func(*args, **kwargs or {})
        if func.overloadpacket is torch.ops.aten.arange and result.numel() == self.tokens:
            raise Mismatch("it takes positions from the length of its input")
        return result
