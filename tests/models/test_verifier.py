"""Random blocks of per-token code, half of which hide one operation that mixes tokens or reads the length."""

import copy
import math
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import seqpar
from seqpar import Layout, SeqparError, SeqparWarning
from tests.integrations.families import assert_same_gradients

D, SHORT, LONG = 8, 21, 4200


def heads(x):
    return x.unflatten(-1, (2, -1)).transpose(1, 2)


def places(x):
    return torch.arange(x.shape[1])


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, grad: 2 * grad)


class CenteredGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad - grad.mean(1, keepdim=True))


def written(x, index, value):
    x = x.clone()
    x[index] = value
    return x


# Each takes [B, S, D] and its step, which holds weights, and returns that shape.
PER_TOKEN = {
    "linear": lambda x, m: m.linear(x),
    "norm": lambda x, m: m.norm(x),
    "rms": lambda x, m: x * x.float().square().mean(-1, keepdim=True).add(1e-3).rsqrt().to(x.dtype),
    "gelu": lambda x, m: F.gelu(x) * x.sigmoid(),
    "softmax": lambda x, m: x.softmax(-1),
    "cumsum over features": lambda x, m: x.cumsum(-1) / x.shape[-1],
    "rotation": lambda x, m: torch.cat([-x[..., D // 2 :], x[..., : D // 2]], -1),
    "roll of features": lambda x, m: x.roll(1, 2).flip(-1),
    "flattened": lambda x, m: m.linear(x.reshape(x.shape[0] * x.shape[1], -1)).view(x.shape),
    "tokens first": lambda x, m: m.linear(x.transpose(0, 1).flatten(0, 1)).unflatten(0, (-1, len(x))).transpose(0, 1),
    "narrow convolution": lambda x, m: F.conv1d(x.mT, m.linear.weight[..., None]).mT,
    "einsum": lambda x, m: torch.einsum("bsd,ed->bse", x, m.linear.weight),
    "top k": lambda x, m: torch.zeros_like(x).scatter(-1, x.topk(3).indices, x.topk(3).values),
    "lookup": lambda x, m: x + m.table[x.argmax(-1)],
    "where": lambda x, m: torch.where(x > 0, x, torch.ones(x.shape, dtype=x.dtype)),
    "broadcast": lambda x, m: x + m.table[:1].expand(x.shape[1], -1),
    "mean over rows": lambda x, m: x - x.mean(0),
    "outer product": lambda x, m: (x[..., None] @ x[..., None, :]).tanh().sum(-1),
    "assignment": lambda x, m: written(x, (..., 0), 1),
    "padding": lambda x, m: F.pad(x, (1, 0))[..., :D],
    "whole slice": lambda x, m: x[:, : x.shape[1]].chunk(2, -1)[0].repeat(1, 1, 2),
    "function": lambda x, m: Doubled.apply(x),
    "attention": lambda x, m: (
        F.scaled_dot_product_attention(*[heads(x)] * 3, is_causal=True).transpose(1, 2).flatten(2)
    ),
}
ACROSS_TOKENS = {
    "roll": lambda x, m: x.roll(1, 1),
    "flip": lambda x, m: x.flip(1),
    "cumsum": lambda x, m: x.cumsum(1),
    "mean": lambda x, m: x.mean(1, keepdim=True).expand_as(x),
    "largest": lambda x, m: x / x.abs().max(),
    "softmax": lambda x, m: x.softmax(1),
    "sort": lambda x, m: x.sort(1).values,
    "shift": lambda x, m: F.pad(x, (0, 0, 1, 0))[:, :-1],
    "first token": lambda x, m: x * x[:, :1],
    "last tokens": lambda x, m: written(x, (slice(None), slice(-2, None)), 1),
    "convolution": lambda x, m: F.conv1d(x.mT, m.table[: 3 * D].view(D, D, 3), padding=1).mT,
    "pooling": lambda x, m: F.max_pool1d(x.mT, 3, 1, 1).mT,
    "group norm": lambda x, m: F.group_norm(x.mT, 2).mT,
    "batch norm": lambda x, m: F.batch_norm(x.mT, None, None, training=True).mT,
    "linear attention": lambda x, m: x @ (x.mT @ x),
    "scrambled view": lambda x, m: x.reshape(len(x), D, -1).mT,
    "flat roll": lambda x, m: x.flatten(1).roll(1, 1).view(x.shape),
    "fourier": lambda x, m: torch.fft.fft(x.float(), dim=1).real.to(x.dtype),
    "branch on values": lambda x, m: x if x.abs().sum() > 1e9 else -x,
    "gradient": lambda x, m: CenteredGradient.apply(x),
    "log of the length": lambda x, m: x * math.log(x.shape[1]),
    "division by the size": lambda x, m: x / x.numel(),
    "length in a tensor": lambda x, m: x * torch.tensor(float(x.size(1)), dtype=x.dtype),
    "positions": lambda x, m: x * (1 + places(x) // 64)[:, None],
    "ramp": lambda x, m: x * torch.linspace(0, 1, x.shape[1], dtype=x.dtype)[:, None],
    "counted ones": lambda x, m: x * x.new_ones(x.shape[1]).cumsum(0)[:, None],
    "learned positions": lambda x, m: m.table[: x.shape[1]].expand_as(x),
    "late positions": lambda x, m: x * (places(x) > 4096)[:, None],
    "late branch": lambda x, m: x.roll(1, 1) if x.shape[1] > 4096 else x,
    "late scale": lambda x, m: x * max(1, x.shape[1] / 4096),
    "late slice": lambda x, m: written(x, (slice(None), slice(4096, None)), 0),
}


class Step(nn.Module):
    def __init__(self, function, gate):
        super().__init__()
        self.function, self.gate = function, nn.Parameter(torch.tensor(gate))
        self.linear, self.norm, self.table = nn.Linear(D, D), nn.LayerNorm(D), nn.Parameter(gate * torch.randn(LONG, D))

    def forward(self, x):
        return x + self.gate * self.function(x, self)


def random_block(seed, hides):
    draw = random.Random(seed)
    names = draw.choices(list(PER_TOKEN), k=draw.randint(1, 4))
    functions = [PER_TOKEN[name] for name in names]
    if hides:
        names.append(list(ACROSS_TOKENS)[seed % len(ACROSS_TOKENS)])
        functions.insert(draw.randint(0, len(functions)), ACROSS_TOKENS[names[-1]])
    block = nn.Sequential(*(Step(function, draw.choice([0.0, 0.5])) for function in functions))
    return block.to(draw.choice([torch.float64, torch.bfloat16])).train(draw.random() < 0.5), names


def outcome(stock, wrapped, length, mesh):
    """ "split" or "gathered" once the block is seen to be exact, or "refused"."""
    layout, x = Layout(length, mesh=mesh), torch.randn(2, length, D).to(stock[0].gate.dtype).requires_grad_()
    with warnings.catch_warnings(action="ignore", category=SeqparWarning):
        try:
            got = layout.gather(wrapped(layout.shard(x, 1), layout=layout), 1)
        except SeqparError:
            return "refused"
    if x.dtype == torch.float64:
        expected = stock(x)
        torch.testing.assert_close(got, expected, rtol=1e-5, atol=1e-5)
        (got.sin().mean() + expected.sin().mean()).backward()
        assert_same_gradients(wrapped, stock, mesh)
    return (
        "gathered"
        if any(entry.style == "gather" for entry in seqpar.explain(wrapped, quiet=True).values())
        else "split"
    )


def _blocks(mesh, seeds, hides):
    wrong = []
    for seed in seeds:
        stock, names = random_block(seed, hides)
        wrapped = seqpar.wrap(copy.deepcopy(stock))
        # What starts late is harmless at first, and then has to be noticed in a block that was accepted.
        if not hides or names[-1].startswith("late"):
            first = outcome(stock, wrapped, SHORT, mesh)
            wrong += [(seed, names, first)] * (not hides and first != "split")
        if hides or "attention" not in names:
            found = outcome(stock, wrapped, LONG if seed % 2 or names[-1].startswith("late") else SHORT + 2, mesh)
            wrong += [(seed, names, found)] * ((found == "split") == hides)
    return wrong


@pytest.mark.parametrize("start", range(0, 500, 100))
@pytest.mark.sample(1)
def test_no_hidden_operation_is_accepted(pool, start):
    assert pool.run(2, _blocks, range(start, start + 100), True) == [[], []]


@pytest.mark.parametrize("start", range(500, 1000, 100))
@pytest.mark.sample(1)
def test_no_clean_block_is_gathered_or_refused(pool, start):
    assert pool.run(2, _blocks, range(start, start + 100), False) == [[], []]
