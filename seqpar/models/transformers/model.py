"""What `parallelize` leaves on a transformers model: it stands between the callers and the model's forward."""

import sys
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from seqpar._compat.torch import HOOK_TABLES, uncompiled
from seqpar._compat.transformers import ATTENTION_NAME, attention_name
from seqpar._runtime.changes import Changes, Unsaved
from seqpar.errors import SeqparError, SeqparWarning
from seqpar.memory.settings import Settings, may_tile_layers
from seqpar.memory.tiles import gather_as_one
from seqpar.mesh import Mesh, for_heads, resolve
from seqpar.models.arguments import tensors_in
from seqpar.models.calls import by_name
from seqpar.models.entry import Entrance
from seqpar.models.layouts import Layouts
from seqpar.models.model import SplitModel
from seqpar.models.plan import Entry, Plan, checked_overrides, is_in
from seqpar.models.tensor.journal import Journal
from seqpar.models.tensor.runner import NeedsWholeTensors
from seqpar.models.transformers import batch, results
from seqpar.models.transformers.anatomy import Anatomy
from seqpar.models.transformers.axes import check_other_axes
from seqpar.models.transformers.caches import with_pending_cache
from seqpar.models.transformers.compiled import CompiledLayer
from seqpar.models.transformers.generation.cache import Recorder
from seqpar.models.transformers.generation.session import Session
from seqpar.models.transformers.indexed import is_indexer
from seqpar.models.transformers.intent import Intent
from seqpar.models.transformers.interface import current, name_around, stock_behind
from seqpar.models.transformers.logits import LogProbs
from seqpar.models.transformers.marks import Marks, in_one_form, main_input
from seqpar.models.transformers.masks import LayerMask
from seqpar.models.transformers.named_kernels import kernel_named
from seqpar.models.transformers.packing import ReadsPadding
from seqpar.models.transformers.padding import SCORED, SKIPS_PADDING, History
from seqpar.models.transformers.passes import Pass
from seqpar.models.transformers.samples import sample_batch
from seqpar.models.transformers.towers.running import Tower
from seqpar.models.verify.planner import Planner
from seqpar.models.verify.sandbox import sandbox
from seqpar.models.verify.state import State
from seqpar.models.withheld import with_real_caches
from seqpar.parallel.options import Options

_KINDS = 64


def install(wrapper: nn.Module, mesh: Mesh, how: Options, memory: Settings, plan: object, share_prefixes: bool) -> None:
    """Take over the transformers model in `wrapper`, which may be that model, or PEFT around it."""
    modules = wrapper.named_modules() if isinstance(wrapper, nn.Module) else ()
    path, model = next(((path, each) for path, each in modules if isinstance(each, PreTrainedModel)), ("", None))
    if model is None:
        raise SeqparError(
            f"parallelize got a {type(wrapper).__name__}, not a transformers model. For torch modules, use seqpar.wrap."
        )
    check_other_axes(model, mesh)
    anatomy = Anatomy(model)
    files = {sys.modules.get(kind.__module__) for each in anatomy.stack.modules() for kind in type(each).__mro__}
    if not anatomy.mixing and not any(
        hasattr(file, "ALL_ATTENTION_FUNCTIONS")
        for file in files
        if file is not sys.modules[PreTrainedModel.__module__]
    ):
        raise _refusal(model, "none of its layers goes through transformers' attention interface")
    owners = anatomy.parts | anatomy.layers
    names = [name for owner, module in owners.items() for name, _ in module.named_modules(prefix=owner)]
    overrides = checked_overrides(plan, names, path and f"{path}.")
    parallel: ParallelModel = vars(model).get("_seqpar") or ParallelModel(anatomy)
    parallel.share_prefixes = share_prefixes
    try:
        parallel.configure(mesh, how, memory, overrides)
    except SeqparError:
        parallel.remove()
        raise


def _refusal(model: nn.Module, reason: str) -> SeqparError:
    return SeqparError(
        f"{type(model).__name__} cannot be split exactly: {reason}. Train it without sequence parallelism, or write "
        "its attention with seqpar.attention."
    )


