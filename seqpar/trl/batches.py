"""Keeping the rows of one prompt in one pass, where they share its tokens."""

from collections.abc import Callable
from typing import Any

import torch

from seqpar._compat import trl as private
from seqpar._runtime.changes import Changes
from seqpar.models.parallelize import parallel_model_in

# The loss of an optimizer step is a sum over its rows under these, whichever pass each is in.
_BY_ROW = "grpo", "sapo", "dr_grpo", "cispo", "dapo", "vespo", "luspo"
# TRL logs means over each pass, which another order weighs differently. Shorter prompts are not worth that.
SHORTEST_PROMPT = 64


def prepare_by_prompt(trainer: Any, prepare: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Stand around the method in which GRPO and RLOO cut a generation into passes."""
    with Changes() as changes:
        if _may_regroup(trainer):
            for module in private.modules_naming(trainer, private.INTO_PASSES):
                stock = getattr(module, private.INTO_PASSES)
                changes.set(
                    module, private.INTO_PASSES, lambda rows, n, stock=stock: stock(_by_prompt(trainer, rows), n)
                )
        return prepare(*args, **kwargs)


def _may_regroup(trainer: Any) -> bool:
    """A router's loss, a quantile of entropies and an entropy bonus are each taken over the rows of one pass."""
    args, shares = trainer.args, getattr(parallel_model_in(trainer.model), "share_prefixes", False)
    has_entropy = getattr(args, "top_entropy_quantile", 1) < 1 or any(
        getattr(args, x, 0) for x in private.ENTROPY_BONUS
    )
    return shares and getattr(args, "loss_type", "grpo") in _BY_ROW and not (has_entropy or trainer.aux_loss_enabled)


def _by_prompt(trainer: Any, rows: dict[str, Any]) -> dict[str, Any]:
    """Rows move only between passes that are in the same optimizer step each time that the generation is used."""
    from trl.trainer.utils import permute_sequence_dict

    # Rows with images share nothing.
    if rows.get("pixel_values") is not None or rows["prompt_ids"].shape[1] < SHORTEST_PROMPT:
        return rows
    args, repeats = trainer.args, trainer.num_iterations
    first = private.passes_taken(trainer) // (args.steps_per_generation * repeats) * args.steps_per_generation * repeats
    numbers: dict[tuple[int, ...], int] = {}

    def key(row: int, prompt: list[int]) -> tuple[list[int], int]:
        own = first + row // args.per_device_train_batch_size
        steps = [(own + n * args.steps_per_generation) // args.gradient_accumulation_steps for n in range(repeats)]
        return steps, numbers.setdefault(tuple(prompt), len(numbers))

    keys = [key(row, prompt) for row, prompt in enumerate(rows["prompt_ids"].tolist())]
    return permute_sequence_dict(rows, torch.tensor(sorted(range(len(keys)), key=keys.__getitem__)))
