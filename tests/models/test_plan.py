"""The plan that `parallelize`, `wrap` and `auto_parallelize` share, and the ways to change it."""

import copy
import math
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import seqpar
from seqpar import Layout, SeqparError, SeqparWarning
from seqpar.models.verify import verdicts
from tests.integrations.families import assert_same_gradients, assert_same_step, build, text, twins
from tests.integrations.test_wrap import Apply, Block, D, assert_same
from tests.pool import Ranks, on_every_mesh


def styles(model, wanted):
    return [name for name, entry in seqpar.explain(model, quiet=True).items() if entry.style == wanted]


def _explained(mesh):
    stock = build("llama", num_hidden_layers=3)
    model = seqpar.parallelize(copy.deepcopy(stock), mesh=mesh)
    assert styles(model, "exchange") == [f"model.layers.{n}.self_attn" for n in range(3)]
    assert seqpar.explain(model).whole_share < 0.05
    with warnings.catch_warnings(action="error", category=SeqparWarning):
        seqpar.parallelize(model, plan={"model.layers.*.mlp": "gather"}, mesh=mesh)
        assert_same_step(model, stock, mesh, text("packed"))
    plan = seqpar.explain(model)
    assert 0.1 < plan.whole_share < 0.6
    assert styles(seqpar.parallelize(model, plan=plan, mesh=mesh), "gather") == [
        f"model.layers.{n}.mlp" for n in range(3)
    ]
    for bad, message in [
        ({"layers.*.mlp": "gather"}, "matches no layer"),
        ({"model": "gather"}, "matches no layer"),
        ({"model.norm": "whole"}, "Use 'shard' or 'gather'"),
        (["model.norm"], "must map module names"),
    ]:
        with pytest.raises(SeqparError, match=message):
            seqpar.parallelize(model, plan=bad, mesh=mesh)
    with pytest.raises(SeqparError, match="has no plan"):
        seqpar.explain(stock)
    return " ".join(str(plan).split())


def test_a_plan_can_be_read_changed_and_passed_back(pool):
    table, other = pool.run(2, _explained)
    assert table == other
    assert "model.layers.0-2.mlp gather the plan says so" in table
    assert "% of the activations" in table


class Routed(nn.Module):
    def forward(self, x):
        return x.index_put((x[..., 0] > 0,), -x[x[..., 0] > 0])


class Trusted(Routed):
    pass


def _rules(mesh):
    seqpar.register_rule(Trusted, "shard")
    for kind, gathered in ((Routed, ["model.layers.0.mlp.1"]), (Trusted, [])):
        stock = build("llama")
        stock.model.layers[0].mlp = nn.Sequential(stock.model.layers[0].mlp, kind())
        model, stock = twins(stock, mesh)
        assert_same_step(model, stock, mesh, text())
        assert styles(model, "gather") == gathered
    with pytest.warns(SeqparWarning, match=r"1: the shape that index.* depends on the values"):
        assert_same(
            mesh, nn.Sequential(Block(), Routed()).double(), torch.randn(2, 9, D).double(), Layout(9, mesh=mesh)
        )
    with pytest.raises(SeqparError, match="not an instance"):
        seqpar.register_rule(Routed(), "shard")


def test_a_rule_vouches_for_a_class_that_cannot_be_traced(pool):
    pool.run(2, _rules)


def _traces(mesh):
    model = seqpar.parallelize(build("llama"), mesh=mesh)
    for length in (11, 20):
        for kind in ("plain", "right"):  # a padded batch runs as one packed row, which is another kind of call
            model(**text(kind, length=length)).loss.backward()
    with mock.patch.object(verdicts, "trace", side_effect=AssertionError):
        for batch in (text(length=33), text(length=7), text("left", length=12), text("holes", length=17)):
            model(**batch).loss.backward()
    return styles(model, "gather")


def test_other_lengths_and_masks_need_no_new_trace(pool):
    assert pool.run(2, _traces) == [[], []]


def _on_meta(mesh):
    with torch.device("meta"):
        model = build("llama", hidden_size=4098, intermediate_size=14336, vocab_size=128256, num_hidden_layers=4)
    with torch.profiler.profile(profile_memory=True) as profile:
        seqpar.parallelize(model, mesh=mesh)
    assert max(event.cpu_memory_usage for event in profile.events()) < 4096 * 23
    return len(styles(model, "exchange"))


def test_a_model_on_the_meta_device_is_planned_without_activations(pool):
    assert pool.run(2, _on_meta) == [4, 4]


class Scaled(Block):
    def __init__(self, scale):
        super().__init__(attend=lambda q, *rest, **named: F.scaled_dot_product_attention(scale(q), *rest, **named))


class Learned(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.zeros(256, D))

    def forward(self, x):
        return x + self.table[: x.shape[1]]


