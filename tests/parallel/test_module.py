import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import seqpar
from seqpar import Layout, SeqparError, UlyssesAttention
from tests.parallel.compare import matches_reference
from tests.pool import CHUNKED
from tests.reference import assert_near, dense_attention, leaves, random_qkv
from tests.strategies import shapes


def _in_order(dims, q, k, v, layout, kv_layout, causal):
    there, back = ["BNSH".index(d) for d in dims], [dims.index(d) for d in "BNSH"]

    def kernel(*qkv, causal):
        out = F.scaled_dot_product_attention(*(x.permute(back) for x in qkv), is_causal=causal, enable_gqa=True)
        return out.permute(there)

    qkv = (x.permute(there).contiguous() for x in (q, k, v))
    return UlyssesAttention(kernel, dims)(*qkv, layout=layout, causal=causal).permute(back)


@pytest.mark.parametrize("dims", ["BNSH", "BSNH", "SBNH"])
@settings(max_examples=30)
@given(problem=shapes(), ranks=st.sampled_from([1, 2, 3, 4, *CHUNKED[:2]]))
def test_any_kernel_in_any_order_matches_one_device(pool, dims, problem, ranks):
    pool.run(ranks, matches_reference, problem, partial(_in_order, dims))


class Tempered(nn.Module):
    """A kernel with a parameter, and an output of another size and dtype than its values."""

    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(1.3, dtype=torch.float64))

    def forward(self, q, k, v):
        return dense_attention(F.normalize(q, dim=-1) * self.temperature, k, v.double())[..., :3]


def _parameters(mesh):
    layout, (q, k, v, _), kernel = Layout(7, mesh=mesh), random_qkv(2, 2, 1, 7), Tempered()
    layer, v = UlyssesAttention(copy.deepcopy(kernel)), v.float()
    kernel(q, k, v).square().sum().backward()
    out = layer(*(layout.shard(x, 2) for x in (q, k, v)), layout=layout)
    layout.gather(out, 2).square().sum().backward()
    assert_near(seqpar.collectives.reduce(layer.fn.temperature.grad, mesh=mesh) / mesh.sp_size, kernel.temperature.grad)


def test_the_mean_over_ranks_is_the_kernels_own_gradient_even_where_a_rank_has_no_head(pool):
    pool.run(3, _parameters)


def _second_order(mesh):
    def penalty(attend, qkv):
        (dk,) = torch.autograd.grad(attend(*qkv).square().sum(), qkv[1], create_graph=True)
        return torch.autograd.grad(dk.square().sum(), qkv)

    layout, whole = Layout(7, mesh=mesh), random_qkv(1, 7, 1, 7)[:3]
    got = penalty(
        partial(UlyssesAttention(dense_attention), layout=layout), leaves(*(layout.shard(x, 2) for x in whole))
    )
    for local, expected in zip(got, penalty(dense_attention, leaves(*whole)), strict=True):
        assert_near(local, layout.shard(expected, 2))


@pytest.mark.parametrize("ranks", [2, CHUNKED[0]], ids=str)
def test_it_is_twice_differentiable_if_the_kernel_is(pool, ranks):
    pool.run(ranks, _second_order)


def _dropout(mesh):
    x = torch.ones(1, 2, 32, 8)
    out = UlyssesAttention(lambda q, k, v: F.dropout(v), mesh=mesh)(x, x, x)
    assert not torch.equal(out[:, 0], out[:, 1])


def test_a_kernels_dropout_differs_between_ranks_that_were_seeded_alike(pool):
    pool.run(2, _dropout)


def _refusals(mesh):
    x = torch.ones(1, 2, 2, 8)
    with pytest.raises(SeqparError, match="dims='NBSH'"):
        UlyssesAttention(dense_attention, "NBSH")
    with pytest.raises(SeqparError, match="would not know of"):
        UlyssesAttention(dense_attention)(x, x, x, layout=Layout(4, [[1, 3]], mesh=mesh))
    with pytest.raises(SeqparError, match="returned a tuple"):
        UlyssesAttention(lambda *qkv: qkv, mesh=mesh)(x, x, x)
    with pytest.raises(SeqparError, match=r"returned shape \[1, 4, 1, 8\]"):
        UlyssesAttention(lambda q, k, v: q.transpose(1, 2), mesh=mesh)(x, x, x)


def test_masks_the_kernel_cannot_see_and_wrong_results_are_refused(pool):
    pool.run(2, _refusals)
