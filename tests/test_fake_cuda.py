"""The CUDA branches on tensors with no values, which check devices, dtypes, shapes and torch's own signatures.

They need a CUDA build of torch, such as the default one, and no GPU. With SEQPAR_NEEDS_CUDA_BUILD set, as in CI, they
fail on any other build and do not skip.
"""

import os
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch

import seqpar
from seqpar._compat.torch import TorchDispatchMode, fake_tensor_mode, node_number, pytree
from seqpar._runtime.autograd_walk import nodes_behind
from seqpar.kernels import varlen
from seqpar.kernels.choice import KERNELS
from seqpar.kernels.long_entries import DenseShapes
from seqpar.tools.plan.fake_job import fake_job

pytestmark = pytest.mark.skipif(
    torch.version.cuda is None and not os.environ.get("SEQPAR_NEEDS_CUDA_BUILD"), reason="needs a CUDA build of torch"
)
LENGTH = 1501
CUDNN, FLASH = "aten::_scaled_dot_product_cudnn_attention", "aten::_flash_attention"


class FakeCuda(TorchDispatchMode):
    """Tensors on the host stay real, since masks are worked out there."""

    def __init__(self):
        super().__init__()
        self.fake, self.called = fake_tensor_mode(), Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if func is torch.ops.prim.device.default:
            return func(*args)
        if func.namespace == "c10d":
            assert all(x.is_cuda and x.is_contiguous() for x in tensors), "NCCL takes contiguous device tensors"
            args = [[] if isinstance(arg, list) and arg and isinstance(arg[0], int) else arg for arg in args]
            return func(*pytree.tree_map_only(torch.Tensor, lambda _: torch.empty(0), args), **kwargs)
        self.called[func.name()] += 1
        if func.name() == f"{CUDNN}_backward":
            d_out, q, _, _, out, lse = args[:6]
            assert all(x.transpose(1, 2).is_contiguous() for x in (d_out, out)), "a plan has these strides built in"
            assert (lse.shape, lse.dtype, lse.is_contiguous()) == ((*q.shape[:3], 1), torch.float32, True)
        assert len({x.is_cuda for x in tensors if x.ndim}) < 2 or func is torch.ops.aten.copy_.default, func
        if "cuda" in str(kwargs.get("device")):
            with self.fake:
                return func(*args, **kwargs)
        return func(*args, **kwargs)


def backward(out):
    """Autograd's own engine asks the driver for streams."""
    grads, results = defaultdict(dict, {out.grad_fn: {out.output_nr: torch.ones_like(out)}}), {}
    for node in sorted(nodes_behind([out]), key=lambda node: (not node.next_functions, -node_number(node))):
        given = [grads[node].get(i) for i in range(len(node._input_metadata))]
        if hasattr(node, "variable"):
            results[node.variable] = given[0]
            continue
        if is_python := hasattr(node, "apply"):
            zeros = [out.new_zeros(list(each.shape), dtype=each.dtype) for each in node._input_metadata]
            given = [zero if x is None else x for x, zero in zip(given, zeros, strict=True)]
        with torch.no_grad():
            made = node.apply(*given) if is_python else node(*given)
        made = made if isinstance(made, tuple | list) else [made]
        edges = [edge for edge in node.next_functions if edge[0] is not None]
        if is_python:
            made = [x for x, needed in zip(made, node.needs_input_grad, strict=False) if needed]
        else:
            made = [x for x, edge in zip(made, node.next_functions, strict=True) if edge[0] is not None]
        for (behind, index), x in zip(edges, made, strict=True):
            if x is not None:
                grads[behind][index] = x + grads[behind][index] if index in grads[behind] else x
    return results


@contextmanager
def on_hopper(ranks, **mesh):
    """The first rank's mesh, on a GPU that is not there, in a process that has built no plan of cuDNN's."""
    seqpar.destroy()
    with (
        fake_job(ranks),
        mock.patch.object(varlen, "capability", return_value=9),
        mock.patch.object(KERNELS["cudnn"], "shapes", DenseShapes()),
        mock.patch("torch.cuda._lazy_init"),
    ):
        yield replace(seqpar.init(**mesh, device="cpu"), device=torch.device("cuda", 0))