LENGTH_READERS = {
    "log": lambda: Scaled(lambda q: q * math.log(q.shape[2])),
    "steps": lambda: Scaled(lambda q: q * (1 + torch.arange(q.shape[2]) // 64)[:, None]),
    "zero table": lambda: Block(Learned()),
}


def _length_reader(mesh, name):
    stock = nn.Sequential(Block(), LENGTH_READERS[name]()).double()
    x, layout = torch.randn(2, 200, D).double(), Layout(200, mesh=mesh)
    with pytest.raises(SeqparError, match=r"depends on the length of its shard: in 1\b.*plan=\{'1"):
        seqpar.wrap(copy.deepcopy(stock))(layout.shard(x, 1), layout=layout)
    for plan in ({"1": "gather"}, {"": "gather"}):
        assert_same(mesh, stock, x, layout, wrapped=seqpar.wrap(copy.deepcopy(stock), plan=plan))


@on_every_mesh
@pytest.mark.parametrize("name", LENGTH_READERS)
@pytest.mark.sample(2)
def test_a_wrapped_block_that_reads_the_length_is_refused_and_exact_once_gathered(pool, name, ranks):
    pool.run(ranks, _length_reader, name)


def _changed_block(mesh):
    block, layout = seqpar.wrap(Block()), Layout(12, mesh=mesh)
    x = torch.randn(2, 6, D)
    block(x, layout=layout)
    hook = block.out.register_forward_hook(lambda _, args, y: y.roll(1, 1))
    with pytest.raises(SeqparError, match="in out, roll mixes tokens"):
        block(x, layout=layout)
    hook.remove()
    assert block(x, layout=layout).shape == x.shape


def test_a_hook_added_to_a_wrapped_block_is_noticed(pool):
    pool.run(2, _changed_block)


class HoldsItsPositions(Block):
    def forward(self, x):
        return super().forward(x + self.positions)


def _own_shards(mesh):
    stock, layout = HoldsItsPositions().double(), Layout(14, mesh=mesh)
    stock.positions, wrapped = torch.randn(14, D).double(), copy.deepcopy(stock)
    wrapped.positions = layout.shard(stock.positions, 0)
    assert_same(mesh, stock, torch.randn(2, 14, D).double(), layout, wrapped=seqpar.wrap(wrapped))


def test_a_wrapped_block_may_hold_tensors_that_were_cut_beforehand(pool):
    pool.run(2, _own_shards)


class Drops(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = Apply(lambda x: checkpoint(lambda x: F.dropout(x, 0.5).cumsum(1).sin(), x, use_reentrant=False))

    def forward(self, x):
        kept = torch.rand(len(x), 1, 1) < 0.5
        return kept * F.dropout(torch.ones_like(x), 0.5), checkpoint(
            lambda x: self.mix(x).sin(), x, use_reentrant=False
        )


def _draws(mesh):
    block, layout = seqpar.wrap(Drops(), plan={"mix": "gather"}), Layout(40, mesh=mesh)
    x, direction = torch.randn(2, 16, 20, 3).double()

    def run(x):
        torch.manual_seed(mesh.sp_rank)
        return [layout.gather(y, 1) for y in block(x, layout=layout)]

    dropped, mixed = run(x.requires_grad_())
    first, second = dropped.chunk(2, 1)
    assert torch.equal(first.any(1).any(1), second.any(1).any(1))
    assert 0 < first.any(1).any(1).sum() < 16
    assert not torch.equal(first, second)
    mixed.sum().backward()
    slope = seqpar.collectives.reduce((x.grad * direction).sum(), mesh=mesh) / mesh.sp_size
    torch.testing.assert_close((run(x + 1e-7 * direction)[1] - mixed).sum() / 1e-7, slope, rtol=1e-3, atol=0)


def test_in_a_wrapped_block_samples_draw_alike_and_tokens_do_not(pool):
    pool.run(2, _draws)


def _graph(mesh):
    stock, x = nn.Sequential(Block(), Block(Apply(lambda x: x.cumsum(1)))).double(), torch.randn(2, 14, D).double()
    model = seqpar.auto_parallelize(
        copy.deepcopy(stock), {"input": 1}, backend=None, plan={"1.out": "gather"}, mesh=mesh
    )
    torch.testing.assert_close(got := model(x), expected := stock(x))
    (got.sin().sum() + expected.sin().sum()).backward()
    assert_same_gradients(model, stock, mesh)
    return styles(model, "gather"), styles(model, "exchange")


@pytest.mark.parametrize("ranks", [2, Ranks(2, ring=2)], ids=str)
@pytest.mark.sample(1)
def test_a_graph_has_a_plan_too(pool, ranks):
    assert pool.run(ranks, _graph) == [(["1.out", "1.before"], ["0", "1"])] * 2
