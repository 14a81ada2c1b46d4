"""The exchange of sequence for heads, and the custom op `seqpar::all_to_all` that stands for it in graphs.

Tensors travel as [B, S, N, H], the order in which projections and fused kernels keep them, so a range of tokens is
received in place on the way to a kernel and sent as it lies on the way back. The op shows them as [B, N, S, H] views.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from seqpar._torch import group_named, profiled
from seqpar._tracing import exempt_from_checkpoints, keep_in_order
from seqpar.agreement import Claim, agree, peers_alive
from seqpar.collectives.transport import post_bundles, post_rows

# The scatter and gather indices, as dims of [B, N, S, H].
HEADS, TOKENS = 1, 2
# Below this mean size, a message costs more than the copies that bundling adds.
BUNDLE_BELOW_BYTES = 256 * 1024
_WHAT = "the exchange around attention"
Order = tuple[int, ...]


class Split(NamedTuple):
    """For one tensor, the tokens that each rank holds on one side of the exchange and its heads on the other.

    Neighbouring ranks may share a head. On the way back, what they send for it is summed.
    """

    tokens: Sequence[int]
    heads: Sequence[range]

    def block(self, token_rank: int, head_rank: int) -> tuple[int, int]:
        """The tokens and heads of what travels between two ranks."""
        return self.tokens[token_rank], len(self.heads[head_rank])

    def extents(self, scattered: int, rank: int) -> tuple[int, int]:
        """A rank's tokens and heads when `scattered` is what is split."""
        return (
            (sum(self.tokens), len(self.heads[rank]))
            if scattered == HEADS
            else (self.tokens[rank], self.heads[-1].stop)
        )


class Target(NamedTuple):
    """A tensor that several rounds fill, head by head."""

    y: Tensor
    sums: bool  # what arrives is added to it


def exchange(
    xs: Sequence[Tensor], scatter_idx: int, splits: Sequence[Split], group: ProcessGroup, name: str
) -> Sequence[Tensor]:
    """One round for all of `xs`. HEADS takes [B, S_local, N, H] to [B, S, N_local, H], and TOKENS takes it back."""
    if torch.compiler.is_compiling():
        return transposed(exchange_as_op(transposed(xs), scatter_idx, splits, group, name))
    # The dispatcher's way into a Python op costs as much as a short sequence's whole transfer.
    return _Exchange.apply(scatter_idx, splits, group, name, *xs)


def exchange_as_op(
    xs: Sequence[Tensor], scatter_idx: int, splits: Sequence[Split], group: ProcessGroup, name: str, check: bool = False
) -> Sequence[Tensor]:
    """The same on [B, N, S, H]. `check` is for callers that could not agree on sizes beforehand."""
    tokens = [count for split in splits for count in split.tokens]
    heads = [bound for split in splits for span in split.heads for bound in (span.start, span.stop)]
    return _op(list(xs), scatter_idx, _other(scatter_idx), tokens, heads, group.rank(), group.group_name, name, check)


def start(
    xs: Sequence[Tensor],
    scatter_idx: int,
    splits: Sequence[Split],
    group: ProcessGroup,
    name: str,
    orders: Sequence[Order] | None = None,
    into: Sequence[Target] = (),
) -> Callable[[], list[Tensor]]:
    """Post one round. The result waits for it and gives its tensors: new ones, or those `into` which heads go back."""
    rank, others = group.rank(), [peer for peer in range(group.size()) if peer != group.rank()]
    with profiled(f"seqpar::{name}"), peers_alive(_WHAT):
        ys = [target.y for target in into] or _allocate(xs, scatter_idx, splits, rank, orders)
        pieces = [_cut(x, scatter_idx, split) for x, split in zip(xs, splits, strict=True)]
        peers, sources = others * len(xs), [row[peer] for row in pieces for peer in others]
        bundle = bool(others) and _is_small(xs, splits)
        in_place = scatter_idx == HEADS and not bundle
        if in_place:
            slots = [y.split_with_sizes(split.tokens, 1) for y, split in zip(ys, splits, strict=True)]
            works = post_rows(peers, sources, [row[peer] for row in slots for peer in others], group)
            for row, cut in zip(slots, pieces, strict=True):
                row[rank].copy_(cut[rank])
        else:
            shapes = [
                (x.shape[0], *split.block(*((peer, rank) if scatter_idx == HEADS else (rank, peer))), x.shape[3])
                for x, split in zip(xs, splits, strict=True)
                for peer in others
            ]
            if bundle:
                works, arrivals = post_bundles(peers, sources, shapes, group)
            else:
                arrivals = [source.new_empty(shape) for source, shape in zip(sources, shapes, strict=True)]
                works = post_rows(peers, sources, arrivals, group)

    def finish() -> list[Tensor]:
        with profiled(f"seqpar::{name}.wait"), peers_alive(_WHAT):
            for work in works:
                work.wait()
            for i, y in enumerate(() if in_place else ys):
                blocks = arrivals[i * len(others) : (i + 1) * len(others)]
                blocks.insert(rank, pieces[i][rank])
                if into:
                    _place(blocks, splits[i], into[i])
                else:
                    _join(blocks, scatter_idx, splits[i], y)
        return ys

    return finish


