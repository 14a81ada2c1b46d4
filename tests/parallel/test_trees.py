"""A layout with parents, against each path from a root on its own."""

import random
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import seqpar
from seqpar import Layout, SeqparError
from seqpar.kernels import blocks
from seqpar.kernels.launches import launches_for
from seqpar.models.transformers.recurrent import decayed_attention
from seqpar.parallel.options import Options
from seqpar.partition.routes import ROUTES
from seqpar.partition.visibility import KEYS_WASTED
from tests.kernels.stand_ins import dense_flex, flex_by, on_a_gpu
from tests.pool import Ranks
from tests.reference import assert_near, dense_attention, leaves, random_qkv

MESHES = pytest.mark.parametrize(
    "ranks", [3, Ranks(4, ring=2), 1, 2, 4, Ranks(3, ring=3), Ranks(2, overlap=2)], ids=str
)


def random_tree(draw, length):
    edges = [0, *sorted(draw.choices(range(length + 1), k=draw.randrange(1, 9))), length]
    parents, path = [], []
    for number in range(len(edges) - 1):
        path = path[: draw.randint(min(len(path), draw.randrange(4)), len(path))]
        parents.append(path[-1] if path else None)
        path.append(number)
    return torch.tensor(edges).diff().tolist(), parents


def random_layouts(mesh, count, padded=False):
    draw = random.Random(mesh.sp_size + 10 * mesh.ring_size)
    for length in (draw.randint(2, 70) for _ in range(count)):
        rows = [random_tree(draw, length) for _ in range(2)]
        lengths, parents = draw.choice([rows[0], tuple(zip(*rows, strict=True))])
        padding = torch.rand(2, length) < 0.8 if padded and draw.random() < 0.3 else None
        yield Layout(length, lengths, padding, parents=parents, mesh=mesh), draw


def each_path(function, layout, *xs):
    """`function` of the tokens, in dim 1, of each document's path. The document's own tokens take its results."""
    rows = []
    for row in range(len(xs[0])):
        lengths = layout.doc_lens[row % len(layout.doc_lens)]
        parents = layout.parents[row % len(layout.parents)] if layout.parents else [-1] * len(lengths)
        paths, made = {-1: torch.arange(0)}, []
        for number, own in enumerate(torch.arange(layout.seq_len).split(list(lengths))):
            paths[number] = torch.cat([paths[parents[number]], own])
            made += [function(*(x[row, None, paths[number]] for x in xs))[:, -len(own) :]] if len(own) else []
        rows.append(torch.cat(made, 1))
    return torch.cat(rows)


def assert_attention(layout, attend, dtype=torch.float64, size=8, **options):
    q, k, v, upstream = random_qkv(2, 4, 2, layout.seq_len, size, dtype=dtype)
    real = torch.ones(2, layout.seq_len, dtype=torch.bool) if layout.padding_mask is None else layout.padding_mask
    upstream, whole = upstream * real[:, None, :, None], leaves(q, k, v)

    def alone(q, k, v, real):
        qkv = (x.transpose(1, 2) for x in (q, k, v))
        return dense_attention(*qkv, padding=real, causal=True, **options).transpose(1, 2)

    expected = each_path(alone, layout, *(x.transpose(1, 2) for x in whole), real).transpose(1, 2)
    mine = leaves(*(layout.shard(x, 2) for x in (q, k, v)), dtype=dtype)
    out, read = attend(*mine, layout, causal=True, **options), real[:, None, :, None]
    assert_near(out * layout.shard(read, 2), layout.shard(expected * read, 2), dtype, f"{layout} {options}")
    grads = torch.autograd.grad(out, mine, layout.shard(upstream, 2).to(dtype))
    for got, wanted in zip(grads, torch.autograd.grad(expected, whole, upstream), strict=True):
        assert_near(got, layout.shard(wanted, 2), dtype, f"a gradient of {layout} {options}")


def _attention(mesh):
    for layout, draw in random_layouts(mesh, 30, padded=True):
        options = {"window": draw.choice([None, None, 1, 4, 17])}
        options |= draw.choice(
            [{}, {}, {"softcap": 2.0}, {"alibi_slopes": torch.rand(4).double()}, {"sinks": torch.randn(4).double()}]
        )
        assert_attention(layout, partial(seqpar.attention, route=draw.choice(["auto", *ROUTES])), **options)


@MESHES
@pytest.mark.sample(3)
def test_attention_on_a_tree_is_that_of_each_path_on_every_route(pool, ranks):
    pool.run(ranks, _attention)


def _flash(mesh, name):
    with on_a_gpu(), flex_by(dense_flex), mock.patch.object(blocks, "BLOCK", 4):
        for layout, draw in random_layouts(mesh, 20):
            window = None if name == "cudnn" else draw.choice([None, 1, 4, 17])
            attend = partial(seqpar.attention, kernel=name, route=draw.choice(ROUTES))
            assert_attention(layout, attend, torch.float16, 32, window=window)


