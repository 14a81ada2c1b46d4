"""A model's activation checkpoints under auto_parallelize."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import seqpar
from tests.compiler.helpers import Counting, RealLedger, assert_same_gradients
from tests.compiler.models import SEQ_DIMS, batch_of, llama
from tests.compiler.test_rules import OPERATIONS, D, Graph, random_steps
from tests.pool import Ranks

plain, reentrant = partial(checkpoint, use_reentrant=False), partial(checkpoint, use_reentrant=True)


def selective(layer, x):
    return plain(layer, x, context_fn=partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]))


def half_followed(layer, x):
    """A reentrant checkpoint gives no gradient through a list, nor any where its arguments need none."""
    y, (hidden,) = reentrant(lambda x: (layer(x), [x.sin()]), x)
    return y + hidden


CALLS = {
    "none": lambda layer, x: layer(x),
    "plain": plain,
    "reentrant": reentrant,
    "nested": lambda layer, x: plain(lambda x: plain(layer, x.tanh()).mul(2).add_(x), x),
    "selective": selective,
    "seqpar's": seqpar.memory.checkpoint,
    "results in a list": half_followed,
    "no learned argument": lambda layer, x: x + reentrant(layer, x.detach()),
    "made learned": lambda layer, x: x + reentrant(layer, x.detach().requires_grad_()),
    "shifted sum": lambda layer, x: plain(lambda x: layer(x) + x[:, 1:].sum(1, keepdim=True)[..., :1] / 9, x),
    "dropout": lambda layer, x: plain(lambda x: F.dropout(layer(x), 0.3), x),
}


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.last = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        y = self.first(x).unflatten(2, (2, -1)).transpose(1, 2)
        return x + self.last(F.scaled_dot_product_attention(y, y, y, is_causal=True).transpose(1, 2).flatten(2))


class Stack(nn.Module):
    def __init__(self, call, layers=2, width=12):
        super().__init__()
        self.call, self.first = CALLS[call], nn.Linear(4, width)
        self.layers = nn.ModuleList(Layer(width) for _ in range(layers))

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = self.call(layer, x)
        return x.square().mean()


def _matches(mesh, call, backend=None, engine=None):
    stock, counting = Stack(call).double(), backend and Counting(backend)
    run = model = seqpar.auto_parallelize(copy.deepcopy(stock), {"x": 1}, backend=counting, mesh=mesh)
    if engine == "ddp":
        run = DistributedDataParallel(model, process_group=mesh.sp_group)
    elif engine == "fsdp":
        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh.device_mesh)
    # Without an engine, the second length is compiled between the first one's forward and backward.
    for lengths in [(13,), (20,)] if engine else [(13, 20)]:
        xs = [torch.randn(2, length, 4).double() for length in lengths]
        got, expected = sum(map(run, xs)), sum(map(stock, xs))
        torch.testing.assert_close(got, expected)
        (got + expected).backward()
        assert_same_gradients(model, stock, mesh, averaged=engine is not None)
    assert not seqpar.explain_rewrite(model).gathers
    return counting and counting.graphs


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("call", [name for name in CALLS if name not in ("none", "dropout")])
@pytest.mark.sample(4)
def test_each_kind_of_checkpoint_gives_the_gradients_of_one_process(pool, call):
    pool.run(Ranks(2, ring=2), _matches, call)


@pytest.mark.parametrize("engine", [pytest.param("ddp", marks=pytest.mark.slow), "fsdp"])
def test_engines_see_each_gradient_once(pool, engine):
    pool.run(3, _matches, "reentrant", None, engine)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_equal_layers_are_compiled_once(pool, backend):
    # One graph for the first length, and one for all others.
    assert pool.run(2, _matches, "plain", backend) == [2] * 2


def _same_dropout(mesh, backend):
    """The slope of the loss, by two forward passes, is the gradient only if backward has their pattern."""
    torch.compiler.reset()
    model = seqpar.auto_parallelize(Stack("dropout", layers=1).double(), {"x": 1}, backend=backend, mesh=mesh)
    x, bias, losses = torch.randn(2, 13, 4).double(), model.layers[0].last.bias, []
    for step in (1e-5, -2e-5, 1e-5):
        bias.data[0] += step
        torch.manual_seed(1)
        losses.append(model(x))
    losses[2].backward()
    torch.distributed.all_reduce(bias.grad, group=mesh.sp_group)
    torch.testing.assert_close(bias.grad[0] / mesh.sp_size, (losses[0] - losses[1]) / 2e-5)


@pytest.mark.parametrize("backend", [None, pytest.param("inductor", marks=pytest.mark.slow)])
def test_backward_drops_the_units_that_forward_dropped(pool, backend):
    pool.run(2, _same_dropout, backend)


class CheckpointedGraph(Graph):
    def forward(self, x):
        values = [x, self.first(x)]
        for name, operand, added in self.steps:
            values.append(
                plain(lambda a, b, name=name: OPERATIONS[name](self, a).sin() + b, values[operand], values[added])
            )
        return values[-1]


def _random_graph(mesh, steps, backend):
    torch.compiler.reset()
    stock, x = CheckpointedGraph(steps).double(), torch.randn(2, 19, D).double()
    model = seqpar.auto_parallelize(copy.deepcopy(stock), {"x": 1}, backend=backend, mesh=mesh)
    got, expected = model(x), stock(x)
    torch.testing.assert_close(got, expected)
    ((got + expected) * torch.randn_like(x)).sum().backward()
    assert_same_gradients(model, stock, mesh)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 40))])
def test_random_graphs_with_checkpoints_match_one_process(pool, seed):
    ranks, backend = [2, 3, Ranks(3, ring=3)][seed % 3], "aot_eager" if seed % 8 == 7 else None
    pool.run(ranks, _random_graph, random_steps(seed), backend)


def _transformers(mesh, use_reentrant):
    stock, batch = llama().train(), batch_of(15)
    model = seqpar.auto_parallelize(copy.deepcopy(stock), SEQ_DIMS, backend=None, mesh=mesh)
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    got, expected = model(**batch).loss, stock(**batch).loss
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)
    (got + expected).backward()
    assert_same_gradients(model, stock, mesh, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("use_reentrant", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_gradient_checkpointing_of_transformers_is_followed(pool, use_reentrant):
    pool.run(2, _transformers, use_reentrant)


def _kept_by_a_layer(mesh, call):
    """In hidden states of this rank."""
    x, kept = torch.randn(1, 2048, 4), []
    for layers in (1, 2):
        model = seqpar.auto_parallelize(Stack(call, layers, width=8), {"x": 1}, backend=None, mesh=mesh)
        model(x)
        with RealLedger() as ledger:
            loss = model(x)
            kept.append(ledger.held())
        loss.backward()
    return (kept[1] - kept[0]) / (1024 * 8 * 4)


def test_a_checkpointed_layer_keeps_its_input_and_nothing_else(pool):
    assert pool.run(2, _kept_by_a_layer, "plain") == pytest.approx([1, 1], abs=0.05)
    assert min(pool.run(2, _kept_by_a_layer, "none")) > 4