def both_passes(layout, rows, heads, sizes, **options):
    """Return how often each operator ran."""
    with FakeCuda() as mode:
        like = {"device": layout.mesh.device, "dtype": torch.bfloat16}
        qkv = [
            layout.shard(torch.empty(rows, n, layout.seq_len, size, **like), 2).requires_grad_()
            for n, size in zip(heads, sizes, strict=True)
        ]
        options = {k: torch.empty(v, **like) if k in ("alibi_slopes", "sinks") else v for k, v in options.items()}
        out = seqpar.attention(*qkv, layout, **options)
        grads = backward(out)
    assert (out.shape, out.device) == ((*qkv[0].shape[:3], sizes[2]), qkv[0].device)
    for x in qkv:
        assert (grads[x].shape, grads[x].device) == (x.shape, x.device)
    return mode.called


@pytest.mark.parametrize(("ring", "overlap"), [(1, 1), (1, 2), (2, 1), (4, 1)])
@pytest.mark.parametrize(
    ("kernel", "documents", "options"),
    [
        ("varlen", [700, 801], {"causal": True}),
        ("varlen", None, {"window": 100}),
        ("tiled", [700, 801], {"causal": True, "softcap": 5.0, "alibi_slopes": 9, "sinks": 9}),
    ],
)
def test_both_passes_keep_to_the_device(ring, overlap, kernel, documents, options):
    with on_hopper(4, ring=ring, overlap=overlap) as mesh:
        padding = torch.arange(LENGTH).expand(2, -1) < torch.tensor([[LENGTH], [1400]])
        padding[0, 50:60] = kernel != "tiled"
        layout = seqpar.Layout(LENGTH, documents, padding, mesh=mesh)
        called = both_passes(layout, 2, (9, 3, 3), [64] * 3, kernel=kernel, **options)
    assert any("flash_attention_backward" in name or "varlen_attn_backward" in name for name in called) == (
        kernel == "varlen"
    )


@pytest.mark.parametrize("documents", [None, [100, 120_000, 10_000, 972]], ids=["one document", "packed"])
@pytest.mark.parametrize(
    ("ring", "route"), [(1, "ulysses"), (1, "halo"), (1, "mixed"), (1, "balanced"), (2, "ring"), (8, "ring")]
)
def test_with_torch_alone_long_documents_get_cudnn_on_every_route(ring, route, documents):
    with on_hopper(8, ring=ring) as mesh:
        layout = seqpar.Layout(2**17, documents, mesh=mesh)
        called = both_passes(layout, 1, (32, 8, 8), [128] * 3, causal=True, route=route)
    assert called[CUDNN]
    assert called[f"{CUDNN}_backward"] >= called[CUDNN]
    if route in ("ulysses", "halo"):  # on the others, it depends on the rank who has short pieces
        assert bool(called[f"{FLASH}_forward"]) == bool(called[f"{FLASH}_backward"]) == (documents is not None)


@pytest.mark.parametrize(
    ("sizes", "options"), [((192, 192, 128), {"causal": True}), ((64, 64, 64), {"sinks": 8}), ((128,) * 3, {})]
)
def test_lengths_that_are_cut_to_the_grid_run_on_both_of_torchs_kernels(sizes, options):
    with on_hopper(2) as mesh:
        KERNELS["cudnn"].shapes.exact = 0
        called = both_passes(seqpar.Layout(20_001, mesh=mesh), 2, (8, 2, 2), sizes, route="ulysses", **options)
    assert [called[name] for name in (CUDNN, f"{CUDNN}_backward", f"{FLASH}_forward", f"{FLASH}_backward")] == [1] * 4


@pytest.mark.parametrize(("ring", "route", "window"), [(1, "ulysses", None), (1, "balanced", 4096), (4, "ring", None)])
def test_a_tree_runs_on_torchs_fused_kernels_and_its_long_prompt_on_cudnn(ring, route, window):
    with on_hopper(4, ring=ring) as mesh:
        layout = seqpar.Layout(2**16 + 8000, [2**16, *[1000] * 8], parents=[None, *[0] * 8], mesh=mesh)
        called = both_passes(layout, 1, (32, 8, 8), [128] * 3, causal=True, window=window, route=route)
    kernel = CUDNN if window is None else f"{FLASH}_forward"
    assert called[kernel]
    assert not called["aten::bmm"]
