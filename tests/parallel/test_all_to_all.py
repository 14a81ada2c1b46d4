import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import seqpar
from seqpar import Layout, SeqparError


def _there_and_back(mesh, heads, length, with_layout):
    layout, x, upstream = Layout(length, mesh=mesh), torch.randn(2, heads, length, 3), torch.randn(2, heads, length, 3)
    known = {"layout": layout, "heads": heads} if with_layout else {"mesh": mesh}
    local = layout.shard(x, 2).requires_grad_()
    y = seqpar.all_to_all(local, 1, 2, **known)
    assert torch.equal(y, x.tensor_split(mesh.sp_size, 1)[mesh.sp_rank])
    assert torch.equal(seqpar.all_to_all(y, 2, 1, **known), local)
    y.backward(upstream.tensor_split(mesh.sp_size, 1)[mesh.sp_rank])
    assert torch.equal(local.grad, layout.shard(upstream, 2))


@pytest.mark.parametrize("with_layout", [False, True])
@pytest.mark.parametrize(("ranks", "heads", "length"), [(1, 2, 3), (2, 4, 8), (2, 3, 7), (3, 2, 10), (4, 6, 3)])
def test_tokens_are_swapped_for_heads_and_backward_swaps_them_back(pool, ranks, heads, length, with_layout):
    pool.run(ranks, _there_and_back, heads, length, with_layout)


def _arguments(mesh, scatter_idx):
    """For 3 heads and 5 tokens."""
    rank = mesh.sp_rank
    shape = (2, 3, [3, 2][rank], 4) if scatter_idx == 1 else (2, [2, 1][rank], 5, 4)
    x = torch.randn(shape, requires_grad=True)
    return [x], scatter_idx, 3 - scatter_idx, [3, 2], [0, 2, 2, 3], rank, mesh.sp_group.group_name, "test", False


def _opcheck(mesh, scatter_idx):
    return set(torch.library.opcheck(torch.ops.seqpar.all_to_all.default, _arguments(mesh, scatter_idx)).values())


@pytest.mark.parametrize("scatter_idx", [1, 2])
def test_the_custom_op_passes_opcheck(pool, scatter_idx):
    assert pool.run(2, _opcheck, scatter_idx) == [{"SUCCESS"}] * 2


def test_the_fake_implementation_keeps_sizes_symbolic():
    shapes = ShapeEnv()
    with FakeTensorMode(shape_env=shapes):
        mine, theirs = shapes.create_unbacked_symint(), shapes.create_unbacked_symint()
        x = torch.empty(2, 4, mine, 8)
        (y,) = torch.ops.seqpar.all_to_all([x], 1, 2, [mine, theirs], [0, 2, 2, 4], 0, "no group", "test", False)
    assert y.shape[2].node.expr == (mine + theirs).node.expr
    assert (y.shape[0], y.shape[1], y.shape[3]) == (2, 2, 8)


def _compiled(_):
    mesh, graphs = seqpar.init(sp=2), []

    def layer(x):
        return seqpar.all_to_all(seqpar.all_to_all(x, 1, 2).cumsum(2), 2, 1)

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for length in (5, 9):
        x = torch.randn(2, 4, length, 3).add(mesh.sp_rank).requires_grad_()
        (got, expected) = ((y, *torch.autograd.grad(y.square().sum(), x)) for y in (compiled(x), layer(x)))
        torch.testing.assert_close(got, expected)
    assert len(graphs) == 1
    with pytest.raises(SeqparError, match="if uneven, pass layout="):
        compiled(torch.randn(2, 4, 5 + mesh.sp_rank, 3, requires_grad=True))


def test_it_compiles_to_one_graph_for_all_lengths(pool):
    pool.run(4, _compiled)


def _profile(mesh):
    with torch.profiler.profile() as profile:
        seqpar.all_to_all(torch.ones(1, 2, 2, 2, requires_grad=True), 1, 2, name="keys", mesh=mesh).sum().backward()
    assert {"seqpar::all_to_all", "seqpar::keys", "seqpar::keys.backward"} <= {event.name for event in profile.events()}


def test_the_name_shows_in_profiles(pool):
    pool.run(2, _profile)


def _bad(mesh):
    rank = mesh.sp_rank
    for x, indices, message in [
        (torch.ones(2, 2, 2, 2)[(0,) * rank], (1, 2), "4-D"),
        (torch.ones(2, 2, 2, 2), (0, 1), r"Use \(1, 2\)"),
        (torch.ones(2, 2 + rank, 2, 2), (1, 2), "heads: 2 on rank 1; 3 on rank 3"),
        (torch.ones(2, 2, 2 + rank, 2), (2, 1), "length"),
    ]:
        with pytest.raises(SeqparError, match=message):
            seqpar.all_to_all(x, *indices, mesh=mesh)


def test_bad_input_raises_on_every_rank(pool):
    pool.run(2, _bad)
