"""Indexed attention, in which an indexer picks the keys of each query. Queries stay home, and nothing is S x S."""

import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from seqpar._compat.deepspeed import is_partitioned
from seqpar._compat.torch import fsdp_ranks, is_fake
from seqpar._runtime.changes import Changes
from seqpar.errors import SeqparError
from seqpar.layout import Layout, runs_by_rank
from seqpar.mesh import Mesh
from seqpar.models.arguments import mapped
from seqpar.models.transformers.own_attention import OwnAttention
from seqpar.parallel.attention import attend_whole
from seqpar.parallel.options import Options
from seqpar.partition.pieces import pieces_of
from seqpar.partition.spans import blocks

MASK = "build_attention_mask_from_topk"
# An indexer hands its keys to one of these, alone or to be pooled in blocks, and its scores to the one beside it.
_STEPS = {"prepare_indexer_keys": "select_indexer_tokens", "prepare_compression_groups": "select_compression_indices"}
# The scores that exist at one time.
_CPU_SCORES, _DEVICE_SCORES = 1 << 22, 1 << 28


class _HasKeys(Exception):
    pass


def is_indexer(module: nn.Module) -> bool:
    return _preparation(module) is not None


def _preparation(module: nn.Module) -> str | None:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return next((name for name, then in _STEPS.items() if code and {name, then} <= set(code.co_names)), None)


def _file_of(indexer: nn.Module) -> dict[str, Any]:
    return vars(sys.modules[inspect.unwrap(type(indexer).forward).__module__])


@torch.no_grad()
def keys_of(indexer: nn.Module, forward: Callable[..., Any], kwargs: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
    """The indexer's own code, as far as its keys. With them come the options of their preparation."""

    def stop(keys: Tensor, _: Any, **options: Any) -> None:
        raise _HasKeys(keys, {name: x for name, x in options.items() if name not in kwargs})

    with Changes() as changes:
        changes.set(_file_of(indexer), str(_preparation(indexer)), stop)
        try:
            return forward(**kwargs)
        except _HasKeys as found:
            return found.args[0], found.args[1]


@torch.no_grad()
def pick(indexer: Any, forward: Callable[..., Any], kwargs: dict[str, Any], layout: Layout) -> Tensor:
    """[B, S_local, k]. The indexer's own code scores a tile of one document's queries at a time, against its keys."""
    if any(is_partitioned(inner) or fsdp_ranks(inner) for inner in indexer.modules() if inner is not indexer):
        raise SeqparError(
            f"The modules inside {type(indexer).__name__} gather their weights one by one, and each rank calls them "
            "another number of times. Shard it as one unit: with ZeRO-3, call parallelize before deepspeed.initialize."
        )
    (keys, options), file, prepare = keys_of(indexer, forward, kwargs), _file_of(indexer), str(_preparation(indexer))
    keys, real, rows = layout.gather(keys, 1), layout.padding_mask, layout.doc_lens or ((layout.seq_len,),)
    real = keys.new_ones(keys.shape[:2], dtype=torch.bool) if real is None else real.to(keys.device)
    heads, picked = getattr(indexer, "n_heads", None) or getattr(indexer, "index_n_heads", 1), keys[:0]
    given = {name: x for name, x in kwargs.items() if name != "attention_mask" and not name.startswith("cu_seq")}
    for row, tokens, at, document, *_ in pieces_of(
        runs_by_rank(layout)[layout.mesh.sp_rank], rows * (len(keys) // len(rows))
    ):
        span = slice(row, row + 1), slice(document.start, document.stop)
        counts = F.pad(real[span].cumsum(1), (1, 0))  # the mask in the form that the indexer reads
        own = file[prepare](keys[span], counts, **options)
        tiles = blocks(range(len(tokens)), _tile(keys, heads * len(document)))
        for tile in tiles[:1] if is_fake(keys) else tiles:  # for `seqpar plan`, one tile stands for all
            place = slice(at + tile.start, at + tile.stop)

            def cut(x: Any, row: int = row, place: slice = place) -> Any:
                has_tokens = isinstance(x, Tensor) and x.ndim > 1 and x.shape[1] == layout.local_len
                return x[min(row, len(x) - 1), None, place] if has_tokens else x

            with Changes() as changes:
                changes.set(file, prepare, lambda *_, own=own, **__: own)
                seen = counts[:, : tokens.start - document.start + tile.stop + 1]
                found = forward(**mapped(cut, given), attention_mask=seen)[0]
            if not len(picked):
                picked = found.new_empty(len(keys), layout.local_len, found.shape[1])
            picked[row, place] = torch.where(found < 0, found, found + document.start)
    return picked


def attend_picked(
    q: Tensor,
    compressed: Sequence[Tensor],
    expand: Callable[..., Any],
    picked: Tensor,
    layout: Layout,
    alone: Mesh,
    options: Options,
) -> Tensor:
    """`expand` makes keys and values of `compressed` [B, n, S_local, H]. Whole ones exist only while this runs."""
    length, keys = layout.seq_len, Layout(layout.seq_len, mesh=alone)

    def tile(q: Tensor, k: Tensor, v: Tensor, picked: Tensor) -> Tensor:
        # A pick of -1 stands for none, and falls into a column that is dropped.
        mask = picked.new_zeros(*picked.shape[:2], length + 1, dtype=torch.bool).scatter_(2, picked.long() + 1, True)
        if isinstance(options.kernel, OwnAttention):
            return options.kernel.tile(q, k, v, mask[:, None, :, 1:])
        return attend_whole(
            q, k, v, Layout(q.shape[2], mesh=alone), replace(options, attn_mask=mask[:, None, :, 1:]), keys
        )

    def everything(q: Tensor, picked: Tensor, *compressed: Tensor) -> Tensor:
        k, v = expand(*(layout.gather(x, 2) for x in compressed))
        size = _tile(q, len(q) * length * (q.shape[1] if isinstance(options.kernel, OwnAttention) else 1))
        if is_fake(q) and size < q.shape[2]:
            first = checkpoint(tile, q[:, :, :size], k, v, picked[:, :size], use_reentrant=False)
            return torch.cat([first, first.new_empty(*q.shape[:2], q.shape[2] - size, first.shape[3])], 2)
        tiles = zip(q.split(size, 2), picked.split(size, 1), strict=True)
        return torch.cat([checkpoint(tile, part, k, v, own, use_reentrant=False) for part, own in tiles], 2)

    return checkpoint(everything, q, picked, *compressed, use_reentrant=False)


def _tile(x: Tensor, scores_per_query: int) -> int:
    on_cpu = x.device.type == "cpu" and not is_fake(x)
    return max((_CPU_SCORES if on_cpu else _DEVICE_SCORES) // scores_per_query, 1)