class ParallelModel(SplitModel):
    """A model with one stack of layers. Those that the verifier clears run on plain shards."""

    share_prefixes = True
    splits_generation = False  # the next call of `generate`
    session: Session | None = None  # that call, while it runs
    recorder: Recorder | None = None  # while its prompt is prefilled
    _prefixes: str | None = None  # what became of those of the latest pass

    def __init__(self, anatomy: Anatomy) -> None:
        super().__init__(model := anatomy.model)
        self.anatomy = anatomy
        anatomy.own_config()
        # Hooks would not do: PEFT calls forward directly.
        self._entrances = [] if model is anatomy.trunk else [Entrance(model, self._enter_model, self)]
        self._take_over()
        if hasattr(model, "generate"):
            self.changes.around(model, "generate", self._generate)

    def configure(self, mesh: Mesh, how: Options, memory: Settings, overrides: dict[str, str]) -> None:
        super().configure(mesh, how, memory, overrides)
        self.planner, self._keeps_shards = Planner(overrides), (True, True)
        self._refresh()
        if memory.tile_loss and (head := self.model.get_output_embeddings()) is not None:  # type: ignore[operator]
            gather_as_one(head)
        for module in self.anatomy.stack if may_tile_layers(memory) else ():
            gather_as_one(module)
        for module in filter(is_indexer, self.anatomy.stack.modules()):  # each rank has its own number of tiles
            gather_as_one(module)
        self._plan_without_values()

    def forget(self) -> None:
        super().forget()
        self._padding, self._layouts = History(), Unsaved[Layouts]()
        self._noted: dict[str, Entry] = {}  # by the split tensors of the latest pass
        self._whole_parts: dict[str, int] = {}  # of the latest pass
        self._split_bytes = 0  # that its towers made
        # Those two and what the towers noted, by the kind of call.
        self._bytes: dict[Hashable, tuple[dict[str, int], int, dict[str, Entry]]] = {}

    def adapt(self) -> None:
        self.anatomy = Anatomy(self.anatomy.model)
        self.blocks = self.anatomy.layers
        self._towers = {name: Tower(name, module) for name, module in self.anatomy.towers.items()}
        self._take_over()

    def remove(self) -> None:
        stock = stock_behind(attention_name(self.anatomy.config))
        super().remove()
        vars(self.anatomy.config)[ATTENTION_NAME] = stock

    def compiled_block(self, name: str, block: nn.Module, options: dict[str, Any]) -> CompiledLayer:
        gather_as_one(block)  # or Dynamo would compile ZeRO-3's hooks, again for each module inside
        return CompiledLayer(name, block, options, self.anatomy.config)

    def split_plan(self) -> Plan:
        """If there was no pass, or the model has changed since, it is that of a made-up batch."""
        self._refresh()
        if not self.compared:
            self._plan_without_values()
        found = self.planner.plan(Entry("exchange", f"attention, by the route {self.how.route!r}"))
        own = "works on each token apart" if all(self._keeps_shards) else "gets whole tensors"
        entries = {"": Entry("shard", f"its own code, around the modules below, {own}"), **found, **self._noted}
        whole = [name for name in self._whole_parts if name and name not in self._noted]
        entries |= dict.fromkeys(whole, Entry("gather", "it gets none of the sequence's tokens"))
        in_order = {name: entries[name] for name in filter(entries.__contains__, self.surveyed().modules)}
        share = self.planner.whole_share(sum(self._whole_parts.values()), self._split_bytes)
        return Plan(in_order, share, str(self.memory_choice) if self.memory_choice else None, self._prefixes)

    @contextmanager
    def as_stock(self) -> Iterator[None]:
        """Run as the stock model does, on this rank alone: a cache holds the whole sequence anyway."""
        with Changes() as changes:
            changes.set(self, "is_off", True)
            changes.set(self.anatomy.config, ATTENTION_NAME, stock_behind(attention_name(self.anatomy.config)))
            yield

    def generating_split(self) -> Changes:
        """Make the model's `generate` that of `seqpar.generate`, also within `as_stock`."""
        changes, config = Changes(), self.anatomy.config
        changes.set(self, "splits_generation", True)
        changes.set(self, "is_off", False)
        changes.set(config, ATTENTION_NAME, name_around(stock_behind(attention_name(config))))
        return changes

    def hidden_shards(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """One pass through `call`, that of the model without its head, for this rank's tokens of the hidden states.

        With the keyword SCORED they are one row, as `Chosen` cuts it. Those at padded places are unspecified.
        """
        kwargs = by_name(self.anatomy.model.base_model, args, kwargs)
        for each in self._entrances:  # the caller's forward is split by this, and needs no entrance around it
            each.was_entered = True
        return self.split(call, kwargs | {"return_shards": SCORED not in kwargs, SKIPS_PADDING: True})

    def _take_over(self) -> None:
        """Also after the user has set another attention, or another forward."""
        config, trunk = self.anatomy.config, self.anatomy.trunk
        vars(config)[ATTENTION_NAME] = name_around(stock_behind(attention_name(config)))
        if all(each.module is not trunk for each in self._entrances):
            self._entrances.append(Entrance(trunk, self._enter_trunk, self, first=True))
        for each in self._entrances:
            each.restore()

    def _refresh(self) -> None:
        """Look for changes to anything that the plan rests on."""
        self._take_over()
        self.surveyed()
        if self.planner.refresh(self.anatomy.parts | self.anatomy.layers):
            parted = self.parted
            self.forget()
            self.parted = parted

    def _plan_without_values(self) -> None:
        model, running = self.anatomy.model, self._pass({}, Marks({}), is_dry=True)
        self.planner.forget()
        try:
            with sandbox(model, State(model), weights=True), self._refusing(), running.running(), Changes() as changes:
                for module in self.anatomy.spine():  # no verdict rests on their hooks
                    for name in HOOK_TABLES:
                        changes.set(module, name, {})
                if (sample := sample_batch(self.anatomy)) is not None:
                    model.forward(**sample)
        except SeqparError:
            raise
        except Exception:  # its own code reads values, so the rest is planned in the first real pass
            pass
        self.planner.forget(verdicts_only=True)
        self._warn()

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, AttributeError) as error:
            if LayerMask.__name__ not in str(error):
                raise
            raise _refusal(self.anatomy.model, "it computes with the attention mask itself") from error

    def _warn(self) -> None:
        def message(names: list[str], first: str, share: float) -> str:
            numbers = sorted(int(name.rpartition(".")[2]) for name in names)
            return (
                f"Layers {numbers} of {type(self.anatomy.model).__name__} have parts that cannot be shown to work "
                f"token by token ({first}). Those run exactly, on the gathered sequence, and save no memory: "
                f"{share:.0%} of the activations are not split. See seqpar.explain(model)."
            )

        self.planner.warn(self.anatomy.layers, message)

    def unsplit(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        kwargs, self.ran_whole = with_real_caches(kwargs), "it had a cache"
        with self.as_stock():
            return method(*args, **kwargs)

    def _generate(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self.splits_generation or self.session is not None:
            return self.unsplit(method, *args, **kwargs)
        with Changes() as changes:
            changes.set(self, "session", session := Session(self))
            return session.generate(method, args, with_real_caches(kwargs))

    def _running(self) -> Pass | None:
        running = current.get()
        return running if running is not None and running.anatomy is self.anatomy else None

    def _enter_model(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.is_off or self._running():
            return forward(*args, **kwargs)
        run = self.split if self.session is None else self.session.forward
        return run(forward, by_name(self.anatomy.model, args, kwargs))

    def _enter_trunk(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        running = self._running()
        if self.is_off or (running and running.in_trunk):
            return forward(*args, **kwargs)
        kwargs = by_name(self.anatomy.trunk, args, kwargs)
        return (
            running.call_trunk(forward, kwargs) if running else self.split(partial(self._enter_trunk, forward), kwargs)
        )

    @uncompiled
    def split(self, forward: Callable[..., Any], asked: dict[str, Any]) -> Any:
        asked = in_one_form(asked if self.amend is None else self.amend(asked))
        model, kwargs = self.anatomy.model, results.for_the_model(asked)
        if batch.wants_cache(kwargs) and not (model.training and torch.is_grad_enabled()):
            batch.refuse_in_a_cache(self.anatomy, kwargs)
            return self.unsplit(forward, **kwargs)
        self._refresh()
        kind = model.training, torch.is_grad_enabled(), *(name for name, x in kwargs.items() if x is not None)
        marks, mesh = Marks(asked), resolve(self.mesh.value)
        intent = Intent(self.anatomy, asked, kind, self._padding, mesh)

        def check() -> int:
            if kind not in self.compared:  # the weights may have been sharded since `install`
                check_other_axes(model, mesh)
            batch.check(self.anatomy, asked, marks)
            attention = stock_behind(attention_name(self.anatomy.config))
            return intent.proposal(marks, self.how, attention, self.share_prefixes)

        as_tuple = kwargs.get("return_dict", model.config.return_dict) is False
        with self.started(asked, kind, check) as start, self._refusing():
            kwargs = {name: start.kwargs[name] for name in kwargs} | ({"return_dict": True} if as_tuple else {})
            if (n := kwargs.get("num_items_in_batch")) is not None:  # with no target, the loss is 0
                kwargs["num_items_in_batch"] = n.masked_fill(n == 0, 1) if isinstance(n, Tensor) else n or 1
            sizes = kind, *(x.shape for x in tensors_in(kwargs))
            settings = {"compares_plans": mesh.sp_size > 1 and (start.is_new or bool(start.users))}
            intent.settle(start.numbers)
            while True:
                running = self._pass(asked, marks, is_guarded=bool(start.users), **settings)
                running.guarded = frozenset(start.users)
                intent.apply_to(running, start.users or self.survey.users)
                running.journal.is_new, running.kept = sizes not in self._bytes, Layouts(self._layouts.value)
                self._layouts = Unsaved(running.kept)
                try:
                    with running.running():
                        output = results.with_callers_loss(forward(**running.taken_in(kwargs)), asked)
                    running.meet("the end of the pass")
                    output, running.is_over = results.result(output, running, asked), True
                    break
                except NeedsWholeTensors as error:
                    self._give_up_shards(running, error)
                except ReadsPadding:
                    intent.before_a_restart(running)
        self._prefixes = intent.after(running)
        if running.plans_differ:
            self.compared.discard(kind)
        self._note(running, sizes)
        if running.is_a_decoder:
            output = with_pending_cache(
                output, self.survey, self.anatomy.config, partial(self.unsplit, forward), kwargs
            )
        return output.to_tuple() if as_tuple and hasattr(output, "to_tuple") else output

    def _note(self, running: Pass, sizes: Hashable) -> None:
        self.memory_choice = running.saver.choice if running.saver else None
        if sizes not in self._bytes and len(self._bytes) >= _KINDS:
            del self._bytes[next(iter(self._bytes))]
        noted = running.journal.entries
        in_towers = {name: x for name, x in noted.items() if any(is_in(name, each) for each in self._towers)}
        first = self._bytes.setdefault(sizes, (running.whole_parts, running.split_bytes, in_towers))
        self._whole_parts, self._split_bytes, self._noted = first[0], first[1], first[2] | noted
        self._warn()
        blocks = {name: block for tower in self._towers.values() for name, block in tower.blocks.items()}
        self.warn_of_gathers(noted, self.anatomy.layers | blocks)

    def _give_up_shards(self, running: Pass, error: NeedsWholeTensors) -> None:
        if not any(self._keeps_shards) or any(is_in(error.name, layer) for layer in self.anatomy.layers):
            raise error
        self._keeps_shards = self._keeps_shards[1] and not running.in_trunk, False
        what = "its head and loss" if self._keeps_shards[0] else "all but its layers"
        warnings.warn(
            f"The forward of {type(self.model).__name__} starts again with whole tensors, because {error.reason}. "
            f"From now on, every rank runs {what} for the whole sequence.",
            SeqparWarning,
            stacklevel=2,
        )

    def _pass(self, kwargs: dict[str, Any], marks: Marks, **settings: Any) -> Pass:
        mesh, heads = resolve(self.mesh.value), getattr(self.anatomy.config, "num_attention_heads", None)
        settings |= {"starts": marks.listed, "untiled": self.anatomy.mixing}
        settings["packed_starts"] = marks.starts if self.anatomy.mixing else None
        # Shards that go to the caller are those of Layout(S); others may be balanced for the heads and documents.
        if not kwargs.get("return_shards"):
            mesh = for_heads(mesh, heads) if isinstance(heads, int) else mesh
            settings["likely_starts"] = marks.likely if mesh.ring_size > 1 else None
        if self.memory.head_chunks is not None:
            mesh = replace(mesh, overlap=self.memory.head_chunks)
        has_labels = kwargs.get("labels") is not None or results.LOSS in kwargs
        settings |= {"has_labels": has_labels, "keeps_shards": self._keeps_shards}
        settings |= {"chosen": kwargs.get(SCORED), "recorder": self.recorder}
        settings["reads_padding"] = SKIPS_PADDING not in kwargs
        if kwargs.get("return_log_probs"):
            settings["wants_log_probs"] = LogProbs(kwargs.get("temperature") or 1.0, bool(kwargs.get("return_entropy")))
        stock = stock_behind(attention_name(self.anatomy.config))
        how = replace(self.how, preferred=kernel_named(stock))
        settings |= {"planner": self.planner, "how": how, "memory": self.memory, "parted": self.parted}
        if self._towers:  # the text is embedded before the trunk sees it
            main = main_input(kwargs)
            settings |= {"towers": self._towers, "regroups": True}
            settings["size"] = None if main is None else tuple(main.shape[:2])
        settings["journal"] = Journal(self.survey.modules)
        return Pass(anatomy=self.anatomy, mesh=mesh, implementation=stock, **settings)
