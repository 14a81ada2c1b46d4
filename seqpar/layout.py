"""The immutable description of one batch: its length, documents and padding, and which tokens each rank holds."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from seqpar._compat.torch import backward_pass_number, has_storage, version_of
from seqpar._runtime.agreement import Summary, agree, fingerprint
from seqpar._runtime.handles import behind, give_handle
from seqpar._runtime.opaque import body, opaque
from seqpar._runtime.stand_in import traced_as
from seqpar.collectives.moves import Pieces
from seqpar.errors import SeqparError
from seqpar.mesh import Mesh, MeshLike, latest_cuts, resolve
from seqpar.partition.given import counts_of, read_documents, read_padding, read_parents
from seqpar.partition.order import shard_runs
from seqpar.partition.runs import Runs, count, in_every_row, index_of
from seqpar.partition.spans import split_evenly
from seqpar.partition.tree import Tree

_MEMO_SIZE = 32
T = TypeVar("T")
DocLens = Sequence[Sequence[int]] | Sequence[int] | Tensor
_compared = ContextVar("seqpar_compared", default=False)
_CONSECUTIVE = "consecutive pieces"


class _Mark(NamedTuple):
    """What the storage of a shard under a ring says of it, for as long as nothing writes to it."""

    shard_lens: tuple[int, ...]
    order: str
    version: int


class Layout:
    """One batch of `seq_len` tokens per row, split over the ranks of an SP group. Building one costs no communication.

    Under a ring, and without `shard_lens`, a rank's tokens are not consecutive: they are chosen, by the documents, so
    that causal work is even. Cut all tensors of a batch with the layout that their attention gets.

    Args:
        doc_lens: For each batch row, the lengths of its packed documents. A flat list holds for every row.
        padding_mask: [B, S], true or 1 on real tokens.
        parents: For each document, the number of the one that it continues, or None. Under causal attention it then
            sees all its ancestors, so a prefix that several sequences share stands only once. List them depth first.
        shard_lens: The number of consecutive tokens on each rank. By default they differ by at most one.

    Example:
        >>> layout = seqpar.Layout(100, doc_lens=[40, 60])
        >>> ids = torch.arange(100)[None]
        >>> torch.equal(layout.gather(layout.shard(ids, 1), 1), ids)
        True
    """

    seq_len: int
    doc_lens: tuple[tuple[int, ...], ...] | None
    parents: tuple[tuple[int, ...], ...] | None  # -1 for a document that has none
    shard_lens: tuple[int, ...]
    batch_size: int | None  # None where the layout fits any batch
    mesh: Mesh
    _runs: tuple[Runs, ...]  # each rank's tokens
    _trees: tuple[Tree, ...] | None  # for each row of doc_lens
    _order_given: bool  # by shard_lens
    _is_dealt: bool = False
    _padding: Tensor | None
    _reads_padding: bool = False  # padded tokens are hidden as keys, and still attend as queries
    _memo: dict[Hashable, Any]
    _agreed: set[Hashable]
    _in_use: list[bool]  # whether tensors in this order are known to exist; a compiled graph's twin shares the list
    _handle: Tensor  # how a compiled graph gets the layout

    def __init__(
        self,
        seq_len: int,
        doc_lens: DocLens | None = None,
        padding_mask: Tensor | None = None,
        *,
        parents: Sequence[Sequence[int | None]] | Sequence[int | None] | None = None,
        shard_lens: Sequence[int] | None = None,
        mesh: MeshLike | None = None,
    ) -> None:
        mesh = resolve(mesh)
        (seq_len,) = counts_of("seq_len", [seq_len])
        if seq_len == 0:
            raise SeqparError("seq_len=0: a sequence needs at least one token. Drop empty batches.")
        docs, doc_rows = read_documents(doc_lens, seq_len)
        padding = read_padding(padding_mask, seq_len)
        if padding is not None and doc_rows not in (None, len(padding)):
            raise SeqparError(
                f"doc_lens has {doc_rows} rows and padding_mask has {len(padding)}. Give one per batch row."
            )
        shards = split_evenly(seq_len, mesh.sp_size) if shard_lens is None else counts_of("shard_lens", shard_lens)
        if len(shards) != mesh.sp_size or sum(shards) != seq_len:
            raise SeqparError(
                f"shard_lens={list(shards)} must give a length for each of the {mesh.sp_size} ranks and add up to "
                f"seq_len={seq_len}."
            )
        batch_size = doc_rows if padding is None else len(padding)
        member_size = mesh.ulysses_size if shard_lens is None else mesh.sp_size
        vars(self).update(seq_len=seq_len, doc_lens=docs, shard_lens=shards, batch_size=batch_size, mesh=mesh)
        above = read_parents(parents, docs)
        trees = tuple(map(Tree, docs, above)) if docs and above else None
        depths = None if trees is None else tuple(tree.depths for tree in trees)
        vars(self).update(parents=above, _trees=trees)
        vars(self).update(_runs=shard_runs(shards, docs, member_size, mesh.device.type, depths))
        vars(self).update(_order_given=shard_lens is not None, _padding=padding, _memo={}, _agreed=set())
        vars(self).update(_in_use=[False])
        give_handle(self)

    @property
    def padding_mask(self) -> Tensor | None:
        """bool [B, S] on the host, true on real tokens."""
        return None if self._padding is None else self._padding.clone()

    @property
    def local_len(self) -> int:
        """The number of tokens on this rank."""
        return self.shard_lens[self.mesh.sp_rank]

    @property
    @traced_as("seqpar_positions")
    def positions(self) -> Tensor:
        """Where this rank's tokens stand in the whole sequence: int64 [S_local] on the mesh's device."""
        if torch.compiler.is_compiling():
            return _positions(self._handle, self.local_len, self.mesh.device)
        self._note_cut()
        return index_of(self._runs[self.mesh.sp_rank], self.mesh.device)

    @traced_as("seqpar_shard")
    def shard(self, x: Tensor, dim: int) -> Tensor:
        """This rank's tokens of the whole tensor `x`, as a copy that does not keep `x` alive."""
        if torch.compiler.is_compiling() and x.shape[dim] == self.seq_len:
            return x.index_select(dim, _positions(self._handle, self.local_len, x.device))
        dim = _token_dim("shard", x, dim, self.seq_len, f"the whole sequence of {self.seq_len}")
        runs = self._runs[self.mesh.sp_rank]
        if len(runs) > 1:
            y = x.index_select(dim, memo(self, ("mine", x.device), lambda: index_of(runs, x.device))).contiguous()
        else:
            y = x.narrow(dim, runs[0].start if runs else 0, self.local_len).clone(memory_format=torch.contiguous_format)
        self._note_cut(y)
        return y

    @traced_as("seqpar_gather")
    def gather(self, x: Tensor, dim: int) -> Tensor:
        """All tokens in their first order, from every rank's shard `x`. Backward sums over the group."""
        if torch.compiler.is_compiling():
            shape = [self.seq_len if d == dim % x.ndim else size for d, size in enumerate(x.shape)]
            return opaque("Layout.gather", [shape], x, self=self, x=x, dim=dim)[0]

        def describe() -> Summary:
            at = _token_dim("gather", x, dim, self.local_len, f"this rank's {self.local_len} of {self.seq_len}")
            shape = tuple("tokens" if d == at else size for d, size in enumerate(x.shape))
            return Summary(
                {"shape": shape, "dtype": x.dtype, "requires_grad": x.requires_grad and torch.is_grad_enabled()}
            )

        agree_once(self, "Layout.gather", describe, again=must_compare())
        return gathered(self, x, dim)

    def _note_cut(self, shard: Tensor | None = None) -> None:
        """Leave what `check_order` needs, in places that outlast this layout."""
        if self.mesh.ring_size == 1:
            return
        latest_cuts(self.mesh)[self.shard_lens] = self._order
        self._in_use[0] = True
        if shard is not None and _can_be_marked(shard):
            vars(shard.untyped_storage())["seqpar_cut"] = _Mark(self.shard_lens, self._order, version_of(shard))

    @cached_property
    def _order(self) -> str:
        return _CONSECUTIVE if is_consecutive(self) else f"order={zlib.crc32(repr(self._runs).encode()):08x}"

    @cached_property
    def _text(self) -> str:
        parts = [f"seq_len={self.seq_len}"]
        if self.doc_lens is not None:
            parts.append(f"doc_lens={_brief([list(row) for row in self.doc_lens])}")
        if self.parents is not None:
            parts.append(f"parents={_brief([list(row) for row in self.parents])}")
        if self._padding is not None:
            parts.append(f"padding_mask={fingerprint(self._padding)}")
        if self.shard_lens != split_evenly(self.seq_len, self.mesh.sp_size):
            parts.append(f"shard_lens={_brief(list(self.shard_lens))}")
        if self.mesh.ring_size > 1 or self._is_dealt:
            parts.append(self._order)
        return f"Layout({', '.join(parts)})"

    def __repr__(self) -> str:
        return self._text

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"A Layout is immutable, so {name} cannot be set. Build a new one.")

    def __deepcopy__(self, memo: dict) -> Layout:
        return self


