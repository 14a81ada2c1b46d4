"""One layer of a parallelized transformers model as one compiled graph."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from seqpar._compat.transformers import attention_name, checkpoint_in_forward
from seqpar._runtime.handles import handle_for
from seqpar.layout import Layout
from seqpar.models.arguments import leaves, mapped
from seqpar.models.transformers.interface import (
    attend_gathered,
    attend_on_shards,
    stock_behind,
    uses_standard_attention,
)
from seqpar.models.transformers.masks import LayerMask
from seqpar.models.transformers.saving import without_checkpoint
from seqpar.parallel.compiled import attention_body, opaque_attention
from seqpar.parallel.options import Options

_ASKED = "causal", "window", "scale", "dropout_p", "softcap", "alibi_slopes", "sinks", "attn_mask"


class _OpaqueAttention:
    """All that differs between batches stays behind the handle, where the compiler does not look."""

    def __init__(self, mask: LayerMask) -> None:
        self._handle = handle_for(mask)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, layout: Layout, options: Options) -> Tensor:
        asked = {name: getattr(options, name) for name in _ASKED}
        return opaque_attention("a layer's attention", q, k, v, mask=self, **asked)[0]


@attention_body("a layer's attention")
def _attend(q: Tensor, k: Tensor, v: Tensor, mask: LayerMask, **options: Any) -> Tensor:
    return mask.attend(q, k, v, mask.layout, replace(mask.options, **options))


class CompiledLayer:
    """It stands around `forward` alone, so checkpointing and FSDP2's hooks stay outside the graph and work as ever."""

    def __init__(self, layer: nn.Module, config: Any, options: dict[str, Any]) -> None:
        self.layer, self.config, self.options = layer, config, options
        self._compiled: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compiled": None}

    def forward(self, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        attends = {x.attend for x in leaves((args, kwargs)) if isinstance(x, LayerMask)}
        # Generation has no LayerMask, and traces and tiles have stand-ins for attention that cannot be compiled.
        is_real = attends and attends <= {attend_on_shards, attend_gathered}
        if not is_real or not uses_standard_attention(self.layer, stock_behind(attention_name(self.config))):
            return inner(*args, **kwargs)
        self._compiled = self._compiled or torch.compile(inner, **self.options)
        args, kwargs = mapped(_traceable, (args, kwargs))
        if (checkpoint := checkpoint_in_forward(self.layer)) is not None:
            return checkpoint(partial(without_checkpoint, self.layer, self._compiled, **kwargs), *args)
        return self._compiled(*args, **kwargs)


def _traceable(x: Any) -> Any:
    if not isinstance(x, LayerMask):
        return x
    unused = cast(Any, None)
    return LayerMask(unused, Options(x.options.causal, x.options.window), unused, _OpaqueAttention(x))