@pytest.mark.parametrize("ranks", [2, Ranks(4, ring=2), 1], ids=str)
@pytest.mark.parametrize("name", ["varlen", "flash2", "flash3", "flash4", "cudnn", "flex"])
@pytest.mark.sample(2)
def test_the_fast_kernels_serve_a_tree(pool, name, ranks):
    pool.run(ranks, _flash, name)


def _copies(mesh, window):
    lengths = [2048, *(16 + n % 5 for n in range(256))]
    layout = Layout(sum(lengths), lengths, parents=[None, *[0] * 256], mesh=mesh)
    mask = Options(True, window).request(torch.empty(1, 1, 1, 8), layout, layout).mask
    launches = [each for layer in mask.layers for each in launches_for(layer, 1, torch.device("cpu")).each]
    depths = torch.cat([torch.arange(2048), *(2048 + torch.arange(n) for n in lengths[1:])])
    pairs = mask.visibility(1).work((range(layout.seq_len),)) - KEYS_WASTED * (2 * layout.seq_len - 2048 - 16)
    assert pairs == (depths + 1).clamp(max=window or 1 << 20).sum()
    return len(launches), max(sum(int(each[side].edges[-1]) for each in launches) for side in (0, 1)) / layout.seq_len


@pytest.mark.parametrize("window", [None, 1024])
def test_256_branches_take_a_few_launches_and_no_copy_of_their_prefix_each(pool, window):
    launches, copies = pool.run(1, _copies, window)[0]
    assert launches <= 3
    assert copies < 3


def _mixers(mesh):
    for layout, draw in random_layouts(mesh, 10):
        q, k, v = (torch.randn(2, layout.seq_len, 4, 3).double().requires_grad_() for _ in range(3))
        before, rates = draw.randrange(7), torch.rand(4).double()
        weight, route = torch.randn(5, 12, before + 1).double(), draw.choice(["auto", "auto", "heads"])

        def split(q, k, v, layout=layout, before=before, weight=weight, rates=rates, route=route):
            near = seqpar.halo(q.flatten(2).mT, layout, 2, before=before, apply=partial(F.conv1d, weight=weight))
            linear = seqpar.scan(decayed_attention, q, k, v, layout=layout, weights=[rates], values=2, route=route)
            other = seqpar.scan(partial(torch.logcumsumexp, dim=1), k, layout=layout)
            return torch.cat([near.mT, linear.flatten(2), other.flatten(2)], 2)

        def alone(q, k, v, before=before, weight=weight, rates=rates):
            near = F.conv1d(F.pad(q.flatten(2).mT, (before, 0)), weight)
            linear = decayed_attention(q, k, v, rates, None)[0]
            return torch.cat([near.mT, linear.flatten(2), k.logcumsumexp(1).flatten(2)], 2)

        got, expected = (
            layout.gather(split(*(layout.shard(x, 1) for x in (q, k, v))), 1),
            each_path(alone, layout, q, k, v),
        )
        torch.testing.assert_close(got, expected)
        grads, wanted = (torch.autograd.grad(y.sin().sum(), (q, k, v)) for y in (got, expected))
        torch.testing.assert_close(
            [seqpar.collectives.reduce(x, mesh=mesh) / mesh.sp_size for x in grads], list(wanted)
        )


@MESHES
@pytest.mark.sample(3)
def test_a_convolution_and_a_state_fork_with_the_tree(pool, ranks):
    pool.run(ranks, _mixers)


def _balance(mesh):
    lengths = [8192, *[1024] * 8]
    layout = Layout(sum(lengths), lengths, parents=[None, *[0] * 8], mesh=mesh)
    q = torch.empty(1, 8, layout.local_len, 64)
    found = seqpar.explain_route(q, q, q, layout, causal=True)
    return found.routes[found.chosen].balance


@pytest.mark.parametrize("ranks", [4, Ranks(4, ring=4)], ids=str)
def test_the_work_of_a_tree_is_even(pool, ranks):
    assert max(pool.run(ranks, _balance)) < 1.05


def _refusals(mesh):
    for parents, message in (([None, 0], "an entry for each"), ([None, None, 0], "depth first"), ([1, 0, 0], "depth")):
        with pytest.raises(SeqparError, match=message):
            Layout(6, [2, 2, 2], parents=parents, mesh=mesh)
    layout = Layout(6, [2, 2, 2], parents=[None, 0, 0], mesh=mesh)
    q = torch.randn(1, 2, layout.local_len, 8)
    for options in ({}, {"causal": True, "joint": seqpar.Joint(q, q, q)}):
        with pytest.raises(SeqparError, match="causal self-attention alone"):
            seqpar.attention(q, q, q, layout, **options)
    with pytest.raises(SeqparError, match="after=0"):
        seqpar.halo(q, layout, 2, after=1)
    other = Layout(6, [2, 2, 2], parents=[None, 0, mesh.sp_rank], mesh=mesh)
    with pytest.raises(SeqparError, match="parents"):
        seqpar.attention(q, q, q, other, causal=True)


def test_what_a_tree_cannot_mean_is_refused_on_every_rank(pool):
    pool.run(2, _refusals)
