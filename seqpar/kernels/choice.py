"""Which kernel serves a request."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from seqpar.errors import SeqparError
from seqpar.kernels import speeds, varlen
from seqpar.kernels.cudnn import Cudnn
from seqpar.kernels.flash import Flash2, Flash3, Flash4
from seqpar.kernels.flex import Flex, FlexFlash
from seqpar.kernels.protocol import Kernel, Request, RingKernel
from seqpar.kernels.sdpa import Sdpa
from seqpar.kernels.tiled import Tiled
from seqpar.kernels.varlen import Varlen

_BUILT_IN: tuple[Kernel, ...] = Flash4(), Flash3(), Cudnn(), Flash2(), Sdpa(), Varlen(), FlexFlash(), Flex(), Tiled()
KERNELS = {kernel.name: kernel for kernel in _BUILT_IN}


def in_order(capability: int, preferred: Kernel | None = None) -> list[Kernel]:
    """Return the kernels in the order in which "auto" asks them: `preferred`, and then the fastest first."""
    ranked = [KERNELS[name] for name in speeds.ranking(capability)]
    return ranked if preferred is None else [preferred, *(kernel for kernel in ranked if kernel is not preferred)]


def choose(
    wanted: str | Kernel,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    request: Request,
    faults: Mapping[str, str] = {},
    order: Sequence[Kernel] = (),
) -> tuple[Kernel, dict[str, str]]:
    """Return the kernel to use, and why each one before it was passed over. "auto" takes none that `faults` names."""
    if wanted != "auto":
        kernel = named(wanted)
        verdict = _verdict(kernel, q, k, v, request)
        if verdict is not True:
            reason = verdict or "it does not support it"
            raise SeqparError(f"The kernel {kernel.name!r} cannot serve this call: {reason}. Use kernel='auto'.")
        return kernel, {}
    passed_over = {}
    for kernel in order or in_order(varlen.capability(q)):
        if isinstance(kernel, Flex) and not q.is_cuda:
            passed_over[kernel.name] = "off NVIDIA GPUs it takes longer to compile than it saves"
        elif (verdict := _verdict(kernel, q, k, v, request)) is not True:
            passed_over[kernel.name] = verdict or "it does not support it"
        elif kernel.name in faults:
            passed_over[kernel.name] = faults[kernel.name]
        else:
            break
    return kernel, passed_over


def speed_of(kernel: Kernel, capability: int, passed_over: Mapping[str, str] = {}, *, ring: bool = False) -> float:
    """Return the share of the device's peak that a kernel of `in_order` reaches in a forward and a backward pass."""
    name = getattr(kernel, "family", kernel.name)
    # SDPA has its speed from cuDNN. Where that cannot serve, it runs torch's copy of flash-attn 2.
    if (name == "sdpa" and "cudnn" in passed_over) or name not in speeds.ranking(capability):
        name = "varlen"
    forward, backward = speeds.speed(name, capability)
    # On excerpts, the backward pass of flex runs its forward pass again.
    return speeds.Speed(forward / 2 if ring and name == "flex" else forward, backward).both


def _verdict(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, request: Request) -> bool | str:
    if request.ring and not isinstance(kernel, RingKernel):
        return "a ring or a tree merges by log-sum-exp, and it has no forward and backward that give and take one"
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
