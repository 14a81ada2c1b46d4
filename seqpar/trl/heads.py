"""TRL's own output layers, run on this rank's tokens. Only numbers per token are gathered."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqpar._compat.transformers import recordable_outputs
from seqpar._compat.trl import DIVERGENCE, HIDDEN_STATES, TILE_WIDTHS
from seqpar._runtime.agreement import Summary, agree, fingerprint
from seqpar._runtime.changes import Changes
from seqpar.collectives import all_reduce
from seqpar.errors import SeqparError
from seqpar.layout import Layout
from seqpar.memory.losses import IGNORED
from seqpar.mesh import resolve
from seqpar.models.parallelize import parallel_model_in
from seqpar.models.transformers.padding import SCORED
from seqpar.models.transformers.staging import ROUTER_LOGITS
from seqpar.models.transformers.targets import Chosen

# Entries of the vocabulary in a tile. TRL's own 32,768 take gigabytes, however few tokens a rank has beyond 4,096.
TILE_WIDTH = 8192
# Arguments that have an entry for each label, and what stands for none.
_PER_LABEL = {"shift_labels": IGNORED, "support_ids": -1, "score_ids": -1}


def narrow_tiles(changes: Changes) -> None:
    for name, width in TILE_WIDTHS:
        changes.set(sys.modules[name], width, min(TILE_WIDTH, getattr(sys.modules[name], width)))


def split_fused_head(model: nn.Module, fused: Callable[..., Any]) -> None:
    """`fused` is the forward that TRL gave to `model`. It calls the model without its head, and then applies that."""
    Changes().around(model, "forward", _forward, model, fused)


def _forward(model: Any, fused: Callable[..., Any], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    parallel = parallel_model_in(model)
    if not kwargs.get("fused_lm_head") or parallel is None or parallel.is_off or SCORED in kwargs:
        return forward(*args, **kwargs)
    mesh, is_shifted = resolve(parallel.mesh.value), kwargs.get("shift_labels") is not None
    given = kwargs if is_shifted else kwargs | {"shift_labels": kwargs.get("labels")}
    whole: dict[str, Any] = {name: given[name] for name in _PER_LABEL if given.get(name) is not None}

    def describe() -> Summary:
        main = next(
            (x for x in (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if x is not None), None
        )
        if "shift_labels" not in whole or main is None or any(x.shape[:2] != main.shape[:2] for x in whole.values()):
            raise SeqparError("fused_lm_head=True needs labels with the shape of the whole batch, [B, S]. Pass them.")
        return Summary({name: fingerprint(x) for name, x in whole.items()})

    agree(mesh.sp_group, "the labels of a forward pass", describe)
    if not is_shifted:  # a rank's last token predicts a label in the next rank's part
        whole = {name: _one_earlier(x, _PER_LABEL[name]) for name, x in whole.items()}
    scored, count = whole["shift_labels"] != IGNORED, kwargs.get("num_items_in_batch")
    chosen, count = Chosen(scored, mesh), scored.sum().clamp(min=1) if count is None else count
    mine: dict[str, Any] = {name: chosen.shard(x, _PER_LABEL[name]) for name, x in whole.items()}
    # A router's loss makes the policy compute its padding. The reference must round as it does, or their ties break.
    mine["return_logits"] = ROUTER_LOGITS in recordable_outputs(parallel.anatomy.trunk)
    with Changes() as changes:
        changes.around_call(model.base_model, parallel.hidden_shards)
        output = fused(*args, **kwargs | mine | {"num_items_in_batch": count / mesh.sp_size, SCORED: scored})
    tokens = slice(None if is_shifted else -1)
    per_token = {name: _gather(x, chosen)[:, tokens] for name, x in output.items() if x.ndim >= 2}
    return type(output)(**{**output, **per_token, "loss": all_reduce(output["loss"], mesh=mesh) / mesh.sp_size})


def _one_earlier(x: Tensor, fill: int) -> Tensor:
    return torch.cat([x[:, 1:], torch.full_like(x[:, :1], fill)], 1)


def _gather(x: Tensor, chosen: Chosen) -> Tensor:
    return chosen.gather(x.byte()).bool() if x.dtype == torch.bool else chosen.gather(x)


def divergence_on_shards(trainer: Any, loss: Callable[..., Any], /, student: Any, inputs: dict, count: Any) -> Any:
    """The distillation trainer's `loss`, with hidden states and a mask that have this rank's tokens of whole rows."""
    if count is None and "num_items_in_batch" in inputs:  # in evaluation, TRL would take each group's own mean
        count = inputs["num_items_in_batch"].clamp(min=1) / trainer.mesh.dp_size
    prompt = inputs["prompt_ids"].shape[1]
    layout = Layout(prompt + inputs["completion_ids"].shape[1], mesh=trainer.mesh)

    def hidden_states(method: Callable[..., Tensor], /, model: Any, ids: Any, mask: Any, _: int, **images: Any) -> Any:
        if (parallel := parallel_model_in(model)) is None:
            return layout.shard(F.pad(method(model, ids, mask, layout.seq_len - 1, **images), (0, 0, 0, 1)), 1)
        with Changes() as changes:
            changes.around_call(parallel.anatomy.model.base_model, partial(_with_a_token_to_drop, parallel))
            return method(model, ids, mask, layout.local_len, **images)

    def divergence(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        mask = layout.shard(F.pad(args[4], (prompt - 1, 1)), 1)  # by the token that predicts
        total, entropy, _ = stock(*args[:4], mask, *args[5:], **kwargs)
        return all_reduce(total, mesh=layout.mesh), all_reduce(entropy.detach(), mesh=layout.mesh), (args[4] != 0).sum()

    module = sys.modules[DIVERGENCE[0]]
    with Changes() as changes:
        changes.around(trainer, HIDDEN_STATES, hidden_states)
        changes.set(module, DIVERGENCE[1], partial(divergence, getattr(module, DIVERGENCE[1])))
        return loss(student, inputs, count)


def _with_a_token_to_drop(parallel: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """TRL drops the last token, which predicts nothing in a whole row."""
    output = parallel.hidden_shards(call, *args, **kwargs)
    output["last_hidden_state"] = F.pad(output["last_hidden_state"], (0, 0, 0, 1))
    return output
