import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import seqpar
from seqpar import Layout, SeqparError, SeqparWarning
from seqpar.kernels import partial
from seqpar.kernels.tiled import Tiled
from seqpar.mesh import for_heads
from tests.parallel.compare import matches_reference
from tests.pool import RINGS, Ranks
from tests.reference import assert_near, dense_attention, leaves, random_qkv
from tests.strategies import Problem


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("doc_lens", [None, [[4, 4]] * 2])
def test_three_members_match_one_device(pool, causal, doc_lens):
    pool.run(Ranks(3, ring=3), matches_reference, Problem(length=8, doc_lens=doc_lens, options={"causal": causal}))


def _errors(mesh, dtype, spread):
    """The worst error of the output and of each gradient, split over the ring and on one device."""
    q, k, v, upstream = random_qkv(1, 2, 1, 512, size=32, dtype=dtype)
    if spread:  # each quarter of the keys scores `spread` above the one before
        q[..., 0], k[..., 0] = 1, (torch.arange(512) // 128 * spread * 32**0.5).to(dtype)
    whole, alone, layout = leaves(q, k, v), leaves(q, k, v, dtype=dtype), Layout(512, mesh=mesh)
    local = leaves(*(layout.shard(x, 2) for x in (q, k, v)), dtype=dtype)
    outs = [
        dense_attention(*whole, causal=True),
        torch.nn.functional.scaled_dot_product_attention(*alone, is_causal=True, enable_gqa=True),
        seqpar.attention(*local, layout, causal=True),
    ]
    for out, d_out in zip(outs, (upstream, upstream, layout.shard(upstream, 2)), strict=True):
        out.backward(d_out.to(out.dtype))
    results = [[out.detach(), *(x.grad for x in xs)] for out, xs in zip(outs, (whole, alone, local), strict=True)]
    for exact, unsharded, split in zip(*results, strict=True):
        error = (layout.gather(split, 2) - exact).norm()
        assert error <= 2 * (unsharded - exact).norm()


@pytest.mark.parametrize(("dtype", "spread"), [(torch.bfloat16, 0), (torch.float32, 100)])
def test_merging_loses_no_more_than_one_device_does(pool, dtype, spread):
    pool.run(Ranks(4, ring=4), _errors, dtype, spread)


def _sent(mesh, **options):
    layout, options = Layout(256 * mesh.sp_size, mesh=mesh), options | {"route": "ring"}
    qkv = leaves(*(torch.randn(1, n, layout.local_len, 8) for n in (8, 2, 2)))
    seqpar.attention(*qkv, layout, **options)
    with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as posts:
        seqpar.attention(*qkv, layout, **options)
    sent = sum(op.tensor.numel() for call in posts.call_args_list for op in call.args[0] if op.op is dist.isend)
    return sent // (2 * 2 * 8)


def test_only_unexpanded_keys_that_are_seen_travel(pool):
    assert pool.run(Ranks(4, ring=4), _sent) == [3 * 256] * 4
    assert pool.run(Ranks(4, ring=4), _sent, causal=True) == [3 * 128, 4 * 128, 5 * 128, 6 * 128]
    assert pool.run(Ranks(4, ring=4), _sent, causal=True, window=9) == [8, 16, 16, 8]


def _round_trip(mesh):
    layout, x = Layout(301, [[200, 101], [1, 300]], mesh=mesh), torch.randn(2, 301, 3)
    local = layout.shard(x, 1).requires_grad_()
    assert torch.equal(local, x[:, layout.positions])
    assert torch.equal(layout.gather(local, -2), x)
    layout.gather(local, 1).backward(x)
    torch.testing.assert_close(local.grad, local.detach() * mesh.sp_size)
    return bool((layout.positions.diff() > 1).any())


@pytest.mark.parametrize("ranks", RINGS, ids=str)
def test_gather_restores_the_order_that_shard_changed(pool, ranks):
    assert any(pool.run(ranks, _round_trip))


class WholeOnly:
    name = "mine"

    def supports(self, q, k, v, request):
        return True

    def attend(self, q, k, v, request):
        return dense_attention(q, k, v)


class Counting(Tiled):
    name, calls = "mine", 0

    def forward(self, q, k, v, request):
        self.calls += 1
        return super().forward(q, k, v, request)


def _own_kernels(mesh):
    x, kernel = torch.ones(1, 2, 2, 8), Counting()
    with pytest.raises(SeqparError, match=r"'mine' cannot serve this call: a ring or a tree merges by log-sum-exp"):
        seqpar.attention(x, x, x, kernel=WholeOnly(), mesh=mesh)
    with pytest.raises(SeqparError, match="the wrapped function gives none"):
        seqpar.UlyssesAttention(dense_attention, mesh=mesh)(x, x, x)
    with pytest.raises(SeqparError, match="this mesh has ring=2"):
        seqpar.all_to_all(x, 1, 2, mesh=mesh)
    with pytest.raises(SeqparError, match="another mesh"):
        seqpar.attention(x, x, x, Layout(4, mesh=mesh), mesh=mesh.arranged(1))
    with pytest.warns(SeqparWarning, match="pass that layout"):
        assert_near(seqpar.attention(x, x, x, causal=True, kernel=kernel, route="ring", mesh=mesh), x, torch.float32)
    assert kernel.calls == 1 + mesh.sp_rank


def test_what_a_ring_cannot_use_is_refused(pool):
    pool.run(Ranks(2, ring=2), _own_kernels)


def _auto(_, per_node, heads):
    with mock.patch.dict(os.environ, GROUP_RANK=str(dist.get_rank() // per_node)):
        mesh = seqpar.init(ring="auto", heads=heads)
    for count in (1, 3, 4):
        matches_reference(mesh, Problem(heads=count, kv_heads=1, length=23, options={"causal": True}))
    return mesh.ring_size, [for_heads(mesh, count).ring_size for count in (1, 3, 4)]


@pytest.mark.parametrize(
    ("per_node", "heads", "rings"),
    [(4, None, (1, [4, 2, 1])), (2, None, (2, [4, 2, 2])), (4, 3, (2, [4, 2, 2])), (1, 8, (4, [4, 4, 4]))],
)
def test_auto_keeps_ulysses_within_a_node_and_the_heads(pool, per_node, heads, rings):
    assert pool.run(4, _auto, per_node, heads) == [rings] * 4


def test_the_merge_compiles_to_what_the_plain_one_does():
    out, part = torch.randn(2, 1, 3, 50, 8)
    lse, part_lse = torch.randn(2, 1, 3, 50) * 100
    lse[..., :9] = part_lse[..., 5:12] = -torch.inf
    plain, fused = ([out.clone(), lse.clone()] for _ in "ab")
    partial.merge_into(*(x[:, :, 2:] for x in (*plain, part.bfloat16(), part_lse)))
    partial.fused_merge()(*(x[:, :, 2:] for x in (*fused, part.bfloat16(), part_lse)))
    torch.testing.assert_close(fused, plain)
