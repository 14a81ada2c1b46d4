"""Which tokens of a pass the output layer runs on, and the way from their results back to the batch's rows."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from seqpar.collectives.picks import Picks
from seqpar.layout import Layout, runs_by_rank
from seqpar.mesh import Mesh
from seqpar.models.transformers.marks import on_host
from seqpar.models.transformers.packing import Packing
from seqpar.partition.runs import Runs
from seqpar.partition.spans import as_slice, split_evenly


class Chosen:
    """The places at which `wanted` [B, S] is true, cut evenly over the ranks. Each rank gets at least one."""

    def __init__(self, wanted: Tensor, mesh: Mesh) -> None:
        self.size, self.places = wanted.shape, np.flatnonzero(on_host(wanted).numpy())
        self.layout = _evenly(len(self.places), mesh)

    def shard(self, x: Tensor, fill: int) -> Tensor:
        """Return [1, this rank's places, ...] of the whole `x` [B, S, ...]."""
        own = self.places[_own(self.layout)]
        spare = x.new_full((self.layout.local_len - len(own), *x.shape[2:]), fill)
        return torch.cat([x.flatten(0, 1)[torch.from_numpy(own).to(x.device)], spare])[None]

    def picks(self, held: list[Runs], places: np.ndarray | None = None) -> Picks:
        """`places` has, for each token of the batch, its number among those that are `held`."""
        return _picks(held, self.places if places is None else places[self.places], self.layout)

    def gather(self, x: Tensor) -> Tensor:
        """Return [B, S, ...] from every rank's [1, its places, ...], with zeros at all other places."""
        found, at = self.layout.gather(x, 1)[0, : len(self.places)], torch.from_numpy(self.places).to(x.device)
        return found.new_zeros(self.size.numel(), *x.shape[2:]).index_copy(0, at, found).unflatten(0, self.size)


class Targets(Protocol):
    """This rank's targets, [rows, tokens]. A loss that is summed counts each `weights` times."""

    own: Tensor
    weights: Tensor | None

    def pick(self, local: Tensor) -> Tensor:
        """Return the hidden states or logits of `own`, from this rank's shard of them."""
        ...

    def gather(self, x: Tensor) -> Tensor:
        """Return [B, S, ...] from every rank's results."""
        ...


class InPlace:
    """Each token has its own target, and stays where it is."""

    weights: Tensor | None = None

    def __init__(self, targets: Tensor, cut: Layout | Packing) -> None:
        self.own, self._cut = cut.shard(targets, 1), cut

    def pick(self, local: Tensor) -> Tensor:
        return local

    def gather(self, x: Tensor) -> Tensor:
        return self._cut.gather(x, 1)


class Distinct:
    """A shared token may have another target in each row. The distinct pairs are cut evenly over the ranks."""

    weights: Tensor | None

    def __init__(self, targets: Tensor, ignored: int, packing: Packing) -> None:
        flat, self._size = targets.flatten().cpu().numpy(), targets.shape
        counted = np.flatnonzero(flat != ignored)
        classes = flat.max(initial=0) + 1
        pairs, which, repeats = np.unique(
            packing.row.places[counted] * classes + flat[counted], return_inverse=True, return_counts=True
        )
        self._layout = layout = _evenly(len(pairs), packing.mesh)
        self._picks = _picks(runs_by_rank(packing.layout), pairs // classes, layout)

        def own(x: np.ndarray, fill: int) -> Tensor:
            filled = np.pad(x, (0, layout.seq_len - len(x)), constant_values=fill)
            return torch.from_numpy(filled[_own(layout)]).to(targets.device)[None]

        self.own, self.weights = own(pairs % classes, ignored), own(repeats, 0)
        self._counted, self._which = (torch.from_numpy(x).to(targets.device) for x in (counted, which))

    def pick(self, local: Tensor) -> Tensor:
        return self._picks(local[0])[None]

    def gather(self, x: Tensor) -> Tensor:
        found = self._layout.gather(x, 1)[0].index_select(0, self._which)
        whole = found.new_zeros(self._size.numel(), *x.shape[2:]).index_copy(0, self._counted, found)
        return whole.unflatten(0, self._size)


def _evenly(count: int, mesh: Mesh) -> Layout:
    sizes = split_evenly(max(count, mesh.sp_size), mesh.sp_size)
    return Layout(sum(sizes), shard_lens=sizes, mesh=mesh)


def _own(layout: Layout) -> slice:
    return as_slice(runs_by_rank(layout)[layout.mesh.sp_rank][0])


def _picks(held: list[Runs], tokens: np.ndarray, layout: Layout) -> Picks:
    """A rank that has no token to work on takes the first, whose result nobody reads."""
    filled = np.pad(tokens, (0, layout.seq_len - len(tokens)))
    return Picks(held, [filled[as_slice(runs[0])] for runs in runs_by_rank(layout)], layout.mesh, "targets")
