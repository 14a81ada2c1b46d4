"""The exchange of sequence for heads, and the custom op `seqpar::all_to_all` that stands for it in graphs.

A round is one message to each peer, which lies token by token: each token's rows, and in each row its heads of q, k and
v side by side. So on the way to a kernel the messages are received in place, and the results are views of one buffer.
On the way back, messages that have to be packed borrow the memory of the results.
Tensors are passed as [B, S, N, H]. The op shows them as [B, N, S, H] views.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from seqpar._compat.torch import group_named
from seqpar._compat.tracing import exempt_from_checkpoints, keep_in_order
from seqpar._runtime.agreement import Summary, agree
from seqpar.collectives.transport import Messages, post, post_as_one, width

# The scatter and gather indices, as dims of [B, N, S, H].
HEADS, TOKENS = 1, 2
Order = tuple[int, ...]
# From this size of a row's message, each tensor travels alone in the round's batch: packing costs more than posting.
APART_FROM_BYTES = 2 << 20
# Below this mean size of a message, the round is one all-to-all: posting costs more than copying the messages together.
AS_ONE_BELOW_BYTES = 1 << 20


class Split(NamedTuple):
    """For one tensor, the tokens that each rank holds on one side of the exchange and its heads on the other.

    Neighbouring ranks may share a head. On the way back, what they send for it is summed.
    """

    tokens: Sequence[int]
    heads: Sequence[range]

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
    # The dispatcher's way into a Python op costs as much as a short sequence's whole transfer.
    return _Exchange.apply((scatter_idx, splits, group, name), *xs)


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
    rank, ranks, batch, kinds = group.rank(), group.size(), xs[0].shape[0], []
    for x, (tokens, heads) in zip(xs, splits, strict=True):
        kinds.append((tuple(tokens), tuple(heads), x.shape[3], x.dtype))
    row_bytes = sum(splits[0].tokens) * splits[0].heads[-1].stop * xs[0].shape[3] * xs[0].element_size()
    bundles = _bundles(tuple(kinds), batch, rank, row_bytes >= APART_FROM_BYTES * ranks**2)
    outgoing: list[tuple[int, Tensor]] = []
    incoming: list[tuple[int, Tensor]] = []
    ys: list[Any] = [None] * len(xs)
    # Each bundle leaves one step for later: the copy of this rank's own part, or the joining of what has arrived.
    steps = []
    for bundle in bundles:
        if scatter_idx == HEADS:
            steps.append(_to_heads(xs, bundle, rank, outgoing, incoming, ys))
        else:
            steps.append(_to_tokens(xs, bundle, rank, outgoing, incoming, ys, orders, into))
    is_small = ranks > 1 and len(bundles) == 1 and 0 < bundles[0].total_bytes < AS_ONE_BELOW_BYTES * ranks**2
    wait = (post_as_one if is_small else post)(outgoing, incoming, group, name)
    while steps and scatter_idx == HEADS:
        steps.pop()()

    def finish() -> list[Tensor]:
        wait()
        while steps:
            steps.pop()()
        return ys

    return finish


class _Form(NamedTuple):
    """A message's shape, and for each tensor in it the shape, strides and offset of its [B, tokens, n, H] view."""

    shape: tuple[int, int, int]
    views: tuple[tuple[tuple[int, ...], tuple[int, ...], int], ...]


class _Bundle(NamedTuple):
    """The tensors of a round that share their messages, as one rank sees them."""

    members: tuple[int, ...]  # their places in the round
    splits: tuple[Split, ...]
    my_tokens: tuple[_Form, ...]  # this rank's tokens with each rank's heads
    my_heads: tuple[_Form, ...]  # each rank's tokens with this rank's heads
    whole: _Form  # all tokens with this rank's heads
    shards: tuple[tuple[int, ...], ...]  # each tensor's shape with this rank's tokens and all heads
    total_bytes: int  # over all ranks, and so equal on all of them


_Kind = tuple[tuple[int, ...], tuple[range, ...], int, torch.dtype]  # a tensor's split, head size and dtype


@lru_cache(maxsize=256)
def _bundles(kinds: tuple[_Kind, ...], batch: int, rank: int, apart: bool) -> tuple[_Bundle, ...]:
    """Work out the sizes of a round's messages, which all layers and both directions have in common."""
    # A message is of one dtype and one run of tokens, so cross attention or a second stream takes another.
    alike: dict[object, list[int]] = {}
    for i, (tokens, _, _, dtype) in enumerate(kinds):
        alike.setdefault((dtype, apart and i, tokens), []).append(i)
    return tuple(_bundle({i: kinds[i] for i in members}, batch, rank) for members in alike.values())


