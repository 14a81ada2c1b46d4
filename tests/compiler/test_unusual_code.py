import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import seqpar
from seqpar import SeqparError
from tests.compiler.helpers import assert_same_gradients
from tests.compiler.models import SEQ_DIMS, Gpt, batch_of, llama


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


class After(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.function, self.factor = nn.Linear(4, 4), function, 1.0
        self.losses = []

    def forward(self, x):
        return self.function(self, self.first(x))


def auto(function, mesh):
    return seqpar.auto_parallelize(After(function), {"x": 1}, backend=None, mesh=mesh)


# What no graph can hold.
UNUSUAL = {
    "branch": lambda m, x: x if x.sum() > 0 else -x,
    "chosen tokens": lambda m, x: x @ m.first(x[x[..., 0] > 0]).mT,
    "counted tokens": lambda m, x: x + x[:, : (x[0, :, 0] > 0).sum().item()].sum(),
    "a found token": lambda m, x: x + x[:, x[0, :, 0].argmax().item()][:, None],
    "loop": lambda m, x: sum(x[:, i] for i in range(x.shape[1])),
    "unlisted": lambda m, x: x * torch.ones(12, 1),
    "numpy": lambda m, x: x * torch.from_numpy(x.detach().numpy()),
    "function": lambda m, x: Reverse.apply(x),
    "hook": lambda m, x: (x.register_hook(lambda grad: grad.clamp(-0.1, 0.1).cumsum(1)), x)[1],
    "hidden write": lambda m, x: (x.data.clamp_(0, 1), x)[1],
    "write to a piece": lambda m, x: (x.detach().chunk(2)[0].zero_(), x)[1],
    "list": lambda m, x: (m.losses.append(x.sum()), x * sum(m.losses))[1],
    "attribute": lambda m, x: (setattr(m, "factor", m.factor + 1), x * m.factor)[1],
    "python's random": lambda m, x: x * random.random(),
    "own saved-tensor hooks": lambda m, x: _with_own_hooks(x),
}


def _with_own_hooks(x):
    with torch.autograd.graph.save_on_cpu():
        return x.sin()


def _unusual(mesh, name, backend):
    stock = After(UNUSUAL[name]).double()
    model = seqpar.auto_parallelize(copy.deepcopy(stock), {"x": 1}, backend=backend, mesh=mesh)
    for step in range(2):
        x, results = torch.randn(2, 12, 4).double(), []
        for each in (model, stock):
            random.seed(step)
            each.losses.clear()
            results.append(each(x))
            results[-1].sin().sum().backward()
        torch.testing.assert_close(*results)
        assert_same_gradients(model, stock, mesh)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("name", UNUSUAL)
@pytest.mark.sample(len(UNUSUAL))
def test_code_that_no_graph_can_hold_is_exact(pool, name, backend):
    pool.run(2, _unusual, name, backend)


def _strides(mesh):
    with pytest.raises(SeqparError, match="as_strided"):
        auto(lambda m, x: x.as_strided((2, 3), (1, 1)), mesh)(torch.randn(2, 12, 4))


def test_code_that_reads_memory_by_its_strides_is_refused_on_every_rank(pool):
    pool.run(2, _strides)


def _bad_arguments(mesh):
    for seq_dims, words in [({}, "names no input"), ({"ids": 1}, "does not take"), ({"labels": "1"}, "whole number")]:
        with pytest.raises(SeqparError, match=words):
            seqpar.auto_parallelize(Gpt(), seq_dims, mesh=mesh)
    with pytest.raises(SeqparError, match="sequence-parallel already"):
        seqpar.auto_parallelize(nn.Sequential(seqpar.wrap(Gpt())), {"input": 1}, mesh=mesh)
    with pytest.raises(SeqparError, match="parallelize has not seen"):
        seqpar.compile_blocks(Gpt())
    model = seqpar.auto_parallelize(Gpt(layers=0), SEQ_DIMS, backend=None, mesh=mesh)
    with pytest.raises(SeqparError, match="made no split call"):
        seqpar.explain_rewrite(model)
    for batch, words in [
        (batch_of(9, seed=mesh.sp_rank), "Ranks disagree"),
        (batch_of(9) | {"labels": batch_of(9 + mesh.sp_rank)["labels"]}, "input_ids has 9, labels has 10"),
        (batch_of(9) | {"labels": torch.ones(9)}, "Name one of its dims"),
    ]:
        with pytest.raises(SeqparError, match=words):
            model(**batch)


def test_bad_arguments_are_refused_on_every_rank(pool):
    pool.run(2, _bad_arguments)


def _changes(mesh):
    def function(m, x):
        return (x.cumsum(1) if x.shape[1] > 12 else x) * m.factor * (2 if m.training else 3)

    stock = After(function).double()
    model = seqpar.auto_parallelize(copy.deepcopy(stock), {"x": 1}, backend=None, mesh=mesh)
    for length, factor, training in [(9, 1.0, True), (15, 1.0, True), (11, 0.5, True), (11, 0.5, False)]:
        x = torch.randn(2, length, 4).double()
        model = copy.deepcopy(model) if not training else model
        for each in (model, stock):
            each.train(training).factor = factor
            each(x).square().sum().backward()
        assert_same_gradients(model, stock, mesh)
        report = seqpar.explain_rewrite(model)
        assert [(g.operation, g.shape) for g in report.gathers] == [("aten.cumsum", "[2, S, 4]")] * (length > 12)
        assert ("x.cumsum(1) if" in str(report)) == (length > 12)


def test_the_report_is_that_of_the_path_that_the_latest_call_took(pool):
    pool.run(2, _changes)


def _randomness(mesh):
    model = auto(lambda m, x: (F.dropout(x * 0 + 1), torch.randn_like(x), F.dropout(m.first.weight)), mesh)
    x = torch.randn(2, 16, 4)
    torch.manual_seed(mesh.sp_rank)
    first, second = model(x), model(x)
    assert not torch.equal(*first[0].chunk(2, 1))
    assert not any(map(torch.equal, first, second))
    return [y.tolist() for y in first]


def test_random_results_are_the_same_on_all_ranks_and_differ_between_tokens(pool):
    first, second = pool.run(2, _randomness)
    assert first == second


def _autocast(mesh):
    stock = Gpt(layers=1)
    model = seqpar.auto_parallelize(copy.deepcopy(stock), SEQ_DIMS, backend=None, mesh=mesh)
    with torch.autocast("cpu"):
        got, expected = model(**batch_of(15)), stock(**batch_of(15))
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=0)
    (got + expected).backward()
    assert_same_gradients(model, stock, mesh, rtol=0.05, atol=0.05)
    with torch.inference_mode():
        torch.testing.assert_close(model(**batch_of(15)), stock(**batch_of(15)))


def test_autocast_and_inference_mode_are_followed(pool):
    pool.run(2, _autocast)


def _check(mesh):
    torch.manual_seed(mesh.sp_rank)
    reports = [
        seqpar.check(llama(num_hidden_layers=1), seq_dims=SEQ_DIMS, seq_len=12, mesh=mesh),
        seqpar.check(auto(lambda m, x: x.flip(1), mesh), torch.randn(2, 12, 4), mesh=mesh),
        seqpar.check(
            After(lambda m, x: x.as_strided((2, 3), (1, 1))), {"x": torch.randn(2, 12, 4)}, seq_dims={"x": 1}, mesh=mesh
        ),
    ]
    assert [[row.verdict for row in report.rows] for report in reports] == [["exact"] * 2] * 2 + [["refused"] * 2]
    assert "Gathers of activations: none" in str(reports[0])
    assert "for aten.flip, which works along the sequence" in str(reports[1])


def test_check_covers_this_path_and_prints_the_gathers(pool):
    pool.run(2, _check)
