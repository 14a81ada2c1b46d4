"""Checking the lengths, documents and padding that a caller gives a `Layout`."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from seqpar.errors import SeqparError
from seqpar.partition.order import Documents
from seqpar.partition.tree import NO_PARENT


def counts_of(name: str, values: Any) -> tuple[int, ...]:
    try:
        counts = tuple(operator.index(value) for value in values)
        if all(count >= 0 for count in counts):
            return counts
    except TypeError:
        pass
    raise SeqparError(f"{name} holds {values!r:.80}. It counts tokens: use whole numbers from 0 up.")


def read_documents(doc_lens: Any, seq_len: int) -> tuple[tuple[tuple[int, ...], ...] | None, int | None]:
    """The lengths row by row, and the number of batch rows that they demand."""
    if doc_lens is None:
        return None, None
    doc_lens = doc_lens.tolist() if hasattr(doc_lens, "tolist") else doc_lens
    if not isinstance(doc_lens, Sequence) or not doc_lens:
        raise SeqparError(f"doc_lens={doc_lens!r} lists no documents. Pass lengths per row, such as [[3, 5], [8]].")
    nested = isinstance(doc_lens[0], Sequence) or getattr(doc_lens[0], "ndim", 0) > 0
    rows = tuple(counts_of("doc_lens", row) for row in (doc_lens if nested else [doc_lens]))
    for index, row in enumerate(rows):
        if sum(row) != seq_len:
            raise SeqparError(
                f"The documents of row {index} add up to {sum(row)} tokens, but seq_len={seq_len}. Every token needs a "
                "document: list trailing padding as one more."
            )
    return rows, len(rows) if nested else None


def read_padding(mask: Tensor | None, seq_len: int) -> Tensor | None:
    if mask is None:
        return None
    mask = torch.as_tensor(mask).detach().cpu()
    if mask.ndim != 2 or mask.shape[1] != seq_len:
        raise SeqparError(f"padding_mask has shape {list(mask.shape)}. Pass the whole batch's mask, [B, {seq_len}].")
    if not ((mask == 0) | (mask == 1)).all():
        raise SeqparError("padding_mask holds values other than 0 and 1. Mark real tokens True and padding False.")
    return mask != 0


def read_parents(parents: Any, documents: Documents | None) -> Documents | None:
    """Return each document's parent row by row, or None if no document has one."""
    if parents is None:
        return None
    parents = parents.tolist() if hasattr(parents, "tolist") else parents
    try:
        rows = parents if isinstance(parents[0], Sequence) else [parents] * len(documents or ())
        rows = tuple(tuple(NO_PARENT if x is None else operator.index(x) for x in row) for row in rows)
    except (TypeError, LookupError):
        rows = None
    if documents is None or rows is None or list(map(len, rows)) != list(map(len, documents)):
        raise SeqparError(
            f"parents={parents!r:.80} must have an entry for each document of doc_lens: the number of the document "
            "that it continues, or None."
        )
    for row in rows:
        path = [NO_PARENT]
        for number, parent in enumerate(row):
            while path and path[-1] != parent:
                path.pop()
            if not path:
                raise SeqparError(
                    f"Document {number} has the parent {parent}, which is neither the document before it nor one of "
                    "that one's ancestors. Lay the tree out depth first: each document, and then all its descendants."
                )
            path.append(number)
    return rows if any(parent != NO_PARENT for row in rows for parent in row) else None