body("Layout.gather")(Layout.gather)


@torch.library.custom_op("seqpar::positions", mutates_args=())
def _positions(handle: Tensor, count: int, device: torch.device) -> Tensor:
    return behind(handle).positions.to(device)


_positions.register_fake(lambda handle, count, device: torch.empty(count, dtype=torch.int64, device=device))


def gathered(layout: Layout, x: Tensor, dim: int) -> Tensor:
    """Do what `Layout.gather` does, for a tensor whose sizes the ranks have compared already."""
    if layout.mesh.sp_size == 1:
        return x
    whole = Pieces(dim % x.ndim, layout.shard_lens, layout.mesh.sp_group).all_gather(x)
    if is_consecutive(layout):
        return whole
    back = memo(layout, ("back", x.device), lambda: index_of(sum(layout._runs, ()), x.device).argsort())
    return whole.index_select(dim, back)


def in_order_of(
    layout: Layout,
    doc_lens: DocLens | None,
    padding_mask: Tensor | None,
    *,
    parents: Sequence[Sequence[int]] | None = None,
    reads_padding: bool = True,
) -> Layout:
    """Return a layout with a model's own documents and padding, for the tokens that `layout` has cut.

    A model's mask hides padded keys alone. `reads_padding=False` promises that nobody reads a padded query's output.
    """
    sizes = layout.shard_lens
    other = Layout(layout.seq_len, doc_lens, padding_mask, parents=parents, shard_lens=sizes, mesh=layout.mesh)
    vars(other).update(_runs=layout._runs, _reads_padding=reads_padding and padding_mask is not None)
    give_handle(other)
    return other


