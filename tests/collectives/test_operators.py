from functools import partial

import pytest
import torch

from seqpar import SeqparError, collectives

NAMES = [
    "copy",
    "reduce",
    "all_reduce",
    "scatter",
    "gather",
    "gather_async",
    "all_gather",
    "reduce_scatter",
    "scatter_from",
]


def _table(mesh, name, dim, total):
    """Each operator against its row of the table, computed from all ranks' inputs with no communication."""
    size, rank, src = mesh.sp_size, mesh.sp_rank, mesh.sp_size - 1
    whole = torch.randn(total, 2, 3, dtype=torch.float64).movedim(0, dim)

    def cut(x):
        return list(x.tensor_split(size, dim))

    def keep(xs):
        return [cut(x)[r] for r, x in enumerate(xs)]

    def add(xs):
        return [sum(xs)] * size

    def join(xs):
        return [torch.cat(xs, dim)] * size

    forward, backward = {
        "copy": (list, add),
        "reduce": (add, list),
        "all_reduce": (add, add),
        "scatter": (keep, join),
        "gather": (join, keep),
        "gather_async": (join, keep),
        "all_gather": (join, lambda xs: keep(add(xs))),
        "reduce_scatter": (lambda xs: keep(add(xs)), join),
        "scatter_from": (lambda xs: cut(xs[src]), lambda xs: [x * (r == src) for r, x in enumerate(join(xs))]),
    }[name]
    xs = [torch.randn_like(x) for x in (cut(whole) if "gather" in name else [whole] * size)]
    upstream, second = [torch.randn_like(y) for y in forward(xs)], [torch.randn_like(x) for x in xs]
    call = partial(getattr(collectives, name), group=mesh.sp_group)
    arguments = [] if name in NAMES[:3] else [dim, src] if name == "scatter_from" else [dim]

    x, grad = xs[rank].clone().requires_grad_(), upstream[rank].clone().requires_grad_()
    y = call(x, *arguments)
    y = y.wait() if name == "gather_async" else y
    torch.testing.assert_close(y, forward(xs)[rank])
    (dx,) = torch.autograd.grad(y, x, grad, create_graph=True)
    torch.testing.assert_close(dx, backward(upstream)[rank])
    torch.testing.assert_close(torch.autograd.grad(dx, grad, second[rank])[0], forward(second)[rank])
    assert torch.equal(x, xs[rank])
    assert torch.equal(grad, upstream[rank])
    assert size > 1 or y is x


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("ranks", "dim", "total"), [(1, 0, 3), (2, 0, 4), (2, -1, 5), (3, 1, 7), (3, 0, 2), (4, -2, 3), (4, 2, 8)]
)
def test_forward_backward_and_second_backward_follow_the_table(pool, name, ranks, dim, total):
    pool.run(ranks, _table, name, dim, total)


def _all_to_all(mesh, give_output_sizes):
    counts, rank = [[1, 0, 2], [3, 1, 0], [0, 0, 0]], mesh.sp_rank
    xs = [torch.randn(2, sum(row)).T for row in counts]
    received = [row[rank] for row in counts]
    x = xs[rank].requires_grad_()
    y = collectives.all_to_all(
        x, input_sizes=counts[rank], output_sizes=received if give_output_sizes else None, mesh=mesh
    )
    assert torch.equal(y, torch.cat([x.split(row)[rank] for x, row in zip(xs, counts, strict=True)]))
    (dx,) = torch.autograd.grad((y**3).sum(), x, create_graph=True)
    torch.testing.assert_close(dx, 3 * x**2)
    torch.testing.assert_close(torch.autograd.grad(dx.sum(), x)[0], 6 * x)


@pytest.mark.parametrize("give_output_sizes", [True, False])
def test_all_to_all_takes_uneven_and_empty_splits(pool, give_output_sizes):
    pool.run(3, _all_to_all, give_output_sizes)


def _only_the_source(mesh):
    x = torch.arange(5.0, requires_grad=True) if mesh.sp_rank == 1 else None
    piece = collectives.scatter_from(x, 0, src=1, mesh=mesh)
    (piece * (mesh.sp_rank + 1)).sum().backward()
    return piece.tolist(), x is not None and x.grad.tolist()


def test_scatter_from_needs_a_tensor_on_the_source_alone(pool):
    assert pool.run(2, _only_the_source) == [([0, 1, 2], False), ([3, 4], [1, 1, 1, 2, 2])]


def _in_place(mesh):
    x = torch.ones(2, requires_grad=True)
    collectives.all_gather(x, 0, mesh=mesh).mul_(3).sum().backward()
    return x.grad.tolist()


def test_results_can_be_changed_in_place(pool):
    assert pool.run(2, _in_place) == [[6, 6]] * 2


def _mismatches(mesh):
    rank, x = mesh.sp_rank, torch.ones(2, 2)
    for call, message in [
        (partial(collectives.reduce, torch.ones(2 + rank)), r"shape: \[2\] on rank 1; \[3\] on rank 3"),
        (partial(collectives.gather, torch.ones(2, 2 + rank), 0), "shape"),
        (partial(collectives.scatter, x, rank), "dim"),
        (partial(collectives.all_gather, x, 2), "dim=2"),
        (partial(collectives.all_reduce, x.clone().requires_grad_(rank == 0)), "requires_grad"),
        (partial([collectives.copy, collectives.reduce][rank], x), "the call"),
        (partial(collectives.scatter_from, x, 0, src=2), "src=2"),
        (partial(collectives.all_to_all, x, input_sizes=[1, 1 + rank]), "add up"),
        (partial(collectives.all_to_all, x, input_sizes=[1, 1], output_sizes=[1, 1 + rank]), r"send it \[1, 1\]"),
        (partial(collectives.copy, x, "tp"), "'tp'"),
    ]:
        with pytest.raises(SeqparError, match=message):
            call(mesh=mesh)
        assert collectives.reduce(x, mesh=mesh).sum() == 8


def test_mismatches_raise_on_every_rank_and_the_group_goes_on(pool):
    pool.run(2, _mismatches)
