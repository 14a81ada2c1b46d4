"""The options of `seqpar.attention`: their checks, and their translation into a kernel's request."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from numbers import Integral, Real

import torch
from torch import Tensor

from seqpar.errors import SeqparError
from seqpar.kernels import Kernel, Mask, Request
from seqpar.kernels.choice import KERNELS, named
from seqpar.kernels.mask import Rule
from seqpar.layout import Layout, memo, skips_padding, trees_of
from seqpar.partition.routes import ROUTES

_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64
_TENSORS = "alibi_slopes", "sinks", "attn_mask"


@dataclass(frozen=True)
class Options:
    causal: bool = False
    window: int | None = None
    scale: float | None = None
    dropout_p: float = 0.0
    softcap: float | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    attn_mask: Tensor | None = None
    kernel: str | Kernel = "auto"
    rule: Rule | None = None
    route: str = "auto"
    lean: bool = False  # the caller is saving memory, so "auto" takes no route that keeps much more
    as_eager: bool = False  # a padded query that sees no key attends evenly to its whole row, as it does there
    preferred: Kernel | None = None  # the one that a model names, which "auto" takes wherever it serves

    def check(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        """Refuse what can be told without the other ranks' lengths."""
        if not q.dtype == k.dtype == v.dtype or q.dtype not in _DTYPES:
            raise SeqparError(
                f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}. Cast them all to one of float16, bfloat16, "
                "float32 and float64."
            )
        if self.causal not in (True, False):
            raise SeqparError(f"causal={self.causal!r} must be True or False.")
        if self.window is not None and not (isinstance(self.window, Integral) and self.window >= 1):
            raise SeqparError(f"window={self.window!r} must be a whole number from 1 up. Use None for no window.")
        if self.scale is not None and not _is_number(self.scale):
            raise SeqparError(f"scale={self.scale!r} must be a finite Python number. To learn one, multiply q by it.")
        if not (_is_number(self.dropout_p) and 0 <= self.dropout_p <= 1):
            raise SeqparError(f"dropout_p={self.dropout_p!r} must be a probability, from 0 to 1.")
        if self.softcap is not None and not (_is_number(self.softcap) and self.softcap > 0):
            raise SeqparError(f"softcap={self.softcap!r} must be a number above 0. Use None for no cap.")
        for name, x in (("alibi_slopes", self.alibi_slopes), ("sinks", self.sinks)):
            if x is not None and not (isinstance(x, Tensor) and x.shape == q.shape[1:2] and x.is_floating_point()):
                raise SeqparError(
                    f"{name} is {_summary(x)}. Pass a float tensor [{q.shape[1]}], with a value for every query head "
                    "on every rank."
                )
        x = self.attn_mask
        if x is not None and not (isinstance(x, Tensor) and 2 <= x.ndim <= 4 and x.dtype in (torch.bool, *_DTYPES)):
            raise SeqparError(
                f"attn_mask is {_summary(x)}. Pass a bool or float tensor that broadcasts to [B, N, S, S]."
            )
        if self.kernel != "auto":
            named(self.kernel)
        check_route(self.route)

    @property
    def by_place(self) -> bool:
        """Whether a score depends on where its tokens stand."""
        return bool(self.causal) or not (self.window is self.alibi_slopes is self.attn_mask is self.rule is None)

    def facts(self) -> dict[str, object]:
        return {name: _summary(value) for name, value in vars(self).items() if name != "rule"}

    def kind(self) -> Hashable | None:
        """Return a key that holds no tensor, and is equal for options that get the same checks and decisions.

        There is none for a kernel of the user's, which may look at anything, or for a value of an unusual type.
        """
        kind: list[object] = []
        for name, value in vars(self).items():
            if value is None or isinstance(value, (int, float, str)):
                kind += value, type(value)  # 4 and 4.0 are equal, but only one of them is a window
            elif name in _TENSORS and isinstance(value, Tensor):
                kind.append((value.shape, value.dtype, value.requires_grad))
            elif name in ("rule", "preferred") or (name == "kernel" and value in KERNELS.values()):
                kind.append(value)
            else:
                return None
        return tuple(kind)

    def request(self, q: Tensor, layout: Layout, kv_layout: Layout) -> Request:
        """What to ask of a kernel, for all heads and the whole sequence."""
        key = "mask", self.causal, self.window, self.rule, None if kv_layout is layout else kv_layout
        mask = memo(layout, key, lambda: self._mask(layout, kv_layout))
        scale = q.shape[3] ** -0.5 if self.scale is None else float(self.scale)
        request = Request(mask, scale, float(self.dropout_p), self.softcap, ring=mask.trees is not None)
        request = self.with_tensors(request, q.device)
        if (bias := request.bias) is not None:
            whole = [len(q), q.shape[1], mask.q_len, mask.kv_len]
            if any(size not in (1, wanted) for size, wanted in zip(bias.shape, whole, strict=True)):
                raise SeqparError(
                    f"attn_mask has shape {list(bias.shape)}, which does not broadcast to {whole}. Pass the mask of "
                    "the whole sequence on every rank."
                )
        return request

    def with_tensors(self, request: Request, device: torch.device) -> Request:
        """Add the options' tensors to a request that has none."""
        tensors = self.alibi_slopes, self.sinks, self.attn_mask
        if tensors[0] is tensors[1] is tensors[2] is None:
            return request
        slopes, sinks, bias = (x if x is None else x.to(device) for x in tensors)
        bias = None if bias is None else bias[(None,) * (4 - bias.ndim)]
        return replace(request, alibi_slopes=slopes, sinks=sinks, bias=bias)

    def _mask(self, layout: Layout, kv_layout: Layout) -> Mask:
        trees = trees_of(layout) if self.causal and kv_layout is layout else None
        if trees is None:
            q_docs, kv_docs = paired_documents(layout, kv_layout, "layout and kv_layout")
        else:
            q_docs = kv_docs = tuple(tree.branches for tree in trees)
        window = None if self.window is None else int(self.window)
        lengths = layout.seq_len, kv_layout.seq_len
        padding, same_tokens = kv_layout.padding_mask, kv_layout is layout and skips_padding(layout)
        return Mask(*lengths, bool(self.causal), window, q_docs, kv_docs, padding, same_tokens, self.rule, trees=trees)


