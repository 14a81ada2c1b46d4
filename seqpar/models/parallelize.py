"""`seqpar.parallelize`, apart from its workings so that importing it does not import transformers."""

import sys
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from torch import nn

from seqpar.errors import SeqparError
from seqpar.kernels import Kernel
from seqpar.kernels.choice import named
from seqpar.memory.settings import Settings, settings_for
from seqpar.mesh import MeshLike, resolve
from seqpar.models.plan import Entry
from seqpar.parallel.options import Options, check_route

M = TypeVar("M", bound=nn.Module)


def parallelize(
    model: M,
    save_memory: bool | Literal["auto"] | Settings = False,
    *,
    memory_limit: int | str | None = None,
    kernel: str | Kernel = "auto",
    route: str = "auto",
    plan: Mapping[str, str | Entry] | None = None,
    share_prefixes: bool = True,
    mesh: MeshLike | None = None,
) -> M:
    """Make a model of transformers or diffusers split its tokens over the SP group. Returns it, changed in place.

    Every rank of a group passes the same whole batch. A model of diffusers returns what it always does.

    For one of transformers: with `labels`, the result has the unsharded loss and no logits; without, outputs come back
    whole. The forward takes three more keywords: `return_logits=True` for whole logits beside the loss; and, but for
    encoder-decoders, `return_shards=True` for this rank's tokens of the logits and hidden states and
    `return_log_probs=True` for the log-probability of each label, at a `temperature`, and with `return_entropy=True`
    beside the entropy there.

    Args:
        model: A model of transformers or diffusers, or PEFT around one.
        save_memory: "auto" takes, for each pass and layer, the fastest setting that fits. True takes the one of least
            memory. `seqpar.memory.Settings` chooses each part.
        memory_limit: For "auto", what a rank may use in all: bytes, or a text such as "60GB". By default, 90% of the
            device.
        kernel, route: As for `attention`.
        plan: Styles, "gather" or "shard", for the modules whose names match. `explain` shows what is done unasked.
        share_prefixes: Compute once the tokens with which several rows or packed documents start.
        mesh: By default, the one from `init`.

    Example:
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> sizes = dict(vocab_size=99, hidden_size=32, intermediate_size=64, num_attention_heads=4)
        >>> _ = torch.manual_seed(0)  # the ranks need the same weights
        >>> model = seqpar.parallelize(LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **sizes)))
        >>> ids = torch.arange(51)[None]
        >>> model(input_ids=ids, labels=ids).loss.backward()
    """
    memory, kernel = settings_for(save_memory, memory_limit), kernel if kernel == "auto" else named(kernel)
    if not isinstance(share_prefixes, bool):
        raise SeqparError(f"share_prefixes={share_prefixes!r} must be True or False.")
    how = Options(kernel=kernel, route=check_route(route), lean=bool(memory.tile_layers))
    if (inner := diffusers_model_in(model)) is not None:
        from seqpar.models.diffusers import DiffusionModel

        DiffusionModel.install(model, inner, resolve(mesh), how, memory, plan)
    elif (inner := block_model_in(model)) is not None:
        from seqpar.models.transformers.encoder_decoder import EncoderDecoder

        EncoderDecoder.install(model, inner, resolve(mesh), how, memory, plan)
    else:
        from seqpar.models.transformers.model import install

        install(model, resolve(mesh), how, memory, plan, share_prefixes)
    return model


def compile_blocks(model: M, **options: Any) -> M:
    """Compile each layer of a model that `parallelize` returned. Returns the same model, changed in place.

    `options` are torch.compile's. Layers of one class share their graphs, for all lengths, packings and paddings.
    Gradient checkpointing and FSDP2 may be applied before or after.

    Example:
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> sizes = dict(vocab_size=99, hidden_size=32, intermediate_size=64, num_attention_heads=4)
        >>> model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **sizes))
        >>> model = seqpar.compile_blocks(seqpar.parallelize(model), fullgraph=True)
    """
    if (parallel := parallel_model_in(model)) is None:
        raise SeqparError(
            f"compile_blocks got a {type(model).__name__} that seqpar.parallelize has not seen. Call that first; for "
            "any other module, use torch.compile."
        )
    parallel.surveyed()
    parallel.compile_layers(options)
    return model


def block_model_in(wrapper: object) -> Any:
    """The model of diffusers, or the encoder-decoder, that `wrapper` is or holds; else None."""
    if (model := diffusers_model_in(wrapper)) is not None or "transformers" not in sys.modules:
        return model
    from seqpar.models.transformers.encoder_decoder import model_in

    return model_in(wrapper)


def diffusers_model_in(wrapper: object) -> Any:
    """`wrapper`, or what PEFT holds in it, if that is a model of diffusers; else None."""
    inner = wrapper.get_base_model() if hasattr(wrapper, "get_base_model") else wrapper
    is_one = any(kind.__module__ == "diffusers.models.modeling_utils" for kind in type(inner).__mro__)
    return inner if is_one else None


def parallel_model_in(wrapper: object) -> Any:
    """The ParallelModel that `parallelize` left in `wrapper`, or None."""
    modules = wrapper.modules() if isinstance(wrapper, nn.Module) else ()
    return next((vars(module)["_seqpar"] for module in modules if "_seqpar" in vars(module)), None)
