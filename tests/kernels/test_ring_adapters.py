"""The ring's calls of GPU kernels, around stand-ins with their parameter lists, their alignment and their quirks."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import seqpar
from seqpar.kernels import Mask, Request, flash, varlen
from seqpar.kernels.choice import KERNELS
from tests.kernels.local import PROBLEMS, InPieces, assert_kernel_matches
from tests.parallel.compare import matches_reference
from tests.pool import RINGS
from tests.strategies import masked


def scores(q, k, scale, softcap, left, right):
    assert all(side in (None, -1) or side >= 0 for side in (left, right))
    m, n = q.shape[1], k.shape[1]
    # flash-attn 2 measures both sides of a window against the keys' length alone.
    left, right = (-1 if side is None or side >= n else side for side in (left, right))
    left, right = (m + n, m + n) if left == right == -1 else (n if side < 0 else side for side in (left, right))
    distance = torch.arange(m)[:, None] + n - m - torch.arange(n)
    s = torch.einsum("bqnh,bknh->bnqk", q.double(), k.double().repeat_interleave(q.shape[2] // k.shape[2], 2)) * scale
    s = softcap * torch.tanh(s / softcap) if softcap else s
    return s.masked_fill((distance > left) | (-distance > right), -torch.inf)


def weighted(s, lse, v):
    values = v.double().repeat_interleave(s.shape[1] // v.shape[2], 2)
    return torch.einsum("bnqk,bknh->bqnh", (s - lse[..., None]).exp(), values)


def forward(q, k, v, *options):
    s = scores(q, k, *options)
    return weighted(s, s.logsumexp(-1), v).to(q.dtype), s.logsumexp(-1).float()


@torch.enable_grad()
def backward(dout, q, k, v, out, lse, *options):
    assert lse.is_contiguous()
    qkv = [x.detach().double().requires_grad_() for x in (q, k, v)]
    s = scores(*qkv[:2], *options)
    delta = (dout.double() * out).sum(-1).transpose(1, 2)
    total = (weighted(s, lse, qkv[2]) * dout).sum() - ((s - lse[..., None]).exp().sum(-1) * delta).sum()
    return [x.to(q.dtype) for x in torch.autograd.grad(total, qkv)]


def func(q, k, v, *, softmax_scale, window_size, softcap, return_attn_probs=False, return_lse=False):
    assert return_attn_probs or return_lse
    return forward(q, k, v, softmax_scale, softcap, *window_size)


def backward2(
    dout, q, k, v, out, softmax_lse, dq, dk, dv, dropout_p, softmax_scale, causal, window_size_left, window_size_right,
    softcap, alibi_slopes, deterministic,
):  # fmt: skip
    backward3(dout, q, k, v, out, softmax_lse, dq, dk, dv, softmax_scale, window_size_left, window_size_right, softcap)


def backward3(dout, q, k, v, out, softmax_lse, dq, dk, dv, softmax_scale, window_size_left, window_size_right, softcap):
    grads = backward(dout, q, k, v, out, softmax_lse, softmax_scale, softcap, window_size_left, window_size_right)
    for target, grad in zip((dq, dk, dv), grads, strict=True):
        target.copy_(grad)


def backward4(q, k, v, out, dout, lse, softmax_scale, softcap, window_size_left, window_size_right):
    return backward(dout, q, k, v, out, lse, softmax_scale, softcap, window_size_left, window_size_right)


def torch_forward(q, k, v, *_, scale, window_size_left, window_size_right):
    return forward(q, k, v, scale, 0, window_size_left, window_size_right)


def torch_backward(dout, q, k, v, out, lse, *_, scale, window_size_left, window_size_right):
    return backward(dout, q, k, v, out, lse, scale, 0, window_size_left, window_size_right)


def _exact(mesh, name, problem):
    inner = backward2 if name == "flash2" else backward3
    package = SimpleNamespace(flash_attn_func=func, _flash_attn_backward=inner, _flash_attn_bwd=backward4)
    with (
        mock.patch.multiple(varlen, capability=lambda x: 9, device_flash=torch_forward),
        mock.patch.object(varlen, "device_flash_backward", torch_backward),
        mock.patch.object(flash, "load", lambda module: package),
    ):
        matches_reference(mesh, problem, lambda *qkv, **options: seqpar.attention(*qkv, kernel=name, **options))


@pytest.mark.parametrize("name", ["flash2", "flash3", "flash4", "varlen"])
@settings(max_examples=40)
@given(problem=masked(), ranks=st.sampled_from(RINGS), padded=st.integers(0, 3))
@pytest.mark.sample(2)
def test_a_ring_of_flash_calls_is_exact(pool, name, problem, ranks, padded):
    keys = problem.kv_length or problem.length
    padding = [[i >= min(padded, keys - 1) for i in range(keys)]] * problem.batch
    options = problem.options | {"softcap": None} if name == "varlen" else problem.options
    plain = {"dtype": torch.float16, "value_size": None, "mask": None, "alibi": False}
    pool.run(ranks, _exact, name, replace(problem, padding=padding, options=options, **plain))


@pytest.mark.parametrize("problem", ["causal", "window"])
def test_windows_over_runs_of_very_different_lengths(problem):
    with mock.patch.multiple(
        varlen, capability=lambda x: 9, device_flash=torch_forward, device_flash_backward=torch_backward
    ):
        assert (
            assert_kernel_matches(InPieces(KERNELS["varlen"]), replace(PROBLEMS[problem], dtype=torch.float16)) is True
        )


def test_torchs_flash_operators_take_these_arguments():
    q, k = (torch.empty(2, heads, n, 64, dtype=torch.bfloat16, device="meta") for heads, n in ((4, 5), (2, 7)))
    request = Request(Mask(5, 7, window=3, offset=1), scale=0.125, ring=True)
    out, lse = KERNELS["varlen"].forward(q, k, k, request)
    grads = KERNELS["varlen"].backward(out, q, k, k, out, lse, request)
    assert [x.shape for x in (out, lse, *grads[:3])] == [q.shape, q.shape[:3], q.shape, k.shape, k.shape]
