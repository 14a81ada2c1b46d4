"""Which rows and documents of a call start alike, and whether those tokens may be computed once."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqpar._compat.torch import version_of
from seqpar.kernels import Mask, Request, RingKernel
from seqpar.layout import gathered
from seqpar.models.arguments import leaves, tensors_in
from seqpar.models.origins import has_users_forward, users_code_in
from seqpar.models.tensor.split import SplitTensor, shard_of
from seqpar.models.transformers import rotary
from seqpar.models.transformers.anatomy import Anatomy
from seqpar.models.transformers.blind import blind_queries
from seqpar.models.transformers.marks import Marks
from seqpar.models.transformers.masks import LayerMask
from seqpar.models.transformers.packed_calls import Call
from seqpar.models.transformers.packing import Packing, is_packed
from seqpar.models.transformers.padding import SCORED, Kept, has_dropout
from seqpar.models.transformers.subjects import OF_THE_BATCH
from seqpar.models.transformers.towers.held import HeldRows
from seqpar.parallel.options import Options
from seqpar.partition.prefixes import Arrangement, as_tree
from seqpar.partition.runs import count

# With less to save, a tree's attention would cost more than it gains.
_LEAST_SHARE = 1 / 16
_TOO_FEW = "too few tokens are repeated"
# These say what a token is. The others say where documents start, or concern the loss alone.
_OF_A_TOKEN = "input_ids", "token_type_ids", "mm_token_type_ids", "position_ids"
_OTHERS = *OF_THE_BATCH, "attention_mask", "seq_idx", "labels", "shift_labels", "logits_to_keep", SCORED
# Stock layers get these with all other keywords, and compute nothing from them.
_HANDED_ON = "seq_idx", "labels", "shift_labels"
# Values that are summed at once, since a CPU widens them first.
_BLOCK = 1 << 22


def why_apart(anatomy: Anatomy, kwargs: dict[str, Any], marks: Marks, how: Options) -> str | None:
    """Return the reason that a call shares nothing, as far as it shows before the pass."""
    if (ids := kwargs.get("input_ids")) is None or ids.ndim != 2:
        return "the call has no input_ids [B, S]"
    if not _may_start_alike(ids, marks):
        return _TOO_FEW
    for name, value in kwargs.items():
        fits = name in _OTHERS or (
            name in _OF_A_TOKEN and isinstance(value, Tensor) and value.shape[-1:] == ids.shape[1:]
        )
        if leaves(value, (Tensor, HeldRows)) and not (
            fits and (name != "attention_mask" or getattr(value, "ndim", 0) == 2)
        ):
            return f"the call has {name}, by which rows with the same ids may differ"
    if kwargs.get("return_shards"):
        return "the call asks for shards"
    if has_dropout(anatomy):
        return "the model has dropout, which differs between rows"
    if has_users_forward(anatomy.trunk):
        return f"the forward of {type(anatomy.trunk).__name__} is your own"
    if not isinstance(how.kernel, str) and not _serves_a_tree(how.kernel, anatomy, marks.real, ids.device):
        return f"the kernel {how.kernel.name!r} cannot serve a tree"
    return None


def _may_start_alike(ids: Tensor, marks: Marks) -> bool:
    """To save that share, two sequences must agree on that share of the mean length. A few tokens of each tell."""
    (rows, length), starts, real = ids.shape, marks.starts, marks.real
    firsts = np.arange(rows) * length if starts is None else np.flatnonzero(starts.expand(rows, -1).numpy())
    stops, tokens = np.append(firsts[1:], rows * length), rows * length
    if real is not None:
        places = np.append(np.flatnonzero(real.numpy()), tokens)
        firsts, tokens = places[places.searchsorted(firsts)], len(places) - 1
    depth = int(tokens * _LEAST_SHARE / 2 / len(firsts))
    probes = np.minimum(firsts[firsts + depth < stops, None] + np.linspace(0, depth, 8).astype(int), rows * length - 1)
    found = ids.flatten()[torch.from_numpy(probes).to(ids.device)].tolist()
    return len(set(map(tuple, found))) < len(found)


def _serves_a_tree(kernel: Any, anatomy: Anatomy, real: Tensor | None, device: torch.device) -> bool:
    kind, config = device.type, anatomy.config
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else anatomy.trunk.dtype
    x = torch.empty(1, 1, 1, getattr(config, "head_dim", None) or 64, dtype=dtype, device=device)
    length = 1 if real is None else real.shape[1]
    request = Request(Mask(length, length, causal=True, padding=real), 1.0, ring=True)
    return isinstance(kernel, RingKernel) and kernel.supports(x, x, x, request) is True


def why_no_tree(masks: Sequence[LayerMask]) -> str:
    """Return the reason to give if a pass with these masks finds no tree."""
    if not all(mask.options.causal for mask in masks):
        return "the model makes a mask that is not causal"
    if len({mask.layout.doc_lens for mask in masks}) > 1:
        return "its attention is in chunks"
    if any(blind_queries(mask.layout, mask.options) is not None for mask in masks):
        return f"{_TOO_FEW}, or eager attention gives the padding before a row all of that row"
    return _TOO_FEW


def trees_for(kwargs: dict[str, Any], kept: Kept, real: Tensor | None, may_shift: bool) -> Iterator[Arrangement]:
    """Yield the trees that save enough, the smallest first. With `may_shift`, rows may start in different columns."""
    rows, length = kwargs["input_ids"].shape
    given = [x for name in _OF_A_TOKEN if (x := kwargs.get(name)) is not None] + ([] if real is None else [real])
    columns = [each.expand(rows, -1).flatten() for x in given for each in x.cpu().reshape(-1, *x.shape[-2:] or (1,))]
    keys, sequences = torch.stack([x.double() for x in columns], 1).numpy(), kept.sequences()
    has_positions = kwargs.get("position_ids") is not None  # otherwise a token's position is its column
    placed = keys if has_positions else np.column_stack([keys, np.arange(len(keys)) % length])
    trees = [as_tree(sequences, placed)._replace(longest=())]
    if may_shift and not has_positions:
        shifted = as_tree(sequences, keys)
        trees = [shifted, *trees] if count(shifted.sources) < count(trees[0].sources) else trees
    yield from (tree for tree in trees if count(tree.sources) <= (1 - _LEAST_SHARE) * count(sequences))


def why_not_for(layer: Any, styles: dict[str, str], call: Call, packing: Packing) -> str | None:
    """Return the reason that a call which can run on the packed row cannot share its tokens. All ranks ask."""
    given, verdict, _ = call
    if verdict.found.token_draws or verdict.whole.draws_when_trusted or verdict.whole.drops_attention:
        return "it draws random numbers for each token"
    tables = rotary.tables_of(layer, styles, call, packing.rotations) if packing.row.longest else None
    packing.by_depth |= {id(x): x for x in tables or ()}
    unread = tensors_in([given[1].get(name) for name in _HANDED_ON])
    moot = set(map(id, [*(tables or ()), *(() if unread and users_code_in(layer) else unread)]))
    for x, at in zip(tensors_in(given), verdict.inputs, strict=True):
        if at is None or is_packed(x) or id(x) in moot:
            continue
        if id(x) in packing.by_depth or not _is_alike(x, at.dim, packing):
            return "its inputs differ between rows with the same ids"
    return None


def _is_alike(x: Tensor, dim: int, packing: Packing) -> bool:
    """Return whether each token of `x` has the values of the one that stands for it."""
    local = shard_of(x)
    if id(x) in packing.alike and packing.alike[id(x)][1] == version_of(local):
        return True
    tokens = np.flatnonzero(packing.row.places >= 0)
    pairs = np.stack([tokens, packing.sources()[packing.row.places[tokens]]])
    has_rows = packing.has_rows(x, dim)
    pairs = pairs if has_rows else pairs % packing.batch.seq_len
    if (pairs := pairs[:, pairs[0] != pairs[1]]).size:
        sums = _checksums(local.movedim((dim - 1, dim), (0, 1)) if has_rows else local.movedim(dim, 0)[None])
        sums = gathered(packing.batch, sums, 1) if type(x) is SplitTensor else sums
        if not torch.equal(*sums.flatten()[torch.from_numpy(pairs).to(sums.device)]):
            return False
    if not x.requires_grad:  # a layer's input is not seen twice, and must not be kept
        packing.alike[id(x)] = x, version_of(local)
    return True


def _checksums(x: Tensor) -> Tensor:
    """Return int64 [B, S]: the sum of each token's bits as integers, which is the same in any order."""
    x = torch.view_as_real(x.detach()) if x.is_complex() else x.detach()
    x = x.reshape(*x.shape[:2], x.shape[2:].numel())
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.element_size()]
    blocks = x.split(max(_BLOCK // (len(x) * x.shape[2]), 1), 1)
    # Adding zero makes one number of 0 and -0.
    return torch.cat([(each + 0 if x.is_floating_point() else each).view(integers).sum(2) for each in blocks], 1)
