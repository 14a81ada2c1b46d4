"""One kernel on one device, against the dense reference."""

from dataclasses import replace
from types import SimpleNamespace

import torch

from seqpar.kernels import Mask, Request
from seqpar.parallel.ring import Ring
from tests.reference import assert_near, leaves
from tests.strategies import Problem

BASE = Problem(length=300, size=64, dtype=torch.bfloat16, learned=False)
CAUSAL, DOCUMENTS = {"causal": True}, [[30, 200, 70], [299, 1]]
PADDING = [[1] * 280 + [0] * 20, [0] * 140 + [1] * 160]
PROBLEMS = {
    "plain": BASE,
    "causal": replace(BASE, options=CAUSAL),
    "documents": replace(BASE, doc_lens=DOCUMENTS, options=CAUSAL),
    "padding": replace(BASE, padding=PADDING, options=CAUSAL),
    "holes": replace(BASE, padding=[[i % 5 != 0 for i in range(300)]] * 2),
    "window": replace(BASE, options={"window": 140}),
    "causal window in documents": replace(BASE, doc_lens=DOCUMENTS, padding=PADDING, options=CAUSAL | {"window": 17}),
    "softcap": replace(BASE, options={"softcap": 2.0, "scale": 0.2}),
    "alibi": replace(BASE, alibi=True, doc_lens=DOCUMENTS, options=CAUSAL),
    "sinks": replace(BASE, sinks=True, options=CAUSAL),
    "cross": replace(BASE, kv_length=150, doc_lens=DOCUMENTS, kv_doc_lens=[[50, 0, 100], [100, 50]]),
    "causal cross": replace(BASE, kv_length=150, options=CAUSAL),
    "narrow values": replace(BASE, size=192, value_size=128, options=CAUSAL),
}


class InPieces:
    """A kernel through the ring's own loop, on one device that holds the tokens in uneven runs."""

    def __init__(self, kernel):
        self.kernel = kernel

    def supports(self, q, k, v, request):
        return self.kernel.supports(q, k, v, replace(request, ring=True))

    def attend(self, q, k, v, request):
        held = [[(range(40), range(40, 230), range(230, q.shape[2]))]]
        ring = Ring(request, held, held, SimpleNamespace(ring_rank=0))
        return ring.attend(self.kernel, q, k, v, replace(request, ring=True))


def request_for(length, **options):
    return Request(Mask(length, length), scale=0.125, **options)


def assert_kernel_matches(kernel, problem, device="cpu", backward=True):
    """Returns the kernel's verdict; only if that is True has anything been compared."""
    q, k, v, upstream, extra = problem.tensors()
    options, cross = dict(problem.options), problem.kv_length is not None
    q_docs, kv_docs = (x and tuple(map(tuple, x)) for x in (problem.doc_lens, problem.kv_doc_lens or problem.doc_lens))
    mask = Mask(
        q.shape[2],
        k.shape[2],
        options.pop("causal", False),
        options.pop("window", None),
        q_docs,
        kv_docs,
        problem.padding_mask,
        not cross,
    )
    on_device, parameters = problem.parameters(extra, device)
    bias = on_device.pop("attn_mask", None)
    request = Request(mask, options.pop("scale", problem.size**-0.5), **options, **on_device, bias=bias)
    # Outputs at padded places are unspecified.
    real = 1 if cross or problem.padding is None else problem.padding_mask[:, None, :, None]
    qkv = leaves(*(x.to(device) for x in (q, k, v)), dtype=problem.dtype)
    with torch.set_grad_enabled(backward):
        if (verdict := kernel.supports(*qkv, request)) is not True:
            return verdict
        out = kernel.attend(*qkv, request)
    expected, expected_grads = problem.expected(q, k, v, upstream * real, extra)
    assert out.isfinite().all()
    assert_near(out.cpu() * real, expected * real, problem.dtype, "output")
    if backward:
        grads = torch.autograd.grad(out, [*qkv, *parameters], (upstream * real).to(out))
        for index, (got, whole) in enumerate(zip(grads, expected_grads, strict=True)):
            assert_near(got, whole, problem.dtype, f"gradient {index}")
    return True
