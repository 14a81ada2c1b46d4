"""A pass in which all code runs on split tensors: the tokens are cut where they enter a block."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from seqpar._compat.torch import global_hook_tables, hook_tables, saved_tensor_hooks
from seqpar._compat.tracing import all_eager
from seqpar._compat.transformers import CHECKPOINT_FUNCTION
from seqpar._runtime.changes import Changes
from seqpar._runtime.resuming import CallNodes, autograd_state
from seqpar.models.arguments import tensors_in, with_tensors
from seqpar.models.compile import present_runner
from seqpar.models.flex import flex_with_a_hook
from seqpar.models.origins import users_code_in
from seqpar.models.placement import Placement
from seqpar.models.plan import BY_THE_PLAN, is_in, joined
from seqpar.models.saving import BlockSaver
from seqpar.models.switches import as_now
from seqpar.models.tensor import attention, handlers  # noqa: F401  (they register their handlers)
from seqpar.models.tensor.recipes import in_checkpoint
from seqpar.models.tensor.runner import Runner
from seqpar.models.tensor.split import SplitTensor, made_whole, placement_of, shard_of, split_in
from seqpar.models.verify.state import State
from seqpar.models.weights import is_sharded

_MOST_CUTS = 4


def blocks_in(model: nn.Module) -> dict[str, nn.Module]:
    """Return the members of the outermost lists of modules that have attention; of all outermost lists, if none has."""
    found = dict(_members(model, ""))
    return {name: each for name, each in found.items() if attends(each)} or found


def _members(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList | nn.ModuleDict) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield path + name, child
        else:
            yield from _members(child, f"{path}{name}.")


def attends(module: nn.Module) -> bool:
    return any(
        word in f"{name} {type(each).__name__}".lower()
        for name, each in module.named_modules()
        for word in ("attn", "attention")
    )


def call_as_styled(
    runner: Runner, name: str, module: nn.Module, style: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call a module as a rule or the plan says: on all tokens, or on plain shards with no check."""
    if runner.is_styled:
        return call(*args, **kwargs)
    with _styled(runner) as changes:
        if style != "gather":
            if split_in((args, kwargs)):
                runner.journal.note("shard", "a rule or the plan says so", name)
                changes.set(runner.journal, "counts", False)
            run = partial(runner.on_trust, name, module.training, call, *args, **kwargs)
        else:
            runner.journal.note("gather", runner.parted.get(name, BY_THE_PLAN), name)
            run = partial(runner.on_whole, call, args, kwargs, None)
        nodes, runner.styled_hooks = CallNodes(map(shard_of, tensors_in((args, kwargs)))), {saved_tensor_hooks()}
        result = run()
    if len(runner.styled_hooks) > 1:
        nodes.resume_in_backward(map(shard_of, tensors_in(result)), partial(_styled, runner))
    return result


@contextmanager
def _styled(runner: Runner) -> Iterator[Changes]:
    with Changes() as changes:
        changes.set(runner, "is_styled", True)
        yield changes


