"""Attention on one device. Write a `Kernel` to plug your own into `seqpar.attention`."""

from seqpar.kernels.mask import Mask
from seqpar.kernels.protocol import Gradients, Kernel, Request, RingKernel

__all__ = ["Gradients", "Kernel", "Mask", "Request", "RingKernel"]
