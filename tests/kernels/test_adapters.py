"""The adapters for GPU kernels, on the CPU, around stand-ins that take the same arguments and follow the same rules.

The parameter lists are those of flash-attn 2.8.4, of its hopper folder and of flash-attn 4. Where a package is
installed, they are checked against it. test_gpu_kernels.py runs the real kernels.
"""

import inspect
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from torch._subclasses import FakeTensorMode
from torch.nn.attention.varlen import varlen_attn

from seqpar.kernels import flash, flex, varlen
from seqpar.kernels.choice import KERNELS, choose
from tests.kernels.local import PROBLEMS, assert_kernel_matches, request_for
from tests.reference import dense_attention
from tests.strategies import masked

KEYWORDS = {
    "flash2": {"dropout_p", "softmax_scale", "causal", "window_size", "softcap", "alibi_slopes"},
    "flash3": {"softmax_scale", "causal", "window_size", "softcap"},
    "flash4": {"softmax_scale", "causal", "window_size", "softcap", "learnable_sink"},
}
VARLEN_KEYWORDS = {"cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"}


def end_aligned(
    q,
    k,
    v,
    unbounded,
    softmax_scale,
    window_size,
    causal=False,
    softcap=0.0,
    alibi_slopes=None,
    learnable_sink=None,
    dropout_p=0,
):
    """Flash attention's rules on [B, S, N, H]: the last query stands at the last key, and both window ends count."""
    assert q.dtype in (torch.float16, torch.bfloat16)
    assert all(x.stride(-1) == 1 for x in (q, k, v))
    assert all(side == unbounded or side >= 0 for side in window_size)
    left, right = (1000 if side == unbounded else side for side in window_size)
    distance = torch.arange(q.shape[1])[:, None] + k.shape[1] - q.shape[1] - torch.arange(k.shape[1])
    bias = torch.zeros(distance.shape).masked_fill(
        (distance > left) | (-distance > (0 if causal else right)), -torch.inf
    )
    if alibi_slopes is not None:
        assert alibi_slopes.dtype == torch.float32
        bias = bias - alibi_slopes[:, None, None] * distance.abs()
    qkv = (x.transpose(1, 2).double() for x in (q, k, v))
    return (
        dense_attention(*qkv, scale=softmax_scale, softcap=softcap or None, sinks=learnable_sink, attn_mask=bias)
        .transpose(1, 2)
        .to(q.dtype)
    )


def by_document(q, k, v, unbounded, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **options):
    for x, edges, longest in ((q, cu_seqlens_q, max_seqlen_q), (k, cu_seqlens_k, max_seqlen_k)):
        assert (edges.dtype, edges[-1], edges.diff().max()) == (torch.int32, len(x), longest)
    spans = zip(pairwise(cu_seqlens_q), pairwise(cu_seqlens_k), strict=True)
    return torch.cat(
        [end_aligned(q[None, a:b], k[None, c:d], v[None, c:d], unbounded, **options)[0] for (a, b), (c, d) in spans]
    )


def package(name):
    def function(compute, keywords):
        def call(q, k, v, **options):
            assert options.keys() <= keywords
            out = compute(q, k, v, None if name == "flash4" else -1, **options)
            return (out, None) if name == "flash4" else out

        return call

    dense, packed = function(end_aligned, KEYWORDS[name]), function(by_document, KEYWORDS[name] | VARLEN_KEYWORDS)
    return SimpleNamespace(
        flash_attn_func=dense, flash_attn_varlen_func=packed, _flash_attn_bwd=lambda learnable_sink: None
    )


def torch_varlen(q, k, v, cu_seq_q, cu_seq_k, max_q, max_k, *, scale, window_size, enable_gqa=False):
    assert enable_gqa or q.shape[1] == k.shape[1]
    return by_document(q, k, v, -1, cu_seq_q, cu_seq_k, max_q, max_k, softmax_scale=scale, window_size=window_size)


