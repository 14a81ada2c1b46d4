"""Giving each rank the tokens that it names, in its order and as often as it names them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from seqpar.collectives.fetch import Fetch
from seqpar.mesh import Mesh
from seqpar.partition.runs import Runs, index_of, runs_of
from seqpar.partition.transfer import transfer


class Picks:
    """Rank r holds the tokens `held[r]`, and gets those numbered in `wanted[r]`. Each travels to a rank once."""

    def __init__(self, held: Sequence[Runs], wanted: Sequence[np.ndarray], mesh: Mesh, name: str) -> None:
        distinct = list(map(runs_of, wanted))
        self._fetch = Fetch(transfer(held, distinct, mesh.sp_rank), mesh.sp_group, mesh.device, name)
        arrived, mine = index_of(distinct[mesh.sp_rank]).numpy(), wanted[mesh.sp_rank]
        is_as_wanted = np.array_equal(arrived, mine)
        self._order = None if is_as_wanted else torch.from_numpy(arrived.searchsorted(mine)).to(mesh.device)

    def __call__(self, x: Tensor) -> Tensor:
        """Tokens are in dim 0. Backward adds up the gradients of all who picked a token."""
        (y,) = self._fetch.there(x.reshape(len(x), 1, x.shape[1:].numel()))
        y = y.reshape(len(y), *x.shape[1:])
        return y if self._order is None else y.index_select(0, self._order)
