"""Records that hold token ids already, and the masks over those."""

import re
from collections.abc import Iterator
from itertools import pairwise, repeat

import numpy as np

from seqpar.errors import SeqparError
from seqpar.train.data.fields import LEADING_FIELDS, MASKS, Fields
from seqpar.train.data.messages import unpacked
from seqpar.train.data.passage import Passage

_MAY_MASK = re.compile(r"(?!attention_mask$|special_tokens_mask$).*(mask|label|weight|loss|train).*")


def refuse_unread_masks(fields: Fields) -> None:
    """Refuse a mask over tokens that was not read, because of its name or because the record has a text too."""
    if "input_ids" not in fields.all and not fields.has(*MASKS[1:]):
        return
    real = unpacked(fields.where, "attention_mask", fields.left.get("attention_mask")) or repeat(1)
    for name in filter(_MAY_MASK.fullmatch, fields.left):
        values, hidden = fields.left[name], -100 if "label" in name else 0
        if isinstance(values, str) and values.startswith("["):
            values = unpacked(fields.where, name, values)
        if isinstance(values, list) and any(x == hidden and is_real for x, is_real in zip(values, real, strict=False)):
            read = ", ".join(other for other in LEADING_FIELDS if other in fields.all and other not in fields.left)
            ours = "labels" if hidden else "loss_mask"
            fix = f"data.fields.{ours}={name}" if read == "input_ids" else f"data.ignore_fields=[{read}]"
            raise SeqparError(
                f"{fields.where} is read by its {read}, but also has {name}, which leaves some tokens out. Set {fix} "
                f"to follow that, or data.ignore_fields=[{name}] to learn them."
            )


def ready_passages(fields: Fields) -> Iterator[Passage]:
    where = fields.where

    def numbers(name: str, length: int | None = None) -> np.ndarray:
        value = unpacked(where, name, fields.take(name))
        if not isinstance(value, list) or not all(isinstance(x, int) and abs(x) < 2**31 for x in value):
            raise SeqparError(f"{where} has {name} = {value!r:.40}. Give one flat list of whole numbers.")
        if length not in (None, len(value)):
            raise SeqparError(f"{where} has {length} input_ids, but {len(value)} {name}. Give one for each token.")
        return np.array(value, np.int32)

    ids = numbers("input_ids")
    real, targets = np.ones(len(ids), bool), np.ones(len(ids), bool)
    if fields.has("labels"):
        labels = numbers("labels", len(ids))
        targets = labels != -100
        if len(wrong := np.flatnonzero(targets & (labels != ids))):
            raise SeqparError(
                f"{where} has the label {labels[wrong[0]]} for the token {ids[wrong[0]]}, at place {wrong[0]}. A label "
                "is its own token or -100: do not shift the labels."
            )
    for name in filter(fields.has, MASKS):
        mask = numbers(name, len(ids))
        if not np.isin(mask, (0, 1)).all():
            raise SeqparError(f"{where} has values other than 0 and 1 in {name}. Mark documents with position_ids.")
        (real if name == "attention_mask" else targets)[mask == 0] = False
    edges = [0, len(ids)]
    if fields.has("position_ids"):
        edges += np.flatnonzero(numbers("position_ids", len(ids)) == 0).tolist()
    if fields.has("seq_lengths"):
        ends = np.cumsum(numbers("seq_lengths")).tolist()
        if ends[-1:] != [len(ids)] or ends != sorted(ends) or ends[0] < 0:
            raise SeqparError(f"{where} has seq_lengths that do not add up to its {len(ids)} input_ids. Mend them.")
        edges += ends
    parts = [slice(*part) for part in pairwise(sorted(set(edges))) if real[slice(*part)].any()]
    for part in parts or [slice(0)]:
        learned = targets[part][real[part]]
        yield Passage(where, ids=ids[part][real[part]], targets=None if learned[1:].all() else learned)
