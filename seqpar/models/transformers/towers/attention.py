"""A tower's attention, for the time in which the tower runs on split tensors.

A tower that packs its images into one sequence calls attention once for each of them, but hands flash-attn all at once
with their edges. So it is told that it has flash-attn, and those edges become the documents of a `Layout`.
"""

import inspect
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.masking_utils import bidirectional_mask_function

from seqpar._compat.transformers import attention_name
from seqpar.layout import Layout, dealt_out
from seqpar.models.compile import present_runner
from seqpar.models.origins import package_of
from seqpar.models.placement import Placement
from seqpar.models.tensor.attention import as_kernels_have_it
from seqpar.models.tensor.runner import NeedsWholeTensors
from seqpar.models.tensor.split import made_whole, placement_of, split_in
from seqpar.models.transformers import interface
from seqpar.models.transformers.masks import LayerMask, stock_mask
from seqpar.models.transformers.named_kernels import kernel_named
from seqpar.parallel.attention import attend_split, attend_whole
from seqpar.parallel.options import Options

EDGES = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"


def names_for(tower: nn.Module, text: Any) -> Iterator[tuple[Any, str]]:
    """Yield the configs of a tower whose attention is transformers' own, each with the name of the one in its place."""
    by_config: dict[int, list[Any]] = {}
    for module in tower.modules():
        if isinstance(config := vars(module).get("config"), PreTrainedConfig) and config is not text:
            by_config.setdefault(id(config), []).append(module)
    for modules in by_config.values():
        stock = attention_name(modules[0].config)
        if all(package_of(x) == "transformers" and interface.uses_standard_attention(x, stock) for x in modules):
            is_packed = "flash" in stock or any(_takes_edges(type(module).forward) for module in modules)
            if "flash" in stock or stock == "sdpa" or (stock == "eager" and is_packed):
                yield modules[0].config, _name_around(stock, is_packed)


@cache
def _takes_edges(forward: Any) -> bool:
    return "cu_seqlens" in inspect.signature(forward).parameters


@cache
def _name_around(stock: str, is_packed: bool) -> str:
    name = f"seqpar_tower_{'flash_' * is_packed}{stock.encode().hex()}"
    AttentionInterface.register(name, partial(_attend, stock, is_packed))
    AttentionMaskInterface.register(name, partial(_mask, "eager" if stock == "eager" else "sdpa"))
    return name


def _mask(stock: str, /, **arguments: Any) -> Any:
    """A mask that hides only padding has one row for all queries."""
    real, size = made_whole(arguments.get("attention_mask")), (arguments["batch_size"], arguments["kv_length"])
    is_usual = stock == "sdpa" and arguments.get("mask_function") is bidirectional_mask_function
    if is_usual and real is not None and real.shape == size and not real.all():
        return real.bool()[:, None, None].expand(-1, 1, arguments["q_length"], -1)
    return stock_mask(stock, arguments | {"attention_mask": real})


def _attend(
    stock: str,
    is_packed: bool,
    module: nn.Module,
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    **kwargs: Any,
) -> tuple[Tensor, Any]:
    runner: Any = present_runner.get()
    runner.note_checkpoint()
    edges, key_edges, *_ = (kwargs.pop(name, None) for name in EDGES)
    is_flash = "flash" in stock
    plain = partial(interface.attend, "sdpa" if is_flash else stock, module)
    window = kwargs.get("sliding_window") if is_flash else None
    if is_flash and attention_mask is not None and attention_mask.ndim == 2:
        attention_mask = attention_mask.bool()[:, None, None]
    if not is_packed or edges is None or attention_mask is not None:
        if window is not None or (is_flash and (kwargs.get("softcap") or kwargs.get("s_aux") is not None)):
            raise NeedsWholeTensors("its attention has options that only flash-attn reads")
        return plain(query, key, value, attention_mask, **kwargs)
    if len(query) > 1:
        raise NeedsWholeTensors("its attention packs documents into several rows")
    lengths, key_lengths = (_lengths(runner, x) for x in (edges, edges if key_edges is None else key_edges))
    if lengths != key_lengths or query.shape[2] != sum(lengths):
        pieces = zip(query.split(lengths, 2), key.split(key_lengths, 2), value.split(key_lengths, 2), strict=True)
        return torch.cat([plain(*each, None, **kwargs)[0] for each in pieces], 1), None
    causal = getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
    options = replace(runner.how, causal=causal, window=window, preferred=kernel_named(stock))
    mask = LayerMask(_layout(runner, lengths, placement_of(query)), options, lambda: None, _on_documents)
    known = {"scaling", "dropout", "softcap", "s_aux", "position_bias"}
    return plain(query, key, value, mask, **{name: x for name, x in kwargs.items() if name in known})


def _lengths(runner: Any, edges: Tensor) -> list[int]:
    """All blocks get the same edges, which come from the device once."""
    if (key := ("edges", id(edges))) not in runner.memo:
        runner.memo[key] = edges, [b - a for a, b in pairwise(edges.tolist())]
    return runner.memo[key][1]


def _layout(runner: Any, lengths: list[int], placed: Placement | None) -> Layout:
    runs = placed.flat.spread.runs if placed is not None and placed.dim == 2 else None
    if (key := ("documents", tuple(lengths), runs)) not in runner.memo:
        layout = Layout(sum(lengths), [n for n in lengths if n], mesh=runner.mesh)
        runner.memo[key] = layout if runs is None else dealt_out(layout, runs)
    return runner.memo[key]


def _on_documents(q: Tensor, k: Tensor, v: Tensor, layout: Layout, options: Options) -> Tensor:
    options = replace(options, attn_mask=made_whole(options.attn_mask))
    if not (found := split_in((q, k, v))):
        return attend_whole(q, k, v, layout, options)
    runner, placed = found[0].runner, Placement(2).under(layout)
    q, k, v = (runner.local(x, placed) for x in (q, k, v))
    runner.journal.note("exchange", "attention, within each image")
    runner.meet("attention")
    return as_kernels_have_it(runner, attend_split(q, k, v, layout, options)[0], placed)
