"""The attention and mask functions that transformers calls."""

import sys
from contextvars import ContextVar
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from seqpar._compat.torch import torchs_sdpa
from seqpar._compat.transformers import has_fused_attention
from seqpar.errors import SeqparError
from seqpar.layout import Layout
from seqpar.models.origins import package_of
from seqpar.models.placement import Placement
from seqpar.models.tensor.attention import as_kernels_have_it
from seqpar.models.tensor.split import made_whole, split_in
from seqpar.models.transformers.blind import with_blind_queries
from seqpar.models.transformers.masks import LayerMask, stock_mask, with_blocks_in_place
from seqpar.models.transformers.own_attention import OwnAttention
from seqpar.parallel.attention import attend_split, attend_whole
from seqpar.parallel.options import Options

_PREFIX = "seqpar_"
# A model that asks transformers for no mask gets one under this keyword.
SPARE_MASK = "seqpar_mask"
# Models hand these on to attention, where they mean nothing or repeat what the mask says.
NOT_FOR_ATTENTION = frozenset(
    """position_ids cache_position position_embeddings use_cache sliding_window output_attentions output_hidden_states
    output_router_logits return_dict num_items_in_batch shift_labels ignore_index labels logits_to_keep seq_idx
    cu_seq_lens_q cu_seq_lens_k max_length_q max_length_k deterministic token_type_ids mm_token_type_ids""".split()
)
# The forward pass that is under way. Only the mask function needs it: all else travels as arguments.
current: ContextVar[Any] = ContextVar("seqpar_pass", default=None)


@cache
def name_around(stock: str) -> str:
    """The name of seqpar's attention in place of `stock`, which is spelled in digits since models look for "flash"."""
    name = _PREFIX + stock.encode().hex()
    AttentionInterface.register(name, partial(attend, stock))
    # Without a mask function under the same name, transformers drops padding silently.
    AttentionMaskInterface.register(name, partial(_mask, stock))
    return name


def stock_behind(name: str) -> str:
    return bytes.fromhex(name.removeprefix(_PREFIX)).decode() if name.startswith(_PREFIX) else name


def _mask(stock: str, /, **arguments: Any) -> Any:
    running = current.get()
    if running and "mask_function" in arguments:
        arguments["mask_function"] = with_blocks_in_place(arguments["mask_function"])
    mask = running and running.mask(arguments)
    return mask or stock_mask(stock, arguments)


def attend(
    stock: str, module: nn.Module, /, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, Any]:
    described = isinstance(attention_mask, LayerMask)
    spare = kwargs.pop(SPARE_MASK, None)
    mask = attention_mask if described else spare
    function = partial(_call_stock, stock, file := _file_of(type(module)))
    if mask is None:  # a layer that runs whole, or a model built from the config of a parallelized one
        return function(module, query, key, value, attention_mask, **kwargs)
    if not is_standard(stock, file):
        is_eager = stock == "eager" and package_of(_stock_function(stock, file)) == "transformers"
        own: Any = OwnAttention(function, module, mask.stock if described else lambda: attention_mask, kwargs, is_eager)
        return mask.attend(
            query, key, value, mask.layout, Options(kernel=own, attn_mask=None if described else attention_mask)
        ).transpose(1, 2).contiguous(), None

    causal, explicit = mask.options.causal, None
    is_causal = kwargs.pop("is_causal", None)
    if not described:
        explicit = attention_mask
        causal = explicit is None and (getattr(module, "is_causal", True) if is_causal is None else is_causal)
    if attention_mask is not None and not (described and mask.attend in (attend_on_shards, attend_gathered)):
        kwargs.pop("indices", None)  # the keys that an indexer picked are in the mask
    bias = kwargs.pop("position_bias", None)
    if bias is not None and explicit is not None:
        bias = bias.masked_fill(~explicit, -torch.inf) if explicit.dtype == torch.bool else bias + explicit
    options = replace(
        mask.options,
        causal=causal,
        scale=kwargs.pop("scaling", None),
        dropout_p=kwargs.pop("dropout", None) or 0.0,
        softcap=kwargs.pop("softcap", None) or None,
        sinks=kwargs.pop("s_aux", None),
        attn_mask=explicit if bias is None else bias,
    )
    unknown = sorted([name for name, value in kwargs.items() if value is not None and name not in NOT_FOR_ATTENTION])
    if unknown:
        raise SeqparError(
            f"{type(module).__name__} got {', '.join(unknown)}, which seqpar's attention does not know and will not "
            "ignore. If you passed that to the model, leave it out."
        )
    return mask.attend(query, key, value, mask.layout, options).transpose(1, 2).contiguous(), None


