"""Reading the mask that a model asks transformers for as a description, instead of building it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from seqpar.kernels.mask import Rule
from seqpar.layout import Layout, in_order_of


@dataclass(eq=False)
class Pattern:
    """Which keys each query of the whole sequence sees."""

    causal: bool = False
    window: int | None = None
    starts: Tensor | None = None  # bool [B, S] on the host, true where a document begins
    padding: Tensor | None = None  # bool [B, S] on the host, true on real tokens
    rule: Rule | None = None  # where no description fits
    chunked: bool = False
    _layout: Layout | None = field(default=None, repr=False)

    def add_starts(self, starts: Tensor | None) -> None:
        if starts is not None:
            self.starts = starts if self.starts is None else self.starts | starts

    def layout(self, batch: int, cut: Layout) -> Layout:
        """One layout for all the layers that use this pattern, so that the ranks agree on it once."""
        if self._layout is None:
            self._layout = in_order_of(cut, documents_of(self.starts, batch), self.padding)
        return self._layout

    def same_as(self, other: "Pattern") -> bool:
        def summary(p: Pattern) -> tuple:
            starts = None if p.starts is None else p.starts.nonzero().tolist()
            return p.causal, p.window, p.chunked, starts, None if p.padding is None else p.padding.tolist()

        return self.rule is None and other.rule is None and summary(self) == summary(other)


def documents_of(starts: Tensor | None, batch: int) -> list[list[int]] | None:
    if starts is None:
        return None
    end = torch.tensor([starts.shape[1]])
    return [row.nonzero().flatten().diff(append=end).tolist() for row in starts.expand(batch, -1)]


def starts_of(ids: Tensor, step: int = 0) -> Tensor | None:
    """Where `ids` [B, S] does not go up by `step`, which begins a document; None if every row is one document."""
    starts = torch.nn.functional.pad(ids.cpu().diff(dim=1) != step, (1, 0), value=True)
    return starts if starts[:, 1:].any() else None


def padding_of(attention_mask: Tensor | None) -> Tensor | None:
    padding = None if attention_mask is None else attention_mask.cpu() != 0
    return None if padding is None or padding.all() else padding


def read(mask_function: Callable, length: int) -> Pattern | None:
    """The pattern of a function composed in transformers.masking_utils; None if a part is not known here."""
    pattern = Pattern()
    return pattern if _add(pattern, mask_function, length) else None


def _name(function: Callable) -> str | None:
    ours = getattr(function, "__module__", None) == "transformers.masking_utils"
    return function.__qualname__.split(".")[0] if ours else None


def _add(pattern: Pattern, function: Callable, positions: Tensor | int) -> bool:
    """`positions` are those that `function` is evaluated at, or their number if they count from 0."""
    name = _name(function)
    held = inspect.getclosurevars(function).nonlocals if name else {}
    match name, held:
        case "and_masks", {"mask_functions": parts}:
            # A one-sided window is a band only once the mask is known to be causal.
            return all(
                _add(pattern, part, positions)
                for part in sorted(parts, key=lambda p: _name(p) == "sliding_window_overlay")
            )
        case "or_masks", {"mask_functions": parts}:
            parts = [part for part in parts if not _opens_nothing(part)]
            return len(parts) == 1 and _add(pattern, parts[0], positions)
        case "remap_positions_for_packed_sequence", {"mask_function": inner, "position_ids": ids}:
            pattern.add_starts(starts_of(ids, step=1))
            return _add(pattern, inner, ids.cpu())
        case "packed_sequence_mask_function", {"packed_sequence_mask": ids} if (ids.diff(dim=1) >= 0).all():
            pattern.add_starts(starts_of(ids))
        case "chunked_overlay", {"chunk_size": size, "left_padding": left}:
            positions = torch.arange(positions) if isinstance(positions, int) else positions
            pattern.add_starts(starts_of((positions - left.cpu()[:, None]) // size))
            pattern.chunked = True
        case "causal_mask_function", _:
            pattern.causal = True
        case "bidirectional_mask_function", _:
            pass
        case "sliding_window_overlay", {"sliding_window": size} if pattern.causal:
            pattern.window = min(size, pattern.window or size)
        case "sliding_window_bidirectional_overlay", {"sliding_window": size}:
            pattern.window = min(size + 1, pattern.window or size + 1)
        case _:
            return False
    return True


def _opens_nothing(function: Callable) -> bool:
    """Whether this is the overlay for image tokens, in a batch with no image."""
    if _name(function) != "blockwise_overlay":
        return False
    ids = inspect.getclosurevars(function).nonlocals.get("block_sequence_ids")
    return ids is not None and bool((ids < 0).all())