def _is_small(xs: Sequence[Tensor], splits: Sequence[Split]) -> bool:
    """Whether to bundle. It reads whole sizes only, so that all ranks decide alike."""
    row_elements = sum(
        sum(split.tokens) * sum(map(len, split.heads)) * x.shape[3] for x, split in zip(xs, splits, strict=True)
    )
    mean_message = row_elements * xs[0].element_size() / (len(xs) * len(splits[0].tokens) ** 2)
    return mean_message < BUNDLE_BELOW_BYTES and all(x.dtype == xs[0].dtype for x in xs)


def _other(idx: int) -> int:
    return TOKENS if idx == HEADS else HEADS


def transposed(xs: Sequence[Tensor]) -> list[Tensor]:
    """Between [B, N, S, H] and the order in which tensors travel."""
    return [x.transpose(1, 2) for x in xs]


def _allocate(
    xs: Sequence[Tensor], scatter_idx: int, splits: Sequence[Split], rank: int, orders: Sequence[Order] | None = None
) -> list[Tensor]:
    ys = []
    for i, (x, split) in enumerate(zip(xs, splits, strict=True)):
        shape = x.shape[0], *split.extents(scatter_idx, rank), x.shape[3]
        if orders is None or orders[i] == (0, 1, 2, 3):
            ys.append(x.new_empty(shape))
        else:
            ys.append(torch.empty_permuted(shape, orders[i], dtype=x.dtype, device=x.device))
    return ys


def _cut(x: Tensor, scatter_idx: int, split: Split) -> Sequence[Tensor]:
    """A view of `x` for each rank."""
    if scatter_idx == TOKENS:
        return x.split_with_sizes(split.tokens, 1)
    return [x.narrow(2, span.start, len(span)) for span in split.heads]


def _join(blocks: list[Tensor], scatter_idx: int, split: Split, y: Tensor) -> None:
    """Fill `y` from a block of each rank, in one pass. A rank shares at most its first head with earlier ranks."""
    shared = []
    if scatter_idx == TOKENS:
        for peer, (before, span) in enumerate(pairwise(split.heads), start=1):
            if span.start < before.stop:
                shared.append((span.start, blocks[peer][:, :, 0]))
                blocks[peer] = blocks[peer][:, :, 1:]
    torch.cat(blocks, dim=1 if scatter_idx == HEADS else 2, out=y)
    for head, term in shared:
        y[:, :, head].add_(term)


def _place(blocks: list[Tensor], split: Split, target: Target) -> None:
    for block, span in zip(blocks, split.heads, strict=True):
        heads = target.y.narrow(2, span.start, len(span))
        (heads.add_ if target.sums else heads.copy_)(block)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, scatter_idx: int, splits: Sequence[Split], group: ProcessGroup, name: str, *xs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.way_back = _other(scatter_idx), splits, group, f"{name}.backward"
        # Joining blocks is a copy anyway, so it can give a gradient its tensor's order and save autograd another.
        ctx.orders = [_memory_order(x) for x in xs] if scatter_idx == HEADS else None
        return tuple(start(xs, scatter_idx, splits, group, name)())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return None, None, None, None, *exchange(grads, *ctx.way_back)
        return None, None, None, None, *start(grads, *ctx.way_back, orders=ctx.orders)()  # type: ignore[misc]


def _memory_order(x: Tensor) -> Order:
    strides = x.stride()
    return (*sorted(range(3), key=lambda dim: -strides[dim]), 3)


def _unflatten(count: int, tokens: list[int], heads: list[int]) -> list[Split]:
    ranks = len(tokens) // count
    spans = [range(start, stop) for start, stop in zip(heads[::2], heads[1::2], strict=True)]
    return [Split(tokens[i : i + ranks], spans[i : i + ranks]) for i in range(0, len(tokens), ranks)]


@torch.library.custom_op("seqpar::all_to_all", mutates_args=())
def _op(
    xs: list[Tensor],
    scatter_idx: int,
    gather_idx: int,
    tokens: list[int],
    heads: list[int],
    rank: int,
    group_name: str,
    name: str,
    check: bool,
) -> list[Tensor]:
    group, splits = group_named(group_name), _unflatten(len(xs), tokens, heads)
    if check:
        agree(group, "a compiled all_to_all", lambda: _claim(xs[0], scatter_idx, splits[0]))
    return transposed(start(transposed(xs), scatter_idx, splits, group, name)())


@_op.register_fake
def _fake(
    xs: list[Tensor], scatter_idx: int, gather_idx: int, tokens: list[int], heads: list[int], rank: int, *_: object
) -> list[Tensor]:
    return transposed(_allocate(xs, scatter_idx, _unflatten(len(xs), tokens, heads), rank))


def _claim(x: Tensor, scatter_idx: int, split: Split) -> Claim:
    facts = {"batch size": len(x), "head size": x.shape[3], "dtype": x.dtype, "scatter_idx": scatter_idx}
    return Claim(
        facts | {"tokens (if uneven, pass layout=)": split.tokens, "heads (if uneven, pass heads=)": split.heads}
    )


def _remember(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    ctx.arguments = inputs[1:-1]


def _backward(ctx: Any, grads: list[Tensor]) -> tuple:
    scatter_idx, gather_idx, tokens, heads, rank, group_name, name = ctx.arguments
    exempt_from_checkpoints()
    return _op(grads, gather_idx, scatter_idx, tokens, heads, rank, group_name, f"{name}.backward", False), *[None] * 8


_op.register_autograd(_backward, setup_context=_remember)
keep_in_order(_op)
