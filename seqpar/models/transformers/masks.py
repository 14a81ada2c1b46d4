"""The mask that a model asks transformers for, read as a layout and options instead of being built."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, causal_mask_function, sdpa_mask

from seqpar.errors import SeqparError
from seqpar.layout import Layout, in_order_of, with_overlap
from seqpar.models.layouts import Layouts
from seqpar.models.transformers.marks import documents_of, padding_of, starts_of
from seqpar.parallel.options import Options

Attend = Callable[[Tensor, Tensor, Tensor, Layout, Options], Tensor]


class LayerMask:
    """Takes the mask's place among a layer's arguments, so it also reaches attention when a checkpoint recomputes.

    `attend` knows whether the layer holds a shard. `stock` builds what the model would have had without seqpar. This is
    no dataclass, because FSDP2 rebuilds those.
    """

    def __init__(self, layout: Layout, options: Options, stock: Callable[[], Any], attend: Attend) -> None:
        self.layout, self.options, self.stock, self.attend = layout, options, stock, attend

    def with_attention(self, attend: Attend) -> "LayerMask":
        return LayerMask(self.layout, self.options, self.stock, attend)

    def leaner(self, head_chunks: int | None) -> "LayerMask":
        """Return the same mask for attention that keeps little, and runs in this many chunks of heads."""
        layout = self.layout if head_chunks is None else with_overlap(self.layout, head_chunks)
        return LayerMask(layout, replace(self.options, lean=True), self.stock, self.attend)

    def __getitem__(self, index: Any) -> "LayerMask":
        """A model may cut its mask down to the queries that it keeps, which here are all."""
        if not (isinstance(index, tuple) and all(part in (slice(None), slice(0, None)) for part in index)):
            raise TypeError("A LayerMask cannot be cut")
        return self

    def __repr__(self) -> str:
        return "seqpar's LayerMask, which only an attention function can read"


class _Reading(NamedTuple):
    options: Options
    starts: Tensor | None  # bool [B, S] on the host, true where a document begins


def describe(
    arguments: dict[str, Any],
    implementation: str,
    cut: Layout,
    how: Options,
    starts: Tensor | None,
    attend: Attend,
    reads_padding: bool,
    kept: Layouts,
) -> LayerMask:
    """From the arguments of a mask function. `starts` are documents that the caller named in cu_seq_lens."""
    function, nothing = arguments.get("mask_function", causal_mask_function), _Reading(how, starts)
    found = _with(nothing, function, cut.seq_len) or _Reading(replace(how, rule=partial(_evaluate, arguments)), starts)
    documents, real = documents_of(found.starts, arguments["batch_size"]), padding_of(arguments.get("attention_mask"))
    build = partial(in_order_of, cut, documents, real, reads_padding=reads_padding)
    layout = kept.get((cut, repr(documents)), build) if real is None and found.options.rule is None else build()

    @cache
    def stock() -> Any:
        own = _with(_Reading(how, None), function, cut.seq_len)
        if (
            starts is not None
            and starts[:, 1:].any()
            and "flash" not in implementation
            and (own is None or own.starts is None)
        ):
            raise SeqparError(
                "A layer or an attention function of this model needs transformers' own mask, which knows nothing of "
                "cu_seq_lens_q. Mark the documents with position_ids, and pass no attention_mask."
            )
        return stock_mask(implementation, arguments)

    as_eager = implementation == "eager" and real is not None and reads_padding
    return LayerMask(layout, replace(found.options, as_eager=as_eager), stock, attend)


def band_of(arguments: dict[str, Any], length: int) -> Options | None:
    """Return `causal` and `window` from the arguments of a mask function, or None if it hides more than those do."""
    found = _with(_Reading(Options(), None), arguments.get("mask_function", causal_mask_function), length)
    return None if found is None or found.starts is not None else found.options


def stock_mask(implementation: str, arguments: dict[str, Any]) -> Any:
    function = ALL_MASK_ATTENTION_FUNCTIONS.get(implementation)
    return function and function(**arguments)


def with_blocks_in_place(function: Callable, remap: Callable[[Callable], Callable] = lambda same: same) -> Callable:
    """Return the mask function under which each packed document has its own blocks of image tokens.

    In a packed row transformers evaluates a mask at positions. Gemma's table of blocks is by place in the row, so every
    document would get the first one's blocks, and its text there would see later tokens.
    """
    match name := _name(function), _closure(function):
        case (("and_masks" | "or_masks"), {"mask_functions": parts}):
            return getattr(masking_utils, str(name))(*(with_blocks_in_place(part, remap) for part in parts))
        case "remap_positions_for_packed_sequence", {"mask_function": inner, "position_ids": ids} if _has_blocks(inner):
            return with_blocks_in_place(inner, partial(getattr(masking_utils, str(name)), position_ids=ids))
    return function if name == "blockwise_overlay" else remap(function)


def _has_blocks(function: Callable) -> bool:
    return _name(function) == "blockwise_overlay" or any(map(_has_blocks, _closure(function).get("mask_functions", ())))


def _evaluate(arguments: dict[str, Any], q: range, k: range) -> Tensor:
    """One tile of a mask that no description fits."""
    tile = {"q_length": len(q), "kv_length": len(k), "q_offset": q.start, "kv_offset": k.start, "attention_mask": None}
    built: dict[str, Any] = arguments | tile | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return cast(Tensor, sdpa_mask(**built))


def _name(function: Callable) -> str | None:
    ours = getattr(function, "__module__", None) == "transformers.masking_utils"
    return function.__qualname__.split(".")[0] if ours else None


def _closure(function: Callable) -> Mapping[str, Any]:
    return inspect.getclosurevars(function).nonlocals if _name(function) else {}


def _with(known: _Reading, function: Callable, positions: Tensor | int) -> _Reading | None:
    """`known`, and what a function composed in transformers.masking_utils hides; None if a part is not known here.

    `positions` are those that `function` is evaluated at, or their number if they count from 0.
    """

    def documents(starts: Tensor | None) -> _Reading:
        return (
            known
            if starts is None
            else known._replace(starts=starts if known.starts is None else known.starts | starts)
        )

    def window(size: int) -> _Reading:
        return known._replace(options=replace(known.options, window=min(size, known.options.window or size)))

    match _name(function), _closure(function):
        case "and_masks", {"mask_functions": parts}:
            found: _Reading | None = known
            # A one-sided window is a band only once the mask is known to be causal.
            for part in sorted(parts, key=lambda p: _name(p) == "sliding_window_overlay"):
                found = found and _with(found, part, positions)
            return found
        case "or_masks", {"mask_functions": parts}:
            parts = [part for part in parts if not _opens_nothing(part)]
            return _with(known, parts[0], positions) if len(parts) == 1 else None
        case "remap_positions_for_packed_sequence", {"mask_function": inner, "position_ids": ids}:
            return _with(documents(starts_of(ids, step=1)), inner, ids)
        case "packed_sequence_mask_function", {"packed_sequence_mask": ids} if (ids.diff(dim=1) >= 0).all():
            return documents(starts_of(ids))
        case "chunked_overlay", {"chunk_size": size, "left_padding": left}:
            positions = torch.arange(positions, device=left.device) if isinstance(positions, int) else positions
            return documents(starts_of((positions - left[:, None]) // size))
        case "causal_mask_function", _:
            return known._replace(options=replace(known.options, causal=True))
        case "bidirectional_mask_function", _:
            return known
        case "sliding_window_overlay", {"sliding_window": size} if known.options.causal:
            return window(size)
        case "sliding_window_bidirectional_overlay", {"sliding_window": size}:
            return window(size + 1)
    return None


def _opens_nothing(function: Callable) -> bool:
    """Whether this is the overlay for image tokens, in a batch with no image."""
    if _name(function) != "blockwise_overlay":
        return False
    ids = _closure(function).get("block_sequence_ids")
    return ids is not None and bool((ids < 0).all())