def dealt_out(layout: Layout, runs: Sequence[Runs]) -> Layout:
    """Return a layout of the same documents, in which rank r holds the tokens `runs[r]`. No user's code may get it."""
    documents = layout.doc_lens and list(layout.doc_lens)
    sizes = list(map(count, runs))
    other = Layout(layout.seq_len, documents, parents=layout.parents, shard_lens=sizes, mesh=layout.mesh)
    vars(other).update(_runs=tuple(runs), _is_dealt=True)
    return other


def is_dealt(layout: Layout) -> bool:
    return layout._is_dealt


def with_overlap(layout: Layout, overlap: int) -> Layout:
    """Return the same layout on a mesh whose attention runs in `overlap` chunks of heads."""

    def build() -> Layout:
        other = in_order_of(layout, None, layout._padding, reads_padding=layout._reads_padding)
        kept = {name: vars(layout)[name] for name in ("doc_lens", "parents", "_trees", "batch_size")}
        vars(other).update(kept, mesh=replace(layout.mesh, overlap=overlap))
        return other

    return memo(layout, ("overlap", overlap), build)


def skips_padding(layout: Layout) -> bool:
    """Whether attention may leave out the padded queries."""
    return not layout._reads_padding


def is_consecutive(layout: Layout) -> bool:
    """Whether joining the shards in the order of the ranks gives the sequence."""
    return memo(
        layout, "consecutive", lambda: layout._runs == shard_runs(layout.shard_lens, None, len(layout.shard_lens))
    )


