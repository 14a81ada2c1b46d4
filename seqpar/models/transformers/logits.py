"""Logits that wait to see what the loss does with them.

If all that reaches them is a cross entropy, after any scaling, casting, shifting and flattening, it is computed on this
rank's tokens, a tile at a time. Any other use makes them real. So the model's own loss runs, whatever it is.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.utils import ModelOutput

from seqpar._compat.torch import no_torch_function
from seqpar._compat.tracing import in_function_forward
from seqpar.collectives.moves import all_reduce
from seqpar.errors import SeqparError
from seqpar.kernels.partial import wide
from seqpar.layout import Layout
from seqpar.memory.losses import IGNORED, TokenLoss
from seqpar.models.arguments import mapped, tensors_in
from seqpar.models.placement import PACKED, Placement
from seqpar.models.shapes import ShapeOnly, Spec, result_like
from seqpar.models.tensor.handlers import check_labels
from seqpar.models.tensor.program import Operand, frozen, program_for
from seqpar.models.tensor.runner import NeedsWholeTensors
from seqpar.models.tensor.split import Described, SplitTensor, made_whole, unlinked
from seqpar.models.transformers.packing import Packing
from seqpar.models.transformers.targets import Distinct, InPlace, Targets
from seqpar.partition.spread import Spread

_CROSS_ENTROPY = inspect.signature(F.cross_entropy)
_CASTS = {Tensor.float, Tensor.double, Tensor.bfloat16, Tensor.half, Tensor.to}
RESHAPES = {Tensor.view, Tensor.reshape, Tensor.flatten, torch.reshape, torch.flatten}
_MOVES = {Tensor.transpose, Tensor.permute, Tensor.movedim, torch.transpose, torch.permute, Tensor.mT.__get__}  # type: ignore[attr-defined]
_FACTS = {getattr(Tensor, name).__get__ for name in ("dtype", "device", "ndim", "is_cuda", "requires_grad", "shape")}  # type: ignore[attr-defined]
_FACTS |= {Tensor.dim, Tensor.is_floating_point, Tensor.size, Tensor.numel, torch.numel, Tensor.__len__}
Apply = Callable[[Tensor], Tensor]


@dataclass
class LogProbsOutput(ModelOutput):
    """log_probs[b, t] is the log-probability of labels[b, t], and 0 where that label does not count.

    entropy[b, t] is that of the distribution which gave it. A temperature divides the logits of both, not the loss's.
    """

    loss: Tensor | None = None
    log_probs: Tensor | None = None
    entropy: Tensor | None = None


class LogProbs(NamedTuple):
    """What a caller wants of each token."""

    temperature: float = 1.0
    entropy: bool = False

    def beside(self, losses: Tensor, logits: Tensor, targets: Tensor, ignored: int) -> Tensor:
        """Return [B, tokens, k]: the `losses`, and unless they say it all, the negative log-probability and entropy."""
        if self == LogProbs():
            return losses[..., None]
        all_of_them, counts = (logits.to(wide(logits.dtype)) / self.temperature).log_softmax(2), targets != ignored
        found = [-all_of_them.gather(2, (targets * counts)[..., None])[..., 0]]
        if self.entropy:  # a class that is ruled out has a logit of -inf
            found.append(-(all_of_them.exp() * all_of_them.clamp(min=torch.finfo(all_of_them.dtype).min)).sum(2))
        return torch.stack([losses.to(found[0].dtype), *(x.where(counts, 0) for x in found)], 2)


class Scored(NamedTuple):
    """A cross entropy that was computed on shards. Both go by the place of the logits."""

    targets: Tensor | None  # Both are None where only the sum was asked for.
    losses: Tensor | None  # as `LogProbs.beside` gives them; None unless they are plain negative log-probabilities


class Scores(Protocol):
    scored: list[Scored]
    wants_log_probs: LogProbs | None


@dataclass
class Head:
    """Where logits come from: `compute` gives them, and `losses` this rank's losses without keeping them.

    It first gets the way to pick its tokens. Given the places that count, `losses` returns the sum.
    """

    rows: int
    layout: Layout
    scores: Scores
    compute: Callable[[], Tensor]
    losses: Callable[[Apply, TokenLoss, Tensor, Tensor | None], Tensor]
    packing: Packing | None = None  # which has left tokens out, and cut the others its own way
    was_computed: bool = False


class Logits(Tensor):
    comes_first = True  # before SplitTensor, in an operation on both
    head: Head
    like: Tensor  # with no values
    # For each element, the token that it belongs to in the flattened batch. The dim of the classes has stride 0.
    places: Tensor
    finish: tuple[Apply, ...]  # what has been done to each token's logits
    is_moved: bool
    _make: Callable[[], Tensor]
    _real: Tensor | None = None

    @classmethod
    def of(cls, head: Head, spec: Spec) -> "Logits":
        rows, length, _ = spec.shape
        places = torch.arange(rows * length, device=spec.device).view(rows, length, 1).expand(spec.shape)
        return cls._new(head, spec, places, (), False, head.compute)

    @classmethod
    def _new(cls, head: Head, spec: Spec, places: Tensor, finish: tuple, is_moved: bool, make: Callable) -> "Logits":
        x = places.new_empty(0).as_subclass(cls)
        like = ShapeOnly(spec.resized(places.shape), torch.is_grad_enabled())
        vars(x).update(head=head, like=like, places=places, finish=finish, is_moved=is_moved, _make=make)
        return x

    def computed(self) -> Tensor:
        if self._real is None:
            with torch.set_grad_enabled(self.like.requires_grad):
                self.head.was_computed, self._real = True, self._make()
        return self._real

    def whole(self) -> Tensor:
        return made_whole(self.computed())

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"logits {list(self.like.shape)} that are not yet computed"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        found = [x for x in tensors_in((args, kwargs)) if isinstance(x, cls)]
        if args and args[0] is found[0] and func in _FACTS:
            return func(found[0].like, *args[1:], **kwargs)
        if in_function_forward():
            raise NeedsWholeTensors("it passes logits to an autograd.Function")
        if (
            len(found) == 1
            and not found[0].head.was_computed
            and (result := found[0].deferred(func, args, kwargs)) is not None
        ):
            return result
        args, kwargs = mapped(lambda x: x.computed() if isinstance(x, cls) else x, (args, kwargs))
        return func(*args, **kwargs)

    def deferred(self, func: Any, args: tuple, kwargs: dict) -> Tensor | None:
        """The result, if it can be had without the logits."""

        def apply(x: Tensor) -> Tensor:
            given, named = mapped(lambda each: x if each is self else each, (args, kwargs))
            return func(*given, **named)

        def derived(spec: Spec, places: Tensor, *step: Apply) -> Tensor:
            is_moved = self.is_moved or places is not self.places
            return self._new(self.head, spec, places, (*self.finish, *step), is_moved, lambda: apply(self.computed()))

        others = [x for x in tensors_in((args, kwargs)) if x is not self]
        if func is F.cross_entropy:
            return self._cross_entropy(**_CROSS_ENTROPY.bind(*args, **kwargs).arguments)
        if (
            any(type(x) is SplitTensor or x.requires_grad for x in others)
            or torch.is_grad_enabled() != self.like.requires_grad
        ):
            return None
        spec = Spec.of(self.like)
        if func is Tensor.contiguous:
            return derived(spec, self.places)
        if func in _CASTS:
            return derived(result_like(apply, self.like), self.places, apply)
        if (places := self._moved(func, apply, args)) is not None:
            return derived(
                spec, self.places if places.shape == self.places.shape and func is Tensor.__getitem__ else places
            )
        if self.is_moved:
            return None
        is_per_token = all(x.ndim < 2 for x in others) and all(
            self._is_per_token(func, args, kwargs, n) for n in (2, 3)
        )
        return derived(result_like(apply, self.like), self.places, apply) if is_per_token else None

    def _is_per_token(self, func: Any, args: tuple, kwargs: dict, length: int) -> bool:
        """Return whether the call keeps the shape and could run on any few tokens, as it could on `length` of them."""
        spec = Spec.of(self.like).resized((2, length, self.like.shape[2]))
        placed = Placement(1, sequence=PACKED, spread=Spread.even(length, 1))
        probe = unlinked(self.like, Described(spec, placed), None, None)
        given, named = mapped(lambda x: probe if x is self else x, (args, kwargs), Logits)
        try:
            with no_torch_function():
                program = program_for(func, frozen(given, named, []), 0, None)
        except TypeError:
            return False
        if isinstance(program, str) or program.changed or type(program.result) is not Operand:
            return False
        after, where = program.tensors[program.result.number]
        return (after.shape, where) == (spec.shape, placed) and all(x.kind is None for x in program.instructions)

    def _moved(self, func: Any, apply: Apply, args: tuple) -> Tensor | None:
        """The places after an operation that only rearranges tokens, or leaves some out."""
        width, is_last = self._width(), self.places.stride(-1) == 0
        if func in RESHAPES and is_last:
            try:
                shape = result_like(apply, self.like).shape
            except RuntimeError:
                return None
            return self.places[..., :1].reshape(*shape[:-1], 1).expand(shape) if shape[-1:] == (width,) else None
        index = args[1] if func is Tensor.__getitem__ and args[0] is self else None
        if isinstance(index, Tensor) and index.dtype == torch.bool and is_last and index.ndim < self.places.ndim:
            return (picked := self.places[..., :1][index]).expand(*picked.shape[:-1], width)
        parts = index if isinstance(index, tuple) else (index,)
        if func in _MOVES or (index is not None and all(isinstance(x, slice | int) or x is ... for x in parts)):
            places = apply(self.places)
            return places if (0, width) in zip(places.stride(), places.shape, strict=True) else None
        return None

    def _width(self) -> int:
        return next((size for size, step in zip(self.places.shape, self.places.stride(), strict=True) if step == 0), 0)

    def _cross_entropy(
        self,
        input: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        ignore_index: int = IGNORED,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        **legacy: Any,
    ) -> Tensor | None:
        is_usual = input is self and not target.is_floating_point() and all(x is None for x in legacy.values())
        if (
            not is_usual
            or self.places.ndim < 2
            or self.places.stride(1) != 0
            or (weight is not None and weight.requires_grad)
        ):
            return None
        layout, target, at, width = self.head.layout, made_whole(target), self.places.select(1, 0), self._width()
        if target.shape != at.shape:
            raise SeqparError(
                f"labels has shape {list(target.shape)} where the loss reads it. Pass the whole batch's {at.numel()} "
                "int64 labels."
            )
        check_labels(target, width, ignore_index)
        counts = target != ignore_index
        rows = self.head.rows
        targets = target.new_full((rows * layout.seq_len,), ignore_index).index_put_((at,), target).view(rows, -1)

        scores, packing = self.head.scores, self.head.packing
        is_per_token = reduction == "none" or scores.wants_log_probs is not None

        def loss(logits: Tensor, targets: Tensor) -> Tensor:
            """In a last dim, `targets` may have the number of rows that each stands for."""
            for step in self.finish:
                logits = step(logits)
            targets, repeats = (targets, None) if targets.ndim == 2 else targets.unbind(2)
            options = {"ignore_index": ignore_index, "reduction": "none", "label_smoothing": label_smoothing}
            losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), weight, **options).view_as(targets)  # type: ignore[arg-type]
            if is_per_token:
                return (scores.wants_log_probs or LogProbs()).beside(losses, logits, targets, ignore_index)
            return losses if repeats is None else losses.to(wide(losses.dtype)) * repeats

        if packing is not None and not packing.has_all(targets != ignore_index):
            packing.read()
        mine: Targets = (
            Distinct(targets, ignore_index, packing)
            if packing and packing.shares
            else InPlace(targets, packing or layout)
        )
        if is_per_token:
            losses = mine.gather(self.head.losses(mine.pick, loss, mine.own, None))
            scores.scored.append(Scored(targets, losses if weight is None and not label_smoothing else None))
            picked = losses[..., 0].flatten().index_select(0, at.flatten()).view(at.shape)
            if reduction == "none":
                return picked
            total = picked.sum(dtype=wide(picked.dtype))
        else:
            scores.scored.append(Scored(None, None))
            del targets  # the peak of a lean pass is here
            own = mine.own if mine.weights is None else torch.stack([mine.own, mine.weights], 2)
            total = self.head.losses(mine.pick, loss, own, mine.own != ignore_index)
            total = total if layout.mesh.sp_size == 1 else all_reduce(total, layout.mesh.sp_group)
        count = counts.sum() if weight is None else (weight[target * counts] * counts).sum()
        # With no target the sum is 0, and so are the loss and its gradients.
        total = total if reduction == "sum" else total / count.masked_fill(count == 0, 1)
        return total if torch.is_autocast_enabled(total.device.type) else total.to(self.like.dtype)


def computed(x: Any) -> Any:
    return computed(x.computed()) if isinstance(x, Logits) else x


def log_probs(scored: list[Scored], kwargs: dict[str, Any]) -> list[Tensor]:
    """Return each label's log-probability, and its entropy if asked. A causal model scores it one place earlier."""
    if len(scored) != 1 or scored[0].losses is None or scored[0].targets is None:
        raise SeqparError(
            "return_log_probs needs labels, and a model whose loss is one plain cross entropy over all tokens."
        )
    targets, losses = scored[0].targets, scored[0].losses
    is_shifted = kwargs.get("shift_labels") is not None or not torch.equal(targets, kwargs["labels"].to(targets.device))
    found = (F.pad(losses[:, :-1], (0, 0, 1, 0)) if is_shifted else losses).float().unbind(2)
    return [-found[min(len(found) - 1, 1)], *found[2:]]
