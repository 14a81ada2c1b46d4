"""A forward call's arguments: naming them, refusing what cannot be exact, and comparing them between ranks."""

import math
import warnings
from typing import Any

from torch import Tensor, nn

from seqpar.errors import SeqparError, SeqparWarning
from seqpar.models.origins import users_code_in
from seqpar.models.plan import BY_THE_PLAN, joined
from seqpar.models.transformers.anatomy import Anatomy
from seqpar.models.transformers.marks import Marks, main_input
from seqpar.models.transformers.mixers import has_known_mixers
from seqpar.models.verify.verdicts import Verdict
from seqpar.models.withheld import CACHES

_REFUSED = {
    "output_attentions": "the attention weights never exist as a whole",
    "encoder_hidden_states": "parallelize splits self-attention only",
}


def wants_cache(kwargs: dict[str, Any]) -> bool:
    return bool(kwargs.get("use_cache")) or any(kwargs.get(name) is not None for name in CACHES)


def check(anatomy: Anatomy, kwargs: dict[str, Any], marks: Marks) -> None:
    """Refuse here, on whole tensors, what would otherwise fail on the one rank whose shard holds the fault."""
    for name, reason in _REFUSED.items():
        value = kwargs.get(name, getattr(anatomy.config, name, None))
        if value is not None and value is not False:
            raise SeqparError(f"{name} cannot be used with a parallelized model: {reason}. Leave it out.")
    for name in [name for name in CACHES if kwargs.get(name) is not None]:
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
                "attention_mask holds other values than 0 and 1, and they are no numbers of documents. Use 0 for "
                "padding, and give each packed document one whole number, as in 1, 1, 2, 2, 0."
            )
        restarts = positions is not None and positions.ndim == 2 and marks.restarts is not None
        if restarts and marks.real is None and marks.listed is None and not anatomy.mixing:
            warnings.warn(
                "position_ids restart, but transformers reads them as packed documents only without an attention_mask, "
                "so these documents see each other. Leave the all-ones attention_mask out to keep them apart.",
                SeqparWarning,
                stacklevel=2,
            )
    labels, _ = kwargs.get("labels"), marks.listed
    if kwargs.get("return_log_probs") and not (isinstance(labels, Tensor) and labels.shape == main.shape[:2]):
        raise SeqparError(
            "return_log_probs needs labels, as an int64 tensor [B, S] with -100 where a token does not count."
        )
    if kwargs.get("return_entropy") and not kwargs.get("return_log_probs"):
        raise SeqparError("return_entropy gives its results beside the log-probabilities. Pass return_log_probs=True.")
    is_alone = kwargs.get("temperature") is not None and not kwargs.get("return_log_probs")
    # Code of the user's may have a temperature of its own.
    if is_alone and not users_code_in(anatomy.model):
        raise SeqparError("temperature is that of the log-probabilities, not of the loss. Pass return_log_probs=True.")
    heat = kwargs.get("temperature") if kwargs.get("return_log_probs") else None
    if heat is not None and not (isinstance(heat, int | float) and 0 < heat < math.inf):
        raise SeqparError(f"temperature={heat!r} must be a Python number above 0. The logits are divided by it.")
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


def refuse_in_a_cache(anatomy: Anatomy, kwargs: dict[str, Any]) -> None:
    """With a cache the stock model runs, which reads some marks of documents in no layer, and none in a recurrence."""
    if main_input(kwargs) is None:
        return
    starts = Marks(kwargs).starts if anatomy.mixing else Marks(kwargs).listed
    if starts is not None and starts[:, 1:].any():
        raise SeqparError(
            "This batch has packed documents, and a cache holds one sequence for each row, so they would see each "
            "other. Pass use_cache=False, or give each document a row."
        )


def refuse_gathered_mixers(name: str, layer: nn.Module, verdict: Verdict) -> None:
    """A gathered part runs its own code on whole rows. The plan may vouch for it, and stock attention has its mask."""
    faults = {"": verdict.fault} if verdict.fault else verdict.gathered
    for path, fault in faults.items():
        is_attention = bool(path) and path in verdict.whole.attends and has_known_mixers(layer.get_submodule(path))
        if fault.reason != BY_THE_PLAN and not is_attention:
            raise SeqparError(
                f"{joined(name, path)} runs on whole rows ({fault.reason}), where packed documents would see each "
                f"other. Give each document a row; or, if it keeps them apart, say so with "
                f"plan={{{joined(name, path)!r}: 'gather'}}."
            )
