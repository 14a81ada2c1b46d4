import inspect

import pytest
import torch

import seqpar
from seqpar import Layout, SeqparError
from tests.reference import assert_near, dense_attention, leaves, random_qkv


def _layer(mesh, batch_dim, length, heads):
    """Tensors are [B, S, N, H] here, and the rotary tables [S, 1, 1, 4], which DeepSpeed permutes to match."""

    def kernel(q, k, v, scale, *, causal):
        assert q.is_contiguous()
        qkv = (x.movedim(batch_dim, 0).transpose(1, 2) for x in (q, k, v))
        return dense_attention(*qkv, scale=scale, causal=causal).transpose(1, 2).movedim(0, batch_dim)

    def rotate(x):
        turned = torch.complex(x[..., :2], x[..., 2:4]) * torch.polar(torch.ones_like(angles), angles).movedim(
            0, 1 - batch_dim
        )
        return torch.cat([turned.real, turned.imag, x[..., 4:]], -1)

    layout, tokens = Layout(length, mesh=mesh), 1 - batch_dim
    *qkv, upstream = (
        x.transpose(1, 2).movedim(0, batch_dim).contiguous() for x in random_qkv(3, heads, heads // 2, length)
    )
    angles = torch.randn(length, 1, 1, 2).double()
    tables = [torch.cat([f(angles)] * 2, -1).movedim(0, batch_dim) for f in (torch.cos, torch.sin)]
    whole, local = leaves(*qkv), leaves(*(layout.shard(x, tokens) for x in qkv))
    expected = kernel(rotate(whole[0]).contiguous(), rotate(whole[1]), whole[2], 0.3, causal=True)
    got = seqpar.DistributedAttention(kernel, mesh.sp_group, 2, tokens)(*local, batch_dim, tables, 0.3, causal=True)
    expected.backward(upstream)
    got.backward(layout.shard(upstream, tokens))
    for x, y in zip([got, *(x.grad for x in local)], [expected, *(x.grad for x in whole)], strict=True):
        assert_near(x, layout.shard(y, tokens))
    with pytest.raises(SeqparError, match="scatter_idx=1"):
        seqpar.DistributedAttention(kernel, mesh.sp_group, 1, 2)


@pytest.mark.parametrize("batch_dim", [0, 1])
@pytest.mark.parametrize(("ranks", "length", "heads"), [(2, 8, 4), (3, 7, 2)])
def test_deepspeeds_call_gives_one_devices_result(pool, batch_dim, ranks, length, heads):
    pool.run(ranks, _layer, batch_dim, length, heads)


def test_the_signatures_are_deepspeeds():
    theirs = pytest.importorskip("deepspeed.sequence.layer").DistributedAttention

    def parameters(method):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(method).parameters.values() if p.name != "layout"
        ]

    for name in ("__init__", "forward"):
        assert parameters(getattr(seqpar.DistributedAttention, name)) == parameters(getattr(theirs, name))


def _without_a_batch_dim(mesh, tokens, form):
    def plain(q, k, v):
        return masked(q, k, v, None)

    def masked(q, k, v, mask):
        qkv = (x.transpose(1, 2) if tokens == 1 else x.permute(1, 2, 0, 3) for x in (q, k, v))
        out = dense_attention(*qkv, attn_mask=mask)
        return out.transpose(1, 2) if tokens == 1 else out.permute(2, 0, 1, 3)

    layout, mask = Layout(7, mesh=mesh), torch.rand(7, 7) < 0.7 if form == "mask" else None
    *qkv, upstream = (x.transpose(1, 2).movedim(1, tokens) for x in random_qkv(3, 4, 4, 7))
    whole, local = leaves(*qkv), leaves(*(layout.shard(x, tokens) for x in qkv))
    attend = seqpar.DistributedAttention(plain if form == "None" else masked, mesh.sp_group, 2, tokens)
    assert (attend.scatter_idx, attend.gather_idx) == (2, tokens)
    got, expected = attend(*local, mask), masked(*whole, mask)
    expected.backward(upstream)
    got.backward(layout.shard(upstream, tokens))
    for x, y in zip([got, *(x.grad for x in local)], [expected, *(x.grad for x in whole)], strict=True):
        assert_near(x, layout.shard(y, tokens))
    with pytest.raises(SeqparError, match="ambiguous"):
        attend(*[local[0].flatten(2)] * 3, None)


@pytest.mark.parametrize("tokens", [0, 1])
@pytest.mark.parametrize("form", ["None", "None as the mask", "mask"])
def test_with_no_batch_dim_the_tokens_are_where_gather_idx_says(pool, tokens, form):
    pool.run(3, _without_a_batch_dim, tokens, form)


def _tokens_first(mesh, with_layout):
    layout, whole = Layout(7, mesh=mesh), torch.randn(7, 2, 5, 4).double()
    given = {"layout": layout} if with_layout else {"mesh": mesh}
    (x,) = leaves(layout.shard(whole, 0))
    y = seqpar.all_to_all(x, 2, 0, **given)
    assert y.is_contiguous()
    assert torch.equal(y, whole.tensor_split(mesh.sp_size, 2)[mesh.sp_rank])
    assert torch.equal(seqpar.all_to_all(y, 0, 2, **given), x)
    y.backward(2 * y.detach())
    assert torch.equal(x.grad, 2 * x)
    with pytest.raises(SeqparError, match="ambiguous"):
        seqpar.all_to_all(x.transpose(0, 1), 2, 1, layout=layout)


@pytest.mark.parametrize("with_layout", [False, True])
@pytest.mark.parametrize("ranks", [2, 3])
def test_all_to_all_takes_deepspeeds_order(pool, ranks, with_layout):
    pool.run(ranks, _tokens_first, with_layout)
