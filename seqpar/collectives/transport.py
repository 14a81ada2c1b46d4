"""Posting one round of messages between [B, S, N, H] views, with as few copies as their strides allow."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

Shape = Sequence[int]


def post_rows(
    peers: Sequence[int],
    sources: Sequence[Tensor],
    targets: Sequence[Tensor],
    group: ProcessGroup,
    senders: Sequence[int] | None = None,
) -> list[dist.Work]:
    """Send `sources[i]` to `peers[i]` and receive `targets[i]`, in place, from it or `senders[i]`. Any may be empty.

    Each batch row is a message, because a range of tokens is contiguous within a row and not across rows.
    """
    receives, sends = [], []
    for peer, sender, source, target in zip(peers, senders or peers, sources, targets, strict=True):
        if target.numel():
            receives += [dist.P2POp(dist.irecv, row, group=group, group_peer=sender) for row in target]
        if source.numel():
            rows = source if source[0].is_contiguous() else source.contiguous()
            sends += [dist.P2POp(dist.isend, row, group=group, group_peer=peer) for row in rows]
    return dist.batch_isend_irecv(receives + sends) if receives or sends else []


def post_bundles(
    peers: Sequence[int], sources: Sequence[Tensor], shapes: Sequence[Shape], group: ProcessGroup
) -> tuple[list[dist.Work], list[Tensor]]:
    """The same as one message to each peer, at the price of a copy. Also returns where the `shapes` will arrive."""
    if len(sources) == 1:
        outgoing, sent = (
            sources[0].contiguous().view(-1),
            [sources[0].numel() * (r in peers) for r in range(group.size())],
        )
    else:
        outgoing, sent, slots = _bundle(sources[0], peers, [source.shape for source in sources], group.size())
        for slot, source in zip(slots, sources, strict=True):
            slot.copy_(source)
    incoming, received, arrivals = _bundle(sources[0], peers, shapes, group.size())
    return [dist.all_to_all_single(incoming, outgoing, received, sent, group=group, async_op=True)], arrivals


def _bundle(
    like: Tensor, peers: Sequence[int], shapes: Sequence[Shape], ranks: int
) -> tuple[Tensor, list[int], list[Tensor]]:
    """A flat buffer in the order of the ranks, each rank's share of it, and a slot in it for each shape."""
    shares, offsets = [0] * ranks, []
    for peer, shape in zip(peers, shapes, strict=True):
        offsets.append(shares[peer])
        shares[peer] += prod(shape)
    starts = list(accumulate(shares, initial=0))
    buffer, slots = like.new_empty(starts[-1]), []
    for peer, shape, offset in zip(peers, shapes, offsets, strict=True):
        _, s, n, h = shape
        slots.append(buffer.as_strided(shape, (s * n * h, n * h, h, 1), starts[peer] + offset))
    return buffer, shares, slots
