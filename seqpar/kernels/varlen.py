"""What the kernels of the flash family share, and torch's own kernel of that family."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from seqpar._compat.torch import device_flash, device_flash_backward
from seqpar.kernels.launches import InLaunches, Launch, Side, flat, unflat
from seqpar.kernels.mask import Mask
from seqpar.kernels.partial import differentiable
from seqpar.kernels.protocol import Request, expand_heads
from seqpar.partition.spans import as_slice
from seqpar.partition.tiles import Segment


def capability(x: Tensor) -> int:
    """The major compute capability of the NVIDIA device that holds `x`, or 0."""
    return torch.cuda.get_device_capability(x.device)[0] if x.is_cuda and torch.version.hip is None else 0


def lacks_bfloat16(x: Tensor) -> bool:
    return x.dtype == torch.bfloat16 and 0 < capability(x) < 8


def has_holes(mask: Mask) -> bool:
    """Whether there is padding between the real keys of a document."""
    return mask.memo("holes", lambda: any(segment.holes for segment in mask.segments))


def in_one_call(request: Request, *, has_sinks: bool = False) -> bool:
    """Whether a library's own differentiable function means what `request` does. If not, it is served in launches."""
    mask = request.mask
    if request.ring or (request.sinks is not None and not has_sinks):
        return False
    measures = mask.windowed or request.alibi_slopes is not None
    if (mask.causal or measures) and not mask.self_attention and (mask.ragged or mask.q_len != mask.kv_len):
        return False  # they align queries with keys at their ends, not at their starts
    return not (measures and has_holes(mask))


def flash_refusal(q: Tensor, request: Request, *, has_sinks: bool = False) -> str | None:
    """What no kernel of the flash family can do."""
    mask = request.mask
    if q.dtype not in (torch.float16, torch.bfloat16):
        return "it needs float16 or bfloat16"
    if not mask.segments:
        return "every key is padding"
    if request.dropout_p and (q.shape[3] > 192 or request.dropout_p == 1):
        return "it cannot do dropout with a head size over 192, or with p = 1"
    if in_one_call(request, has_sinks=has_sinks):
        return None
    if request.alibi_slopes is not None:
        return "it measures ALiBi's distances from an entry's end, which is right only for whole documents and no sinks"
    if (mask.causal or mask.windowed) and has_holes(mask):
        return "padding inside a document would cut its work into slivers"
    return None


def window_sides(mask: Mask, unbounded: int | None = -1) -> tuple[int | None, int | None]:
    """How many keys a query sees to its left and to its right."""
    reach = mask.band.farthest if mask.windowed else unbounded
    return reach, 0 if mask.causal else reach


def attend_packed(
    call: Callable[[Tensor, Tensor, Tensor, Side, Side], Tensor], q: Tensor, k: Tensor, v: Tensor, request: Request
) -> Tensor:
    """Run `call` on [tokens, N, H] tensors that hold no padded key, with an entry for each document."""
    mask, batch = request.mask, len(q)
    # These kernels find a query's place from the document's end, which is right only if both sides lose their padding.
    in_step = mask.self_attention and (mask.causal or mask.windowed or request.alibi_slopes is not None)
    queries, keys = mask.memo(("packing", batch, q.device, in_step), lambda: _pack(mask, batch, q.device, in_step))

    def packed(x: Tensor, side: Side) -> Tensor:
        return side.of(flat(x)) if isinstance(side.tokens, Tensor) else flat(x)

    out = call(packed(q, queries), packed(k, keys), packed(v, keys), queries, keys)
    if isinstance(queries.tokens, Tensor):
        out = out.new_zeros(batch * mask.q_len, *out.shape[1:]).index_copy(0, queries.tokens, out)
    return unflat(out, batch)


def _pack(mask: Mask, batch: int, device: torch.device, in_step: bool) -> tuple[Side, Side]:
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

    def side(documents: list[Tensor], length: int) -> Side:
        lengths = [len(document) for document in documents]
        edges = torch.tensor(list(accumulate(lengths, initial=0)), dtype=torch.int32).to(device)
        tokens = slice(0, batch * length) if sum(lengths) == batch * length else torch.cat(documents).to(device)
        return Side(tokens, edges, max(lengths))

    return side(queries, mask.q_len), side(keys, mask.kv_len)


class Varlen(InLaunches):
    name = "varlen"

    def supports(self, q: Tensor, k: Tensor, v: Tensor, request: Request) -> bool | str:
        if capability(q) < 8:
            return "it needs an NVIDIA GPU from Ampere on"
        if q.shape[3] != v.shape[3] or q.shape[3] % 8 or q.shape[3] > 256:
            return "it needs one head size for keys and values, a multiple of 8 up to 256"
        unserved = request.beyond("documents or padding", "window", "sinks", "dropout_p")
        if unserved or not request.dropout_p:
            return unserved or flash_refusal(q, request) or True
        return flash_refusal(q, replace(request, ring=True)) or True  # dropout is served in launches

    def attend(self, q: Tensor, k: Tensor, v: Tensor, request: Request) -> Tensor:
        if request.dropout_p or not in_one_call(request):  # torch's public function has no dropout
            return differentiable(self, q, k, v, request)
        from torch.nn.attention.varlen import varlen_attn  # it loads torch's compiler, which takes seconds

        options: dict[str, Any] = {"scale": request.scale, "window_size": window_sides(request.mask)}
        if "enable_gqa" in inspect.signature(varlen_attn).parameters:
            options["enable_gqa"] = True
        else:  # torch 2.11
            k, v = expand_heads(k, q.shape[1]), expand_heads(v, q.shape[1])

        def call(q: Tensor, k: Tensor, v: Tensor, queries: Side, keys: Side) -> Any:
            return varlen_attn(q, k, v, queries.edges, keys.edges, queries.longest, keys.longest, **options)

        return attend_packed(call, q, k, v, request)

    def launch(self, q: Tensor, k: Tensor, v: Tensor, launch: Launch, request: Request) -> tuple[Tensor, Tensor, Any]:
        positional, keywords = _arguments(launch, request)
        out, lse, *state, _ = device_flash(q, k, v, *positional, False, **keywords)
        return out, lse, state

    def launch_backward(
        self, tensors: Sequence[Tensor], lse: Tensor, launch: Launch, request: Request, state: Any
    ) -> Sequence[Tensor]:
        positional, keywords = _arguments(launch, request)
        state = state or (lse.new_empty(2, dtype=torch.uint64), lse.new_empty(0))
        return device_flash_backward(*tensors, lse, *positional, *state, **keywords)


def _arguments(launch: Launch, request: Request) -> tuple[tuple, dict[str, Any]]:
    (queries, keys), (left, right) = launch[:2], launch.window()
    positional = queries.edges, keys.edges, queries.longest, keys.longest, request.dropout_p, launch.causal
    return positional, {"scale": request.scale, "window_size_left": left, "window_size_right": right}
