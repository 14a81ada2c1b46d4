"""`seqpar.generate`, apart from its workings so that importing it does not import transformers."""

from typing import Any

from torch import nn

from seqpar.errors import SeqparError
from seqpar.models.parallelize import parallel_model_in


def generate(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Run transformers' `generate` with the prompt split over the SP group, and a share of the cache on each rank.

    All ranks of a group call it with the same arguments, and get the same result. Samples of one prompt share its
    prefill and its cache. What cannot be split runs whole on each rank, with a warning that says why.

    Args:
        model: A decoder that `parallelize` returned, or a wrapper such as PEFT or DDP around one.
        args, kwargs: Those of `model.generate`.

    Example:
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> sizes = dict(vocab_size=99, hidden_size=32, intermediate_size=64, num_attention_heads=4)
        >>> _ = torch.manual_seed(0)  # the ranks need the same weights
        >>> model = seqpar.parallelize(LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **sizes)))
        >>> seqpar.generate(model, input_ids=torch.arange(51)[None], max_new_tokens=4, min_new_tokens=4).shape
        torch.Size([1, 55])
    """
    parallel = parallel_model_in(model)
    if parallel is None:
        raise SeqparError(
            f"generate got a {type(model).__name__} that seqpar.parallelize has not seen. Call that first."
        )
    if not hasattr(parallel, "generating_split") or not hasattr(parallel.model, "generate"):
        raise SeqparError(
            f"seqpar.generate splits decoders with a language model's head, and got a {type(parallel.model).__name__}. "
            "For an encoder-decoder, use model.generate."
        )
    outermost: Any = next(each for each in model.modules() if hasattr(each, "generate"))
    if kwargs.get("generation_config") is None:  # a model that was trained with checkpointing often has it off
        kwargs.setdefault("use_cache", True)
    with parallel.generating_split():
        return outermost.generate(*args, **kwargs)
