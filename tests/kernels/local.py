"""One kernel on one device, against the dense reference."""

from dataclasses import replace

import torch

from seqpar.kernels import Mask, Request
from seqpar.kernels.dense import excess_error, plain_attention
from seqpar.kernels.partial import differentiable
from seqpar.kernels.trial import InTwoExcerpts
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
    "bool mask": replace(BASE, mask=("bool", (True, False, True, True)), options=CAUSAL),
    "learned bias": replace(BASE, mask=("float", (False, True, True, True)), learned=True),
    "narrow values": replace(BASE, size=192, value_size=128, options=CAUSAL),
}


class InExcerpts:
    """A kernel through its `forward` and `backward`, as on a ring of two."""

    def __init__(self, kernel, block=56):
        self.kernel, self.block = kernel, block

    def supports(self, q, k, v, request):
        return self.kernel.supports(q, k, v, replace(request, ring=True))

    def attend(self, q, k, v, request):
        passes = InTwoExcerpts(self.kernel, request.mask, len(q), self.block)
        return differentiable(passes, q, k, v, replace(request, ring=True))


def request_for(length, **options):
    return Request(Mask(length, length), scale=0.125, **options)


def mask_of(problem, rule=None):
    q_docs, kv_docs = (x and tuple(map(tuple, x)) for x in (problem.doc_lens, problem.kv_doc_lens or problem.doc_lens))
    lengths = problem.length, problem.kv_length or problem.length
    shape = problem.options.get("causal", False), problem.options.get("window")
    return Mask(*lengths, *shape, q_docs, kv_docs, problem.padding_mask, problem.kv_length is None, rule)


def request_of(problem, tensors, rule=None):
    scale, softcap = problem.options.get("scale", problem.size**-0.5), problem.options.get("softcap")
    slopes, sinks, bias = map(tensors.get, ("alibi_slopes", "sinks", "attn_mask"))
    return Request(mask_of(problem, rule), scale, 0.0, softcap, slopes, sinks, bias)


def assert_kernel_matches(kernel, problem, device="cpu", backward=True, as_rule=False):
    """Returns the kernel's verdict; only if that is True has anything been compared.

    In 16 bits and from 100 tokens up, each error is bounded by that of plain attention in the same dtype. `as_rule`
    hands the problem's bool mask over as a mask rule.
    """
    q, k, v, upstream, extra = problem.tensors()
    on_device, parameters = problem.parameters(extra, device)
    rule = None
    if as_rule:
        allowed = on_device.pop("attn_mask").expand(len(q), 1, q.shape[2], k.shape[2])

        def rule(queries, keys):
            return allowed[:, :, queries.start : queries.stop, keys.start : keys.stop]

    request = request_of(problem, on_device, rule)
    # Outputs at padded places are unspecified.
    real = 1 if problem.kv_length or problem.padding is None else problem.padding_mask[:, None, :, None]
    upstream = upstream * real

    def results(out, inputs):
        grads = torch.autograd.grad(out, inputs, upstream.to(out)) if backward else ()
        return _named(out.detach().cpu() * real, grads)

    qkv = leaves(*(x.to(device) for x in (q, k, v)), dtype=problem.dtype)
    with torch.set_grad_enabled(backward):
        if (verdict := kernel.supports(*qkv, request)) is not True:
            return verdict
        out = kernel.attend(*qkv, request)
    assert out.isfinite().all()
    got = results(out, [*qkv, *parameters])
    expected, expected_grads = problem.expected(q, k, v, upstream, extra)
    exact = _named(expected * real, expected_grads if backward else ())
    for name, wanted in exact.items():
        assert_near(got[name], wanted, problem.dtype, name)
    if problem.dtype.itemsize == 2 and problem.length >= 100:
        qkv, (on_host, parameters) = leaves(q, k, v), problem.parameters(extra)
        plain = results(plain_attention(*qkv, request_of(problem, on_host), problem.dtype), [*qkv, *parameters])
        excess = excess_error(got, plain, exact)
        assert excess is None, excess
    return True


def _named(out, grads):
    names = "q", "k", "v", "the first option", "the second option", "the third option"
    return {"output": out} | {f"gradient of {name}": grad for name, grad in zip(names, grads, strict=False)}