def joins_in_order(layout: Layout, size: int) -> bool:
    """Return whether each `size` consecutive ranks, with their shards joined, have their tokens in order."""
    members = (sum(layout._runs[at : at + size], ()) for at in range(0, len(layout._runs), size))
    return all(a.start < b.start for runs in members for a, b in pairwise(runs))


def trees_of(layout: Layout) -> tuple[Tree, ...] | None:
    """Return a tree for each row of `doc_lens`, or None if no document has a parent."""
    return layout._trees


def runs_by_rank(layout: Layout, batch: int = 1) -> list[Runs]:
    """Each rank's tokens of `batch` rows, numbered through the flattened batch."""
    return [in_every_row(runs, batch, layout.seq_len) for runs in layout._runs]


@contextmanager
def compared() -> Iterator[None]:
    """Within this block, calls that take a layout compare the ranks only the first time that it meets their kind.

    It is for a pass whose inputs the ranks have compared already. All ranks of the group enter it, outside compiled
    code. A rank whose sizes differ within it may hang its group.
    """
    token = _compared.set(True)
    try:
        yield
    finally:
        _compared.reset(token)


def must_compare() -> bool:
    """Return whether a public call compares the ranks even though its layout has met its kind before."""
    # A checkpoint's recomputation repeats a call of the forward pass. On a GPU it has a thread of its own, which is
    # outside any `compared` block, so it is known by what torch tells every thread.
    return not (_compared.get() or (backward_pass_number() != -1 and torch.is_grad_enabled()))


def agree_once(
    layout: Layout,
    what: str,
    describe: Callable[[], Summary],
    options: Callable[[], dict[str, object]] = dict,
    *,
    again: bool = False,
) -> Mapping[str, object]:
    """Check this rank's arguments, and compare them with the other ranks' the first time `layout` meets their kind.

    `options` are compared along with them, but are no part of the kind. With `again`, which a public call takes from
    `must_compare`, the ranks compare whatever came before. The result is the facts that `describe` gave.
    """
    facts: dict[str, object] = {}
    if layout._agreed and not again:
        # The other ranks are not listening if they know their kind, so a refusal here stays local.
        facts.update(describe().facts)
        if (what, *facts.items()) in layout._agreed:
            return facts

    def claim() -> Summary:
        facts.update(describe().facts)
        return summary_of(layout, facts | options())

    agree(layout.mesh.sp_group, what, claim)
    layout._agreed.add((what, *facts.items()))
    return facts


def is_first_of_its_kind(layout: Layout, kind: Hashable) -> bool:
    """Return whether the ranks have yet to compare this kind of call, `(what, *facts.items())`, and note it as done."""
    is_first = kind not in layout._agreed
    layout._agreed.add(kind)
    return is_first


def for_another_pass(layout: Layout) -> Layout:
    """Return `layout` with all that was worked out for it, but its calls are compared again, like a new one's."""
    layout._agreed.clear()
    for other in layout._memo.values():
        if isinstance(other, Layout):
            other._agreed.clear()
    return layout


