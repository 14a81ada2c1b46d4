import copy
import inspect
import random
from functools import wraps
from types import FunctionType
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import seqpar
from seqpar import SeqparError, SeqparWarning
from seqpar.models.graph.capture import capture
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


def line_of(function):
    return f"{__file__}:{inspect.getsourcelines(function)[1]}"


# The function, the words in the refusal, and whether it names the function's line.
REFUSED = {
    "branch": (lambda m, x: x if x.sum() > 0 else -x, "depends on a tensor's values", True),
    "loop": (lambda m, x: sum(x[:, i] for i in range(x.shape[1])), "fixes the length at 12", True),
    "unlisted": (lambda m, x: x * torch.ones(12, 1), "mul at .* which seq_dims does not list", True),
    "numpy": (lambda m, x: torch.from_numpy(x.detach().numpy()), "numpy", True),
    "function": (lambda m, x: Reverse.apply(x), "Reverse at .* is an autograd.Function", False),
    "hook": (lambda m, x: (x.register_hook(torch.neg), x)[1], "register_hook", True),
    "hidden write": (lambda m, x: (x.data.clamp_(0, 1), x)[1], "behind autograd's back", True),
    "write to a piece": (lambda m, x: (x.detach().chunk(2)[0].zero_(), x)[1], "behind autograd's back", True),
    "list": (lambda m, x: (m.losses.append(x.sum()), x)[1], "changes After.losses", False),
    "strides": (lambda m, x: x.as_strided((2, 3), (1, 1)), "as_strided", True),
    "attribute": (lambda m, x: (setattr(m, "factor", 2.0), x)[1], "assigns to After.factor", False),
    "python's random": (lambda m, x: x * random.random(), "random module", False),
    "object": (lambda m, x: (x, object()), "returns a object", False),
}


def _refused(mesh, name):
    function, words, names_line = REFUSED[name]
    model = auto(function, mesh)
    with pytest.raises(SeqparError, match=words) as caught:
        model(torch.randn(2, 12, 4))
    assert not names_line or line_of(function) in str(caught.value)
    assert (model.factor, model.losses) == (1.0, [])
    assert type(model.first.weight) is nn.Parameter


@pytest.mark.parametrize("name", REFUSED)
def test_what_a_graph_would_get_wrong_is_refused_on_every_rank(pool, name):
    pool.run(2, _refused, name)


def _bad_arguments(mesh):
    for seq_dims, words in [({}, "names no input"), ({"ids": 1}, "does not take"), ({"labels": "1"}, "whole number")]:
        with pytest.raises(SeqparError, match=words):
            seqpar.auto_parallelize(Gpt(), seq_dims, mesh=mesh)
    with pytest.raises(SeqparError, match="sequence-parallel already"):
        seqpar.auto_parallelize(nn.Sequential(seqpar.wrap(Gpt())), {"input": 1}, mesh=mesh)
    with pytest.raises(SeqparError, match="parallelize has not seen"):
        seqpar.compile_blocks(Gpt())
    model = seqpar.auto_parallelize(Gpt(layers=0), SEQ_DIMS, backend=None, mesh=mesh)
    with pytest.raises(SeqparError, match="no rewritten graph"):
        seqpar.explain_rewrite(model)
    for batch, words in [
        (batch_of(9, seed=mesh.sp_rank), "Ranks disagree"),
        (batch_of(9) | {"labels": batch_of(9 + mesh.sp_rank)["labels"]}, "input_ids has 9, labels has 10"),
        (batch_of(9) | {"labels": torch.ones(9)}, "Name one of its dims"),
        (batch_of(65), "cannot be captured"),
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
    with pytest.warns(SeqparWarning, match="hooks that After sets have no effect"):
        auto(_with_own_hooks, mesh)(x.float())


def _with_own_hooks(m, x):
    with torch.autograd.graph.save_on_cpu():
        return x.sin()


def test_a_graph_is_captured_again_when_the_model_would_take_another_path(pool):
    pool.run(2, _changes)


def _python_function(mesh):
    def capture_with_own_addresses(*args):
        """Forked workers have torch's functions at one address, and launched ranks do not."""
        captured = capture(*args)
        nodes = [x for x in captured.module.graph.nodes if isinstance(x.target, FunctionType)]
        assert nodes
        for node in nodes:
            copies = [wraps(node.target)(lambda *xs, f=node.target: f(*xs)) for _ in range(mesh.sp_size)]
            node.target = copies[mesh.sp_rank]
        return captured

    stock, x = After(lambda m, x: x * torch.sym_float(x.shape[1]) ** -0.5), torch.randn(2, 12, 4)
    model = seqpar.auto_parallelize(copy.deepcopy(stock), {"x": 1}, backend=None, mesh=mesh)
    with mock.patch("seqpar.models.graph.model.capture", capture_with_own_addresses):
        got, expected = model(x), stock(x)
    torch.testing.assert_close(got, expected)
    (got.square().sum() + expected.square().sum()).backward()
    assert_same_gradients(model, stock, mesh)


def test_ranks_agree_on_a_graph_that_holds_a_python_function(pool):
    pool.run(2, _python_function)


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
        seqpar.check(After(REFUSED["function"][0]), {"x": torch.randn(2, 12, 4)}, seq_dims={"x": 1}, mesh=mesh),
    ]
    assert [[row.verdict for row in report.rows] for report in reports] == [["exact"] * 2] * 2 + [["refused"] * 2]
    assert "Gathers of activations: none" in str(reports[0])
    assert "for aten.flip, which works along the sequence" in str(reports[1])


def test_check_covers_this_path_and_prints_the_gathers(pool):
    pool.run(2, _check)
