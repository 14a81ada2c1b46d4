"""The public collectives: check the arguments, agree on sizes, then pair a move with its backward.

`group` is a process group or the name of an axis of `mesh`. Pieces are as even as can be, the first ranks taking the
remainder. With one rank, each call returns its input.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from seqpar._runtime.agreement import Summary, agree, share
from seqpar._runtime.opaque import UNKNOWN, body, opaque
from seqpar.collectives import moves
from seqpar.collectives.moves import Pieces, identity, paired
from seqpar.errors import SeqparError
from seqpar.mesh import MeshLike, resolve
from seqpar.partition.spans import split_evenly

Group = ProcessGroup | str


@body("collectives.copy")
def copy(x: Tensor, group: Group = "sp", *, mesh: MeshLike | None = None) -> Tensor:
    """Forward: identity. Backward: sum over ranks."""
    if torch.compiler.is_compiling():
        return _in_graph("copy", x, group, mesh)
    ranks = _same_shape("copy", x, group, mesh)
    return x if ranks is None else paired(x, identity, partial(moves.total, group=ranks))


@body("collectives.reduce")
def reduce(x: Tensor, group: Group = "sp", *, mesh: MeshLike | None = None) -> Tensor:
    """Forward: sum over ranks. Backward: identity."""
    if torch.compiler.is_compiling():
        return _in_graph("reduce", x, group, mesh)
    ranks = _same_shape("reduce", x, group, mesh)
    return x if ranks is None else paired(x, partial(moves.total, group=ranks), identity)


@body("collectives.all_reduce")
def all_reduce(x: Tensor, group: Group = "sp", *, mesh: MeshLike | None = None) -> Tensor:
    """Forward and backward: sum over ranks."""
    if torch.compiler.is_compiling():
        return _in_graph("all_reduce", x, group, mesh)
    ranks = _same_shape("all_reduce", x, group, mesh)
    return x if ranks is None else moves.all_reduce(x, ranks)


@body("collectives.scatter")
def scatter(x: Tensor, dim: int, group: Group = "sp", *, mesh: MeshLike | None = None) -> Tensor:
    """Forward: keep this rank's piece. Backward: join the pieces."""
    if torch.compiler.is_compiling():
        return _in_graph("scatter", x, group, mesh, dim, dim=dim)
    pieces = _cut("scatter", x, dim, group, mesh)
    return x if pieces is None else paired(x, pieces.keep, pieces.join)


@body("collectives.reduce_scatter")
def reduce_scatter(x: Tensor, dim: int, group: Group = "sp", *, mesh: MeshLike | None = None) -> Tensor:
    """Forward: sum over ranks, then keep this rank's piece. Backward: join the pieces."""
    if torch.compiler.is_compiling():
        return _in_graph("reduce_scatter", x, group, mesh, dim, dim=dim)
    pieces = _cut("reduce_scatter", x, dim, group, mesh)
    return x if pieces is None else paired(x, pieces.sum_and_keep, pieces.join)


@body("collectives.gather")
def gather(x: Tensor, dim: int, group: Group = "sp", *, mesh: MeshLike | None = None) -> Tensor:
    """Forward: join the pieces, which may have any lengths. Backward: keep this rank's piece."""
    if torch.compiler.is_compiling():
        return _in_graph("gather", x, group, mesh, dim, UNKNOWN, dim=dim)
    return gather_async(x, dim, group, mesh=mesh).wait()


@body("collectives.all_gather")
def all_gather(x: Tensor, dim: int, group: Group = "sp", *, mesh: MeshLike | None = None) -> Tensor:
    """Forward: join the pieces, which may have any lengths. Backward: sum over ranks, then keep this rank's piece."""
    if torch.compiler.is_compiling():
        return _in_graph("all_gather", x, group, mesh, dim, UNKNOWN, dim=dim)
    pieces = _measure("all_gather", x, dim, group, mesh)
    return x if pieces is None else pieces.all_gather(x)


class Pending:
    """A gather that is under way."""

    def __init__(self, finish: Callable[[], Tensor]) -> None:
        self._outcome: Callable[[], Tensor] | Tensor = finish

    def wait(self) -> Tensor:
        """The gathered tensor; the same one on every call."""
        if not isinstance(self._outcome, Tensor):
            self._outcome = self._outcome()
        return self._outcome