def _bundle(kinds: dict[int, _Kind], batch: int, rank: int) -> _Bundle:
    tokens, _, _, dtype = next(iter(kinds.values()))
    by_rank = [[(len(heads[peer]), size) for _, heads, size, _ in kinds.values()] for peer in range(len(tokens))]
    return _Bundle(
        tuple(kinds),
        tuple(Split(tokens, heads) for _, heads, _, _ in kinds.values()),
        tuple(_form(tokens[rank], batch, heads) for heads in by_rank),
        tuple(_form(count, batch, by_rank[rank]) for count in tokens),
        _form(sum(tokens), batch, by_rank[rank]),
        tuple((batch, tokens[rank], heads[-1].stop, size) for _, heads, size, _ in kinds.values()),
        batch * sum(tokens) * sum(map(width, by_rank)) * dtype.itemsize,
    )


def _form(tokens: int, batch: int, heads: Sequence[tuple[int, int]]) -> _Form:
    row, at, views = width(heads), 0, []
    for count, size in heads:
        views.append(((batch, tokens, count, size), (max(row, 1), batch * max(row, 1), size, 1), at))
        at += count * size
    return _Form((tokens, batch, row), tuple(views))


def _to_heads(
    xs: Sequence[Tensor], bundle: _Bundle, rank: int, outgoing: Messages, incoming: Messages, ys: list[Tensor]
) -> Callable[[], object]:
    """Add the bundle's messages and results to the lists. Return the step that copies this rank's own part."""
    like = xs[bundle.members[0]]
    whole = like.new_empty(bundle.whole.shape)
    for i, view in zip(bundle.members, bundle.whole.views, strict=True):
        ys[i] = whole.as_strided(*view).data  # unlike views, these may each be changed in place
    for peer, slot in enumerate(whole.split_with_sizes(bundle.splits[0].tokens)):
        pieces = []
        for i, (_, heads) in zip(bundle.members, bundle.splits, strict=True):
            pieces.append(xs[i].narrow(2, heads[peer].start, len(heads[peer])))
        if peer == rank:
            copy_own = partial(_pack, pieces, bundle.my_tokens[peer], slot)
        else:
            form, message = bundle.my_tokens[peer], _as_message(pieces)
            outgoing.append((peer, _pack(pieces, form, like.new_empty(form.shape)) if message is None else message))
            incoming.append((peer, slot))
    return copy_own


def _to_tokens(
    xs: Sequence[Tensor],
    bundle: _Bundle,
    rank: int,
    outgoing: Messages,
    incoming: Messages,
    ys: list[Tensor],
    orders: Sequence[Order] | None,
    into: Sequence[Target],
) -> Callable[[], object]:
    """Add the bundle's messages to the lists. Return the step that fills in its results once they have passed."""
    like, cuts, by_peer = xs[bundle.members[0]], [], []
    sizes = [] if into else list(map(math.prod, bundle.shards))
    memory, lent = like.new_empty(sum(sizes)), 0
    for i in bundle.members:
        cuts.append(xs[i].split_with_sizes(bundle.splits[0].tokens, 1))
    for peer, pieces in enumerate(zip(*cuts, strict=True)):
        if peer == rank:
            by_peer.append(pieces)
            continue
        if (message := _as_message(pieces)) is None:
            form = bundle.my_heads[peer]
            size = math.prod(form.shape)
            if lent + size <= sum(sizes):  # nothing reads the results' memory until the round is over
                message, lent = memory[lent : lent + size].view(form.shape), lent + size
            message = _pack(pieces, form, like.new_empty(form.shape) if message is None else message)
        arriving, slots = like.new_empty(bundle.my_tokens[peer].shape), []
        for view in bundle.my_tokens[peer].views:
            slots.append(arriving.as_strided(*view))
        outgoing.append((peer, message))
        incoming.append((peer, arriving))
        by_peer.append(tuple(slots))

    def fill() -> None:
        results = () if into else memory.split_with_sizes(sizes)
        for at, (i, *blocks) in enumerate(zip(bundle.members, *by_peer, strict=True)):
            if into:
                ys[i] = _place(blocks, bundle.splits[at], into[i])
            else:
                shape = bundle.shards[at]
                y = _in_order(results[at], shape, orders[i]) if orders else results[at].view(shape)
                ys[i] = _join(blocks, bundle.splits[at], y).data

    return fill


