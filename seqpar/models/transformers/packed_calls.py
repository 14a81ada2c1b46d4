"""Whether a call gives the same results on a packed row as on the rows of its batch."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, cast

from torch import Tensor

from seqpar.layout import Layout
from seqpar.models.arguments import leaves, tensors_in, with_tensors
from seqpar.models.placement import Placement
from seqpar.models.shapes import ShapeOnly, Spec
from seqpar.models.tensor.split import placement_of
from seqpar.models.transformers.masks import Attend, LayerMask
from seqpar.models.transformers.packing import Packing, is_packed
from seqpar.models.transformers.subjects import CallIn, described_call, subject_of
from seqpar.models.verify.planner import Planner, Question
from seqpar.models.verify.trace import Tracer
from seqpar.models.verify.verdicts import Verdict
from seqpar.parallel.options import Options

# The length at which a call is traced along its rows: a prime that no other size is likely to equal.
_FEW_TOKENS = 13


class Call(NamedTuple):
    """A call's arguments, ready to run."""

    given: Any
    verdict: Verdict
    layout: Layout


def follows_a_layout(verdict: Verdict) -> bool:
    """Return whether a call mixes tokens only by attention, halos and scans."""
    return all(what in ("a convolution", "a recurrence") for _, what in verdict.whole.mixes)


def can_pack(call: Call, packing: Packing) -> bool:
    """Whether a call works on each token wherever it stands, and all its tensors can be packed."""
    given, verdict, _ = call
    found, tensors, results = verdict.found, tensors_in(given), tensors_in(verdict.whole.result)
    is_placed = verdict.changes_inside or verdict.shares_draws or not follows_a_layout(verdict) or found.masks_attention
    if not verdict.runs_on_shards or is_placed or len(results) != len(found.outputs):
        return False
    inputs = list(zip(tensors, verdict.inputs, strict=True))
    return (
        all(packing.fits(x.shape, shard) for x, shard in inputs if shard)
        and all(packing.fits(y.shape, at, is_result=True) for y, at in zip(results, found.outputs, strict=True) if at)
        and all(shard and (placement_of(x) or ())[:3] == shard[:3] for x, shard in inputs if is_packed(x))
        and all(is_packed(tensors[place]) for place in found.changed_inputs)
        and all(packing.can_serve(x) for x in leaves(given, LayerMask))
    )


def keeps_rows_apart(planner: Planner, packing: Packing, owner: Any, call: Call, call_in: CallIn | None = None) -> bool:
    """Ask the verifier again, with the rows in the place of the tokens. Attention, halos and scans keep rows apart."""
    given, verdict, _ = call
    if packing.rows == 1 or packing.rows in verdict.keeps_rows_apart:
        return verdict.keeps_rows_apart.get(packing.rows, True)

    def by_rows(x: Tensor, shard: Placement | None) -> Placement | None:
        dim = shard and packing.rows_dim(shard)
        return None if dim is None or x.shape[dim] == 1 else Placement(dim)

    def short(x: Tensor, shard: Placement | None) -> Tensor:
        spec = Spec.of(x)
        return ShapeOnly(spec.resized(shard.shape_at(spec.shape, [_FEW_TOKENS])), x.requires_grad) if shard else x

    described = described_call(given)
    tensors = list(map(short, tensors_in(described), verdict.inputs))
    described, guess = with_tensors(described, tensors), tuple(map(by_rows, tensors, verdict.inputs))
    subject = partial(subject_of, owner, described, call_in, _by_rows)
    found = planner.verdict(None, owner, Question(described, [guess], (packing.rows,), [(1,)]), subject)
    expected = tuple(map(by_rows, tensors_in(verdict.whole.result), verdict.found.outputs))
    fits = found.runs_on_shards and not found.changes_inside and found.found.outputs == expected
    return verdict.keeps_rows_apart.setdefault(packing.rows, fits)


def as_packed_row(given: Any, verdict: Verdict, packing: Packing) -> Any:
    """Return a call's arguments with tensors that have no values, and the shapes of the whole packed row."""

    def one(x: Tensor, at: Placement | None) -> Tensor:
        if at is None:
            return x
        shape = list(at.shape_at(x.shape, [packing.layout.seq_len]))
        if (dim := packing.rows_dim(at)) is not None:
            shape[dim] = 1
        return ShapeOnly(Spec((), (), x.dtype, x.device).resized(shape), x.requires_grad)

    return with_tensors(given, list(map(one, tensors_in(given), verdict.inputs)))


def _by_rows(tracer: Tracer) -> Attend:
    def exchange(what: str, tensors: Sequence[Tensor], dim: int, others: Any, like: Tensor, *rest: Any) -> Tensor:
        each_row = sum(x.flatten(1).sum(1).to(like.dtype) for x in tensors)
        shape = *like.shape[:-1], rest[0] if rest else like.shape[-1]
        return cast(Tensor, each_row).view(-1, *[1] * (like.ndim - 1)).expand(shape).contiguous()

    vars(tracer)["exchange"] = exchange
    return _attention_by_rows


def _attention_by_rows(q: Tensor, k: Tensor, v: Tensor, layout: Layout, options: Options) -> Tensor:
    """Stand in for attention with operators that the verifier can follow along the rows."""
    each_row = (k.sum((1, 2, 3)) + v.sum((1, 2, 3)))[:, None, None, None]
    return (q[..., :1] + each_row).expand(*q.shape[:3], v.shape[3]).contiguous()
