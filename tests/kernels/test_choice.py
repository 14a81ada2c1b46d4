import pytest
import torch

import seqpar
from seqpar import Layout, SeqparError
from tests.parallel.compare import matches_reference
from tests.reference import dense_attention
from tests.strategies import Problem


class Own:
    name = "own"

    def supports(self, q, k, v, request):
        return request.beyond("sinks") or True

    def attend(self, q, k, v, request):
        return dense_attention(q, k, v, causal=request.mask.causal, scale=request.scale, sinks=request.sinks)


def _own(mesh):
    def attend(*qkv, **options):
        return seqpar.attention(*qkv, kernel=Own(), **options)

    matches_reference(mesh, Problem(heads=9, kv_heads=3, sinks=True, options={"causal": True}), attend)
    with pytest.raises(SeqparError, match="'own' cannot serve this call: it cannot do window"):
        matches_reference(mesh, Problem(options={"window": 2}), attend)


def test_a_users_kernel_gets_its_heads_options_and_may_refuse(pool):
    pool.run(2, _own)


def _explain(mesh):
    x, layout = torch.ones(1, 2, 4, 16, requires_grad=True), Layout(4, mesh=mesh)
    for kernel, message in (("flash2", "Ampere on and its package .pip install"), ("flex", "no backward")):
        with pytest.raises(SeqparError, match=message):
            seqpar.attention(x, x, x, layout, kernel=kernel)
    return seqpar.explain_kernel(x, x, x, layout), seqpar.explain_kernel(x, x, x, layout, softcap=2.0)


def test_auto_says_why_and_a_named_kernel_says_why_not(pool):
    ((plain, capped),) = pool.run(1, _explain)
    assert plain.startswith("sdpa\n")
    assert capped.startswith("tiled\n")
    assert "not sdpa: it cannot do softcap" in capped
