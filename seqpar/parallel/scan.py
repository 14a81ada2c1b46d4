"""`seqpar.scan`: a recurrence over the whole sequence, around a kernel that knows one device."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from seqpar._compat.torch import uncompiled
from seqpar._runtime.agreement import Summary
from seqpar._runtime.stand_in import traced_as
from seqpar.collectives.exchange import HEADS, TOKENS, Split, exchange
from seqpar.collectives.moves import Pieces
from seqpar.collectives.traffic import note_route, note_sent
from seqpar.errors import SeqparError
from seqpar.kernels.partial import wide
from seqpar.layout import (
    Layout,
    agree_once,
    check_layout,
    gathered,
    is_consecutive,
    memo,
    must_compare,
    runs_by_rank,
    trees_of,
)
from seqpar.partition.pieces import Piece, Recurrence, batches_of, pieces_of, prefers_state
from seqpar.partition.runs import Runs, count, index_of, moved
from seqpar.partition.spans import spans, split_evenly

RECURRENCE = "a recurrence"  # its kind in a count of the traffic
_ROUTES = "auto", "heads", "state"
States = dict[tuple[int, int], Tensor]  # by the row, and the place after the last token
# What a model's choice of attention's route means for its recurrences.
ROUTE_BESIDE = {"ulysses": "heads", "halo": "state", "ring": "state"}


@uncompiled
@traced_as("seqpar_scan")
def scan(
    fn: Callable[..., Any],
    *tensors: Tensor,
    layout: Layout,
    weights: Sequence[Tensor | None] = (),
    values: int | None = None,
    route: str = "auto",
    packed: bool = False,
) -> Tensor:
    """This rank's tokens of a causal recurrence over the whole sequence, whose state starts afresh in each document.

    In a tree, a document goes on from its parent's last state. Without `values`, `fn` cannot be given a state, so it
    runs over a shared prefix once for each branch.

    Args:
        fn: `fn(*tensors, *weights)` runs the recurrence along dim 1 from an empty state, and returns a tensor like its
            first. It gets any number of rows and a share of the heads, and must treat both alike and apart.
        tensors: [B, S_local, heads, ...]. One with fewer heads is shared by groups of heads, as keys are in attention.
        weights: [heads, ...] each. They are cut down to the heads that `fn` gets.
        values: For a linear recurrence, which of the tensors holds its values, [B, S_local, heads, V]. The first is
            then its queries, [B, S_local, n, K], and `fn` also takes `state=`, which is None or [B, heads, K, V]. It
            returns its output, like the values, and the last state. Both must be linear in the values and the first
            state, column by column, for any V.
        route: "heads" trades tokens for heads. "state" needs `values`, and sends only states. "auto" takes the cheaper.
        packed: `fn` gets one row, with documents end to end, and `cu_seqlens=`: an int64 tensor of their edges, from 0
            to the row's length. It must start afresh at each edge. States then have one row for each document.

    Example:
        >>> layout = seqpar.Layout(8, doc_lens=[3, 5])
        >>> sums = seqpar.scan(lambda x: x.cumsum(1), torch.ones(1, layout.local_len, 4), layout=layout)
        >>> layout.gather(sums, 1)[0, :, 0]
        tensor([1., 2., 3., 1., 2., 3., 4., 5.])
    """
    if not isinstance(layout, Layout):
        raise SeqparError(f"scan got a {type(layout).__name__} as its layout. Pass a seqpar.Layout.")
    agree_once(layout, "scan", partial(_describe, tensors, layout, weights, values, route), again=must_compare())
    mesh, heads = layout.mesh, max(x.shape[2] if x.ndim > 2 else 1 for x in tensors)

    def plain(*xs: Tensor | None, **edges: Tensor) -> Tensor:
        return fn(*xs, **edges) if values is None else fn(*xs, state=None, **edges)[0]

    whole = partial(_by_documents if layout.parents is None else _by_paths, plain, layout, packed)
    if values is not None and route == "auto" and layout.parents is not None:
        route = "state"
    elif mesh.sp_size == 1:
        return whole(tensors, weights)
    if values is not None and route == "auto":
        shape = shape_of(tensors, values)
        choose = partial(prefers_state, _pieces(layout, len(tensors[0])), shape, mesh.device.type, mesh.ring_size > 1)
        route = "state" if heads < mesh.sp_size or memo(layout, ("scan", shape, len(tensors[0])), choose) else "heads"
    note_route(RECURRENCE, "state" if route == "state" else "heads")
    if values is not None and route == "state":
        return _by_state(fn, tensors, weights, values, layout, packed, _pieces(layout, len(tensors[0])))[0]
    if heads < mesh.sp_size:  # some rank would have no head
        return layout.shard(whole([gathered(layout, x, 1) for x in tensors], weights), 1)
    return _by_heads(whole, tensors, weights, heads, layout)


def scan_to_states(
    fn: Callable[..., Any], xs: Sequence[Tensor], weights: Sequence[Any], values: int, layout: Layout, packed: bool
) -> tuple[Tensor, States]:
    """Do what `scan` does by the route "state", and also return, on every rank, the state at each document's end."""
    by_rank = [[piece._replace(has_children=True) for piece in own] for own in _pieces(layout, len(xs[0]))]
    return _by_state(fn, xs, weights, values, layout, packed, by_rank, "to states")


