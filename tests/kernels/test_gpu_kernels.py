"""Every kernel that this machine has, against the dense reference. Run with `pytest -m gpu`."""

import pytest
import torch

from seqpar.kernels import RingKernel
from seqpar.kernels.choice import KERNELS
from tests.kernels.local import PROBLEMS, InPieces, assert_kernel_matches, request_for

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("problem", PROBLEMS)
@pytest.mark.parametrize("name", KERNELS)
def test_outputs_and_gradients_in_bfloat16(name, problem):
    torch.compiler.reset()
    verdict = assert_kernel_matches(KERNELS[name], PROBLEMS[problem], "cuda")
    if verdict is not True:
        pytest.skip(verdict)


@pytest.mark.parametrize("name", ["flash2", "sdpa", "tiled"])
def test_backward_uses_the_forwards_dropout_mask(name):
    q, k, upstream = torch.randn(3, 1, 2, 64, 64, dtype=torch.bfloat16, device="cuda")
    v = torch.eye(64, dtype=q.dtype, device="cuda").repeat(1, 2, 1, 1).requires_grad_()
    request = request_for(64, dropout_p=0.5)
    if (verdict := KERNELS[name].supports(q, k, v, request)) is not True:
        pytest.skip(verdict)
    out = KERNELS[name].attend(q, k, v, request)
    out.backward(upstream)
    assert 0.4 < (out == 0).float().mean() < 0.6
    torch.testing.assert_close(v.grad.float(), out.float().mT @ upstream.float(), rtol=0, atol=3e-2)


@pytest.mark.parametrize("problem", ["plain", "causal", "window", "softcap"])
@pytest.mark.parametrize("name", KERNELS)
def test_the_pieces_of_a_ring_add_up(name, problem):
    if not isinstance(KERNELS[name], RingKernel):
        pytest.skip("it serves no ring")
    verdict = assert_kernel_matches(InPieces(KERNELS[name]), PROBLEMS[problem], "cuda")
    if verdict is not True:
        pytest.skip(verdict)
