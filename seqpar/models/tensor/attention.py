"""Attention on split tensors. Where its tokens lie tells self, joint and cross attention apart."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from seqpar._compat.torch import no_modes
from seqpar._runtime.handles import handle_for
from seqpar._runtime.keeping import kept_whole
from seqpar.layout import Layout
from seqpar.models.placement import Placement
from seqpar.models.shapes import Spec
from seqpar.models.tensor import multi_head
from seqpar.models.tensor.journal import Journal
from seqpar.models.tensor.masks import Reading, read, rows_at_a_time, rows_of
from seqpar.models.tensor.recipes import Form, put_together, recipe_of, taken_apart
from seqpar.models.tensor.runner import HANDLERS, NotInAGraph, Runner
from seqpar.models.tensor.split import Described, SplitTensor, placement_of, shard_of, split
from seqpar.parallel.attention import attend_split
from seqpar.parallel.compiled import attention_body, opaque_attention
from seqpar.parallel.module import UlyssesAttention

# SDPA, or a kernel with its signature.
Function = Callable[..., Tensor]


def attend(
    runner: Runner,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    function: Function | None = None,
) -> Any:
    """Take SDPA's arguments. `function` is the kernel that the model chose, if that is not torch's."""
    q, k, v = query, key, value
    mask: Any = attn_mask
    if q.ndim == k.ndim == v.ndim == 3:  # one head
        mask = mask[:, None] if mask is not None and mask.ndim == 3 else mask
        out = attend(runner, q[:, None], k[:, None], v[:, None], mask, dropout_p, is_causal, scale)
        return out if out is NotImplemented else out[:, 0]
    own, keys = placement_of(q), placement_of(k)
    if (placed := own or keys) is None or not q.ndim == k.ndim == v.ndim == 4 or placed.dim == 3:
        return NotImplemented
    if q.shape[0] != k.shape[0] or k.shape[:3] != v.shape[:3] or q.shape[1] < k.shape[1]:
        return NotImplemented
    runner.note_checkpoint()
    options: dict[str, Any] = {"dropout_p": dropout_p, "scale": scale}
    local = partial(function or F.scaled_dot_product_attention, enable_gqa=enable_gqa, **options)
    here = local if runner.in_graph else partial(kept_whole, local)
    if runner.regroups and own == keys and placed.owner is not None:  # one image, which one rank has
        placed = placed.at_its_owner(0, len(q))
    if placed.dim < 2:  # the attention runs along another axis, such as time
        if k.shape[placed.dim] != q.shape[placed.dim] or (is_causal and mask is not None):
            return NotImplemented
        parts = [runner.local(x, placed) for x in (q, k, v)]
        if mask is not None and type(mask) is Tensor and mask.stride(-2) == 0 and not mask.requires_grad:
            mask = mask[..., :1, :]
        kernel = here if parts[0].numel() else _of_nothing
        out = runner.drawing(dropout_p > 0, kernel, *parts, _mask_for(runner, mask, placed), is_causal=is_causal)
        return as_kernels_have_it(runner, out, placed)

    queries, keys = own or runner.evenly(2, q.shape[2]), keys if keys and keys.dim == 2 else None
    if runner.in_graph and (keys or is_causal or recipe_of(mask) or dropout_p):
        return _in_graph(runner, (q, k, v, mask), queries, options | {"is_causal": is_causal, "enable_gqa": enable_gqa})
    layout = layout_in_order(runner, queries)
    is_self_attention = queries == keys and layout is not None
    mask, causal, kv_layout = _simplest(runner, mask, queries, is_self_attention), is_causal, None
    if isinstance(reading := mask, Reading):
        mask, causal = reading.keys, causal or reading.causal
        if reading.pattern is not None and layout is not None:
            if (asked := (id(reading), layout, len(q))) not in runner.memo:
                runner.memo[asked] = reading, reading.arguments(layout, len(q))
            layout, kv_layout, more = runner.memo[asked][1]
            options, causal, function = options | {"window": more["window"]}, causal or more["causal"], None
    has_rows = mask is not None and mask.shape[-2] > 1
    if keys is None or has_rows or (causal and not is_self_attention) or 2 * k.shape[2] <= q.shape[2]:
        if isinstance(k, SplitTensor):
            runner.journal.note("exchange", "attention, to gathered keys")
            runner.journal.note_gather(k, "scaled_dot_product_attention", "whose mask or keys have no route")
        else:
            runner.journal.note("shard", "attention to keys that every rank holds")
        parts = [runner.local(q, queries), runner.local(k, None), runner.local(v, None)]
        if causal or recipe_of(mask):
            out = runner.drawing(dropout_p > 0, _in_tiles, runner, local, *parts, mask, causal, queries)
        else:
            out = runner.drawing(dropout_p > 0, here, *parts, _mask_for(runner, mask, queries))
        return as_kernels_have_it(runner, out, queries)

    runner.journal.note("exchange", f"attention, by the route {runner.how.route!r}")
    mask = mask if mask is None else runner.local(mask, None)
    if not is_self_attention:  # the exchange joins the tokens in the order of the ranks
        layout, kv_layout = _by_counts(runner, queries), _by_counts(runner, keys)
        if mask is not None and mask.shape[-1] > 1 and not _is_in_order(keys):
            mask = mask.index_select(-1, places_of(keys, range(runner.mesh.sp_size), mask))
    q, k, v = runner.local(q, queries), runner.local(k, keys), runner.local(v, keys)
    kv_layout, how = None if kv_layout is layout else kv_layout, runner.how
    runner.meet("attention")
    is_per_head = mask is not None and mask.ndim > 2 and mask.shape[-3] > 1
    if function and runner.mesh.ring_size == 1 and (how.kernel, how.route) == ("auto", "auto") and not is_per_head:
        out = UlyssesAttention(local)(q, k, v, layout, kv_layout=kv_layout, attn_mask=mask, is_causal=causal)
    else:
        out = attend_split(q, k, v, layout, replace(how, causal=causal, attn_mask=mask, **options), kv_layout)[0]
    return as_kernels_have_it(runner, out, queries)


def _of_nothing(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool) -> Tensor:
    """Kernels take no empty batch, and backward has to reach the same tensors on every rank."""
    others = sum(x.sum() for x in (k, v, mask) if x is not None)
    return (q[..., :1] * others).to(q.dtype).expand(-1, -1, -1, v.shape[3])


def _simplest(runner: Runner, mask: Any, queries: Placement, is_self_attention: bool) -> Any:
    """Return a mask's reading, its one row if all are alike, or the mask."""
    if mask is None or mask.shape[-2] == 1:
        return mask
    if (recipe := recipe_of(mask)) and mask.placement[:3] != (mask.ndim - 2, 1, 1):
        return mask.whole()
    if type(mask) is SplitTensor and recipe is None:
        return mask
    if recipe is None and mask.stride(-2) == 0 and not mask.requires_grad:
        return mask[..., :1, :]
    if runner.in_graph:
        return mask
    reading = read(runner, mask, places_of(queries, [runner.mesh.sp_rank], mask), is_self_attention)
    runner.journal.note_mask(reading.words if reading else "no simpler form")
    return reading or mask


