"""A forward call's arguments: naming them, refusing what cannot be exact, and comparing them between ranks."""

import warnings
from typing import Any

import torch
from torch import Tensor

from seqpar.errors import SeqparError, SeqparWarning
from seqpar.models.transformers.anatomy import Anatomy
from seqpar.models.transformers.masks import starts_of

_CACHES = "cache", "past_key_values", "cache_params"
_REFUSED = {
    "output_attentions": "the attention weights never exist as a whole",
    "encoder_hidden_states": "parallelize splits self-attention only",
}


def wants_cache(kwargs: dict[str, Any]) -> bool:
    return bool(kwargs.get("use_cache")) or any(kwargs.get(name) is not None for name in _CACHES)


def check(anatomy: Anatomy, kwargs: dict[str, Any]) -> None:
    """Refuse here, on whole tensors, what would otherwise fail on the one rank whose shard holds the fault."""
    for name, reason in _REFUSED.items():
        value = kwargs.get(name, getattr(anatomy.config, name, None))
        if value is not None and value is not False:
            raise SeqparError(f"{name} cannot be used with a parallelized model: {reason}. Leave it out.")
    for name in [name for name in _CACHES if kwargs.get(name) is not None]:
        raise SeqparError(
            f"{name} was passed, as prefix tuning does, and earlier keys and values cannot be split in training. Leave "
            "it out; prompt tuning and LoRA work."
        )
    if wants_cache(kwargs):
        raise SeqparError(
            "A key-value cache holds whole sequences, so it cannot be used in training. Pass use_cache=False."
        )
    ids, positions, mask = (kwargs.get(name) for name in ("input_ids", "position_ids", "attention_mask"))
    main = main_input(kwargs)
    if main is None:
        return
    if not isinstance(main, Tensor) or main.ndim < (2 if main is ids else 3) or 0 in main.shape:
        got = f"has shape {list(main.shape)}" if isinstance(main, Tensor) else f"is a {type(main).__name__}"
        raise SeqparError(
            f"The input {got}. Pass the whole batch: input_ids [B, S] or inputs_embeds [B, S, D], not empty."
        )
    for name in ("attention_mask", "position_ids", "token_type_ids"):
        x = kwargs.get(name)
        rows = (len(main),) if name == "attention_mask" else (1, len(main))
        if isinstance(x, Tensor) and x.ndim == 2 and (len(x) not in rows or x.shape[1] != main.shape[1]):
            raise SeqparError(
                f"{name} has shape {list(x.shape)}, but the batch is {list(main.shape[:2])}. Pass it whole."
            )
    if isinstance(mask, Tensor) and mask.ndim == 2:
        if ((mask != 0) & (mask != 1)).any():
            raise SeqparError(
                "attention_mask holds values other than 0 and 1. Mark packed documents with position_ids instead."
            )
        if positions is not None and positions.ndim == 2 and mask.all() and starts_of(positions, step=1) is not None:
            warnings.warn(
                "position_ids restart, but transformers reads them as packed documents only without an attention_mask, "
                "so these documents see each other. Leave the all-ones attention_mask out to keep them apart.",
                SeqparWarning,
                stacklevel=2,
            )
    labels = kwargs.get("labels")
    if kwargs.get("return_log_probs") and not (isinstance(labels, Tensor) and labels.shape == main.shape[:2]):
        raise SeqparError(
            "return_log_probs needs labels, as an int64 tensor [B, S] with -100 where a token does not count."
        )
    if kwargs.get("shift_labels") is not None and labels is None:
        raise SeqparError("shift_labels is read only beside labels. Pass both.")
    if ids is not None and anatomy.trunk is anatomy.model.base_model:
        size = getattr(anatomy.trunk.get_input_embeddings(), "num_embeddings", None)
        if size is not None and (ids.min() < 0 or ids.max() >= size):
            raise SeqparError(
                f"input_ids run from {ids.min()} to {ids.max()}, but the model has {size} tokens. Use its tokenizer."
            )
    limit, needed = anatomy.position_limit, main.shape[1] if positions is None else int(positions.max()) + 1
    if limit is not None and needed > limit:
        raise SeqparError(
            f"The batch needs {needed} positions, but this model has learned only {limit}. Use shorter sequences."
        )


def document_starts(kwargs: dict[str, Any]) -> Tensor | None:
    """bool [B, S] from cu_seq_lens_q, which counts through the flattened batch."""
    edges, key_edges, main = kwargs.get("cu_seq_lens_q"), kwargs.get("cu_seq_lens_k"), main_input(kwargs)
    if main is None or (edges is None and key_edges is None):
        return None
    batch, length = main.shape[:2]
    if edges is not None and (key_edges is None or torch.equal(edges, key_edges)):
        edges = edges.cpu().long().flatten()
        if len(edges) > 1 and edges[0] == 0 and edges[-1] == batch * length and (edges.diff() >= 0).all():
            starts = (
                torch.zeros(batch * length + 1, dtype=torch.bool).index_fill_(0, edges, True)[:-1].view(batch, length)
            )
            if starts[:, 0].all():
                return starts
    raise SeqparError(
        f"cu_seq_lens_q and cu_seq_lens_k must be equal and rise from 0 to {batch * length}, the batch's tokens, with "
        "an entry at the start of every row."
    )


def likely_starts(kwargs: dict[str, Any]) -> Tensor | None:
    """Where the caller marked documents. The model's mask has the last word on those of its attention."""
    if (starts := document_starts(kwargs)) is not None:
        return starts
    if isinstance(numbers := kwargs.get("seq_idx"), Tensor) and numbers.ndim == 2:
        return starts_of(numbers)
    positions = kwargs.get("position_ids")
    if not isinstance(positions, Tensor) or kwargs.get("attention_mask") is not None:
        return None
    # Multimodal positions have those of the text as the first of four.
    positions = positions[0] if positions.ndim == 3 and len(positions) == 4 else positions
    return starts_of(positions, step=1) if positions.ndim == 2 else None


def main_input(kwargs: dict[str, Any]) -> Tensor | None:
    return kwargs.get("inputs_embeds") if kwargs.get("input_ids") is None else kwargs["input_ids"]
