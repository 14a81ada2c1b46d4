"""How one forward pass holds its tokens: split over the group, or whole on every rank."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from seqpar._runtime.randomness import draw_seed, seeded
from seqpar.collectives.moves import all_reduce
from seqpar.errors import SeqparError
from seqpar.layout import Layout
from seqpar.mesh import Mesh
from seqpar.models.transformers.pattern import Pattern, documents_of
from seqpar.parallel.attention import attend_split, attend_whole
from seqpar.parallel.options import Options


class Tokens:
    """All `length` tokens of each of `batch` rows, on this rank. A ring is balanced for the documents `starts`."""

    def __init__(self, batch: int, length: int, mesh: Mesh, starts: Tensor | None = None) -> None:
        self.batch, self.length, self.mesh = batch, length, mesh
        fits = mesh.ring_size > 1 and starts is not None and starts.shape in ((1, length), (batch, length))
        self.layout = Layout(length, documents_of(starts, batch) if fits else None, mesh=mesh)
        self.local_len = length

    def shard(self, x: Tensor, dim: int = 1) -> Tensor:
        return x

    def gather(self, x: Tensor, dim: int = 1) -> Tensor:
        return x

    def total(self, x: Tensor) -> Tensor:
        """The sum of all ranks' terms."""
        return x

    def own_randomness(self, device: torch.device) -> AbstractContextManager:
        """For work on this rank's tokens, whose dropout must not repeat another rank's."""
        return nullcontext()

    def attend(self, q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, options: Options) -> Tensor:
        """Attention on this rank's tokens."""
        self.expect(self.length, q, k)
        return attend_whole(q, k, v, pattern.layout(self.batch, self.layout), options)

    def attend_gathered(self, q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, options: Options) -> Tensor:
        """Attention inside a layer that holds all tokens; the ranks still share its work."""
        self.expect(self.length, q, k)
        return self.gather(self.attend(self.shard(q, 2), self.shard(k, 2), self.shard(v, 2), pattern, options), 2)

    def expect(self, tokens: int, q: Tensor, k: Tensor) -> None:
        if not (q.ndim == k.ndim == 4 and len(q) == self.batch and q.shape[2] == k.shape[2] == tokens):
            raise SeqparError(
                f"An attention layer has queries {list(q.shape)} and keys {list(k.shape)}, which are not the "
                f"{self.batch} x {tokens} tokens that it was given. Only self-attention over the sequence can be split."
            )


class SplitTokens(Tokens):
    """A shard on each rank."""

    def __init__(self, batch: int, length: int, mesh: Mesh, starts: Tensor | None = None) -> None:
        super().__init__(batch, length, mesh, starts)
        self.local_len = self.layout.local_len

    def shard(self, x: Tensor, dim: int = 1) -> Tensor:
        return self.layout.shard(x, dim)

    def gather(self, x: Tensor, dim: int = 1) -> Tensor:
        return self.layout.gather(x, dim)

    def total(self, x: Tensor) -> Tensor:
        return all_reduce(x, self.mesh.sp_group)

    def own_randomness(self, device: torch.device) -> AbstractContextManager:
        return seeded(device, draw_seed(), self.mesh.sp_rank)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, options: Options) -> Tensor:
        return attend_split(q, k, v, pattern.layout(self.batch, self.layout), options)[0]


def spread(batch: int, length: int, mesh: Mesh, starts: Tensor | None) -> Tokens:
    # Models cannot run on no tokens, and a sequence shorter than the group has nothing to gain.
    return (SplitTokens if 1 < mesh.sp_size <= length else Tokens)(batch, length, mesh, starts)


def is_per_token(x: Tensor, batch: int, tokens: int) -> bool:
    """Whether `x` is [batch, tokens, ...], or has these two flattened into one as a router's scores do."""
    return len(x) == batch * tokens if x.ndim == 2 else x.ndim > 2 and x.shape[:2] == (batch, tokens)


def gather_per_token(tokens: Tokens, x: Tensor) -> Tensor:
    return tokens.gather(x.unflatten(0, (tokens.batch, -1))).flatten(0, 1) if x.ndim == 2 else tokens.gather(x)