def _in_tiles(
    runner: Runner, local: Function, q: Tensor, k: Tensor, v: Tensor, mask: Any, causal: bool, queries: Placement
) -> Tensor:
    """Attend from a few of this rank's queries at a time, with their rows of the mask. Backward makes those again."""
    has_rows = mask is not None and mask.shape[-2] > 1
    mask = runner.local(mask, None) if mask is not None and not recipe_of(mask) else mask
    rows = rows_of(mask) if has_rows else lambda _: mask

    def tile(q: Tensor, k: Tensor, v: Tensor, places: Tensor) -> Tensor:
        part = rows(places)
        if causal:
            seen = torch.arange(k.shape[2], device=q.device) <= places[:, None]
            part = seen if part is None else part & seen if part.dtype == torch.bool else part.where(seen, -torch.inf)
        return local(q, k, v, part)

    size, places = rows_at_a_time(q.device), places_of(queries, [runner.mesh.sp_rank], q)
    run = partial(checkpoint, tile, use_reentrant=False) if torch.is_grad_enabled() and len(places) > size else tile
    return torch.cat([run(part, k, v, at) for part, at in zip(q.split(size, 2), places.split(size), strict=True)], 2)


@dataclass(frozen=True)
class _Site:
    """All of a compiled call of attention that depends on the length. The graph gets it by a handle."""

    runner: dict[str, Any]
    forms: tuple[Form | None, ...]
    options: dict[str, Any]
    masks: dict[str, str]  # what they were found to be, by the line
    line: str | None
    reuses_memory: bool  # for the tensors of the mask, which the graph itself makes


