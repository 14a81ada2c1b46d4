"""What the caller of a parallelized model gets, from what the model's own forward returned."""

from typing import Any

from torch import Tensor

from seqpar.errors import SeqparError
from seqpar.layout import Layout
from seqpar.models.arguments import tensors_in, with_tensors
from seqpar.models.placement import Placement
from seqpar.models.tensor.split import SplitTensor, made_whole, placement_of, shard_of
from seqpar.models.transformers.logits import Logits, LogProbsOutput, computed, log_probs
from seqpar.models.transformers.padding import SCORED, SKIPS_PADDING
from seqpar.models.transformers.passes import Pass
from seqpar.models.withheld import Withheld, with_value

# A trainer's function from logits to a loss. It runs within the pass, where a cross entropy is computed in tiles.
LOSS = "seqpar_loss"
# The keywords that parallelize adds to forward.
_KEYWORDS = "return_shards", "return_log_probs", "return_logits", "return_entropy", LOSS, SKIPS_PADDING, SCORED
# Beside a loss, the outputs whose names start so stay split until something reads them.
_MEDIA = "image_", "video_", "audio_", "vision_"
_NO_LOGITS = (
    "With labels, a parallelized model computes its loss in tiles and makes no logits. Pass return_logits=True for "
    "all of them, return_shards=True for this rank's, or return_log_probs=True for the labels' log-probabilities."
)


def for_the_model(asked: dict[str, Any]) -> dict[str, Any]:
    """Return a call's arguments without those that parallelize adds. A model may have a temperature of its own."""
    ours = (*_KEYWORDS, "temperature") if asked.get("return_log_probs") else _KEYWORDS
    return {name: x for name, x in asked.items() if name not in ours}


def with_callers_loss(output: Any, kwargs: dict[str, Any]) -> Any:
    if LOSS not in kwargs or not isinstance(output, dict) or not isinstance(output.get("logits"), Logits):
        return output
    loss = kwargs[LOSS](output["logits"])
    return output if loss is None else type(output)(**{**output, "loss": loss})


def result(output: Any, running: Pass, kwargs: dict[str, Any]) -> Any:
    if kwargs.get("return_log_probs"):
        return LogProbsOutput(made_whole(output["loss"]), *log_probs(running.scored, kwargs))
    if not isinstance(output, dict):
        if kwargs.get("return_shards"):
            raise SeqparError("return_shards needs a model that returns its outputs by name. Leave it out.")
        return made_whole(output)
    logits = output.get("logits")
    is_unused = (isinstance(logits, Logits) and not logits.head.was_computed) or (
        type(logits) is SplitTensor and not logits.was_gathered
    )
    if kwargs.get("return_shards"):
        for name in [name for name in ("logits", "last_hidden_state", "hidden_states") if name in output]:
            output[name] = with_tensors(output[name], [_shard(x, running) for x in tensors_in(output[name])])
    elif is_unused and running.scored and not kwargs.get("return_logits"):
        output = with_value(output, "logits", Withheld(_NO_LOGITS))
    is_for_a_loss = running.has_labels or kwargs.get("return_shards") or SCORED in kwargs
    features = {name: x for name, x in output.items() if is_for_a_loss and name.startswith(_MEDIA)}
    for name in features:
        output = with_value(output, name, None)
    output = made_whole(output)
    for name, x in features.items():
        output = with_value(output, name, x)
    return output


def _shard(x: Tensor, running: Pass) -> Tensor:
    x, length = computed(x), running.size and running.size[1]
    if running.layout is not None and placement_of(x) == Placement(1).under(running.layout):
        return shard_of(x)
    if x.ndim < 3 or x.shape[1] != length:
        raise SeqparError("return_shards needs a head that works token by token, and no logits_to_keep. Leave it out.")
    return Layout(x.shape[1], mesh=running.mesh).shard(running.local(made_whole(x), None), 1)
