"""A model whose blocks all run on split tensors: whole inputs in, and the stock outputs out."""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any, Self

from torch import Tensor, nn

from seqpar._compat.transformers import CHECKPOINT_FUNCTION
from seqpar._runtime.changes import Changes
from seqpar._runtime.resuming import CallNodes, autograd_state
from seqpar.errors import SeqparError
from seqpar.memory.settings import Auto, Settings
from seqpar.mesh import Mesh
from seqpar.models.arguments import mapped, tensors_in
from seqpar.models.blocks import BlockPass, blocks_in
from seqpar.models.calls import by_name
from seqpar.models.entry import Entrance
from seqpar.models.model import SplitModel, Start
from seqpar.models.placement import with_one_gradient
from seqpar.models.plan import BY_THE_PLAN, Entry, Plan, checked_overrides, registered_rules, styles_in
from seqpar.models.saving import Measured, saver_for
from seqpar.models.tensor.journal import Journal
from seqpar.models.tensor.runner import Runner
from seqpar.models.tensor.split import made_whole
from seqpar.parallel.options import Options

_KINDS = 64


class BlockModel(SplitModel):
    """A subclass adds what is particular to a library."""

    LISTS_GATHERS = False

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.entrance = Entrance(model, self._enter, self)

    @classmethod
    def install(
        cls, wrapper: nn.Module, model: nn.Module, mesh: Mesh, how: Options, memory: Settings, plan: object
    ) -> Self:
        """`wrapper` is `model`, or PEFT around it."""
        path = next(name for name, each in wrapper.named_modules() if each is model)
        overrides = checked_overrides(plan, [name for name, _ in model.named_modules()], path and f"{path}.")
        if not blocks_in(model):
            raise SeqparError(f"{type(model).__name__} has no nn.ModuleList of blocks to split. Use seqpar.wrap.")
        self = vars(model).get("_seqpar") or cls(model)
        self.configure(mesh, how, memory, overrides)
        return self

    def configure(self, mesh: Mesh, how: Options, memory: Settings, overrides: dict[str, str]) -> None:
        super().configure(mesh, how, memory, overrides)
        self.entrance.restore()
        self.surveyed()
        self._latest: Plan | None = None
        self._measured: dict[Hashable, Measured] = {}

    def forget(self) -> None:
        super().forget()
        self._plans: dict[Hashable, Plan] = {}  # of the first pass of each kind

    def adapt(self) -> None:
        self.blocks, self._rules = blocks_in(self.model), registered_rules()
        self._styles = styles_in(self.model, "", self.overrides)

    def plan(self) -> Plan:
        if self.entrance.was_missed:
            self.ran_whole = "its forward had been replaced. The next call is split again"
        return super().plan()

    def split_plan(self) -> Plan:
        """Before the first pass, it has only what has been asked for."""
        if self._latest is not None:
            return self._latest
        self.surveyed()
        entries = dict.fromkeys(self.blocks, Entry("shard", "as far as it can be, which the first call will show"))
        gathered = [name for name, style in self._styles.items() if style == "gather"]
        return Plan(entries | dict.fromkeys(gathered, Entry("gather", BY_THE_PLAN)), 0.0)

    def check(self, kwargs: dict[str, Any]) -> None:
        """Refuse a call that cannot be split."""

    def bytes_of_the_loss(self, kwargs: dict[str, Any]) -> int:
        """Estimate what the work after the blocks needs on all ranks together, if that is much."""
        return 0

    def prepare(self, runner: Runner, kwargs: dict[str, Any]) -> None:
        """Tell the runner what is known of a call's sequences."""

    def particulars(self, changes: Changes, runner: Runner) -> None:
        """Make the changes to the model or its library that last for a pass."""

    def run(self, forward: Callable[..., Any], kwargs: dict[str, Any], runner: Runner) -> Any:
        """Return the result, in which split tensors are then gathered."""
        return forward(**kwargs)

    def _enter(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.is_off:
            return forward(*args, **kwargs)
        return self.split(*self.named(forward, args, kwargs))

    def named(self, forward: Callable[..., Any], args: tuple, kwargs: dict) -> tuple[Callable[..., Any], dict]:
        """Return a function that takes all arguments by name, and those."""
        return forward, by_name(self.model, args, kwargs)

    def split(self, forward: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
        self.entrance.restore()
        if self.survey is not None and self._rules != registered_rules():
            self.survey = None
        with self.started(kwargs, None, partial(self.check, kwargs)) as start:
            return self._pass(forward, start)

    def _pass(self, forward: Callable[..., Any], start: Start) -> Any:
        (mesh, kwargs), modules = start[:2], self.survey.modules
        blocks = self.blocks if mesh.sp_size > 1 else {}
        at_the_end = self.bytes_of_the_loss(kwargs) / mesh.sp_size
        memory = self.memory
        is_checkpointed = self.model.training and any(self.survey.attributes("gradient_checkpointing"))
        saver = saver_for(memory, self.model, blocks, is_checkpointed, kwargs, at_the_end, mesh, self._measured)
        self.memory_choice = choice = saver.choice if saver else None
        # One mesh serves all blocks, and the first of them is the leanest.
        chunks = memory.head_chunks or (choice and choice.layers[0].head_chunks)
        kind = tuple(x.shape for x in tensors_in(kwargs))
        runner = Runner(
            mesh=replace(mesh, overlap=chunks) if chunks else mesh,
            how=replace(self.how, lean=True) if isinstance(memory, Auto) else self.how,
            journal=(journal := Journal(modules, is_new=kind not in self._plans, lists=self.LISTS_GATHERS)),
            is_guarded=bool(start.users),
            parted=self.parted,
        )
        self.prepare(runner, kwargs)
        checkpointing = list(compress(modules.values(), self.survey.attributes(CHECKPOINT_FUNCTION)))
        parts = self._styles, start.users, checkpointing, self.particulars, saver
        running = BlockPass(runner, modules, blocks, *parts)
        nodes, runner.memo["autograd"] = CallNodes(tensors_in(kwargs)), autograd_state()
        with running.applied(), Changes() as changes, journal if journal.is_new else nullcontext():
            changes.set(self, "is_off", True)  # for a model that calls itself
            result = self.run(forward, mapped(partial(with_one_gradient, mesh=mesh), kwargs, Tensor), runner)
            journal.counts = False
            runner.meet("the end of the pass")
            result = made_whole(result)
        runner.is_over = True
        if journal.under_checkpoint:
            nodes.resume_in_backward(tensors_in(result), running.applied)
        if mesh.sp_size > 1:
            self._note(journal, kind, choice)
        return result

    def _note(self, journal: Journal, kind: Hashable, choice: Any) -> None:
        if journal.is_new:
            if len(self._plans) >= _KINDS:
                del self._plans[next(iter(self._plans))]
            entries = {name: entry for name, entry in journal.entries.items() if entry.style != "gather"}
            self._plans[kind] = Plan(entries, journal.whole_share)
        first = self._plans[kind]
        entries, modules = {**first.entries, **journal.entries}, self.survey.modules
        in_order = {name: entries[name] for name in filter(entries.__contains__, modules)}
        self._latest = Plan(in_order, first.whole_share, str(choice) if choice else None)
        self.warn_of_gathers(journal.entries, self.blocks)