def gather_async(x: Tensor, dim: int, group: Group = "sp", *, mesh: MeshLike | None = None) -> Pending:
    """Start `gather`. Leave `x` unchanged until `wait()` has returned."""
    if torch.compiler.is_compiling():
        return Pending(partial(identity, gather(x, dim, group, mesh=mesh)))
    pieces = _measure("gather", x, dim, group, mesh)
    if pieces is None:
        return Pending(lambda: x)
    return Pending(partial(paired, x, pieces.join, pieces.keep, pieces.start_join(x.detach())))


def scatter_from(
    x: Tensor | None, dim: int, src: int = 0, group: Group = "sp", *, mesh: MeshLike | None = None
) -> Tensor:
    """Forward: this rank's piece of the tensor of group rank `src`. Backward: join the pieces on `src`.

    The other ranks pass None, or any tensor, whose gradient is then zero. In compiled code they pass one like it.
    """
    if torch.compiler.is_compiling():
        return _in_graph("scatter_from", _tensor("scatter_from", x), group, mesh, dim, dim=dim, src=src)
    ranks = _group(group, mesh)
    size, rank = (1, 0) if ranks is None else (ranks.size(), ranks.rank())

    def describe() -> Summary:
        if not isinstance(src, int) or not 0 <= src < size:
            raise SeqparError(f"src={src!r} is not a rank of this group. Count within the group: 0 to {size - 1}.")
        if rank == src:
            _axis("scatter_from", x, dim)
        return Summary({"src": src, "dim": dim})

    agree(ranks, "collectives.scatter_from", describe)
    if ranks is None:
        assert x is not None
        return x
    source = None if x is None else (x.shape, x.dtype, x.device.type, _needs_grad(x))
    shape, dtype, device, needs_grad = share(ranks, source)[src]
    dim %= len(shape)
    sizes, nothing = split_evenly(shape[dim], size), [0] * size
    sent, received = sizes if rank == src else nothing, [sizes[rank] if r == src else 0 for r in range(size)]
    no_rows = torch.empty(0, *shape[:dim], *shape[dim + 1 :], dtype=dtype, device=device)
    # Every rank has to join the backward pass exactly when the source does.
    if x is None or (needs_grad and not x.requires_grad):
        x = no_rows.clone().requires_grad_(needs_grad)
    elif not needs_grad:
        x = x.detach()
    zeros = partial(torch.zeros, x.shape, dtype=x.dtype, device=x.device)

    def there(whole: Tensor) -> Tensor:
        rows = whole.movedim(dim, 0) if rank == src else no_rows
        return moves.swap_rows(rows, sent, received, ranks).movedim(0, dim).contiguous()

    def back(piece: Tensor) -> Tensor:
        rows = moves.swap_rows(piece.movedim(dim, 0), received, sent, ranks)
        return rows.movedim(0, dim) if rank == src else zeros()

    return paired(x, there, back)


@body("collectives.all_to_all")
def all_to_all(
    x: Tensor,
    input_sizes: Sequence[int] | None = None,
    output_sizes: Sequence[int] | None = None,
    group: Group = "sp",
    *,
    mesh: MeshLike | None = None,
) -> Tensor:
    """Send `input_sizes[r]` rows to rank r and take `output_sizes[r]` from it. Backward: the same, sizes swapped.

    `input_sizes` defaults to an even split, and `output_sizes` to whatever the other ranks send.
    """
    if torch.compiler.is_compiling():
        rows = UNKNOWN if output_sizes is None else sum(output_sizes)
        return _in_graph("all_to_all", x, group, mesh, 0, rows, input_sizes=input_sizes, output_sizes=output_sizes)
    ranks = _group(group, mesh)
    size = 1 if ranks is None else ranks.size()

    def describe() -> Summary:
        claim = _piece_claim("all_to_all", x, 0)
        for name, sizes in (("input_sizes", input_sizes), ("output_sizes", output_sizes)):
            if sizes is not None and (len(sizes) != size or min(sizes) < 0):
                raise SeqparError(f"{name}={list(sizes)} must give a count from 0 up for each of the {size} ranks.")
        if input_sizes is not None and sum(input_sizes) != len(x):
            raise SeqparError(f"input_sizes={list(input_sizes)} must add up to the {len(x)} rows of x.")
        return claim

    agree(ranks, "collectives.all_to_all", describe)
    sent = list(split_evenly(len(x), size) if input_sizes is None else map(int, input_sizes))
    plan = sent, None if output_sizes is None else list(map(int, output_sizes))
    plans = [plan] if ranks is None else share(ranks, plan)
    arrivals = [[outgoing[rank] for outgoing, _ in plans] for rank in range(size)]
    for rank, (_, expected) in enumerate(plans):
        if expected not in (None, arrivals[rank]):
            raise SeqparError(
                f"Group rank {rank} passed output_sizes={expected}, but the ranks send it {arrivals[rank]} rows. "
                "Pass those sizes, or leave output_sizes out."
            )
    if ranks is None:
        return x
    received = arrivals[ranks.rank()]
    there = partial(moves.swap_rows, sent=sent, received=received, group=ranks)
    return paired(x, there, partial(moves.swap_rows, sent=received, received=sent, group=ranks))


