"""One forward pass of a parallelized model: each layer, part and stray operation is planned, and then run."""

import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqpar._compat.torch import CALL_OVERRIDE, children_table, group_of_one, saved_tensor_hooks, version_of
from seqpar._compat.tracing import in_function_forward
from seqpar._compat.transformers import recordable_outputs
from seqpar._runtime.agreement import Summary, agree
from seqpar._runtime.changes import Changes
from seqpar.errors import SeqparError, SeqparWarning
from seqpar.layout import Layout, in_order_of
from seqpar.memory.settings import Settings
from seqpar.memory.tiles import autocast_as_now, can_hold_the_loss, head_losses, tile_length
from seqpar.mesh import Mesh
from seqpar.models import rules
from seqpar.models.apply import run_on_shards
from seqpar.models.arguments import (
    Shard,
    Shards,
    dims_of_size,
    guesses,
    leaves,
    likely_shards,
    mapped,
    tensors_in,
    with_tensors,
)
from seqpar.models.follow import Fault, ratio
from seqpar.models.planner import Planner
from seqpar.models.shapes import ShapeOnly, Spec, result_like
from seqpar.models.trace import Subject, Tracer, Untraceable, users_line
from seqpar.models.transformers import batch, masks
from seqpar.models.transformers.anatomy import Anatomy
from seqpar.models.transformers.interface import SPARE_MASK, attend_gathered, attend_on_shards, current
from seqpar.models.transformers.logits import RESHAPES, Head, Logits, Scored, computed
from seqpar.models.transformers.masks import Attend, LayerMask
from seqpar.models.transformers.mixers import Mixers, has_mixers
from seqpar.models.transformers.own_attention import OwnAttention
from seqpar.models.transformers.saving import Saver, saver_for
from seqpar.models.transformers.sharded import NeedsWholeTensors, Sharded, made_whole
from seqpar.models.transformers.sharing import Sharing
from seqpar.models.verify import BY_THE_PLAN, Verdict
from seqpar.parallel.options import Options

# These differ from batch to batch, and mean the same to a shard as to the whole.
_OF_THE_BATCH = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "num_items_in_batch"

_LEAKS = (
    "A gathered part of this model runs its own code on whole rows, so packed documents may see each other there, as "
    "they do on one device. seqpar.explain(model) names the part. Give each document a row to be sure."
)