def shape_of(tensors: Sequence[Tensor], values: int | None) -> Recurrence:
    """One that is not linear has no state to pass."""
    heads = max(x.shape[2] if x.ndim > 2 else 1 for x in tensors)
    width = sum(x.shape[2:].numel() for x in (*tensors, tensors[values or 0]))
    keys, size = (0, 0) if values is None else (tensors[0].shape[3], tensors[values].shape[3])
    return Recurrence(heads, keys, size, width)


def _describe(xs: Sequence[Tensor], layout: Layout, weights: Sequence[Any], values: int | None, route: str) -> Summary:
    if not xs or not all(isinstance(x, Tensor) and x.ndim >= 2 for x in xs):
        raise SeqparError("scan takes one or more tensors [B, S_local, heads, ...]. Bind all else to its function.")
    counts = [x.shape[2] if x.ndim > 2 else 1 for x in xs]
    for x in xs:
        check_layout("layout", layout, layout.mesh, len(x), x.shape[1])
    fits = all(w is None or (isinstance(w, Tensor) and w.shape[:1] == (max(counts),)) for w in weights)
    if not fits or any(not n or max(counts) % n for n in counts) or len({len(x) for x in xs}) > 1:
        raise SeqparError(
            f"scan got tensors {[list(x.shape) for x in xs]}. They need one batch size and, in dim 2, head counts "
            f"that divide the largest. Each of the weights needs those {max(counts)} heads in dim 0."
        )
    if route not in _ROUTES or (route == "state" and values is None):
        raise SeqparError(f"route={route!r} is not open to this scan. Use 'auto', 'heads', or 'state' with values=.")
    if values is not None and not (
        values in range(len(xs)) and xs[0].ndim == xs[values].ndim == 4 and counts[values] == max(counts)
    ):
        raise SeqparError(
            f"values={values!r} must be the place of a tensor [B, S, heads, V], after queries [B, S, n, K]."
        )
    learned = tuple(x is not None and x.requires_grad and torch.is_grad_enabled() for x in (*xs, *weights))
    shapes = tuple((len(x), *x.shape[2:], x.dtype) for x in xs)
    return Summary({"shapes": shapes, "requires_grad": learned, "values": values, "route": route})


