"""What a caller asks of a forward pass, and making it from what the model's own forward returns."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from seqpar.errors import SeqparError
from seqpar.layout import Layout
from seqpar.mesh import Mesh
from seqpar.models.transformers.loss import LogProbsOutput, TokenLoss
from seqpar.models.transformers.probe import Plan
from seqpar.models.transformers.tokens import SplitTokens, Tokens


@dataclass(frozen=True)
class Labels:
    """A loss that is computed from each rank's tokens, in place of the model's own."""

    loss: TokenLoss
    targets: Tensor
    items: Tensor | int | None


@dataclass(frozen=True)
class Wanted:
    shards: bool
    log_probs: bool
    as_tuple: bool
    labels: Labels | None

    def result(self, output: Any, per_token: Tensor | None, tokens: Tokens | None, mesh: Mesh) -> Any:
        """`per_token` holds this rank's losses if they were made in tiles; the logits then mean nothing."""
        if self.labels is not None and tokens is not None:
            loss, targets, items = self.labels.loss, self.labels.targets, self.labels.items
            if per_token is None:
                value, per_token = loss.of_logits(output, targets, tokens, items)
            else:
                value = loss.total(output, per_token, targets, tokens, items)
            if self.log_probs:
                return LogProbsOutput(value, loss.log_probs(per_token, tokens))
            output = type(output)(**{**output, "loss": value, "logits": output.logits if self.shards else None})
        if self.shards and tokens is not None and not isinstance(tokens, SplitTokens):
            _cut_unsplit(output, Layout(tokens.length, mesh=mesh))
        return output.to_tuple() if self.as_tuple else output


def take_wanted(kwargs: dict[str, Any], plan: Plan, *, has_head: bool, return_dict: bool | None) -> Wanted:
    """Remove from `kwargs` what the model's own forward is not to see. `return_dict` is the model's default."""
    shards, log_probs = kwargs.pop("return_shards", False), kwargs.pop("return_log_probs", False)
    as_tuple, kwargs["return_dict"] = kwargs.get("return_dict", return_dict) is False, True
    keeps_all = isinstance(kwargs.get("logits_to_keep", 0), int) and not kwargs.get("logits_to_keep")
    labelled = kwargs.get("labels") is not None
    loss = plan.loss if has_head and labelled and keeps_all and "ignore_index" not in kwargs else None
    if log_probs and loss is None:
        raise SeqparError("return_log_probs needs labels, and a model whose loss is a cross-entropy over all tokens.")
    if shards and has_head and not (plan.local_head and keeps_all and (loss or not labelled)):
        raise SeqparError("return_shards needs a head that works token by token, and no logits_to_keep. Leave it out.")
    if kwargs.get("shift_labels") is not None and not (
        labelled and (loss is None or (loss.shifted and loss.counts_items))
    ):
        raise SeqparError("shift_labels needs labels beside it, and a causal model that reads it. Pass labels alone.")
    return Wanted(shards, log_probs, as_tuple, None if loss is None else _take_labels(kwargs, loss))


def _take_labels(kwargs: dict[str, Any], loss: TokenLoss) -> Labels:
    labels, targets = kwargs.pop("labels"), kwargs.pop("shift_labels", None)
    if not isinstance(labels, Tensor) or labels.ndim != 2 or labels.dtype != torch.int64:
        raise SeqparError("labels must be an int64 tensor [B, S], with -100 where a token does not count.")
    return Labels(loss, loss.targets(labels) if targets is None else targets, kwargs.pop("num_items_in_batch", None))


def _cut_unsplit(output: Any, layout: Layout) -> None:
    """A sequence too short to split ran whole, but the caller asked for shards."""
    for name in {"logits", "last_hidden_state"} & output.keys():
        output[name] = layout.shard(output[name], 1)
    if "hidden_states" in output:
        output["hidden_states"] = tuple(x if x is None else layout.shard(x, 1) for x in output["hidden_states"])
