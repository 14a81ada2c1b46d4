"""Carrying out the calls on the split tensors of one forward pass, and of its recomputations."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from seqpar._compat.torch import backward_pass_number, base_of, no_autocast, no_torch_function, version_of
from seqpar._runtime.agreement import Summary, agree
from seqpar._runtime.opaque import opaque
from seqpar._runtime.randomness import draw_seed, seeded
from seqpar._runtime.resuming import autograd_state
from seqpar.collectives.moves import all_reduce
from seqpar.errors import SeqparError
from seqpar.layout import Layout
from seqpar.mesh import Mesh
from seqpar.models.arguments import mapped, tensors_in, with_tensors
from seqpar.models.origins import users_line
from seqpar.models.placement import PACKED, Placement, with_one_gradient
from seqpar.models.relocation import is_free, relocated
from seqpar.models.rules import name_of
from seqpar.models.shapes import Spec
from seqpar.models.tensor import regrouping
from seqpar.models.tensor.journal import Journal
from seqpar.models.tensor.program import Instruction, Operand, Program, frozen, program_for
from seqpar.models.tensor.split import FACTS, Described, SplitTensor, linked, shard_of, split, split_in, unlinked
from seqpar.parallel.options import Options
from seqpar.partition.spread import Spread

# Functions that have a better way than their operators. One gives NotImplemented to leave a call to those.
HANDLERS: dict[Any, Callable[..., Any]] = {}
# Functions that have a way to gather less than all tokens, where no program can run them.
FALLBACKS: dict[Any, Callable[..., Any]] = {}
CODE_DIFFERS = "its code differs between the ranks"
MISSED_EDIT = "it edits some of its tokens in place, and then passes them to an autograd.Function"
_KEPT = (
    "It reads all tokens of a tensor that a hook has kept from a split pass, or of a tower's output, and the other "
    "ranks of its group do not. Compute what you need on every rank, or inside the hook, and only then print or save "
    "it on one."
)


class NotInAGraph(Exception):
    """A compiled graph cannot hold what the code does."""


class NeedsWholeTensors(SeqparError):
    """The code does something to which a shard cannot answer. Every rank raises this at the same point."""

    def __init__(self, reason: str, name: str = "") -> None:
        super().__init__(
            f"{name or 'The model'} cannot run on split tokens: {reason}. Run it on all tokens with "
            f"plan={{{name!r}: 'gather'}}; or, if it works on each token apart, say so with 'shard'."
        )
        self.reason, self.name = reason, name


@dataclass(eq=False, kw_only=True)
class Runner:
    mesh: Mesh
    how: Options
    journal: Journal
    # The model has code of its user's, which may take another branch on another rank.
    is_guarded: bool = False
    parted: dict[str, str] = field(default_factory=dict)  # the modules that have had to start again whole, and why
    is_styled: bool = False  # a module is running as a rule or the plan says
    styled_hooks: set = field(default_factory=set)  # for saved tensors, in that module; a checkpoint adds its own
    # Tokens have become whole with autograd off, perhaps in a node whose backward mixes gradients with split tensors.
    was_bypassed: bool = False
    is_over: bool = False  # the model has returned, and only a hook can have kept split tensors
    regroups: bool = False  # a tensor is split in another way where that saves a gather
    in_graph: bool = False  # the calls are being recorded for a compiler
    layouts: dict[int, Layout] = field(default_factory=dict)  # by length, where tokens are not simply cut evenly
    watch: Callable[["Runner"], Any] | None = None  # it gives the mode that sees the calls on whole tensors
    packing: Any = None  # it moves tokens to and from the packed row
    memo: dict[Any, Any] = field(default_factory=dict)

    def split(self, local: Tensor, placement: Placement, view_of: SplitTensor | None = None) -> SplitTensor:
        """Return the contiguous split tensor that holds `local`."""
        if (key := (local.shape, local.dtype, placement)) not in self.memo:
            shape = list(placement.shape_at(local.shape, [placement.spread.length] * 2))
            if placement.sequence == PACKED and (dim := self.packing.rows_dim(placement)) is not None:
                shape[dim] = self.packing.rows
            self.memo[key] = Described(Spec.of(local).resized(shape), placement)
        make = linked if local.requires_grad and torch.is_grad_enabled() else unlinked
        return make(local, self.memo[key], self, None if view_of is None else view_of.memory)

    def evenly(self, dim: int, length: int) -> Placement:
        if length in self.layouts:
            return Placement(dim).under(self.layouts[length])
        return Placement(dim, spread=Spread.even(length, self.mesh.sp_size))

    def surroundings(self) -> tuple:
        """Return what torch's choice of operators depends on, beside a call's arguments."""
        kind = self.mesh.device.type
        return torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind), torch.get_default_dtype()

    def note_checkpoint(self) -> None:
        """Note whether the code is in a checkpoint, whose recomputation will need the changes of the pass."""
        now = autograd_state()
        self.journal.under_checkpoint |= self.memo.setdefault("autograd", now) != now

    def cut(self, whole: Tensor, placement: Placement) -> SplitTensor:
        """Return `whole` as a split tensor. A change in place to either reaches the other."""
        part = placement.cut(self.local(whole, None), self.mesh.sp_rank)
        x = self.split(part.clone(memory_format=torch.contiguous_format), placement)
        x.mirror(whole)
        return x

    def moved(self, x: Tensor, has: Placement | None, needs: Placement | None) -> Tensor:
        """Return the values of the plain tensor `x` in another placement, to be read only."""
        if has == needs:
            return x
        if needs is not None and needs.sequence == PACKED:
            self.packing.admit()
        if has is not None:
            self.was_bypassed |= not torch.is_grad_enabled()
            if self.is_guarded or self.is_over:
                self.meet(f"a gather of {x.dtype} {has[:4]} at {users_line()}")
            if has.sequence == PACKED:
                x = self.packing.unpacked(x, has.dim)
            elif needs is not None and needs.sequence == PACKED and has._replace(sequence=PACKED) == needs:
                return self.packing.fetched(x, has.dim)
            elif needs is not None and needs.sequence != PACKED and not self.in_graph:
                return relocated(x, has, needs, self.mesh)
            else:
                x = has.gather(x, self.mesh.sp_group, self.in_graph)
        if needs is None:
            return x
        if needs.sequence == PACKED:
            return self.packing.shard(x, needs.dim)
        part = needs.cut(x, self.mesh.sp_rank)
        # A view that backward saves would keep all tokens.
        return part.clone() if has is not None or x.requires_grad else part

    def local(self, x: Tensor, needs: Placement | None) -> Tensor:
        """Return the plain tensor that holds `x` in this placement, to be read only."""
        if type(x) is not SplitTensor:
            # A hook or such a node may stand on it. Weights and their views are left to the engine, as under DDP.
            is_watched = (self.is_guarded or self.was_bypassed) and not self.in_graph and not _is_of_a_weight(x)
            return self.moved(with_one_gradient(x, self.mesh) if is_watched else x, None, needs)
        return shard_of(x) if x.placement == needs else self.moved(shard_of(x), x.placement, needs)

    def gradient_for_shard(self, grad: Tensor, placement: Placement) -> Tensor:
        """Return what autograd passes on for a shard, from the gradient of the split tensor that holds it."""
        if type(grad) is not SplitTensor:
            return self.moved(all_reduce(grad, self.mesh.sp_group), None, placement).contiguous()
        if "local" not in vars(grad) and grad.placement == placement:
            return grad.times_ranks
        return self.local(grad, placement) * self.mesh.sp_size

    def call(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func in FACTS:
            with no_torch_function():
                return func(*args, **kwargs)
        if len(types) > 1 and any(getattr(kind, "comes_first", False) for kind in types):
            return NotImplemented
        if func in HANDLERS and (result := HANDLERS[func](self, *args, **kwargs)) is not NotImplemented:
            return result
        given: list[Any] = []
        try:
            with no_torch_function():
                key = frozen(args, kwargs, given)
        except TypeError as error:
            return self.on_whole(func, args, kwargs, f"{func.__name__} is given {error}")
        device = self.mesh.device.type
        casts = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        program = program_for(func, key, self.mesh.sp_rank, (casts, torch.get_default_dtype()))
        if isinstance(program, str):
            if self.regroups and (result := regrouping.instead(self, func, args, kwargs)) is not NotImplemented:
                return result
            if func in FALLBACKS and (result := FALLBACKS[func](self, *args, **kwargs)) is not NotImplemented:
                return result
            return self.on_whole(func, args, kwargs, program)
        if not program.instructions:  # so a deferred tensor stays so
            return self._result(program, given, given, program.result)
        values = []
        for number, x in enumerate(given):
            if type(x) is SplitTensor:
                values.append(x.local)
            else:
                is_watched = self.is_guarded or self.was_bypassed
                is_read = is_watched and number not in (*program.changed, *program.bases[len(given) :])
                values.append(self.local(x, None) if is_read else x)
        with no_autocast():  # the program has its casts
            if program.only is None:
                values = program.run(values, self._unusual)
            else:
                values.append(program.only[0](*values, *program.only[1], **program.only[2]))
        for number in program.changed:
            if type(given[number]) is SplitTensor:
                given[number].after_a_change()
        if type(result := program.result) is not Operand:
            return result and self._result(program, given, values, result)
        if result.number < len(given):
            return given[result.number]
        y, base, described = values[result.number], program.bases[result.number], program.tensors[result.number]
        memory = given[base].memory if base is not None and type(given[base]) is SplitTensor else None
        make = linked if y.requires_grad and torch.is_grad_enabled() else unlinked
        return make(y, described, self, memory) if described[1] else y

    def _unusual(self, step: Instruction, arguments: list) -> Any:
        if step.kind == "move":
            has, needs = arguments[1:]
            if has is not None and has.sequence != PACKED and not (needs and is_free(has, needs)):
                self.journal.note("exchange", "tokens meet those of other ranks")
                self.journal.note_gather(
                    self.split(*arguments[:2]), "", "which pairs it with other tokens than its own"
                )
            return self.moved(*arguments)
        made = self.drawing(step.kind == "random", step.op, *arguments, **step.kwargs)
        if step.kind != "partial" or self.mesh.sp_size == 1:
            return made
        self.journal.note("exchange", "a sum over the tokens")
        self.was_bypassed |= not torch.is_grad_enabled()
        self.meet(f"a sum of {made.dtype} {made.shape}")
        is_extreme, group = name_of(step.op) in ("amax", "amin"), self.mesh.sp_group
        if is_extreme:  # each rank's goes into a slot of its own
            made = torch.stack(
                [made if rank == group.rank() else torch.zeros_like(made) for rank in range(group.size())]
            )
        made = opaque("sum", [made.shape], made, x=made, group=group)[0] if self.in_graph else all_reduce(made, group)
        return step.op(made, [0]) if is_extreme else made

    def _result(self, program: Program, given: list[Any], values: list[Any], x: Any) -> Any:
        if type(x) is not Operand:
            is_sequence = isinstance(x, list | tuple)
            return type(x)([self._result(program, given, values, each) for each in x]) if is_sequence else x
        if x.number < len(given):
            return given[x.number]
        y, described, base = values[x.number], program.tensors[x.number], program.bases[x.number]
        if described.placement is None:
            return y
        return split(y, described, self, given[base] if base is not None and type(given[base]) is SplitTensor else None)

    def drawing(self, is_random: bool, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `func`. The ranks share one random stream, from which each derives another for its own tokens."""
        if not is_random or self.mesh.sp_size == 1:
            return func(*args, **kwargs)
        if self.in_graph:
            raise NotInAGraph("it draws random numbers for its tokens")
        with seeded(self.mesh.device, draw_seed(), self.mesh.sp_rank):
            return func(*args, **kwargs)

    def on_whole(self, func: Callable[..., Any], args: tuple, kwargs: dict, reason: str | None) -> Any:
        """Make the call on all tokens, on every rank."""
        if reason is not None:
            self.journal.note("gather", reason)
        found = split_in((args, kwargs))
        for x in found if self.journal.lists else ():
            cause = "which has no rule" if "no rule" in (reason or "") else "which works along the sequence"
            self.journal.note_gather(x, getattr(func, "__name__", "a module"), cause if reason else "as the plan says")
        before = {id(mirror) for x in found for mirror in x.mirrors}
        args, kwargs = mapped(SplitTensor.whole, (args, kwargs), SplitTensor)
        result = func(*args, **kwargs)
        viewed = {
            id(y.untyped_storage()) for y in tensors_in(result) if type(y) is Tensor and y.layout == torch.strided
        }
        for x in found:
            shard_of(x)
            x.mirrors[:] = [m for m in x.mirrors if id(m) in before or id(m.whole.untyped_storage()) in viewed]
        return result

    def on_trust(self, name: str, draws: bool, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a module on plain shards, unchecked. Tensors that start as its first split one does have tokens."""
        if not (found := split_in((args, kwargs))):
            return call(*args, **kwargs)
        lead, placed = found[0], found[0].placement
        dims, versions = slice(placed.dim + 1), [version_of(x.local) for x in found]
        parts = [
            self.local(x, placed if x.shape[dims] == lead.shape[dims] else None) for x in tensors_in((args, kwargs))
        ]
        args, kwargs = with_tensors((args, kwargs), parts)
        result = self.drawing(draws and not self.in_graph, call, *args, **kwargs)
        made = tensors_in(result)
        if not made or any(y.shape[dims] != lead.local.shape[dims] for y in made):
            raise SeqparError(
                f"{name} is taken to work on each token apart, but its results do not have the tokens in dim "
                f"{placed.dim}, as its input has. Use plan={{{name!r}: 'gather'}}."
            )
        for x, version in zip(found, versions, strict=True):
            if version_of(x.local) != version:
                x.after_a_change()
        return with_tensors(result, [lead if y is lead.local else self.split(y, placed) for y in made])

    def meet(self, what: str, value: int = 0) -> list[int]:
        """Return every rank's `value`. Under guard the ranks do this before they send, so that none waits in vain."""
        is_kept = self.is_over and backward_pass_number() == -1
        if not (self.is_guarded or is_kept) or self.in_graph:
            return [value]
        if is_kept:
            use = f"a use of tokens that were kept from a pass, {what}"
            return [row[0] for row in agree(self.mesh.sp_group, use, lambda: Summary({}, [value]), if_alone=_KEPT)]
        summary = Summary({}, [zlib.crc32(what.encode()), value])
        rows = agree(self.mesh.sp_group, "a step of the model's code", lambda: summary)
        if any(row[0] != rows[0][0] for row in rows):
            raise NeedsWholeTensors(CODE_DIFFERS, self.journal.present_module())
        return [row[1] for row in rows]

    def refuse_a_missed_edit(self) -> None:
        """Autograd has recorded a split tensor as it was before an edit of its gathered form."""
        self.meet(MISSED_EDIT)
        raise NeedsWholeTensors(MISSED_EDIT, self.journal.present_module())

    def together(self, name: str, run: Callable[[], Any], given: Any, undo: Callable[[], bool]) -> Any:
        """Return `run()`, the call of a module. If the ranks part ways in it, it starts again as one of `parted`.

        `undo` takes back what the first start did to the user's state, and says whether a second is possible.
        """
        self.meet(f"the start of {name}")
        tensors = [x for x in map(shard_of, tensors_in(given)) if not x.is_inference()]
        versions = list(map(version_of, tensors))
        try:
            result = run()
            self.meet(f"the end of {name}")
            return result
        except NeedsWholeTensors as error:
            if error.reason not in (CODE_DIFFERS, MISSED_EDIT):
                raise
            is_spoiled = name in self.parted or not undo() or versions != list(map(version_of, tensors))
            if any(self.meet("a second start", is_spoiled)):
                raise NeedsWholeTensors(error.reason, name) from None
            self.parted[name] = error.reason
        seed = self.meet("a seed", draw_seed())[0]  # the ranks may have drawn different amounts
        torch.default_generator.manual_seed(seed)
        with seeded(self.mesh.device, seed):
            return run()


def _is_of_a_weight(x: Tensor) -> bool:
    """The base of an `autograd.Function`'s result may be a leaf too, but it needs no gradient."""
    return (base := base_of(x)).requires_grad and base.is_leaf


@contextmanager
def with_versions(given: Any) -> Iterator[Any]:
    """Leave inference mode, whose tensors do not show that they were changed in place. Yields the call's arguments."""
    if not torch.is_inference_mode_enabled():
        yield given
        return
    with torch.inference_mode(False), torch.no_grad():
        yield mapped(lambda x: x.clone() if x.is_inference() else x, given, Tensor)
