"""One model's results on passages and needles. The SP groups share the passes out."""

from collections.abc import Callable, Sequence
from itertools import pairwise, product
from typing import Any

import torch
import torch.nn.functional as F

from seqpar.mesh import Mesh
from seqpar.train.context.passages import Passages
from seqpar.train.passes import span_ends, summed

Infer = Callable[[dict[str, Any]], Any]


def measure(
    infer: Infer, mesh: Mesh, passages: Passages, lengths: Sequence[int], depths: int, say: Callable[[str], None]
) -> dict[str, Any]:
    """Return the loss by position, and for each length and depth how the needles fared. All ranks call this."""
    samples, ends = passages.samples, span_ends(passages.longest)
    shares = [step / (depths - 1) for step in range(depths)] if depths > 1 else [0.5]
    for length in lengths:  # one that is too short is refused before any work
        passages.needle(0, length, 0)
    say(f"Measuring the loss on {samples} passage(s) of {passages.longest:,} tokens")
    losses = torch.zeros(len(ends), device=mesh.device)
    for counts, sample in _own(range(samples), mesh):
        ids = torch.tensor([passages.passage(sample, passages.longest)], device=mesh.device)
        each = -infer({"input_ids": ids, "labels": ids, "return_log_probs": True}).log_probs[0]
        losses += counts * torch.stack([each[start + 1 : end + 1].mean() for start, end in pairwise([0, *ends])])
    spans = [f"{start + 1}-{end}" for start, end in pairwise([0, *ends])]
    needles = []
    for length in lengths:
        say(f"Asking for {samples * depths} needle(s) in {length:,} tokens")
        totals = torch.zeros(depths, 2, device=mesh.device)
        for counts, (sample, depth) in _own(list(product(range(samples), range(depths))), mesh):
            totals[depth] += counts * _answered(infer, mesh, *passages.needle(sample, length, shares[depth]))
        for share, (found, probability) in zip(shares, (summed(totals, mesh) / samples).tolist(), strict=True):
            needles.append({"length": length, "depth": share, "found": found, "probability": probability})
    by_position = dict(zip(spans, (summed(losses, mesh) / samples).tolist(), strict=True))
    return {"samples": samples, "loss_by_position": by_position, "needles": needles}


def _answered(infer: Infer, mesh: Mesh, tokens: list[int], answer: int) -> torch.Tensor:
    """Return whether greedy decoding would give the answer's tokens, and their probability. One pass tells both."""
    ids = torch.tensor([tokens], device=mesh.device)
    logits, wanted = (
        infer({"input_ids": ids, "logits_to_keep": answer + 1}).logits[0, -answer - 1 : -1],
        ids[0, -answer:],
    )
    is_found = (logits.argmax(1) == wanted).all()
    return torch.stack([is_found.float(), (-F.cross_entropy(logits.float(), wanted, reduction="sum")).exp()])


def _own(work: Sequence[Any], mesh: Mesh) -> list[tuple[bool, Any]]:
    """Return this group's share, each with whether it counts. Groups that share weights must take as many passes."""
    places = range(mesh.dp_rank, len(work) + -len(work) % mesh.dp_size, mesh.dp_size)
    return [(place < len(work), work[place % len(work)]) for place in places]