def _documents(layout: Layout, batch: int) -> Sequence[Sequence[int]]:
    rows = layout.doc_lens or ((layout.seq_len,),)
    return rows * (batch // len(rows))


def _pieces(layout: Layout, batch: int) -> list[list[Piece]]:
    documents, trees = _documents(layout, batch), trees_of(layout)
    return memo(layout, ("pieces", batch), lambda: [pieces_of(runs, documents, trees) for runs in runs_by_rank(layout)])


class _Calls(NamedTuple):
    """Tokens [B, length] as the inputs of a few kernel calls, with a row for each piece or with one packed row."""

    batches: list[list[Piece]]
    sources: list[Tensor] | None  # for each call, its tokens in the flattened batch; None if one call takes it as it is
    places: Tensor  # of each token among the flattened outputs
    edges: list[Tensor] | None = None  # for each packed call, those of its pieces

    @classmethod
    def of(cls, pieces: list[Piece], batch: int, length: int, device: torch.device, packed: bool) -> "_Calls":
        return (cls._packed if packed else cls._in_rows)(pieces, batch, length, device)

    @classmethod
    def _packed(cls, pieces: list[Piece], batch: int, length: int, device: torch.device) -> "_Calls":
        batches = [each for kind in (False, True) if (each := [p for p in pieces if p.continues == kind])]
        edges = [torch.tensor([0, *accumulate(len(p.tokens) for p in each)], device=device) for each in batches]
        if len(batches) == 1:
            return cls(batches, None, edges[0][:0], edges)
        runs = [range(p.row * length + p.at, p.row * length + p.at + len(p.tokens)) for each in batches for p in each]
        order, sizes = index_of(runs, device), [sum(len(p.tokens) for p in each) for each in batches]
        sources = [x[None] for x in order.split(sizes)] if sizes else []
        return cls(batches, sources, order.argsort().view(batch, length), edges)

    @classmethod
    def _in_rows(cls, pieces: list[Piece], batch: int, length: int, device: torch.device) -> "_Calls":
        batches, places = batches_of(pieces), torch.empty(batch, length, dtype=torch.int64, device="cpu")
        if len(batches) == 1 and len(pieces) == batch:
            return cls(batches, None, places[:0])
        sources, done = [], 0
        for each in batches:
            starts, sizes = torch.tensor([(p.row * length + p.at, len(p.tokens)) for p in each], device="cpu").T[
                ..., None
            ]
            steps = torch.arange(int(sizes.max()), device="cpu")
            # A row is filled up with its last token, which comes too late to change a result.
            sources.append(starts + torch.minimum(steps, sizes - 1))
            real = (steps < sizes).flatten()
            places.view(-1)[sources[-1].flatten()[real]] = done + real.nonzero().flatten()
            done += len(real)
        return cls(batches, [x.to(device) for x in sources], places.to(device))

    def inputs(self, xs: Sequence[Tensor]) -> list[Sequence[Tensor]]:
        if self.sources is None:
            return [xs if self.edges is None else [x.flatten(0, 1)[None] for x in xs]]
        order, sizes = (
            torch.cat([self.places.view(-1)[:0], *(x.flatten() for x in self.sources)]),
            [x.numel() for x in self.sources],
        )
        parts = [x.flatten(0, 1).index_select(0, order).split(sizes) if sizes else () for x in xs]
        return [[x[call].unflatten(0, index.shape) for x in parts] for call, index in enumerate(self.sources)]

    def keywords(self, call: int) -> dict[str, Tensor]:
        return {} if self.edges is None else {"cu_seqlens": self.edges[call]}

    def read(self, call: int, reads: Tensor, states: Tensor) -> Tensor:
        """Return what the tokens of a call read of their pieces' first states, which are [pieces, heads, K, V]."""
        if self.edges is None:
            return torch.einsum("bsnk,bnkv->bsnv", reads, states)
        by_piece = zip(reads.split([len(p.tokens) for p in self.batches[call]], 1), states, strict=True)
        return torch.cat([torch.einsum("bsnk,nkv->bsnv", x, state) for x, state in by_piece], 1)

    def output(self, ys: Sequence[Tensor]) -> Tensor:
        if self.sources is None:
            return ys[0] if self.edges is None else ys[0].squeeze(0).unflatten(0, (self.batches[0][-1].row + 1, -1))
        return (
            torch.cat([y.flatten(0, 1) for y in ys])
            .index_select(0, self.places.flatten())
            .unflatten(0, self.places.shape)
        )


def _by_documents(
    fn: Callable[..., Tensor], layout: Layout, packed: bool, xs: Sequence[Tensor], weights: Sequence[Any]
) -> Tensor:
    """On tensors that hold the whole sequence."""
    batch, whole, device = len(xs[0]), (range(layout.seq_len),), xs[0].device
    calls = memo(
        layout,
        ("documents", batch, device, packed),
        lambda: _Calls.of(pieces_of(whole, _documents(layout, batch)), batch, layout.seq_len, device, packed),
    )
    return calls.output([fn(*inputs, *weights, **calls.keywords(n)) for n, inputs in enumerate(calls.inputs(xs))])


def _by_paths(
    fn: Callable[..., Tensor], layout: Layout, packed: bool, xs: Sequence[Tensor], weights: Sequence[Any]
) -> Tensor:
    """On tensors that hold a whole tree. The path of each branch becomes a document."""
    batch, device, trees = len(xs[0]), xs[0].device, trees_of(layout) or ()

    def build() -> tuple[Layout, Tensor, Tensor]:
        paths = [(row, path) for row in range(batch) for path in trees[row % len(trees)].paths]
        lengths = [count(path) for _, path in paths]
        tokens = index_of((moved(run, row * layout.seq_len) for row, path in paths for run in path), device)
        own = (span[-len(path[-1]) :] for span, (_, path) in zip(spans(lengths), paths, strict=True))
        return Layout(sum(lengths), lengths, mesh=layout.mesh), tokens, index_of(own, device)

    apart, tokens, own = memo(layout, ("paths", batch, device), build)
    y = _by_documents(fn, apart, packed, [x.flatten(0, 1).index_select(0, tokens)[None] for x in xs], weights)
    return y[0].index_select(0, own).unflatten(0, (batch, -1))


def _by_heads(
    fn: Callable[..., Tensor], xs: Sequence[Tensor], weights: Sequence[Any], heads: int, layout: Layout
) -> Tensor:
    group, shares = layout.mesh.sp_group, spans(split_evenly(heads, layout.mesh.sp_size))
    mine, flat = shares[group.rank()], [_four_dims(x) for x in xs]
    sizes = [heads // x.shape[2] for x in flat]  # of the groups that share a head
    splits = [Split(layout.shard_lens, [range(s.start // n, -(-s.stop // n)) for s in shares]) for n in sizes]
    order, whole = _order(layout, xs[0].device), []
    for x, given, size in zip(exchange(flat, HEADS, splits, group, "scan"), xs, sizes, strict=True):
        if x.shape[2] > 1 and (mine.start % size or mine.stop % size):  # the share cuts through a group
            x = x.index_select(2, torch.arange(mine.start, mine.stop, device=x.device) // size - mine.start // size)
        x = x if order is None else x.index_select(1, order[1])
        whole.append(x.reshape(*x.shape[: min(given.ndim, 3)], *given.shape[3:]))
    y = fn(whole, [w if w is None else w[mine.start : mine.stop] for w in weights])
    y = y if order is None else y.index_select(1, order[0])
    (out,) = exchange([_four_dims(y)], TOKENS, [Split(layout.shard_lens, shares)], group, "scan.out")
    return out.reshape(*out.shape[:3], *y.shape[3:])


def _four_dims(x: Tensor) -> Tensor:
    return x.reshape(*x.shape[:2], *(x.shape[2:3] or [1]), x.shape[3:].numel())


def _order(layout: Layout, device: torch.device) -> tuple[Tensor, Tensor] | None:
    """The tokens in the order of the ranks, and the way back."""

    def build() -> tuple[Tensor, Tensor]:
        runs: Runs = sum(runs_by_rank(layout), ())
        return (order := index_of(runs, device)), order.argsort()

    return None if is_consecutive(layout) else memo(layout, ("order", device), build)


def _by_state(
    fn: Callable[..., Any],
    xs: Sequence[Tensor],
    weights: Sequence[Any],
    values: int,
    layout: Layout,
    packed: bool,
    by_rank: list[list[Piece]],
    kind: str = "",
) -> tuple[Tensor, States]:
    """All ranks run their pieces at once from an empty state, and then add what the true one would have given.

    A piece that continues a document gets K more columns, with values of zero and the identity as their state. They
    come out as what each token reads of the first state, and as the matrix that carries that state to the piece's end.
    """
    group, batch, like = layout.mesh.sp_group, len(xs[0]), xs[values]
    keys, (heads, size), dtype = xs[0].shape[3], like.shape[2:], wide(like.dtype)
    calls = memo(
        layout,
        ("calls", kind, batch, like.device, packed),
        lambda: _Calls.of(by_rank[group.rank()], batch, layout.local_len, like.device, packed),
    )

    def widened(call: int, *inputs: Tensor) -> Any:
        given = [torch.nn.functional.pad(x, (0, keys)) if place == values else x for place, x in enumerate(inputs)]
        state = torch.nn.functional.pad(torch.eye(keys, dtype=dtype, device=like.device), (size, 0))
        return fn(*given, *weights, state=state.repeat(len(calls.batches[call]), heads, 1, 1), **calls.keywords(call))

    # Empty slices tie the exchange into every rank's backward pass.
    tie = sum(x[:0].sum() for x in (*xs, *weights) if x is not None and x.is_floating_point())
    ys, ends = [], {}
    for call, (pieces, inputs) in enumerate(zip(calls.batches, calls.inputs(xs), strict=True)):
        y, end = (
            checkpoint(widened, call, *inputs, use_reentrant=False)
            if pieces[0].continues
            else fn(*inputs, *weights, state=None, **calls.keywords(call))
        )
        ys.append(y)
        for n, piece in enumerate(pieces):
            if piece.goes_on:
                ends[piece] = torch.nn.functional.pad(end[n : n + 1], (0, size + keys - end.shape[3])).to(dtype)
    cut = memo(layout, ("cut", kind, batch), lambda: [[p for p in own if p.goes_on] for own in by_rank])
    if not any(cut):
        return calls.output(ys) if ys else like, {}
    none = like.new_zeros(0, heads, keys, size + keys, dtype=dtype) + tie
    mine = torch.cat([none, *(ends[piece] for piece in cut[group.rank()])])
    note_sent(mine.nbytes * (group.size() - 1) * (1 + mine.requires_grad))
    everyone = mine if group.size() == 1 else Pieces(0, list(map(len, cut)), group).all_gather(mine)
    states = _states([piece for own in cut for piece in own], everyone, size)
    for call, pieces in enumerate(calls.batches):
        if pieces[0].continues:
            own, reads = ys[call].split([size, keys], 3)
            first = torch.stack([states[piece.row, piece.latest(1)[0].stop] for piece in pieces])
            ys[call] = own + calls.read(call, reads.contiguous(), first.to(reads.dtype))
    y = calls.output(ys) if ys else like
    return y + everyone[:0].sum().to(y.dtype), states


def _states(pieces: list[Piece], ends: Tensor, size: int) -> States:
    """By row, the state at the end of each piece. `ends` has each piece's own state beside its carrying matrix."""
    states: States = {}
    with torch.autocast(ends.device.type, enabled=False):
        for piece, end in sorted(zip(pieces, ends.unbind(), strict=True), key=lambda pair: pair[0].tokens.start):
            state = end[..., :size]
            if piece.continues:
                state = state + end[..., size:] @ states[piece.row, piece.latest(1)[0].stop]
            states[piece.row, piece.tokens.stop] = state
    return states