@torch.compiler.assume_constant_result
def is_standard(stock: str, file: str) -> bool:
    """Whether the arguments of the attention function that a file's modules call say all that it computes."""
    function = _stock_function(stock, file)
    if stock == "sdpa" and F.scaled_dot_product_attention is not torchs_sdpa:
        return False
    # A kernel from the hub is transformers' flash function, with the kernel's name bound to it.
    if isinstance(function, partial) and function.keywords.keys() != {"implementation"}:
        return False
    is_theirs = package_of(function) == package_of(ALL_MASK_ATTENTION_FUNCTIONS.get(stock)) == "transformers"
    return is_theirs and (stock != "eager" or _could_be_fused(function.__module__))


@cache
def _could_be_fused(file: str) -> bool:
    return any(isinstance(x, type) and has_fused_attention(x) for x in vars(sys.modules[file]).values())


def uses_standard_attention(layer: nn.Module, stock: str) -> bool:
    files = {_file_of(type(module)) for module in layer.modules()}
    return all(is_standard(stock, file) for file in files if "ALL_ATTENTION_FUNCTIONS" in vars(sys.modules[file]))


@torch.compiler.assume_constant_result
def _file_of(kind: type) -> str:
    return _model_file_of(kind)


@cache
def _model_file_of(kind: type) -> str:
    files = [each.__module__ for each in kind.__mro__ if each.__module__ in sys.modules]
    return next((file for file in files if "eager_attention_forward" in vars(sys.modules[file])), files[0])


def _stock_function(stock: str, file: str) -> Any:
    names = vars(sys.modules[file])
    return names.get("ALL_ATTENTION_FUNCTIONS", ALL_ATTENTION_FUNCTIONS).get(
        stock, names.get("eager_attention_forward")
    )


def _call_stock(stock: str, file: str, /, *args: Any, **kwargs: Any) -> Any:
    return _stock_function(stock, file)(*args, **kwargs)


def attend_on_shards(q: Tensor, k: Tensor, v: Tensor, layout: Layout, options: Options) -> Tensor:
    if (recorder := getattr(current.get(), "recorder", None)) is not None:
        recorder.attention(k, v, layout, options)
    if layout.mesh.sp_size == 1:
        return attend_alone(q, k, v, layout, options)
    if isinstance(options.kernel, OwnAttention):
        return options.kernel.on_shards(q, k, v, layout)
    return with_blind_queries(attend_split(q, k, v, layout, options)[0], (q, k, v), layout, options, False)


def attend_gathered(q: Tensor, k: Tensor, v: Tensor, layout: Layout, options: Options) -> Tensor:
    """For a module that holds all tokens, or split tensors. The ranks still share the work of its attention."""
    is_self_attention = q.ndim == k.ndim == 4 and q.shape[2] == k.shape[2] == layout.seq_len
    found, mesh = split_in((q, k, v)), layout.mesh
    options = replace(options, attn_mask=made_whole(options.attn_mask), sinks=made_whole(options.sinks))
    if mesh.sp_size == 1 or (isinstance(options.kernel, OwnAttention) and not found) or not is_self_attention:
        q, k, v = made_whole((q, k, v))
        return attend_alone(q, k, v, layout, options)
    placed, runner = Placement(2).under(layout), found[0].runner if found else current.get()
    q, k, v = (runner.local(x, placed) if found else placed.own_part(x, mesh) for x in (q, k, v))
    if runner is not None:
        runner.meet("attention")
    out = attend_on_shards(q, k, v, layout, options)
    return as_kernels_have_it(runner, out, placed) if found else placed.gather(out, mesh.sp_group)


def attend_alone(q: Tensor, k: Tensor, v: Tensor, layout: Layout, options: Options) -> Tensor:
    if isinstance(options.kernel, OwnAttention):
        return options.kernel.whole(q, k, v)
    if not (q.ndim == k.ndim == 4 and q.shape[2] == k.shape[2] == layout.seq_len):
        raise SeqparError(
            f"An attention layer has queries {list(q.shape)} and keys {list(k.shape)}, which are not the "
            f"{layout.seq_len} tokens that it was given. Only self-attention over the sequence can be split."
        )
    return with_blind_queries(attend_whole(q, k, v, layout, options), (q, k, v), layout, options, True)
