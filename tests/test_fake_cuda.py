"""The CUDA branches on tensors with no values, which check devices, dtypes, shapes and torch's own signatures.

They need a CUDA build of torch, such as the default one, and no GPU.
"""

from collections import defaultdict
from dataclasses import replace
from unittest import mock

import pytest
import torch

import seqpar
from seqpar._compat.torch import TorchDispatchMode, fake_tensor_mode, node_number, pytree
from seqpar._runtime.autograd_walk import nodes_behind
from seqpar.kernels import varlen
from seqpar.tools.plan.pretend import fake_job

pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")
LENGTH = 1501


class FakeCuda(TorchDispatchMode):
    """Tensors on the host stay real, since masks are worked out there."""

    def __init__(self):
        super().__init__()
        self.fake, self.called = fake_tensor_mode(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if func is torch.ops.prim.device.default:
            return func(*args)
        if func.namespace == "c10d":
            assert all(x.is_cuda and x.is_contiguous() for x in tensors), "NCCL takes contiguous device tensors"
            args = [[] if isinstance(arg, list) and arg and isinstance(arg[0], int) else arg for arg in args]
            return func(*pytree.tree_map_only(torch.Tensor, lambda _: torch.empty(0), args), **kwargs)
        self.called.add(func.name())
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
    seqpar.destroy()
    with fake_job(4), mock.patch.object(varlen, "capability", return_value=9), mock.patch("torch.cuda._lazy_init"):
        mesh = replace(seqpar.init(ring=ring, overlap=overlap, device="cpu"), device=torch.device("cuda", 0))
        padding = torch.arange(LENGTH).expand(2, -1) < torch.tensor([[LENGTH], [1400]])
        padding[0, 50:60] = kernel != "tiled"
        layout = seqpar.Layout(LENGTH, documents, padding, mesh=mesh)
        with FakeCuda() as mode:
            like = {"device": mesh.device, "dtype": torch.bfloat16}
            qkv = [layout.shard(torch.empty(2, n, LENGTH, 64, **like), 2).requires_grad_() for n in (9, 3, 3)]
            options = {k: torch.empty(v, **like) if k in ("alibi_slopes", "sinks") else v for k, v in options.items()}
            out = seqpar.attention(*qkv, layout, kernel=kernel, **options)
            grads = backward(out)
    for got, x in zip([out, *map(grads.get, qkv)], [qkv[0], *qkv], strict=True):
        assert (got.shape, got.device) == (x.shape, x.device)
    assert any("flash_attention_backward" in name or "varlen_attn_backward" in name for name in mode.called) == (
        kernel == "varlen"
    )