def run(name, problem):
    stand_in = mock.create_autospec(varlen_attn, side_effect=torch_varlen)  # checks the real signature
    with (
        mock.patch.object(varlen, "capability", lambda x: 9),
        mock.patch("torch.nn.attention.varlen.varlen_attn", stand_in),
        mock.patch.object(flash, "load", lambda module: package(name)),
    ):
        return assert_kernel_matches(KERNELS[name], problem)


@pytest.mark.parametrize("name", [*KEYWORDS, "varlen"])
@settings(max_examples=80)
@given(problem=masked())
def test_whatever_an_adapter_accepts_is_exact(name, problem):
    verdict = run(name, replace(problem, dtype=torch.float16, value_size=None, mask=None, learned=False))
    assert verdict is True or verdict.startswith(("it ", "padding inside", "every key"))


@pytest.mark.parametrize(
    ("name", "refused"),
    [
        ("flash2", {"sinks", "narrow values"}),
        ("flash3", {"sinks", "alibi"}),
        ("flash4", {"alibi"}),
        ("varlen", {"sinks", "alibi", "softcap", "narrow values"}),
    ],
)
def test_an_adapter_accepts_all_that_its_kernel_can_do(name, refused):
    assert {key for key, problem in PROBLEMS.items() if run(name, problem) is not True} == refused | {"causal cross"}


@pytest.mark.parametrize("name", KEYWORDS)
def test_the_stand_ins_take_the_installed_packages_keywords(name):
    real = flash.load(KERNELS[name].module) or pytest.skip(f"{name} is not installed")
    assert KEYWORDS[name] <= inspect.signature(real.flash_attn_func).parameters.keys()
    assert KEYWORDS[name] | VARLEN_KEYWORDS <= inspect.signature(real.flash_attn_varlen_func).parameters.keys()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", [name for name in PROBLEMS if name != "sinks"])
def test_flex_gets_the_right_mask_and_scores(name):
    def uncompiled(q, k, v, block_mask, **options):
        """Uncompiled flex reads mask_mod alone, so the block lists are checked against it here."""
        shape = len(q), 1, *(n + -n % flex.BLOCK for n in block_mask.seq_lengths)
        visible = block_mask.mask_mod(*torch.meshgrid(*map(torch.arange, shape), indexing="ij"))
        blocks = visible.unflatten(3, (-1, flex.BLOCK)).unflatten(2, (-1, flex.BLOCK))
        assert (block_mask.to_dense().bool() >= blocks.any(5).any(3)).all()
        assert torch.equal(block_mask.full_kv_num_blocks, blocks.all(5).all(3).sum(-1).int())
        return flex.flex_attention(q, k, v, block_mask=block_mask, **options)

    with mock.patch.object(flex, "_compiled", lambda device: uncompiled):
        assert (
            assert_kernel_matches(KERNELS["flex"], replace(PROBLEMS[name], dtype=torch.float32), backward=False) is True
        )


@pytest.mark.parametrize(
    ("capability", "installed", "dtype", "options", "expected"),
    [
        (9, True, torch.bfloat16, {}, "flash4"),
        (8, True, torch.bfloat16, {}, "flash2"),
        (9, True, torch.bfloat16, {"dropout_p": 0.1}, "flash2"),
        (9, True, torch.float32, {}, "sdpa"),
        (9, False, torch.bfloat16, {"softcap": 3.0}, "flex"),
        (9, True, torch.bfloat16, {"softcap": 3.0, "dropout_p": 0.1}, "tiled"),
        (9, True, torch.float64, {}, "tiled"),
    ],
)
def test_auto_takes_the_fastest_kernel_that_serves(capability, installed, dtype, options, expected):
    with FakeTensorMode():
        x = torch.empty(1, 2, 8, 64, dtype=dtype, device="cuda")
    with (
        mock.patch.object(varlen, "capability", lambda x: capability),
        mock.patch.object(flash, "load", lambda _: installed or None),
    ):
        assert choose("auto", x, x, x, request_for(8, **options))[0].name == expected
