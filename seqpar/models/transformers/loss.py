"""The whole sequence's loss from each rank's logits."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.utils import ModelOutput

from seqpar.errors import SeqparError
from seqpar.memory.tiles import IGNORED, losses_of
from seqpar.models.transformers.tokens import Tokens


@dataclass
class LogProbsOutput(ModelOutput):
    """log_probs[b, t] is the log-probability of labels[b, t], and 0 where that label does not count."""

    loss: Tensor | None = None
    log_probs: Tensor | None = None


@dataclass(frozen=True)
class TokenLoss:
    """A model's loss, where that is a mean cross-entropy over tokens plus a router's balancing loss."""

    shifted: bool  # position t predicts label t + 1
    counts_items: bool  # the model divides by num_items_in_batch, if that is given
    aux_weight: float

    def targets(self, labels: Tensor) -> Tensor:
        """What each position predicts. The shift comes before the split, so that it crosses shard edges."""
        return F.pad(labels[:, 1:], (0, 1), value=IGNORED) if self.shifted else labels

    def of_logits(
        self, output: Any, targets: Tensor, tokens: Tokens, items: Tensor | int | None
    ) -> tuple[Tensor, Tensor]:
        """The loss, alike on all ranks, and this rank's loss per token. `targets` are whole."""
        local = local_targets(targets, tokens, output.logits.shape[-1]).to(output.logits.device)
        per_token = losses_of(output.logits, local)
        return self.total(output, per_token, targets, tokens, items), per_token

    def total(
        self, output: Any, per_token: Tensor, targets: Tensor, tokens: Tokens, items: Tensor | int | None
    ) -> Tensor:
        counted = (targets != IGNORED).sum() if items is None or not self.counts_items else items
        count = torch.as_tensor(counted).to(per_token)
        # With no target the sum is 0, and so are the loss and its gradients.
        loss = tokens.total(per_token.sum()) / count.masked_fill(count == 0, 1)
        aux = getattr(output, "aux_loss", None)
        return (loss if aux is None else loss + self.aux_weight * aux).float()

    def log_probs(self, per_token: Tensor, tokens: Tokens) -> Tensor:
        whole = -tokens.gather(per_token).float()
        return F.pad(whole[:, :-1], (1, 0)) if self.shifted else whole


def local_targets(targets: Tensor, tokens: Tokens, width: int) -> Tensor:
    """This rank's part, once the whole is known to fit: a fault in a part would stop one rank alone."""
    if (
        targets.shape != (tokens.batch, tokens.length)
        or ((targets != IGNORED) & ((targets < 0) | (targets >= width))).any()
    ):
        raise SeqparError(
            f"labels has shape {list(targets.shape)} and values from {targets.min()} to {targets.max()}. Pass the "
            f"whole batch's [{tokens.batch}, {tokens.length}] labels, each below {width} or {IGNORED}."
        )
    return tokens.shard(targets)