def _in_graph(
    call: str, x: Tensor, group: Group, mesh: MeshLike | None, at: int | None = None, size: Any = None, /, **rest: Any
) -> Tensor:
    """`call` as one opaque op. Its result is shaped as `x`, but has `size` in the dim `at`: by default, one piece."""
    ranks, shape = _group(group, mesh), list(x.shape)
    if ranks is None:
        return x
    if at is not None:
        shape[at] = split_evenly(shape[at], ranks.size())[ranks.rank()] if size is None else size
    return opaque("collectives." + call, [shape], x, x=x, group=ranks, **rest)[0]


@body("collectives.scatter_from")
def _scatter_from_graph(x: Tensor, dim: int, src: int, group: ProcessGroup) -> Tensor:
    # A graph has planned its result, and whether to run backward, from this rank's own tensor.
    _same_shape("scatter_from in compiled code", x, group, None)
    return scatter_from(x, dim, src, group)


def _group(group: Group, mesh: MeshLike | None) -> ProcessGroup | None:
    """The process group that `group` stands for, or None where this rank is alone in it."""
    if isinstance(group, ProcessGroup):
        found: ProcessGroup | None = group
    elif group in ("sp", "dp"):
        found = resolve(mesh).sp_group if group == "sp" else resolve(mesh).dp_group
    else:
        raise SeqparError(f"group={group!r} is not a group of this rank. Use 'sp', 'dp' or a process group it is in.")
    return None if found is None or found.size() == 1 else found


def _needs_grad(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


def _tensor(call: str, x: object) -> Tensor:
    if not isinstance(x, Tensor):
        raise SeqparError(f"collectives.{call} got {type(x).__name__} for x. Pass a tensor.")
    return x


def _axis(call: str, x: object, dim: int) -> int:
    shape = list(_tensor(call, x).shape)
    if not isinstance(dim, int) or not -len(shape) <= dim < len(shape):
        raise SeqparError(f"collectives.{call} got dim={dim!r} for a tensor of shape {shape}. Pass one of its dims.")
    return dim % len(shape)


def _piece_claim(call: str, x: Tensor, dim: int) -> Summary:
    dim = _axis(call, x, dim)
    shape = ["any" if d == dim else size for d, size in enumerate(x.shape)]
    return Summary({"shape": shape, "dtype": x.dtype, "requires_grad": _needs_grad(x)}, [x.shape[dim]])


def _same_shape(call: str, x: Tensor, group: Group, mesh: MeshLike | None, *dims: int) -> ProcessGroup | None:
    def describe() -> Summary:
        facts = {"shape": list(_tensor(call, x).shape), "dtype": x.dtype, "requires_grad": _needs_grad(x)}
        return Summary(facts | {"dim": [_axis(call, x, dim) for dim in dims]})

    ranks = _group(group, mesh)
    agree(ranks, f"collectives.{call}", describe)
    return ranks


def _cut(call: str, whole: Tensor, dim: int, group: Group, mesh: MeshLike | None) -> Pieces | None:
    ranks = _same_shape(call, whole, group, mesh, dim)
    return None if ranks is None else Pieces(dim % whole.ndim, split_evenly(whole.shape[dim], ranks.size()), ranks)


def _measure(call: str, piece: Tensor, dim: int, group: Group, mesh: MeshLike | None) -> Pieces | None:
    ranks = _group(group, mesh)
    counts = agree(ranks, f"collectives.{call}", lambda: _piece_claim(call, piece, dim))
    return None if ranks is None else Pieces(dim % piece.ndim, [size for (size,) in counts], ranks)
