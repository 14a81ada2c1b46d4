"""Each rule alone, then in seeded random graphs, against one process."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import seqpar
from tests.compiler.helpers import assert_same_gradients
from tests.pool import Ranks

D = 6


def heads(x):
    return x.unflatten(-1, (3, 2)).transpose(1, 2)


def attend(q, k, mask=None, causal=False):
    return (
        F.scaled_dot_product_attention(heads(q), heads(k), heads(k), mask, is_causal=causal).transpose(1, 2).flatten(2)
    )


def places(x):
    return torch.arange(x.shape[1])


def in_place(m, x):
    y = x * 2
    y[..., :2] += x[..., 2:4]
    return y.mul_(3).relu_() + x


def without_grad(m, x):
    with torch.no_grad():
        scale, turned = m.linear(x).sin(), x.mT
    return x * scale + turned.mT + x.detach().cos() * x.data


def first_token_replaced(m, x):
    y = x.clone()
    y[:, 0] = m.table[0]
    return y


def cleared(x):
    """Zeros that tie, across the ranks."""
    return -(x * (places(x) % 3 == 1)[:, None]).square()


# All take and give [B, S, D].
UNGATHERED = {
    "linear": lambda m, x: m.linear(x),
    "sequence first": lambda m, x: m.linear(x.transpose(0, 1).contiguous()).transpose(0, 1),
    "flattened": lambda m, x: x.reshape(-1, 2).softmax(1).view_as(x),
    "norms": lambda m, x: F.layer_norm(x, [D], m.table[0], m.table[1]) + F.rms_norm(x, [D]) + F.normalize(x, dim=-1),
    "along features": lambda m, x: x.cumsum(2).flip(2).roll(1, 2).sort(2).values + x.var(2, keepdim=True),
    "pieces": lambda m, x: torch.stack(torch.cat(x.chunk(2, -1)[::-1], -1).unbind(0)) + F.pad(x[..., 1:], (1, 0)),
    "lookups": lambda m, x: x.gather(2, x.argsort(2)) + x[..., [1, 0, 2, 2, 5, 4]] + m.table[x.argmax(2)],
    "repeat": lambda m, x: x[..., :2].repeat(1, 1, 3) + x[:1].expand(2, -1, -1) + x.new_ones(x.shape),
    "table slice": lambda m, x: x * m.table[: x.shape[1]] + m.table[3 : 3 + x.shape[1]],
    "positions": lambda m, x: x + m.table[places(x).flip(0)] * places(x)[:, None].sin(),
    "the length": lambda m, x: x / x.shape[1] + x.numel() ** -0.5 * (x.shape[1] // 2),
    "in place": in_place,
    "no grad": without_grad,
    "mean": lambda m, x: x - x.mean(1, keepdim=True) + x.mean() + x.sum((0, 1)) / 9,
    "shifted mean": lambda m, x: x + x[:, 1:-1].square()[:, 1:].mean(1, keepdim=True),
    "amax": lambda m, x: x + x.amax(1, keepdim=True) + x.min() + (cleared(x) + x - x.detach()).amax((0, 1)),
    "max": lambda m, x: x + (cleared(x) + x - x.detach()).max(1, keepdim=True).values + x.min(1).indices[:, None] / 9,
    "first and last": lambda m, x: x + (x[:, 0] * x[:, -1] + x[:, x.shape[1] // 2] + x[:, 1:][:, 2])[:, None],
    "linear attention": lambda m, x: x @ (x.mT @ x.tanh()) / 30,
    "attention": lambda m, x: attend(x, x.sin(), causal=True),
    "tril mask": lambda m, x: attend(x, x, torch.ones(x.shape[1], x.shape[1]).tril().bool()),
    "window mask": lambda m, x: attend(x, x, (places(x) - places(x)[:, None]).abs() < 3),
    "to a memory": lambda m, x: attend(x, m.table[:5].expand(2, -1, -1)),
    "causal to a memory": lambda m, x: attend(x, m.table[:5].expand(2, -1, -1), causal=True),
}
GATHERED = {
    "cumsum": lambda m, x: x.cumsum(1) / 4,
    "softmax": lambda m, x: x.softmax(1) + x.logsumexp(1, keepdim=True),
    "roll": lambda m, x: x.roll(2, 1) + x.flip(1),
    "sort": lambda m, x: (x + places(x)[:, None] / 999).sort(1).values,
    "convolution": lambda m, x: m.convolution(x.mT).mT,
    "difference": lambda m, x: F.pad(x[:, 1:] - x[:, :-1], (0, 0, 1, 0)),
    "fft": lambda m, x: torch.fft.fft(x, dim=1).real / 4,
    "variance": lambda m, x: x / (1 + x.std(1, keepdim=True)),
    "batch norm": lambda m, x: m.norm(x.mT).mT,
    "by hand": lambda m, x: (x @ x.mT).tril().softmax(-1) @ x,
    "scrambled": lambda m, x: x.reshape(2, D, -1).softmax(1).mT,
    "strided": lambda m, x: x + m.linear(x[:, ::2]).sum(1, keepdim=True) / 9,
    "extra token": lambda m, x: attend(*[m.linear(torch.cat([m.table[:1].expand(2, 1, D), x], 1))] * 2)[:, :-1] + x,
    "shorter keys": lambda m, x: attend(x, x[:, 2:], causal=True),
    "from a memory": lambda m, x: x + attend(m.table[:1].expand(2, 1, D), x),
    "learned bias": lambda m, x: attend(x, x, m.table[:, 0][(places(x) - places(x)[:, None]).abs()]),
    "chosen tokens": lambda m, x: x + m.linear(x[x[..., 0] > x[..., 1]]).sum(0) / 9,
    "first token replaced": first_token_replaced,
    "triangle": lambda m, x: x + x.mT.triu().mT.tril(-3) + x.diagonal(0, 1, 2)[:, None],
}
OPERATIONS = UNGATHERED | GATHERED


class Graph(nn.Module):
    """Each step applies an operation to an earlier value, and adds another."""

    def __init__(self, steps):
        super().__init__()
        self.steps, self.table = steps, nn.Parameter(torch.randn(40, D))
        self.first, self.linear = nn.Linear(D, D), nn.Linear(D, D)
        self.convolution, self.norm = nn.Conv1d(D, D, 3, padding=1), nn.BatchNorm1d(D)

    def forward(self, x):
        values = [x, self.first(x)]
        for name, operand, added in self.steps:
            values.append(OPERATIONS[name](self, values[operand]).sin() + values[added])
        return values[-1], F.mse_loss(values[-1][:, :-1], x[:, 1:])


def _matches(mesh, steps, backend=None):
    stock = Graph(steps).double()
    model = seqpar.auto_parallelize(copy.deepcopy(stock), {"x": 1}, backend=backend, mesh=mesh)
    for length in (19, 24):
        x = torch.randn(2, length, D).double()
        got, expected = model(x), stock(x)
        torch.testing.assert_close(got, expected, msg=lambda text: f"{steps}: {text}")
        upstream = torch.randn_like(x)
        sum((y * upstream).sum() + loss for y, loss in (got, expected)).backward()
        assert_same_gradients(model, stock, mesh)
        torch.testing.assert_close(model.state_dict(), stock.state_dict())
    return seqpar.explain_rewrite(model).gathers


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.sample(20)
def test_an_operation_is_exact_and_is_gathered_only_if_it_must_be(pool, name):
    for gathers in pool.run(Ranks(2, ring=2), _matches, [(name, 1, 1)]):
        assert bool(gathers) == (name in GATHERED), gathers


def random_steps(seed):
    draw = random.Random(seed)
    return [(draw.choice(list(OPERATIONS)), draw.randrange(step + 2), step + 1) for step in range(5)]


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 60))])
def test_random_graphs_match_one_process(pool, seed):
    pool.run([2, 3, Ranks(3, ring=3)][seed % 3], _matches, random_steps(seed))


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", OPERATIONS)
def test_every_operation_compiles(pool, name):
    pool.run(2, _matches, [(name, 1, 1)], "aot_eager")


@pytest.mark.sample(1)
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_random_graphs_match_when_compiled(pool, seed, backend):
    pool.run(2, _matches, random_steps(seed), backend)