def with_styles(
    runner: Runner,
    name: str,
    module: nn.Module,
    styles: Mapping[str, str],
    call: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Make a call on split tensors in which the parts of `module` run as their `styles` say."""
    with Changes() as changes:
        show_hooks_whole_gradients(changes, runner, module.modules())
        for path, style in styles.items():
            inner = module.get_submodule(path)
            changes.around_call(inner, call_as_styled, runner, joined(name, path), inner, style)
        return call(*args, **kwargs)


def show_hooks_whole_gradients(changes: Changes, runner: Runner, modules: Iterable[nn.Module]) -> None:
    """A backward hook may read its gradients on one rank alone, and backward cannot start again as a block can."""
    everywhere = any(global_hook_tables()[2:])
    for module in modules:
        if everywhere or any(hook_tables(module)[2:]):
            changes.around_call(module, _with_whole_ends, runner, module)


def _with_whole_ends(runner: Runner, module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a module whose hooks see all tokens of its inputs and results, and whose forward does not."""
    results: list[Tensor] = []

    def cut_like(tree: Any, earlier: list[Tensor]) -> Any:
        if len(now := tensors_in(tree)) != len(earlier):
            return tree
        was_split = [type(y) is SplitTensor and y.shape == x.shape for x, y in zip(now, earlier, strict=True)]
        pairs = zip(now, map(placement_of, earlier), was_split, strict=True)
        return with_tensors(tree, [runner.cut(x, at) if at and fits else x for x, at, fits in pairs])

    def inside(forward: Callable[..., Any], /, *whole: Any, **kwargs: Any) -> Any:
        results.extend(tensors_in(result := forward(*cut_like(whole, tensors_in(args)), **kwargs)))
        return made_whole(result)

    with Changes() as changes:
        changes.around(module, "forward", inside)
        return cut_like(call(*made_whole(args), **kwargs), results)


def call_together(runner: Runner, name: str, module: nn.Module, run: Callable[[], Any], given: Any) -> Any:
    """Return `run()`, under guard if the model has code of its user's. An engine cannot gather its weights twice."""
    if not runner.is_guarded:
        return run()
    before = State(None, *users_code_in(module)).saved()

    def undo() -> bool:
        before.restore()
        return not any(map(is_sharded, module.modules()))

    return runner.together(name, run, given, undo)


@dataclass(eq=False)
class BlockPass:
    runner: Runner
    modules: Mapping[str, nn.Module]
    blocks: Mapping[str, nn.Module]
    styles: Mapping[str, str]
    users: Collection[str]  # the modules that run code of the user's
    checkpointing: Collection[nn.Module]  # those that have a function for that
    particulars: Callable[[Changes, Runner], None]  # more changes, for the model's library
    saver: BlockSaver | None = None
    in_block: bool = False
    in_checkpoint: bool = False
    is_applied: bool = False
    _cuts: dict[tuple, Tensor] = field(default_factory=dict)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give the model its changes, for its forward and again for each recomputation."""
        if self.is_applied:
            yield
            return
        # A compiler cannot look into a split tensor. `compile.py` shows it stand-ins instead.
        with Changes() as changes, all_eager(), flex_with_a_hook():
            changes.set(self, "is_applied", True)
            self.particulars(changes, self.runner)
            inner = [self.modules[name] for name in self.users if name and name in self.modules]
            show_hooks_whole_gradients(changes, self.runner, inner)
            for name, style in self.styles.items():
                changes.around_call(self.modules[name], call_as_styled, self.runner, name, self.modules[name], style)
            for name, block in self.blocks.items():
                changes.around_call(block, self._call_block, name)
            for name in self.users:
                if name in self.modules and name and not any(is_in(name, each) for each in self.blocks):
                    changes.around_call(self.modules[name], self._call_users, name)
            for module in self.checkpointing:
                changes.set(
                    module, CHECKPOINT_FUNCTION, partial(self._models_checkpoint, vars(module)[CHECKPOINT_FUNCTION])
                )
            token = present_runner.set(self.runner)
            try:
                with self.runner.watch(self.runner) if self.runner.watch else nullcontext():
                    yield
            finally:
                present_runner.reset(token)
                self._cuts.clear()

    def _call_users(self, name: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        run = partial(self._unless_parted, name, call, *args, **kwargs)
        if self.in_checkpoint or self.runner.is_styled:
            return run()
        return call_together(self.runner, name, self.modules[name], run, (args, kwargs))

    def _unless_parted(self, name: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if name in self.runner.parted:
            return call_as_styled(self.runner, name, self.modules[name], "gather", call, *args, **kwargs)
        return call(*args, **kwargs)

    def _call_block(self, name: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.runner.is_styled or "gather" in (self.styles.get(name), self.styles.get("")):
            return call(*args, **kwargs)
        args, kwargs = self._entering((args, kwargs))
        if self.runner.journal.is_new and split_in((args, kwargs)):
            self.runner.journal.note("shard", "it works on each token apart, but for any parts below", name)
        if self.in_checkpoint:
            return self._in_block(name, call, *args, **kwargs)
        run = partial(self._saving, name, partial(self._in_block, name, call, **kwargs), args)
        return call_together(self.runner, name, self.blocks[name], run, (args, kwargs))

    def _saving(self, name: str, run: Callable[..., Any], args: tuple) -> Any:
        if self.saver is None:
            return run(*args)
        with self.saver.offloaded(name):
            checkpoint = self.saver.checkpoint_for(name)
            return self._checkpoint(checkpoint, as_now(self.blocks[name]), run, *args) if checkpoint else run(*args)

    def _in_block(self, name: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer, self.in_block = self.in_block, True
        try:
            return self._unless_parted(name, call, *args, **kwargs)
        finally:
            self.in_block = outer

    def _models_checkpoint(self, own: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`save_memory` takes the place of the model's own checkpoint of a block."""
        name = next((name for name, block in self.blocks.items() if function is block), None)
        if self.saver and (self.in_block or name is not None):
            return function(*args, **kwargs)
        if name is None or self.runner.is_styled:
            return self._checkpoint(own, function, *args, **kwargs)
        args = self._entering(args)
        run = partial(self._checkpoint, own, function, *args, **kwargs)
        return call_together(self.runner, name, function, run, (args, kwargs))

    def _entering(self, given: Any) -> Any:
        """Cut the first tensor along its longest dim, and those that go with it, as per-token timesteps do.

        Any other choice would be exact as well, and only cost more.
        """
        tensors = tensors_in(given)
        shaped: list[Any] = [x for x in tensors if x.ndim > 1 and x.dtype.is_floating_point]
        if not shaped:
            return given
        lead = shaped[0]
        if type(lead) is SplitTensor:
            placed = lead.placement
        else:
            dim = max(
                range(lead.ndim - 1), key=lambda dim: (lead.shape[dim] in self.runner.layouts, lead.shape[dim], dim)
            )
            placed = self.runner.evenly(dim, lead.shape[dim])
        size, cut = lead.shape[: placed.dim + 1], dict[int, Tensor]()
        for x in shaped if placed.spread.length > 1 else ():
            goes_with = x.ndim > 2 and x.shape[: placed.dim + 1] == size and placed.dim > 0 and x.shape[-1] != size[-1]
            if type(x) is not SplitTensor and (x is lead or goes_with):
                cut[id(x)] = self._cut(x, placed, is_shared=x is not lead and not x.requires_grad)
        return with_tensors(given, [cut.get(id(x), x) for x in tensors]) if cut else given

    def _cut(self, x: Tensor, placed: Placement, *, is_shared: bool) -> Tensor:
        """Tables of positions go to every block, and are cut once. Their mirrors keep them up to date."""
        if (id(x), placed) in self._cuts:
            return self._cuts[id(x), placed]
        with Changes() as changes:
            changes.set(self.runner.journal, "counts", False)
            part = self.runner.cut(x, placed)
        if is_shared and len(self._cuts) < _MOST_CUTS:
            self._cuts[id(x), placed] = part
        return part

    def _checkpoint(self, own: Callable[..., Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            with self.applied(), Changes() as changes:
                changes.set(self.runner.memo, "autograd", autograd_state())
                changes.set(self, "in_checkpoint", True)
                changes.set(self.runner, "is_styled", False)  # a node of a styled part may set off the recomputation
                return function(*args, **kwargs)

        if self.runner.is_styled:
            return own(function, *args, **kwargs)
        return in_checkpoint(self.runner, own, run, *args, **kwargs)
