"""One forward pass of a parallelized model: its trunk, its layers, and the parts beside them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from seqpar._compat.torch import (
    CALL_OVERRIDE,
    CHILDREN_TABLE,
    children_table,
    group_of_one,
    own_call,
    saved_tensor_hooks,
)
from seqpar._compat.tracing import module_behind
from seqpar._compat.transformers import recordable_outputs
from seqpar._runtime.changes import Changes
from seqpar.errors import SeqparError
from seqpar.layout import Layout, in_order_of
from seqpar.memory.auto import Choice, same_in_all
from seqpar.memory.losses import TokenLoss, can_hold_the_loss, head_losses
from seqpar.memory.settings import Auto, Settings
from seqpar.memory.tiles import autocast_as_now
from seqpar.mesh import Mesh
from seqpar.models.apply import run_on_shards
from seqpar.models.arguments import leaves, mapped, tensors_in, with_tensors
from seqpar.models.blocks import with_styles
from seqpar.models.placement import Placement
from seqpar.models.plan import is_in
from seqpar.models.shapes import ShapeOnly, Spec
from seqpar.models.tensor.recipes import in_checkpoint
from seqpar.models.tensor.split import SplitTensor, made_whole, split_in
from seqpar.models.transformers import batch, budget, masks
from seqpar.models.transformers.dispatch import needed
from seqpar.models.transformers.generation.cache import CannotSplit
from seqpar.models.transformers.interface import SPARE_MASK, attend_gathered, current
from seqpar.models.transformers.logits import Head, Logits, computed
from seqpar.models.transformers.marks import Marks, documents_of, main_input
from seqpar.models.transformers.masks import LayerMask
from seqpar.models.transformers.mixers import Mixers
from seqpar.models.transformers.packed_calls import Call, follows_a_layout
from seqpar.models.transformers.packed_pass import PackedPass, token_dim
from seqpar.models.transformers.packing import is_packed
from seqpar.models.transformers.saving import Saver, records_inside
from seqpar.models.transformers.sharing import Sharing
from seqpar.models.transformers.targets import Chosen
from seqpar.models.transformers.towers.passes import TowersPass
from seqpar.models.verify.footprint import scaled
from seqpar.models.verify.trace import Tracer
from seqpar.models.verify.verdicts import Verdict
from seqpar.models.weights import in_step_with_other_groups
from seqpar.models.withheld import CACHES

_EMPTY_MODULE = vars(nn.Module())


@dataclass(eq=False, kw_only=True)
class Pass(PackedPass, TowersPass):
    implementation: str  # of the attention that the model would use alone
    starts: Tensor | None = None  # of the documents in cu_seq_lens
    likely_starts: Tensor | None = None  # a ring is balanced for these
    packed_starts: Tensor | None = None  # those that the caller marked, which may not reach the trunk
    saver: Saver | None = None  # with "auto", from the first layer on
    _is_recorded: bool = False
    reads_padding: bool = True  # the caller may read the outputs at padded places
    _layouts: dict[tuple[int, int], Layout] = field(default_factory=dict)
    _described: dict[Layout, tuple[Layout, Layout]] = field(default_factory=dict)
    _real: Tensor | None = None  # the tokens that are no padding
    _spare: LayerMask | None = None
    _hooks: object = None  # for saved tensors, at the start

    @contextmanager
    def running(self) -> Iterator[None]:
        """Calls of the layers and the other parts come here. This is outside every hook and kind of checkpoint."""
        token, self._hooks = current.set(self), saved_tensor_hooks()
        try:
            with Changes() as changes:
                stack = children_table(self.anatomy.stack)
                for place, (key, (name, layer)) in enumerate(
                    zip(list(stack), self.anatomy.layers.items(), strict=True)
                ):
                    changes.set(stack, key, _StandIn(layer, partial(self._call_layer, place, name)))
                for name, part in self.anatomy.parts.items():
                    changes.around_call(part, self._call_part, name, part, vars(part).get(CALL_OVERRIDE))
                self._keep_abreast(changes, {name: own_call(part) for name, part in self.anatomy.parts.items()})
                yield
        finally:
            current.reset(token)
            self._cuts.clear()

    @property
    def is_a_decoder(self) -> bool:
        return any(mask.options.causal for mask in self._masks) or bool(self._described)

    def layout_for(self, rows: int, length: int) -> Layout:
        if (rows, length) not in self._layouts:
            starts, mesh = self.likely_starts, self.mesh
            fits = mesh.ring_size > 1 and starts is not None and starts.shape in ((1, length), (rows, length))
            if length < mesh.sp_size:  # models cannot run on no tokens, and there is nothing to gain
                mesh = self._alone()
            documents = documents_of(starts, rows) if fits else None
            build = partial(Layout, length, documents, mesh=mesh)
            self._layouts[rows, length] = self.kept.get((length, repr(documents), id(mesh)), build)
        self.layout, self.size = self._layouts[rows, length], (rows, length)
        return self.layout

    def _alone(self) -> Mesh:
        return replace(Mesh.from_group(group_of_one()), device=self.mesh.device)

    def _with_documents(self, layout: Layout) -> tuple[Layout, Layout]:
        """For convolutions and recurrences: as it is cut, and whole."""
        if layout not in self._described:
            size = self.size or (1, layout.seq_len)
            starts, real = (x if x is not None and x.shape == size else None for x in (self.starts, self._real))
            lengths = documents_of(starts, size[0])
            whole = Layout(layout.seq_len, lengths, real, mesh=self._alone())
            self._described[layout] = in_order_of(layout, lengths, real), whole
        return self._described[layout]

    def mask(self, arguments: dict[str, Any]) -> LayerMask | None:
        if arguments.get("config", self.anatomy.config) is not self.anatomy.config:
            return None
        self._made_mask, size = True, (arguments["batch_size"], arguments["q_length"])
        starts = self.starts if self.starts is not None and self.starts.shape == size else None
        layout = self.layout_for(*size)
        how = self.how, starts, attend_gathered, self.reads_padding, self.kept
        self._masks.append(masks.describe(arguments, self.implementation, layout, *how))
        return self._masks[-1]

    def call_trunk(self, forward: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
        if hasattr(self.anatomy.config, "use_cache"):
            kwargs["use_cache"] = False
        # The caller passed no cache, so this is an empty one that the model around the trunk has made.
        kwargs |= {name: None for name in CACHES if name in kwargs}
        if self.anatomy.model is not self.anatomy.trunk and isinstance(kwargs.get("logits_to_keep"), int):
            kwargs["logits_to_keep"] = 0  # a trunk may drop tokens halfway to save work, but its head drops them too
        marks = Marks(kwargs)
        if (main := main_input(kwargs)) is not None:
            self.starts, self.size = marks.listed, (main.shape[0], main.shape[1])
            # Their stock code ignores how documents are marked, and lets them see each other.
            if self.starts is None and self.anatomy.mixing:
                starts = self.packed_starts if marks.starts is None else marks.starts
                self.starts = None if starts is None or starts.shape[1] != self.size[1] else starts.expand(self.size)
        self._real = marks.real if self.anatomy.mixing else None
        self.saver, self._is_recorded = None, records_inside(self.anatomy, kwargs, beyond_tiles=True)
        if not (self.is_dry or isinstance(self.memory, Auto)):
            self.saver = Saver(same_in_all(self.memory, len(self.anatomy.layers)), self.memory, self._is_recorded)
        if self.users and kwargs.get("input_ids") is None:
            self._keep_rows_apart("code of yours makes the embeddings")
        if self.recorder is not None:
            self.recorder.start()
        self.in_trunk, self._made_mask, self._spare = True, False, None
        output = forward(**kwargs)
        self.in_trunk = False
        packing = None if self.packing is None or self.packing.was_read or self.head_takes_a_tree else self.packing
        if packing is not None and (packing.shares or packing.meant.is_all):
            output = self._unpacked(output)
        if self.chosen is not None:
            output["last_hidden_state"] = self._at_chosen(output["last_hidden_state"], Chosen(self.chosen, self.mesh))
        for name in recordable_outputs(self.anatomy.trunk) & set(output if isinstance(output, dict) else ()):
            output[name] = with_tensors(output[name], [self._recorded(name, x) for x in tensors_in(output[name])])
        return output if self.keeps_shards[1] else made_whole(output)

    def _recorded(self, name: str, x: Tensor) -> Tensor:
        """transformers collects these inside the layers, which may hold shards."""
        if type(x) is SplitTensor or self.layout is None or self.size is None or self.is_dry:
            return x
        rows, layout = self.size[0], self.layout
        if x.ndim == 2 and len(x) in (rows * layout.local_len, rows * layout.seq_len):
            shard = Placement(0, rows)
        elif (dim := token_dim(x, rows, layout.local_len, layout.seq_len)) is not None:
            shard = Placement(dim)
        else:
            raise SeqparError(
                f"The model's {name} have the shape {list(x.shape)}, which cannot be gathered. Do not ask for them."
            )
        return x if x.shape[shard.dim] == shard.outer * layout.seq_len else self.split(x, shard.under(layout))

    def _call_layer(self, place: int, name: str, layer: nn.Module, args: tuple, kwargs: dict) -> Any:
        args, kwargs = self._at_a_layer(args, kwargs) if self.before_layers else (args, kwargs)
        hidden = args[0] if args else kwargs["hidden_states"]
        dim = (self.size and token_dim(hidden, *self.size)) or hidden.ndim - 2
        layout, stock = self.layout_for(*hidden.shape[dim - 1 : dim + 1]), (args, kwargs)
        # The model around the trunk may have made the masks.
        self._made_mask = self._made_mask or bool(leaves(stock, LayerMask))
        if not self._made_mask:  # the model made its own mask, or none
            self._spare = self._spare or self.mask({"batch_size": hidden.shape[dim - 1], "q_length": layout.seq_len})
            self._made_mask, kwargs = False, kwargs | {SPARE_MASK: self._spare}
        sharing, mixes = Sharing(layer, (args, kwargs)), name in self.anatomy.mixing
        layouts = self._with_documents(layout) if mixes else None

        def call_in(tracer: Tracer | None) -> Callable[..., Any]:
            if layouts is None:
                return sharing.call
            own = layouts[0] if tracer or call.layout is layout else self.packing.like(layouts[0])
            return partial(Mixers(layer, own, layouts[1], self.how, tracer).run, sharing.call)

        earlier, known = self.planner.latest.get(name), (Placement(dim),) * (tensors_in(stock)[0] is hidden)
        verdict = self._verdict(name, layer, (args, kwargs), layout, known, call_in)
        if self.is_dry:
            is_known = verdict.whole.result is not None
            return sharing.finish(_result_without_values(verdict)) if is_known else hidden
        if mixes and self.starts is not None and self.starts[:, 1:].any():
            batch.refuse_gathered_mixers(name, layer, verdict)
        call = Call((args, kwargs), verdict, layout)
        if self.wish is not None:
            mixers = self._with_documents(layout)[0] if self.anatomy.mixing else None
            call = self._first_packed(self.wish, name, layer, call, call_in, mixers) or call
        elif self.packing is not None:
            packed = self._packed(name, layer, call, call_in) if self._has_its_masks(verdict) else None
            call = packed or call._replace(given=self._unpacked(call.given))
        if self.recorder is not None:
            if not self._has_its_masks(verdict) or not follows_a_layout(verdict):
                raise CannotSplit(f"{name} has an indexer, or a mask of its own")
            self.recorder.packing = None if call.layout is layout else self.packing
        if self.saver is None:
            self.saver = Saver(self._choice(hidden, call.layout, call.verdict, earlier), self.memory, self._is_recorded)
        if (compiled := vars(module_behind(layer)).get("_seqpar_compiled")) is not None:
            compiled.prepare(call.verdict, mixes)
        given = self.saver.with_its_masks(place, call.given)
        if verdict.runs_on_shards:
            with (
                self.saver.around(place, layer, call.verdict, mixes),
                nullcontext() if call.layout is layout else self._unpacking_records(),
            ):
                return sharing.finish(self._run(layer, call_in(None), given, call.verdict, call.layout))
        if isinstance(verdict.whole.error, TypeError | AttributeError):  # it may compute with the mask itself
            given = mapped(lambda x: x.stock(), stock, LayerMask)
        if verdict.is_open and "" not in verdict.gathered:

            def styled(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
                with Changes() as changes:
                    changes.set(self, "in_trunk", True)  # in a recomputation too
                    return with_styles(self, name, layer, self.planner.styles[name], forward, *args, **kwargs)

            def boundary(save: Callable[..., Any], forward: Any, /, *args: Any, **kwargs: Any) -> Any:
                return in_checkpoint(self, save, partial(styled, forward), *args, **kwargs)

            with self.saver.around(place, layer, verdict, mixes, boundary), self._counted(""):
                return sharing.finish(self._follow(name, layer, call_in(None), call._replace(given=given)))
        with self.saver.around(place, layer, verdict, mixes):
            return sharing.finish(self.on_whole(call_in(None), given[0], given[1], None))

    def _choice(self, hidden: Tensor, layout: Layout, verdict: Verdict, earlier: Verdict | None) -> Choice:
        """Choose at the first layer, whose `verdict` is of this call. The others' are as old as its `earlier` one."""
        if not isinstance(self.memory, Auto):  # the layer was called from outside the trunk
            return same_in_all(Settings(), len(self.anatomy.layers))
        facts = []
        for name, layer in self.anatomy.layers.items():
            known = self.planner.latest.get(name, verdict)
            each = budget.facts_of(layer, known, self._is_recorded, self.mesh)
            if known is not verdict and earlier is not None and earlier is not verdict:
                each = each._replace(keeps=scaled(each.keeps, earlier.whole.keeps, verdict.whole.keeps))
            facts.append(each)
        found = budget.budget_of(self.anatomy, facts, hidden, self.has_labels, torch.is_grad_enabled())
        found = replace(found, rows=1) if self.packing is not None and layout is self.packing.layout else found
        if self.mesh.device.type == "cpu":  # a device counts what is in use itself
            found = replace(found, held=self.kept_by_towers)
        auto = in_step_with_other_groups(self.memory, self.anatomy.layers.values(), self.mesh)
        return budget.choice_for(auto, found, self.anatomy.model, layout.seq_len, self.mesh)

    def _call_part(
        self, name: str, part: nn.Module, own: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        args, kwargs = mapped(computed, (args, kwargs), Logits)
        if self.users and any(is_in(each, name) for each in self.users):
            self._keep_rows_apart(f"{name} has code of yours")
            if self.packing is not None and self.packing.shares and not self.packing.was_read:
                args, kwargs = self._unpacked((args, kwargs))
        tensors, layout = tensors_in((args, kwargs)), None
        for x in split_in(tensors):
            layout = layout or next((y for y in self._layouts.values() if y.seq_len == x.placement.spread.length), None)
        if layout is None and self.size and any(x.shape[:2] in (self.size, (1, self.size[1])) for x in tensors):
            layout = self.layout_for(*self.size)
        # A checkpoint around the part would run it again after the pass, without this.
        is_in_a_checkpoint = saved_tensor_hooks() != self._hooks
        if self._is_for_a_tower(name, layout is not None) and not is_in_a_checkpoint:
            return self._call_tower(name, call, args, kwargs)
        if layout is None or not self.keeps_shards[not self.in_trunk] or is_in_a_checkpoint:
            return self._call_unsplit(name, call, args, kwargs)

        def as_it_is() -> Changes:
            changes = Changes()
            changes.set(part, CALL_OVERRIDE, own) if own else changes.remove(part, CALL_OVERRIDE)
            return changes

        with as_it_is():
            verdict = self._verdict(name, part, (args, kwargs), layout)
        if self.is_dry and verdict.whole.result is not None:
            return _result_without_values(verdict)
        placed = Call((args, kwargs), verdict, layout)
        if verdict.is_open and "" not in verdict.gathered:
            return self._follow(
                name, part, partial(with_styles, self, name, part, self.planner.styles[name], call), placed
            )
        if not self._fits(verdict, tensors):
            # With no weights it may read only sizes, as a table of positions does, and gathers what it needs.
            is_light = next(part.parameters(), None) is None and not verdict.gathered and not self.is_guarded
            return call(*args, **kwargs) if is_light else self.on_whole(call, args, kwargs, None)
        if any(map(is_packed, tensors)):
            with as_it_is():
                packed = self._packed(name, part, placed)
            if packed is None and verdict.found.changed_inputs:
                return self.on_whole(call, args, kwargs, None)
            placed = packed or placed._replace(given=self._unpacked(placed.given))
        if self._is_the_head(part, verdict, args, kwargs):
            return self._logits(part, call, placed, args[0].shape[:2])
        with self.saver.around_part(part, placed.verdict) if self.saver and self.in_trunk else Changes():
            return self._run(part, call, *placed)

    def _is_the_head(self, part: nn.Module, verdict: Verdict, args: tuple, kwargs: dict) -> bool:
        output_layer = self.has_labels and not self.in_trunk and self.anatomy.model.get_output_embeddings()
        is_simple = len(args) == 1 and not kwargs and verdict.inputs == verdict.found.outputs == (Placement(1),)
        if not (is_simple and any(module is output_layer for module in part.modules())):
            return False
        has_three_dims = isinstance(verdict.whole.result, Tensor) and args[0].ndim == verdict.whole.result.ndim == 3
        return has_three_dims and verdict.is_tileable and can_hold_the_loss(part)

    def _logits(self, part: nn.Module, call: Callable[..., Any], placed: Call, size: torch.Size) -> Tensor:
        ((hidden,), _), verdict, layout = placed
        local, autocast = self._cut(hidden, Placement(1), layout), autocast_as_now(hidden.device)
        packing = self.packing if self.packing is not None and layout is self.packing.layout else None

        def compute() -> Tensor:
            with autocast():
                logits = run_on_shards(part, call, ((local,), {}), verdict, [layout])
                return needed(self._as_split(logits, verdict, layout))

        def losses(
            pick: Callable[[Tensor], Tensor], loss: TokenLoss, targets: Tensor, counted: Tensor | None
        ) -> Tensor:
            picked = pick(local)
            tiles = self.memory.tile_loss or picked.shape[:2].numel()
            tiled = partial(head_losses, part, call, targets, loss, tiles, counted=counted)
            with autocast():
                return run_on_shards(part, tiled, ((picked,), {}), verdict, [layout])

        spec = Spec.of(verdict.whole.result).resized((*size, verdict.whole.result.shape[2]))
        if torch.is_autocast_enabled(spec.device.type) and spec.dtype != torch.float64:
            spec = spec._replace(dtype=torch.get_autocast_dtype(spec.device.type))
        return Logits.of(Head(size[0], packing.batch if packing else layout, self, compute, losses, packing), spec)


class _StandIn(nn.Module):
    def __init__(self, layer: nn.Module, run: Callable[[nn.Module, tuple, dict], Any]) -> None:
        vars(self).update(_EMPTY_MODULE, training=layer.training, _run=run)
        vars(self)[CHILDREN_TABLE] = {"_layer": layer}
        vars(self)["_layer"] = layer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._layer, args, kwargs)

    __call__ = forward

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


def _result_without_values(verdict: Verdict) -> Any:
    result = verdict.whole.result
    return with_tensors(result, [ShapeOnly(Spec.of(x), x.is_floating_point()) for x in tensors_in(result)])