@dataclass(eq=False)
class Pass:
    anatomy: Anatomy
    planner: Planner
    mesh: Mesh
    how: Options
    memory: Settings
    implementation: str  # of the attention that the model would use alone
    size: tuple[int, int] | None = None  # rows and tokens, where the inputs tell
    starts: Tensor | None = None  # of the documents in cu_seq_lens
    likely_starts: Tensor | None = None  # a ring is balanced for these
    packed_starts: Tensor | None = None  # those that the caller marked, which may not reach the trunk
    has_labels: bool = False
    compares_plans: bool = False  # with the other ranks, as long as one of them may have planned otherwise
    keeps_shards: tuple[bool, ...] = (True, True)  # between modules in the trunk, and outside it
    is_dry: bool = False  # it plans, on tensors with no values, and runs no layer
    in_trunk: bool = False
    plans_differ: bool = False
    saver: Saver | None = None
    scored: list[Scored] = field(default_factory=list)
    gathers: list[str] = field(default_factory=list)  # the lines of the model's own code that needed whole tensors
    layout: Layout | None = None  # the latest
    _layouts: dict[tuple[int, int], Layout] = field(default_factory=dict)
    _cuts: dict[tuple, tuple[Tensor, Tensor]] = field(default_factory=dict)
    _described: dict[Layout, tuple[Layout, Layout]] = field(default_factory=dict)
    _real: Tensor | None = None  # the tokens that are no padding
    _aliased: list[Sharded] = field(default_factory=list)
    _made_mask: bool = False
    _spare: LayerMask | None = None
    _hooks: object = None  # for saved tensors, at the start

    @contextmanager
    def running(self) -> Iterator[None]:
        """Calls of the layers and the other parts come here. This is outside every hook and kind of checkpoint."""
        token, self._hooks = current.set(self), saved_tensor_hooks()
        try:
            with Changes() as changes:
                stack = children_table(self.anatomy.stack)
                for key, (name, layer) in zip(list(stack), self.anatomy.layers().items(), strict=True):
                    changes.set(stack, key, _StandIn(layer, partial(self._call_layer, name)))
                for name, part in self.anatomy.parts().items():
                    changes.around_call(part, self._call_part, name, part, vars(part).get(CALL_OVERRIDE))
                yield
            if not all(x.is_as_gathered() for x in self._aliased):
                raise NeedsWholeTensors("it changes tokens in place, through a view")
        finally:
            current.reset(token)
            self._cuts.clear()
            self._aliased.clear()

    def layout_for(self, rows: int, length: int) -> Layout:
        if (rows, length) not in self._layouts:
            starts, mesh = self.likely_starts, self.mesh
            fits = mesh.ring_size > 1 and starts is not None and starts.shape in ((1, length), (rows, length))
            if length < mesh.sp_size:  # models cannot run on no tokens, and there is nothing to gain
                mesh = self._alone()
            self._layouts[rows, length] = Layout(length, masks.documents_of(starts, rows) if fits else None, mesh=mesh)
        self.layout, self.size = self._layouts[rows, length], (rows, length)
        return self.layout

    def _alone(self) -> Mesh:
        return replace(Mesh.from_group(group_of_one()), device=self.mesh.device)

    def _with_documents(self, layout: Layout) -> tuple[Layout, Layout]:
        """For convolutions and recurrences: as it is cut, and whole."""
        if layout not in self._described:
            size = self.size or (1, layout.seq_len)
            starts, real = (x if x is not None and x.shape == size else None for x in (self.starts, self._real))
            documents = masks.documents_of(starts, size[0])
            whole = Layout(layout.seq_len, documents, real, mesh=self._alone())
            self._described[layout] = in_order_of(layout, documents, real), whole
        return self._described[layout]

    def mask(self, arguments: dict[str, Any]) -> LayerMask | None:
        if arguments.get("config", self.anatomy.config) is not self.anatomy.config:
            return None
        self._made_mask, size = True, (arguments["batch_size"], arguments["q_length"])
        starts = self.starts if self.starts is not None and self.starts.shape == size else None
        return masks.describe(arguments, self.implementation, self.layout_for(*size), self.how, starts, attend_gathered)

    def note_gather(self, x: Sharded) -> None:
        self.gathers.append(users_line())
        self._aliased += [x] * x.is_aliased

    def call_trunk(self, forward: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
        if hasattr(self.anatomy.config, "use_cache"):
            kwargs["use_cache"] = False
        if self.anatomy.model is not self.anatomy.trunk and isinstance(kwargs.get("logits_to_keep"), int):
            kwargs["logits_to_keep"] = 0  # a trunk may drop tokens halfway to save work, but its head drops them too
        if (main := batch.main_input(kwargs)) is not None:
            self.starts, self.size = batch.document_starts(kwargs), (main.shape[0], main.shape[1])
            # Their stock code ignores position_ids, and lets packed documents see each other.
            if self.starts is None and has_mixers(self.anatomy.stack):
                starts = batch.likely_starts(kwargs)
                starts = self.packed_starts if starts is None else starts
                self.starts = None if starts is None or starts.shape[1] != self.size[1] else starts.expand(self.size)
        mask = kwargs.get("attention_mask")
        self._real = masks.padding_of(mask) if isinstance(mask, Tensor) and mask.ndim == 2 else None
        self.saver = None if self.is_dry else saver_for(self.anatomy, self.memory, kwargs)
        self.in_trunk, self._made_mask, self._spare = True, False, None
        output = forward(**kwargs)
        self.in_trunk = False
        for name in recordable_outputs(self.anatomy.trunk) & set(output if isinstance(output, dict) else ()):
            output[name] = with_tensors(output[name], [self._recorded(name, x) for x in tensors_in(output[name])])
        return output if self.keeps_shards[1] else made_whole(output)

    def _recorded(self, name: str, x: Tensor) -> Tensor:
        """transformers collects these inside the layers, which may hold shards."""
        if isinstance(x, Sharded) or self.layout is None or self.size is None or self.is_dry:
            return x
        rows, layout = self.size[0], self.layout
        if x.ndim == 2 and len(x) in (rows * layout.local_len, rows * layout.seq_len):
            shard = Shard(0, rows)
        elif (dim := _token_dim(x, rows, layout.local_len, layout.seq_len)) is not None:
            shard = Shard(dim)
        else:
            raise SeqparError(
                f"The model's {name} have the shape {list(x.shape)}, which cannot be gathered. Do not ask for them."
            )
        return x if x.shape[shard.dim] == shard.outer * layout.seq_len else Sharded.of(x, shard, layout, self)

    def _call_layer(self, name: str, layer: nn.Module, args: tuple, kwargs: dict) -> Any:
        hidden = args[0] if args else kwargs["hidden_states"]
        dim = (self.size and _token_dim(hidden, *self.size)) or hidden.ndim - 2
        layout, stock = self.layout_for(*hidden.shape[dim - 1 : dim + 1]), (args, kwargs)
        if not self._made_mask:  # the model made its own mask, or none
            self._spare = self._spare or self.mask({"batch_size": hidden.shape[dim - 1], "q_length": layout.seq_len})
            self._made_mask, kwargs = False, kwargs | {SPARE_MASK: self._spare}
        sharing, mixes = Sharing(layer, (args, kwargs)), has_mixers(layer)
        layouts = self._with_documents(layout) if mixes else None

        def call_in(tracer: Tracer | None) -> Callable[..., Any]:
            return partial(Mixers(layer, *layouts, self.how, tracer).run, sharing.call) if layouts else sharing.call

        verdict = self._verdict(name, layer, (args, kwargs), layout, (hidden, dim), call_in)
        if self.is_dry:
            return sharing.finish(_result_without_values(verdict)) if verdict.whole.result is not None else hidden
        if mixes and self.starts is not None and (verdict.fault or verdict.gathered):
            faults = filter(None, (verdict.fault, *verdict.gathered.values()))
            if not all(fault.reason == BY_THE_PLAN for fault in faults):
                warnings.warn(_LEAKS, SeqparWarning, stacklevel=2)
        saving = partial(self.saver.around, layer, verdict, mixes) if self.saver else Changes
        if verdict.runs_on_shards:
            with saving():
                return sharing.finish(self._run(layer, call_in(None), (args, kwargs), verdict, layout))
        if isinstance(verdict.whole.error, TypeError | AttributeError):  # it may compute with the mask itself
            args, kwargs = mapped(lambda x: x.stock() if isinstance(x, LayerMask) else x, stock)
        with saving():
            return sharing.finish(call_in(None)(*made_whole(args), **made_whole(kwargs)))

    def _call_part(
        self, name: str, part: nn.Module, own: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        args, kwargs = mapped(computed, (args, kwargs))
        tensors = tensors_in((args, kwargs))
        layout = next((x.cut_by for x in tensors if isinstance(x, Sharded)), None)
        if layout is None and self.size and any(x.shape[:2] in (self.size, (1, self.size[1])) for x in tensors):
            layout = self.layout_for(*self.size)
        keeps = self.keeps_shards[not self.in_trunk]
        # A checkpoint around the part would run it again after the pass, without this.
        if layout is None or not keeps or saved_tensor_hooks() != self._hooks:
            return call(*args, **kwargs)
        with Changes() as changes:
            changes.set(part, CALL_OVERRIDE, own) if own else changes.remove(part, CALL_OVERRIDE)
            verdict = self._verdict(name, part, (args, kwargs), layout)
        if self.is_dry and verdict.whole.result is not None:
            return _result_without_values(verdict)
        if not self._fits(verdict, tensors):
            if next(part.parameters(), None) is not None or (verdict.fault and "hook" in verdict.fault.reason):
                args, kwargs = made_whole((args, kwargs))
            # With no weights it may read only sizes, as a table of positions does, and gathers what it needs.
            return call(*args, **kwargs)
        if self._is_the_head(part, verdict, args, kwargs):
            return self._logits(part, call, args[0], verdict, layout)
        with self.saver.around_part(part, verdict) if self.saver and self.in_trunk else Changes():
            return self._run(part, call, (args, kwargs), verdict, layout)

    def call_function(self, func: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
        tensors = tensors_in((args, kwargs))
        x = next(x for x in tensors if isinstance(x, Sharded))
        may_be_logits = (
            self.has_labels
            and not self.in_trunk
            and x.is_local()
            and x.shard == Shard(1)
            and x.ndim == 3
            and not x.was_deferred
        )
        if (
            x.is_local()
            and args
            and args[0] is x
            and func in (*RESHAPES, Tensor.view_as)
            and (reshaped := self._reshaped(x, func, args, kwargs, may_be_logits)) is not None
        ):
            return reshaped
        if func is not F.cross_entropy:
            verdict = self._verdict(None, func, (args, kwargs), x.cut_by)
            if self._fits(verdict, tensors) and (any(verdict.found.outputs) or verdict.found.changed_inputs):
                return self._run(None, func, (args, kwargs), verdict, x.cut_by)
        if (
            may_be_logits
            and (func in (*RESHAPES, F.cross_entropy, Tensor.__getitem__))
            and sum(isinstance(y, Sharded) for y in tensors) == 1
        ):
            logits = Logits.of(
                Head(len(x), x.cut_by, self, partial(_needed, x), lambda loss, targets: loss(x.local, targets)),
                Spec.of(x.without_values()),
            )
            if (
                result := logits.deferred(func, *mapped(lambda y: logits if y is x else y, (args, kwargs)))
            ) is not None:
                return result
        return func(*made_whole(args), **made_whole(kwargs))

    def _reshaped(self, x: Sharded, func: Any, args: tuple, kwargs: dict, may_be_logits: bool) -> Tensor | None:
        """Its arguments are whole sizes, so the verifier cannot run it on a shard."""
        given, named = _without_values((args, kwargs))
        after, layout = result_like(func, *given, **named), x.cut_by
        found = rules.reshaped(x.whole_shape, after.shape, x.shard.dim, x.shard.outer, layout.seq_len, ratio)
        if found is None or after.dtype != x.dtype or (may_be_logits and len(after.shape) == 2):
            return None
        result = Sharded.of(
            x.local.reshape(Shard(*found).shape_at(after.shape, [layout.local_len])), Shard(*found), layout, self
        )
        self._note_alias(result, x)
        return result

    def is_per_token(self, func: Any, args: tuple, kwargs: dict, layout: Layout) -> Spec | None:
        """The result of a function of one tensor [B, S, V] and of constants, if it may run in tiles."""
        main = next(x for x in tensors_in((args, kwargs)) if isinstance(x, ShapeOnly))
        verdict = self._verdict(None, func, (args, kwargs), layout, (main, 1))
        found, is_alone = (
            verdict.found,
            sum(map(bool, verdict.inputs)) == sum(x is main for x in tensors_in((args, kwargs))),
        )
        is_pure = not (found.changed_inputs or found.token_draws or found.sample_draws)
        fits = verdict.runs_on_shards and is_alone and is_pure and found.outputs == (Shard(1),)
        return result_like(func, *args, **kwargs) if fits and isinstance(verdict.whole.result, Tensor) else None

    def _verdict(
        self,
        name: str | None,
        owner: Any,
        given: tuple[tuple, dict],
        layout: Layout,
        main: tuple[Tensor, int] | None = None,
        call_in: Callable[[Tracer], Callable[..., Any]] | None = None,
    ) -> Verdict:
        """`main` is a tensor whose dim of tokens is known. `call_in` gives what a trace calls in place of `owner`."""

        def options(x: Tensor) -> list[Shard | None]:
            if isinstance(x, Sharded) and x.cut_by is layout:
                return [x.shard]
            if main and x is main[0]:
                return [Shard(main[1])]
            found = dims_of_size(x.shape, layout.seq_len)
            is_mask = (x.ndim == 4 and x.shape[-2:] == (layout.seq_len, layout.seq_len)) or (
                x.dtype == torch.int32 and x.ndim == 1
            )
            return [None, *found] if is_mask else [*found, None]

        described, module = (
            _without_values(
                (
                    given[0],
                    given[1] | {key: _like(given[1][key]) for key in _OF_THE_BATCH if given[1].get(key) is not None},
                )
            ),
            owner if isinstance(owner, nn.Module) else None,
        )

        def run(tracer: Tracer, tensors: list[Tensor]) -> Any:
            args, kwargs = _with_attention(partial(_traced_attention, tracer), with_tensors(described, tensors))
            before = leaves((args, kwargs))
            result = (call_in(tracer) if call_in else owner)(*args, **kwargs)
            if list(map(id, before)) != list(map(id, leaves((args, kwargs)))):
                raise Untraceable("it leaves state for other layers among its arguments")
            return result

        lengths = {*layout.shard_lens, *self._tile_lengths(name, given, layout)}
        lengths = {layout.seq_len // 2} if self.is_dry else lengths
        verdict = self.planner.verdict(
            name,
            owner,
            described,
            guesses([options(x) for x in tensors_in(given)]),
            lambda guess: Subject(module, run, tensors_in(described), guess, described),
            (layout.seq_len,),
            [(n,) for n in lengths],
        )
        return self._agreed(name, verdict) if name is not None and self.compares_plans else verdict

    def _tile_lengths(self, name: str | None, given: Any, layout: Layout) -> set[int]:
        wanted = self.memory.tile_layers if self.in_trunk else self.has_labels and self.memory.tile_loss
        if not wanted or self.size is None:
            return set()
        tile = tile_length(wanted, ShapeOnly(Spec.of(tensors_in(_without_values(given))[0]).resized((*self.size, 1))))
        return {part for n in layout.shard_lens if n > tile for part in (tile, n % tile) if part}

    def _agreed(self, name: str, verdict: Verdict) -> Verdict:
        """Ranks may have different hooks, such as one that logs on the first."""
        text = repr((verdict.runs_on_shards, sorted(verdict.gathered), verdict.inputs, verdict.shares_draws))
        summary = Summary({"module": name}, [zlib.crc32(text.encode())])
        if len({count for (count,) in agree(self.mesh.sp_group, "the plan of a module", lambda: summary)}) == 1:
            return verdict
        self.plans_differ = True
        self.planner.latest[name] = Verdict(
            verdict.inputs, Fault("", "unknown", "its code differs between the ranks"), whole=verdict.whole
        )
        return self.planner.latest[name]

    def _fits(self, verdict: Verdict, tensors: list[Tensor]) -> bool:
        """A change in place to a cut of a whole tensor would be lost."""
        changed = [tensors[place] for place in verdict.found.changed_inputs if verdict.inputs[place]]
        return (
            verdict.runs_on_shards
            and any(verdict.inputs)
            and all(isinstance(x, Sharded) and x.is_local() for x in changed)
        )

    def _run(
        self, module: nn.Module | None, call: Callable[..., Any], given: Any, verdict: Verdict, layout: Layout
    ) -> Any:
        tensors = tensors_in(given)
        if module is not None and in_function_forward() and self.keeps_shards[0]:
            raise NeedsWholeTensors("it calls its layers inside an autograd.Function")
        parts = [self._cut(x, shard, layout) for x, shard in zip(tensors, verdict.inputs, strict=True)]
        local = _with_attention(attend_on_shards, with_tensors(given, parts))
        result = run_on_shards(module, call, local, verdict, [layout], partial(_with_attention, attend_gathered))
        made = tensors_in(result)
        shards: Shards = verdict.found.outputs
        if len(shards) != len(made):  # a module that was taken on trust
            shards = likely_shards(made, layout.local_len)

        def wrapped(y: Tensor, shard: Shard | None) -> Tensor:
            source = next((x for x, part in zip(tensors, parts, strict=True) if part is y), None)
            if shard is None or isinstance(source, Sharded):
                return y if source is None else source
            result = Sharded.of(y, shard, layout, self)
            for x, part in zip(tensors, parts, strict=True):
                if module is None and isinstance(x, Sharded) and part.untyped_storage() is y.untyped_storage():
                    self._note_alias(result, x)
            return result if self.keeps_shards[not self.in_trunk] else shard.gather(y, layout)

        return with_tensors(result, list(map(wrapped, made, shards)))

    def _note_alias(self, *twins: Sharded) -> None:
        for x in twins:
            self._aliased += [x] * (x.was_gathered() and not x.is_aliased)
            x.is_aliased = True

    def _cut(self, x: Tensor, shard: Shard | None, layout: Layout) -> Tensor:
        if isinstance(x, Sharded) and (x.shard, x.cut_by) == (shard, layout) and x.is_local():
            return x.local
        x = made_whole(x)
        if shard is None or x.requires_grad or x.is_inference():
            return x if shard is None else shard.cut(x, layout)
        # Tables of positions go to every layer, and are cut and kept once.
        key = id(x), version_of(x), shard, id(layout)
        if key not in self._cuts or version_of(self._cuts[key][1]):
            if len(self._cuts) >= 16:
                del self._cuts[next(iter(self._cuts))]
            self._cuts[key] = x, shard.cut(x, layout)
        return self._cuts[key][1]

    def _is_the_head(self, part: nn.Module, verdict: Verdict, args: tuple, kwargs: dict) -> bool:
        output_layer = self.has_labels and not self.in_trunk and self.anatomy.model.get_output_embeddings()
        is_simple = len(args) == 1 and not kwargs and verdict.inputs == verdict.found.outputs == (Shard(1),)
        if not (
            output_layer
            and is_simple
            and isinstance(verdict.whole.result, Tensor)
            and args[0].ndim == len(verdict.whole.result.shape) == 3
        ):
            return False
        return (
            any(module is output_layer for module in part.modules()) and verdict.is_tileable and can_hold_the_loss(part)
        )

    def _logits(
        self, part: nn.Module, call: Callable[..., Any], hidden: Tensor, verdict: Verdict, layout: Layout
    ) -> Tensor:
        local, autocast = self._cut(hidden, Shard(1), layout), autocast_as_now(hidden.device)

        def compute() -> Tensor:
            with autocast():
                return _needed(
                    self._run(part, call, ((Sharded.of(local, Shard(1), layout, self),), {}), verdict, layout)
                )

        def losses(loss: Callable[[Tensor, Tensor], Tensor], targets: Tensor) -> Tensor:
            with autocast():
                tiles = self.memory.tile_loss or local.shape[:2].numel()
                return run_on_shards(
                    part, partial(head_losses, part, call, targets, loss, tiles), ((local,), {}), verdict, [layout]
                )

        spec = Spec.of(verdict.whole.result).resized((*hidden.shape[:2], verdict.whole.result.shape[2]))
        if torch.is_autocast_enabled(spec.device.type) and spec.dtype != torch.float64:
            spec = spec._replace(dtype=torch.get_autocast_dtype(spec.device.type))
        return Logits.of(Head(len(hidden), layout, self, compute, losses), spec)


class _StandIn(nn.Module):
    def __init__(self, layer: nn.Module, run: Callable[[nn.Module, tuple, dict], Any]) -> None:
        super().__init__()
        self._layer, self._run, self.training = layer, run, layer.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._layer, args, kwargs)

    __call__ = forward

    def __getattr__(self, name: str) -> Any:
        layer = children_table(self)["_layer"]
        return layer if name == "_layer" else getattr(layer, name)


def _token_dim(x: Tensor, rows: int, *lengths: int) -> int | None:
    """The first that follows a dim of the batch's rows."""
    return next((dim for dim in range(1, x.ndim - 1) if x.shape[dim - 1] == rows and x.shape[dim] in lengths), None)


def _like(value: Any) -> Any:
    """Alike for all batches, so that a new one needs no new trace."""
    return ShapeOnly(Spec.of(value).resized([2] * value.ndim)) if isinstance(value, Tensor) else 1


def _needed(logits: Any) -> Tensor:
    logits.was_deferred = True
    return logits


def _without_values(tree: Any) -> Any:
    return mapped(lambda x: x.without_values() if isinstance(x, Sharded) else x, tree)


def _result_without_values(verdict: Verdict) -> Any:
    result = verdict.whole.result
    return with_tensors(result, [ShapeOnly(Spec.of(x), x.is_floating_point()) for x in tensors_in(result)])


def _with_attention(attend: Attend, tree: Any) -> Any:
    return mapped(lambda x: x.with_attention(attend) if isinstance(x, LayerMask) else x, tree)


def _traced_attention(tracer: Tracer, q: Tensor, k: Tensor, v: Tensor, layout: Layout, options: Options) -> Tensor:
    own = options.kernel.other_arguments() if isinstance(options.kernel, OwnAttention) else None
    return tracer.attend(q, k, v, vars(options) | {"kernel": own, "rule": None})
