"""Rows for a DataLoader: the same ones within an SP group, and others for each group."""

from typing import Any

from torch.utils.data import DistributedSampler

from seqpar.mesh import MeshLike, resolve


class GroupSampler(DistributedSampler):
    """A DistributedSampler over the SP groups instead of the ranks. Call `set_epoch` for a new order each epoch.

    Like its parent, it repeats a few rows to give all groups equally many, unless `drop_last` leaves a few out.

    Example:
        >>> rows = range(8)
        >>> loader = torch.utils.data.DataLoader(rows, sampler=seqpar.GroupSampler(rows))
        >>> len(loader) * seqpar.get_mesh().dp_size
        8
    """

    def __init__(
        self,
        dataset: Any,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        mesh: MeshLike | None = None,
    ) -> None:
        resolved = resolve(mesh)
        super().__init__(dataset, resolved.dp_size, resolved.dp_rank, shuffle, seed, drop_last)
