"""Documents and padding as the flat token lists that variable-length kernels take, and torch's kernel of that kind."""

import inspect
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from seqpar._torch import device_flash, device_flash_backward
from seqpar.kernels.mask import Mask
from seqpar.kernels.protocol import Gradients, Request, expand_heads, unit_stride
from seqpar.partition.spans import as_slice
from seqpar.partition.tiles import Segment


class Packing(NamedTuple):
    """One side's tokens, document after document."""

    kept: Tensor | None  # indices into the B * S tokens; None where that is all of them
    edges: Tensor  # int32 cumulative lengths
    longest: int


def capability(x: Tensor) -> int:
    """The major compute capability of the NVIDIA device that holds `x`, or 0."""
    return torch.cuda.get_device_capability(x.device)[0] if x.is_cuda and torch.version.hip is None else 0


def flash_refusal(q: Tensor, request: Request) -> str | None:
    """What no kernel of the flash family can do."""
    mask = request.mask
    if q.dtype not in (torch.float16, torch.bfloat16):
        return "it needs float16 or bfloat16"
    if not mask.segments:
        return "every key is padding"
    if request.ring:
        holes = any(segment.holes for segment in mask.segments)
        unserved = request.beyond("documents or padding", "window", "softcap", "sinks")
        return "in a ring, it cannot skip padding inside a document" if holes else unserved and f"{unserved} in a ring"
    measures = mask.windowed or request.alibi_slopes is not None
    if (mask.causal or measures) and not mask.self_attention and (mask.ragged or mask.q_len != mask.kv_len):
        return "it aligns queries with keys at their ends, not at their starts"
    if measures and any(segment.holes for segment in mask.segments):
        return "padding inside a document would change its distances"
    return None


def window_sides(mask: Mask, unbounded: int | None = -1) -> tuple[int | None, int | None]:
    """How many keys a query sees to its left and to its right."""
    reach = mask.band.farthest if mask.windowed else unbounded
    return reach, 0 if mask.causal else reach


def piece_window(mask: Mask, unbounded: int | None = -1) -> dict[str, Any]:
    """The window of a ring's piece for the flash family, whose last query stands at the last key."""
    ahead = mask.offset + mask.q_len - mask.kv_len
    left = mask.band.farthest - ahead if mask.windowed else unbounded
    right = ahead - mask.band.nearest if mask.windowed or mask.causal else unbounded
    return {"window_size_left": left, "window_size_right": right}


def by_token(*xs: Tensor) -> list[Tensor]:
    """[B, N, S, H] as [B, S, N, H], and back."""
    return [unit_stride(x).transpose(1, 2) for x in xs]


def attend_packed(
    call: Callable[[Tensor, Tensor, Tensor, Packing, Packing], Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    request: Request,
) -> Tensor:
    """Run `call` on [tokens, N, H] tensors that hold no padded key."""
    mask, batch = request.mask, len(q)
    # These kernels find a query's place from the document's end, which is right only if both sides lose their padding.
    in_step = mask.self_attention and (mask.causal or mask.windowed or request.alibi_slopes is not None)
    queries, keys = mask.memo(("packing", batch, q.device, in_step), lambda: _pack(mask, batch, q.device, in_step))

    def flat(x: Tensor, side: Packing) -> Tensor:
        x = unit_stride(rearrange(x, "b n s h -> (b s) n h"))
        return x if side.kept is None else x.index_select(0, side.kept)

    out = call(flat(q, queries), flat(k, keys), flat(v, keys), queries, keys)
    if queries.kept is not None:
        out = out.new_zeros(batch * mask.q_len, *out.shape[1:]).index_copy(0, queries.kept, out)
    return rearrange(out, "(b s) n h -> b n s h", b=batch)


def _pack(mask: Mask, batch: int, device: torch.device, in_step: bool) -> tuple[Packing, Packing]:
    by_row: list[list[Segment]] = [[] for _ in range(batch)]
    for segment in mask.segments:
        for segments in by_row[segment.rows]:
            segments.append(segment)
    queries, keys = [], []
    for row, segments in enumerate(by_row):
        for segment in segments:
            real = torch.arange(segment.k.start, segment.k.stop)
            if segment.holes and mask.padding is not None:
                real = real[mask.padding[row, as_slice(segment.k)]]
            keys.append(real + row * mask.kv_len)
            queries.append((real if in_step else torch.arange(segment.q.start, segment.q.stop)) + row * mask.q_len)

    def side(documents: list[Tensor], length: int) -> Packing:
        lengths = [len(document) for document in documents]
        edges = torch.tensor(list(accumulate(lengths, initial=0)), dtype=torch.int32).to(device)
        return Packing(None if sum(lengths) == batch * length else torch.cat(documents).to(device), edges, max(lengths))

    return side(queries, mask.q_len), side(keys, mask.kv_len)


class Varlen:
    name = "varlen"

    def supports(self, q: Tensor, k: Tensor, v: Tensor, request: Request) -> bool | str:
        if capability(q) < 8:
            return "it needs an NVIDIA GPU from Ampere on"
        if q.shape[3] != v.shape[3] or q.shape[3] % 8 or q.shape[3] > 256:
            return "it needs one head size for keys and values, a multiple of 8 up to 256"
        served = "documents or padding", "window", *["sinks"] * request.ring
        return request.beyond(*served) or flash_refusal(q, request) or True

    def attend(self, q: Tensor, k: Tensor, v: Tensor, request: Request) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn  # it loads torch's compiler, which takes seconds

        options: dict[str, Any] = {"scale": request.scale, "window_size": window_sides(request.mask)}
        if "enable_gqa" in inspect.signature(varlen_attn).parameters:
            options["enable_gqa"] = True
        else:  # torch 2.11
            k, v = expand_heads(k, q.shape[1]), expand_heads(v, q.shape[1])

        def call(q: Tensor, k: Tensor, v: Tensor, queries: Packing, keys: Packing) -> Any:
            return varlen_attn(q, k, v, queries.edges, keys.edges, queries.longest, keys.longest, **options)

        return attend_packed(call, q, k, v, request)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, request: Request) -> tuple[Tensor, Tensor]:
        out, lse, *_ = device_flash(
            *by_token(q, k, v), *_dense(request), False, scale=request.scale, **piece_window(request.mask)
        )
        return out.transpose(1, 2), lse

    def backward(
        self, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, request: Request
    ) -> Gradients:
        no_dropout = q.new_empty(2, dtype=torch.uint64), q.new_empty(0)
        grads = device_flash_backward(
            *by_token(d_out, q, k, v, out),
            lse.contiguous(),
            *_dense(request),
            *no_dropout,
            scale=request.scale,
            **piece_window(request.mask),
        )
        return Gradients(*by_token(*grads))


def _dense(request: Request) -> tuple[None, None, int, int, float, bool]:
    """No document edges, the lengths, no dropout, and no causal flag, since a window of 0 to the right says that."""
    return None, None, request.mask.q_len, request.mask.kv_len, 0.0, False