def _in_graph(runner: Runner, given: tuple, queries: Placement, options: dict[str, Any]) -> Tensor:
    if not isinstance(runner.how.kernel, str):
        raise NotInAGraph("its kernel has no name")
    q = given[0] if placement_of(given[0]) else runner.split(runner.local(given[0], queries), queries)
    (q, k, v, *rest), forms = taken_apart((q, *given[1:]))
    settings = {"mesh": runner.mesh, "how": runner.how, "layouts": runner.layouts}
    line = (runner.journal.line or "a compiled block") if runner.journal.lists else None
    site = _Site(
        settings,
        forms,
        options,
        runner.journal.masks,
        line,
        not all(id(x) in runner.memo["inputs"] for x in rest),
    )
    runner.journal.note("exchange", f"attention, by the route {runner.how.route!r}")
    with no_modes():
        holder = type("Holder", (), {"_handle": handle_for(site)})
    named = {f"mask{place}": x for place, x in enumerate(rest)} | {"dropout_p": options["dropout_p"]}
    return as_kernels_have_it(runner, opaque_attention("split attention", q, k, v, site=holder, **named)[0], queries)


@attention_body("split attention")
def _attend_from_graph(q: Tensor, k: Tensor, v: Tensor, site: _Site, dropout_p: float, **rest: Tensor) -> Tensor:
    memo = {"reuses memory": site.reuses_memory}
    journal = Journal({}, is_new=False, lists=site.line is not None)
    journal.masks, journal.line = site.masks, site.line
    runner = Runner(journal=journal, memo=memo, **site.runner)
    given: list[Any] = put_together([q, k, v, *rest.values()], site.forms, runner)
    return shard_of(attend(runner, *given, **site.options))


def _multi_head(runner: Runner, *args: Any, **kwargs: Any) -> Any:
    def through(q: Tensor, k: Tensor, v: Tensor, keys: Any, causal: bool, attn_mask: Any, **options: Any) -> Tensor:
        mask = keys if attn_mask is None else attn_mask if keys is None else attn_mask + keys
        out = attend(runner, q, k, v, mask, options["dropout_p"], causal)
        if out is NotImplemented:
            raise NotImplementedError
        return out

    if not multi_head.is_usual(given := multi_head.named(args, kwargs)) or given["add_zero_attn"]:
        return NotImplemented
    try:
        with runner.watch(runner) if runner.watch else nullcontext():
            return multi_head.multi_head(through, given)
    except NotImplementedError:
        return NotImplemented


def layout_in_order(runner: Runner, placed: Placement) -> Layout | None:
    """Return a layout that has the tokens in their true order, if there is one."""
    if (key := ("ordered", placed)) not in runner.memo:
        known = runner.layouts.get(placed.spread.length)
        fits = known is not None and Placement(placed.dim).under(known) == placed
        runner.memo[key] = known if fits else _by_counts(runner, placed) if _is_in_order(placed) else None
    return runner.memo[key]


def _by_counts(runner: Runner, placed: Placement) -> Layout:
    lens = tuple(n * placed.outer * placed.inner for n in placed.spread.counts)
    if lens not in runner.memo:
        runner.memo[lens] = Layout(sum(lens), shard_lens=lens, mesh=runner.mesh)
    return runner.memo[lens]


def _is_in_order(placed: Placement) -> bool:
    return placed.outer == 1 and placed.spread.is_consecutive


def places_of(placed: Placement, ranks: Sequence[int], like: Tensor) -> Tensor:
    """Return where the tokens of `ranks` stand in the whole."""
    places = torch.arange(placed.outer * placed.spread.length * placed.inner, device=like.device)
    return torch.cat([placed._replace(dim=0).cut(places, rank) for rank in ranks])


def _mask_for(runner: Runner, mask: Tensor | None, placed: Placement) -> Tensor | None:
    if mask is None:
        return None
    dim = placed.dim + mask.ndim - 4
    return runner.local(mask, placed._replace(dim=dim) if dim >= 0 and mask.shape[dim] > 1 else None)


def as_kernels_have_it(runner: Runner, out: Tensor, placed: Placement) -> Tensor:
    """Return attention's output as a split tensor with the tokens outside the heads in memory."""
    if (key := ("attention", out.shape, out.dtype, placed)) not in runner.memo:
        _, heads, tokens, size = shape = placed.shape_at(out.shape, [placed.spread.length] * 2)
        stride = tokens * heads * size, size, heads * size, 1
        runner.memo[key] = Described(Spec(shape, stride, out.dtype, out.device), placed)
    return split(out.transpose(1, 2).contiguous().transpose(1, 2), runner.memo[key], runner)


HANDLERS.update({F.scaled_dot_product_attention: attend, F.multi_head_attention_forward: _multi_head})