def summary_of(layout: Layout, facts: Mapping[str, object]) -> Summary:
    """Return what a rank says of a call with `layout`. The result does not keep the layout alive."""
    return Summary({"layout": layout._text, **facts})


def memo(layout: Layout, key: Hashable, build: Callable[[], T]) -> T:
    """`build()`, computed once for all the layers that share `layout`."""
    if key not in layout._memo:
        if len(layout._memo) >= _MEMO_SIZE:  # a layout that lives for a whole run may meet a new kv_layout each step
            del layout._memo[next(iter(layout._memo))]
        with torch.inference_mode(False):
            layout._memo[key] = build()
    return layout._memo[key]


def check_layout(name: str, layout: object, mesh: Mesh, batch: int, tokens: int | None) -> None:
    """Refuse a layout that does not describe a tensor with `batch` rows and `tokens` tokens on this rank."""
    if not isinstance(layout, Layout):
        raise SeqparError(f"{name} is a {type(layout).__name__}. Pass a seqpar.Layout, or None.")
    if layout.mesh.sp_group is not mesh.sp_group or layout.mesh.ring_size != mesh.ring_size:
        raise SeqparError(f"{name} was built for another mesh than this call's. Build it with the same mesh=.")
    if tokens not in (None, layout.local_len):
        raise SeqparError(
            f"Got {tokens} tokens, but {name} gives this rank {layout.local_len} of {layout.seq_len}. Cut the inputs "
            "with layout.shard(x, dim), and check the order of their dims."
        )
    if layout.batch_size not in (None, batch):
        raise SeqparError(
            f"{name} describes {layout.batch_size} rows, but the batch has {batch}. Give one per batch row."
        )


def check_order(name: str, layout: Layout, tensors: Sequence[Tensor], *, given: bool = True) -> None:
    """Under a ring, refuse tensors that a layout with another order of tokens has cut, or may have.

    A shard and its views say which order they are in. Other tensors, such as projections of a shard, do not, so they
    are taken to come from the latest cut at the same lengths, unless `layout` is in use already. `given` is false if
    `layout` only stands for the consecutive pieces of a call that had none.
    """
    if layout.mesh.ring_size == 1:
        return
    is_vouched_for = given and (layout._order_given or layout._in_use[0])
    presumed = layout._order if is_vouched_for else latest_cuts(layout.mesh).get(layout.shard_lens, layout._order)
    for x in tensors:
        mark = vars(x.untyped_storage()).get("seqpar_cut") if _can_be_marked(x) else None
        is_known = mark is not None and (mark.shard_lens, mark.version) == (layout.shard_lens, version_of(x))
        order = mark.order if mark is not None and is_known else presumed
        if order != layout._order:
            raise SeqparError(
                f"Got {name}={layout if given else None}, but these tokens {'were' if is_known else 'may have been'} "
                f"cut by a Layout(seq_len={layout.seq_len}, {order}), which under a ring gives the ranks other tokens. "
                "Pass the layout that cut these tensors; for consecutive pieces, pass Layout(seq_len, shard_lens=...)."
            )
    layout._in_use[0] = True


def _can_be_marked(x: Tensor) -> bool:
    return type(x) is Tensor and has_storage(x) and not x.is_inference()


def _brief(value: list) -> str:
    text = str(value)
    return text if len(text) <= 60 else f"{text[:40]}... with checksum {zlib.crc32(text.encode()):08x}"


def _token_dim(method: str, x: Tensor, dim: int, length: int, expected: str) -> int:
    if not isinstance(x, Tensor):
        raise SeqparError(f"Layout.{method} got a {type(x).__name__}. Pass a tensor.")
    if not isinstance(dim, int) or not -x.ndim <= dim < x.ndim or x.shape[dim] != length:
        raise SeqparError(
            f"Layout.{method} got shape {list(x.shape)} and dim={dim!r}, but that dim must hold {expected} tokens. "
            "Check dim, and that the layout is this batch's."
        )
    return dim % x.ndim
