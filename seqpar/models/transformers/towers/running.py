"""Running a tower or a projector on split tensors. Images are cut where they enter, and evened out at its blocks."""

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from seqpar._compat.transformers import ATTENTION_NAME, CHECKPOINT_FUNCTION
from seqpar._runtime.changes import Changes
from seqpar._runtime.resuming import CallNodes, autograd_state
from seqpar.layout import Layout, dealt_out
from seqpar.memory.settings import Settings
from seqpar.models.arguments import mapped, tensors_in
from seqpar.models.blocks import BlockPass, blocks_in, call_as_styled, call_together
from seqpar.models.placement import Placement
from seqpar.models.plan import is_in, joined
from seqpar.models.saving import BlockSaver, Measured, saver_for
from seqpar.models.tensor.regrouping import regrouped
from seqpar.models.tensor.runner import Runner
from seqpar.models.tensor.split import SplitTensor, placement_of, shard_of
from seqpar.models.tensor.watch import Watch
from seqpar.models.transformers.towers import attention
from seqpar.models.transformers.towers.dealing import documents_in, is_even, spread_of
from seqpar.partition.spread import Spread


class Tower:
    """What stays the same from call to call, until the model changes."""

    def __init__(self, name: str, module: nn.Module) -> None:
        self.name, self.module = name, module
        self.modules = dict(module.named_modules(prefix=name))
        self.blocks = {joined(name, path): block for path, block in blocks_in(module).items()}
        norms = (getattr(p, "ds_shape", p.shape) for block in self.blocks.values() for p in block.parameters())
        self.width = next((shape[0] for shape in norms if len(shape) == 1), 1024)
        self.measured: dict[Hashable, Measured] = {}

    def saver(self, memory: Settings, given: Any, runner: Runner, model: nn.Module, later: float) -> BlockSaver | None:
        """`later` are the bytes that the text needs at the least."""
        learns = any(x.requires_grad for x in (*tensors_in(given), *self.module.parameters()))
        is_checkpointed = any(x.training and vars(x).get("gradient_checkpointing") for x in self.blocks.values())
        blocks = self.blocks if learns else {}
        return saver_for(memory, model, blocks, is_checkpointed, {"given": given}, later, runner.mesh, self.measured)

    def run(
        self,
        runner: Runner,
        call: Callable[..., Any],
        given: tuple[tuple, dict],
        styles: Mapping[str, str],
        users: Collection[str],
        saver: BlockSaver | None,
        text: Any,
    ) -> Any:
        """`styles` are by the path in the tower, and `text` is the config of the text's layers."""
        is_split = runner.mesh.sp_size > 1
        names = list(attention.names_for(self.module, text)) if is_split else []

        def particulars(changes: Changes, runner: Runner) -> None:
            changes.set(runner, "layouts", running.layouts)
            changes.set(runner, "watch", partial(Watch, lengths=running.lengths, cuts=True) if is_split else None)
            changes.set(runner, "how", replace(runner.how, route="auto"))
            for config, name in names:
                changes.set(config, ATTENTION_NAME, name)

        def run() -> Any:
            if self.name in runner.parted:
                return call_as_styled(runner, self.name, self.module, "gather", call, *given[0], **given[1])
            args, kwargs = running.at_the_door(given)
            with running.applied():
                return call(*args, **kwargs)

        checkpointing = [each for each in self.modules.values() if CHECKPOINT_FUNCTION in vars(each)]
        inner = [name for name in users if name != self.name and is_in(name, self.name)]
        styles = {joined(self.name, path): style for path, style in styles.items() if path}
        parts = self.modules, self.blocks, styles, inner, checkpointing, particulars, saver
        running = _TowerPass(runner, *parts, name=self.name, width=self.width)
        nodes, runner.memo["autograd"] = CallNodes(map(shard_of, tensors_in(given))), autograd_state()
        runner.journal.under_checkpoint = False
        result = call_together(runner, self.name, self.module, run, given)
        if runner.journal.under_checkpoint:
            nodes.resume_in_backward(map(shard_of, tensors_in(result)), running.applied)
        return result


@dataclass(eq=False, kw_only=True)
class _TowerPass(BlockPass):
    """Any placement is exact, and a poor one only costs more."""

    name: str
    width: int
    layouts: dict[int, Layout] = field(default_factory=dict)  # by the length of each packed sequence
    lengths: set[int] = field(default_factory=set)  # of the dims by which whole tensors are cut where work starts
    _deals: dict[int, Spread | None] = field(default_factory=dict)

    def at_the_door(self, given: Any) -> Any:
        """Cut the pixels by documents if they are one packed sequence, and otherwise by their first dim."""
        if (x := self._lead(given)) is None:
            return given
        has, ranks = placement_of(x), self.runner.mesh.sp_size
        if (placed := self._packed(x, given)) is not None:
            reason = f"its {placed.spread.length:,} patches are dealt out, image by image"
        elif has is not None and (not self.blocks or is_even(has.spread.counts)):
            placed, reason = has, "it works on the features that a rank has"
        else:
            dim = int(len(x) == 1 and x.ndim == 3)
            placed, reason = Placement(dim, spread=Spread.even(x.shape[dim], ranks)), "its inputs are dealt out"
        self.runner.journal.note("shard", reason, self.name)
        if (size := x.shape[placed.dim]) == 1:
            return given
        self.lengths.add(size)
        self.layouts.setdefault(size, self._layout(placed.flat.spread))
        return self._with(given, x, placed)

    def _entering(self, given: Any) -> Any:
        """Images that do not share out evenly are all cut along their patches."""
        if (x := self._lead(given)) is None:
            return given
        has, ranks = placement_of(x), self.runner.mesh.sp_size
        if (placed := self._packed(x, given)) is None:
            if has is not None and is_even(has.spread.counts):
                return given
            dim = int(x.ndim == 3 and x.shape[1] > len(x) and not is_even(Spread.even(len(x), ranks).counts))
            if x.shape[dim] == 1:
                return given
            placed = Placement(dim, spread=Spread.even(x.shape[dim], ranks))
        return self._with(given, x, placed)

    def _packed(self, x: Tensor, given: Any) -> Placement | None:
        dim = int(len(x) == 1)
        if (length := x.shape[dim]) not in self._deals:
            documents = documents_in(tensors_in(given), length) or ()
            # The sizes of a few images may add up to their number by chance, as ones do.
            is_packed = 0 < len(documents) < length
            self._deals[length] = spread_of(documents, self.width, self.runner.mesh.sp_size) if is_packed else None
        return Placement(dim, spread=spread) if (spread := self._deals[length]) else None

    def _layout(self, spread: Spread) -> Layout:
        return dealt_out(Layout(spread.length, mesh=self.runner.mesh), spread.runs)

    def _with(self, given: Any, x: Any, placed: Placement) -> Any:
        with Changes() as changes:
            changes.set(self.runner.journal, "counts", False)
            y = regrouped(x, placed) if type(x) is SplitTensor else self.runner.cut(x, placed)
        return mapped(lambda each: y if each is x else each, given, Tensor)

    def _lead(self, given: Any) -> Tensor | None:
        found = (x for x in tensors_in(given) if x.ndim > 1 and x.dtype.is_floating_point and x.shape.numel())
        return (
            next((x for x in found if not isinstance(x, nn.Parameter)), None) if self.runner.mesh.sp_size > 1 else None
        )