def _as_message(pieces: Sequence[Tensor]) -> Tensor | None:
    """Return the one piece that lies as a message does already, or None if packing is needed."""
    return message if len(pieces) == 1 and (message := pieces[0].transpose(0, 1)).is_contiguous() else None


def _pack(pieces: Sequence[Tensor], form: _Form, message: Tensor) -> Tensor:
    first = message.storage_offset()
    for piece, (shape, strides, at) in zip(pieces, form.views, strict=True):
        message.as_strided(shape, strides, first + at).copy_(piece)
    return message


def _other(idx: int) -> int:
    return TOKENS if idx == HEADS else HEADS


def transposed(xs: Sequence[Tensor]) -> list[Tensor]:
    """Between [B, N, S, H] and the order in which tensors travel."""
    return [x.transpose(1, 2) for x in xs]


def _shape(x: Tensor, split: Split, scatter_idx: int, rank: int) -> tuple[int, ...]:
    return x.shape[0], *split.extents(scatter_idx, rank), x.shape[3]


def _in_order(memory: Tensor, shape: Sequence[int], order: Order) -> Tensor:
    return memory.view([shape[dim] for dim in order]).permute([order.index(dim) for dim in range(4)])


def _join(blocks: list[Tensor], split: Split, y: Tensor) -> Tensor:
    """Fill `y` from a block of each rank, in one pass. A rank shares at most its first head with earlier ranks."""
    shared = []
    for peer, (before, span) in enumerate(pairwise(split.heads), start=1):
        if span.start < before.stop:
            shared.append((span.start, blocks[peer][:, :, 0]))
            blocks[peer] = blocks[peer][:, :, 1:]
    torch.cat(blocks, dim=2, out=y)
    for head, term in shared:
        y[:, :, head].add_(term)
    return y


def _place(blocks: Sequence[Tensor], split: Split, target: Target) -> Tensor:
    for block, span in zip(blocks, split.heads, strict=True):
        heads = target.y.narrow(2, span.start, len(span))
        (heads.add_ if target.sums else heads.copy_)(block)
    return target.y


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, how: tuple[int, Sequence[Split], ProcessGroup, str], *xs: Tensor) -> tuple[Tensor, ...]:
        ctx.how, ctx.strides = how, list(map(Tensor.stride, xs))
        return tuple(start(xs, *how)())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        scatter_idx, splits, group, name = ctx.how
        way_back = _other(scatter_idx), splits, group, f"{name}.backward"
        if torch.is_grad_enabled():
            return None, *exchange(grads, *way_back)
        # Joining blocks is a copy anyway, so it can give a gradient its tensor's order and save autograd another.
        orders = list(map(_memory_order, ctx.strides)) if scatter_idx == HEADS else None
        return None, *start(grads, *way_back, orders=orders)()


def _memory_order(strides: Sequence[int]) -> Order:
    return (*sorted(range(3), key=strides.__getitem__, reverse=True), 3)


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
    return transposed([y.contiguous() for y in start(transposed(xs), scatter_idx, splits, group, name)()])


def _fake(
    xs: list[Tensor], scatter_idx: int, gather_idx: int, tokens: list[int], heads: list[int], rank: int, *_: object
) -> list[Tensor]:
    splits = _unflatten(len(xs), tokens, heads)
    return transposed([x.new_empty(_shape(x, split, scatter_idx, rank)) for x, split in zip(xs, splits, strict=True)])


def _claim(x: Tensor, scatter_idx: int, split: Split) -> Summary:
    facts = {"batch size": len(x), "head size": x.shape[3], "dtype": x.dtype, "scatter_idx": scatter_idx}
    return Summary(
        facts | {"tokens (if uneven, pass layout=)": split.tokens, "heads (if uneven, pass heads=)": split.heads}
    )


def _remember(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    ctx.arguments = inputs[1:-1]


def _backward(ctx: Any, grads: list[Tensor]) -> tuple:
    scatter_idx, gather_idx, tokens, heads, rank, group_name, name = ctx.arguments
    exempt_from_checkpoints()
    return _op(grads, gather_idx, scatter_idx, tokens, heads, rank, group_name, f"{name}.backward", False), *[None] * 8


_op.register_autograd(_backward, setup_context=_remember)
keep_in_order(_op, _fake)
