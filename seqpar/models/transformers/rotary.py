"""Showing that a layer ignores where its sequence starts, as one with rotary positions does.

Its positions must reach nothing but one function of queries and keys, whose results must reach nothing but attention.
That function is then tried on the real tables: its scores must depend on the distance of two tokens alone.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from seqpar._runtime.changes import Changes
from seqpar.layout import Layout
from seqpar.models.arguments import tensors_in
from seqpar.models.tensor.split import made_whole
from seqpar.models.transformers.packed_calls import Call
from seqpar.models.transformers.subjects import described_call, subject_of
from seqpar.models.verify.trace import Tracer, trace
from seqpar.models.withheld import Withheld
from seqpar.parallel.options import Options

_FUNCTION, _TABLES = "apply_rotary_pos_emb", "position_embeddings"
_POSITIONS = "position_ids", "cache_position"
_TRIED = 8  # tokens

# How a layer rotates: the function, its arguments after the tables, and the size of a head.
Rotation = tuple[Callable[..., Any], tuple, dict[str, Any], int]


class _Rotated(Withheld):
    def __init__(self, x: Tensor) -> None:
        super().__init__("rotated queries and keys are for attention alone")
        self._x = x


def tables_of(layer: nn.Module, styles: dict[str, str], call: Call, tried: dict[Any, bool]) -> list[Tensor] | None:
    """Return the positions among a call's arguments if a shift of them changes nothing, and else None.

    `tried` keeps what was found of the tables of one pass.
    """
    kwargs, verdict = call.given[1], call.verdict
    tables = tensors_in(kwargs.get(_TABLES))
    if len(tables) != 2 or any(x.ndim != 3 or len(x) != 1 or x.requires_grad for x in tables):
        return None
    if verdict.rotations is None:
        verdict.rotations = _traced(layer, styles, call)
    for rotation in verdict.rotations:
        if (key := (repr(rotation), *map(id, tables))) not in tried:
            tried[key] = rotation is not None and _is_relative(rotation, *made_whole(tables))
        if not tried[key]:
            return None
    return tables + tensors_in([kwargs.get(name) for name in _POSITIONS])


def _traced(layer: nn.Module, styles: dict[str, str], call: Call) -> list[Rotation | None]:
    """Return how the layer rotates, with None among them if it reads its positions in any other way."""
    args, kwargs = described_call(call.given)
    unread, rotations = (Withheld("positions"), Withheld("positions")), []
    placed = dict(zip(map(id, tensors_in((args, kwargs))), call.verdict.inputs, strict=True))
    given = args, kwargs | {name: unread[0] for name in _POSITIONS if kwargs.get(name) is not None} | {_TABLES: unread}

    def rotate(stock: Callable[..., Any], q: Tensor, k: Tensor, cos: Any, sin: Any, *rest: Any, **named: Any) -> Any:
        is_usual = cos is unread[0] and sin is unread[1] and q.ndim == 4 and not tensors_in((rest, named))
        rotations.append((stock, rest, named, int(q.shape[3])) if is_usual else None)
        return _Rotated(q), _Rotated(k)

    def attention(tracer: Tracer) -> Any:
        def attend(q: Any, k: Any, v: Tensor, layout: Layout, options: Options) -> Tensor:
            q, k = (q._x, k._x) if isinstance(q, _Rotated) and isinstance(k, _Rotated) else (q + 0, k + 0)
            return tracer.attend(q, k, v + 0, {})

        return attend

    with Changes() as changes:
        for file in {sys.modules[kind.__module__] for each in layer.modules() for kind in type(each).__mro__}:
            if file.__name__.startswith("transformers.models.") and _FUNCTION in vars(file):
                changes.set(vars(file), _FUNCTION, partial(rotate, vars(file)[_FUNCTION]))
        shards = tuple(placed[id(x)] for x in tensors_in(given))
        found = trace(subject_of(layer, given, None, attention, shards), [13], styles)
    return [None] if found.error or found.options else rotations


@torch.no_grad()
def _is_relative(rotation: Rotation, cos: Tensor, sin: Tensor) -> bool:
    (function, rest, named, size), length = rotation, cos.shape[1]
    places = torch.linspace(0, (length - 1) // 2, _TRIED, device=cos.device).long()
    q, k = torch.randn(2, 1, 1, _TRIED, size, generator=torch.Generator().manual_seed(0), device="cpu").to(cos.device)

    def scores(shift: int) -> Tensor:
        a, b = function(q, k, *(x[:, places + shift].float() for x in (cos, sin)), *rest, **named)
        return (a.reshape(_TRIED, 1, size) * b.reshape(1, _TRIED, size)).sum(2)

    # An angle in float32 is off by up to 2^-24 of its position.
    bound = (4 * torch.finfo(cos.dtype).eps + 2**-21 * length) * scores(0).abs().max()
    return all(bool(((scores(shift) - scores(0)).abs() <= bound).all()) for shift in (1, length // 2))
