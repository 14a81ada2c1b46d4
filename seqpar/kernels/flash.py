"""flash-attn 2, 3 and 4. Their arguments come in different orders, so all but q, k and v go by keyword."""

import importlib
import inspect
from collections.abc import Mapping
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from seqpar.kernels import varlen
from seqpar.kernels.protocol import Gradients, Request, needs_grad
from seqpar.kernels.varlen import Packing, attend_packed, by_token, flash_refusal, piece_window, window_sides

_COMMON = "documents or padding", "window", "softcap"


@cache
def load(module: str) -> ModuleType | None:
    try:
        found = importlib.import_module(module)
    except ImportError:
        return None
    # Version 4 alone also makes `flash_attn` importable, as an empty namespace.
    return found if hasattr(found, "flash_attn_varlen_func") else None


class _Flash:
    name: str
    module: str
    install: str
    capabilities: range
    devices: str
    inner: tuple[str, str]  # the module and name of its backward pass
    lse_flag = "return_attn_probs"
    unbounded: int | None = -1
    backward_defaults: Mapping[str, Any] = {}

    def refusal(self, q: Tensor, v: Tensor, request: Request) -> str | None:
        raise NotImplementedError

    def options(self, request: Request) -> dict[str, Any]:
        return {"window_size": window_sides(request.mask)}

    def supports(self, q: Tensor, k: Tensor, v: Tensor, request: Request) -> bool | str:
        if varlen.capability(q) not in self.capabilities:
            return f"it needs {self.devices} and its package ({self.install})"
        if load(self.module) is None:
            return f"it is not installed ({self.install})"
        if any(x.shape[3] % 8 or x.shape[3] > 256 for x in (q, v)):
            return "it needs head sizes that are multiples of 8 up to 256"
        if request.ring and not self._serves_a_ring():
            return "the installed release lacks what a ring needs of it; upgrade it"
        return flash_refusal(q, request) or self.refusal(q, v, request) or True

    def attend(self, q: Tensor, k: Tensor, v: Tensor, request: Request) -> Tensor:
        package: Any = load(self.module)
        options = self.options(request)
        options.update(softmax_scale=request.scale, causal=request.mask.causal, softcap=request.softcap or 0.0)

        def output(result: Tensor | tuple[Tensor, Tensor]) -> Tensor:
            return result[0] if isinstance(result, tuple) else result

        def call(q: Tensor, k: Tensor, v: Tensor, queries: Packing, keys: Packing) -> Tensor:
            edges = {"cu_seqlens_q": queries.edges, "cu_seqlens_k": keys.edges}
            longest = {"max_seqlen_q": queries.longest, "max_seqlen_k": keys.longest}
            return output(package.flash_attn_varlen_func(q, k, v, **edges, **longest, **options))

        if request.mask.ragged:
            return attend_packed(call, q, k, v, request)
        return output(package.flash_attn_func(*by_token(q, k, v), **options)).transpose(1, 2)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, request: Request) -> tuple[Tensor, Tensor]:
        package: Any = load(self.module)
        options = {"softmax_scale": request.scale, "softcap": request.softcap or 0.0, self.lse_flag: True}
        window = tuple(piece_window(request.mask, self.unbounded).values())
        out, lse, *_ = package.flash_attn_func(*by_token(q, k, v), window_size=window, **options)
        return out.transpose(1, 2), lse

    def backward(
        self, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, request: Request
    ) -> Gradients:
        tensors = dict(zip(("dout", "q", "k", "v", "out"), by_token(d_out, q, k, v, out), strict=True))
        options = {"softmax_scale": request.scale, "softcap": request.softcap or 0.0}
        window = piece_window(request.mask, self.unbounded)
        return Gradients(*by_token(*self.gradients(lse.contiguous(), tensors | options | window)))

    def gradients(self, lse: Tensor, arguments: dict[str, Any]) -> list[Tensor]:
        """No package exports a backward pass that takes a merged out and lse, so this calls its inner one."""
        grads = {f"d{name}": torch.empty_like(arguments[name], memory_format=torch.contiguous_format) for name in "qkv"}
        self._inner_backward()(softmax_lse=lse, **arguments, **grads, **self.backward_defaults)
        return list(grads.values())

    def _serves_a_ring(self) -> bool:
        package: Any = load(self.module)
        return (
            self._inner_backward() is not None
            and self.lse_flag in inspect.signature(package.flash_attn_func).parameters
        )

    def _inner_backward(self) -> Any:
        return getattr(load(self.inner[0]), self.inner[1], None)


class Flash2(_Flash):
    name, module, install = "flash2", "flash_attn", "pip install --no-build-isolation flash-attn"
    capabilities, devices = range(8, 100), "an NVIDIA GPU from Ampere on"
    inner = "flash_attn.flash_attn_interface", "_flash_attn_backward"
    backward_defaults: Mapping[str, Any] = {
        "dropout_p": 0.0,
        "causal": False,
        "alibi_slopes": None,
        "deterministic": False,
    }

    def refusal(self, q: Tensor, v: Tensor, request: Request) -> str | None:
        if q.shape[3] != v.shape[3]:
            return "it needs values of the keys' size"
        if request.dropout_p and (request.softcap is not None or q.shape[3] > 192 or request.dropout_p == 1):
            return "it cannot do dropout with softcap, with a head size over 192, or with p = 1"
        return request.beyond(*_COMMON, "dropout_p", "alibi_slopes", *["sinks"] * request.ring)

    def options(self, request: Request) -> dict[str, Any]:
        slopes = None if request.alibi_slopes is None else request.alibi_slopes.float().contiguous()
        return super().options(request) | {"dropout_p": request.dropout_p, "alibi_slopes": slopes}


class Flash3(_Flash):
    name, module, install = "flash3", "flash_attn_interface", "build the hopper folder of flash-attention"
    capabilities, devices = range(9, 10), "a Hopper GPU"
    inner = module, "_flash_attn_backward"

    def refusal(self, q: Tensor, v: Tensor, request: Request) -> str | None:
        if q.shape[3] != v.shape[3] and (q.shape[3], v.shape[3]) != (192, 128):
            return "it needs values of the keys' size, or sizes 192 and 128"
        return request.beyond(*_COMMON, *["sinks"] * request.ring)


class Flash4(_Flash):
    name, module, install = "flash4", "flash_attn.cute", "pip install --pre flash-attn-4"
    capabilities, devices = range(9, 12), "a Hopper or data-centre Blackwell GPU"
    inner, lse_flag, unbounded = ("flash_attn.cute.interface", "_flash_attn_bwd"), "return_lse", None

    def refusal(self, q: Tensor, v: Tensor, request: Request) -> str | None:
        if max(q.shape[3], v.shape[3]) > 128 and (q.shape[3], v.shape[3]) != (192, 128):
            return "it needs head sizes up to 128, or 192 and 128"
        if needs_grad(request.sinks) and not request.ring and not self._differentiates_sinks():
            return "the installed release gives sinks no gradient"
        return request.beyond(*_COMMON, "sinks")

    def options(self, request: Request) -> dict[str, Any]:
        sinks = None if request.sinks is None else request.sinks.contiguous()
        return {"window_size": window_sides(request.mask, unbounded=None), "learnable_sink": sinks}

    def gradients(self, lse: Tensor, arguments: dict[str, Any]) -> list[Tensor]:
        return list(self._inner_backward()(lse=lse, **arguments))

    def _differentiates_sinks(self) -> bool:
        backward = self._inner_backward()
        return backward is not None and "learnable_sink" in inspect.signature(backward).parameters
