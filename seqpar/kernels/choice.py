"""Which kernel serves a request."""

from collections.abc import Mapping

from torch import Tensor

from seqpar.errors import SeqparError
from seqpar.kernels.flash import Flash2, Flash3, Flash4
from seqpar.kernels.flex import Flex
from seqpar.kernels.protocol import Kernel, Request, RingKernel
from seqpar.kernels.sdpa import Sdpa
from seqpar.kernels.tiled import Tiled
from seqpar.kernels.varlen import Varlen

# Fastest first.
_BUILT_IN: tuple[Kernel, ...] = Flash4(), Flash3(), Flash2(), Sdpa(), Varlen(), Flex(), Tiled()
KERNELS = {kernel.name: kernel for kernel in _BUILT_IN}


def choose(
    wanted: str | Kernel, q: Tensor, k: Tensor, v: Tensor, request: Request, faults: Mapping[str, str] = {}
) -> tuple[Kernel, dict[str, str]]:
    """The kernel to use, and why each faster one was passed over. "auto" takes none that `faults` names."""
    if wanted != "auto":
        kernel = named(wanted)
        verdict = _verdict(kernel, q, k, v, request)
        if verdict is not True:
            reason = verdict or "it does not support it"
            raise SeqparError(f"The kernel {kernel.name!r} cannot serve this call: {reason}. Use kernel='auto'.")
        return kernel, {}
    passed_over = {}
    for kernel in _BUILT_IN:
        if kernel.name == "flex" and not q.is_cuda:
            passed_over[kernel.name] = "off NVIDIA GPUs it takes longer to compile than it saves"
        elif (verdict := _verdict(kernel, q, k, v, request)) is not True:
            passed_over[kernel.name] = str(verdict)
        elif kernel.name in faults:
            passed_over[kernel.name] = faults[kernel.name]
        else:
            break
    return kernel, passed_over


def _verdict(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, request: Request) -> bool | str:
    if request.ring and not isinstance(kernel, RingKernel):
        return "a ring merges by log-sum-exp, and it has no forward and backward that give and take one"
    return kernel.supports(q, k, v, request)


def named(wanted: str | Kernel) -> Kernel:
    if isinstance(wanted, str) and wanted in KERNELS:
        return KERNELS[wanted]
    if isinstance(wanted, Kernel):
        return wanted
    raise SeqparError(
        f"kernel={wanted!r} is not a kernel. Use 'auto', one of {', '.join(KERNELS)}, or a seqpar.kernels.Kernel. "
        "To run a plain function on whole sequences, wrap it in seqpar.UlyssesAttention."
    )