def check_route(route: object) -> str:
    if not isinstance(route, str) or route not in ("auto", *ROUTES):
        raise SeqparError(f"route={route!r} is not a route. Use 'auto' or one of {', '.join(ROUTES)}.")
    return route


def paired_documents(a: Layout, b: Layout, names: str) -> tuple[tuple[tuple[int, ...], ...] | None, ...]:
    """The document lengths of two layouts whose n-th documents belong together, with as many rows each."""
    if a.parents is not None or b.parents is not None:
        raise SeqparError(
            "A layout with parents is a tree, in which a prefix cannot see what continues it. It serves causal "
            "self-attention alone: call seqpar.attention with causal=True, and with no kv_layout or joint stream."
        )
    if a.doc_lens is None and b.doc_lens is None:
        return None, None
    docs = [layout.doc_lens or ((layout.seq_len,),) for layout in (a, b)]
    rows = max(map(len, docs))
    docs = [rows_of_one * (rows // len(rows_of_one)) for rows_of_one in docs]
    for row, (first, second) in enumerate(zip(*docs, strict=True)):
        if len(first) != len(second):
            raise SeqparError(
                f"In row {row}, {names} have {len(first)} and {len(second)} documents. They are paired in order, so "
                "give both as many; a length may be 0."
            )
    return tuple(docs)


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def _summary(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype}{list(value.shape)}"
    return str(float(value)) if isinstance(value, float) or type(value) is int else str(getattr(value, "name", value))
