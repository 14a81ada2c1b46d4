"""What `parallelize` leaves on any model. Around each pass it compares the ranks and shares their random streams."""

import warnings
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from seqpar._compat.torch import CALL_OVERRIDE, in_a_transform
from seqpar._compat.tracing import compiler_of, module_behind, options_of, uncompiled_form
from seqpar._runtime.agreement import Summary, agree, share
from seqpar._runtime.changes import Changes, Unsaved
from seqpar._runtime.randomness import shared_streams, stream_checksums
from seqpar.errors import SeqparError, SeqparWarning
from seqpar.layout import compared
from seqpar.memory.auto import Choice
from seqpar.memory.offloading import Offloader
from seqpar.memory.settings import Settings, alike_on_all_ranks
from seqpar.mesh import Mesh, resolve
from seqpar.models.calls import facts
from seqpar.models.compile import CompiledBlock
from seqpar.models.origins import Survey
from seqpar.models.plan import BY_THE_PLAN, Entry, Plan, is_in
from seqpar.models.reduction import reduce_in_one_order
from seqpar.models.tensor.runner import with_versions
from seqpar.models.weights import compare_weights
from seqpar.parallel.options import Options


class Start(NamedTuple):
    """What the ranks have agreed on before a pass."""

    mesh: Mesh
    kwargs: dict[str, Any]
    is_new: bool  # to some rank
    users: list[str]  # the modules that run code of the user's on some rank
    numbers: tuple[int, ...]  # that the ranks' checks gave


class SplitModel:
    # What to do about inputs that differ between the ranks of a group.
    SAME_INPUTS = "Give every rank of a group the same whole batch."
    # A trainer's changes to the arguments of each call, for as long as it computes a loss.
    amend: Callable[[dict[str, Any]], dict[str, Any]] | None = None

    MARK = "_seqpar"  # the attribute of the model that holds this
    blocks: dict[str, nn.Module]

    def __init__(self, model: nn.Module) -> None:
        self.model, self.changes = model, Changes()
        self.is_off = False  # while the stock model runs
        self.changes.set(model, self.MARK, self)

    def configure(self, mesh: Mesh, how: Options, memory: Settings, overrides: dict[str, str]) -> None:
        if memory.offload is not None:
            Offloader(memory.offload)  # refuses a folder that cannot be used
        self.mesh, self.how, self.memory, self.overrides = Unsaved(mesh), how, memory, overrides
        self.survey: Any = None  # a Survey, or None where one is due
        self.memory_choice: Choice | None = None  # of the latest pass
        self.ran_whole: str | None = None  # why the latest call was not split
        self._warned: set[str] = set()
        self.forget()

    def forget(self) -> None:
        """Drop what was learned of the model, which has changed."""
        self.compared: set[Hashable] = set()  # the kinds of call that all ranks have made
        self.parted: dict[str, str] = {}

    def remove(self) -> None:
        self.changes.undo()

    def plan(self) -> Plan:
        """Return the plan of the latest call."""
        if self.ran_whole is None:
            return self.split_plan()
        return Plan({"": Entry("gather", f"the latest call ran whole on every rank: {self.ran_whole}")}, 1.0)

    def split_plan(self) -> Plan:
        raise NotImplementedError

    def surveyed(self) -> Survey:
        if self.survey is None or not self.survey.holds():
            self.forget()
            self.adapt()
            self._take_over_compiling()
            self.survey = Survey(self.model)
        return self.survey

    def adapt(self) -> None:
        """Look at the model's modules anew."""

    def compile_layers(self, options: dict[str, Any]) -> None:
        for name, block in self.blocks.items():
            self._compile(name, module_behind(block), options)

    def compiled_block(self, name: str, block: nn.Module, options: dict[str, Any]) -> CompiledBlock:
        return CompiledBlock(name, block, options)

    def _compile(self, name: str, block: nn.Module, options: dict[str, Any]) -> None:
        if "_seqpar_compiled" not in vars(block):
            self.changes.set(block, "_seqpar_compiled", compiled := self.compiled_block(name, block, options))
            self.changes.around(block, "forward", compiled.forward)

    def _take_over_compiling(self) -> None:
        """`block.compile()` and `torch.compile(block)` would trace seqpar's own code around the block."""
        for name, block in self.blocks.items():
            inner = module_behind(block)
            for owner, slot in ((inner, CALL_OVERRIDE), (inner, "forward"), (block, "forward")):
                if (compiler := compiler_of(function := vars(owner).get(slot))) is not None:
                    is_wrapper = owner is not inner
                    self.changes.set(owner, slot, inner.__call__ if is_wrapper else uncompiled_form(function))
                    self._compile(name, inner, options_of(compiler))

    @contextmanager
    def started(self, kwargs: dict[str, Any], kind: Hashable, check: Callable[[], int | None]) -> Iterator[Start]:
        """Stand around a pass. A refusal by `check` is raised on every rank."""
        if in_a_transform():  # in which no collective runs, so ranks cannot tell each other
            raise SeqparError(
                "A split model cannot run under torch.func's jvp, grad or vmap, nor with forward-mode tangents. "
                "Use backward() or torch.autograd.grad, or a copy of the model that is not parallelized."
            )
        mesh, users = resolve(self.mesh.value), self.surveyed().users

        def describe() -> Summary:
            own = [kind not in self.compared, len(users) and zlib.crc32(repr(users).encode()), check() or 0]
            if mesh.sp_size == 1:
                return Summary({}, [0, 0, *own])
            state: dict[str, object] = {"training": self.model.training, "gradients enabled": torch.is_grad_enabled()}
            state |= {"save_memory": alike_on_all_ranks(self.memory), "plan": self.overrides}
            return Summary(state | facts(kwargs), [*stream_checksums(mesh.device), *own])

        try:
            reports = agree(mesh.sp_group, "the model's forward pass", describe)
        except SeqparError as error:
            if "with checksum" not in str(error):
                raise
            raise SeqparError(f"{error}\n{self.SAME_INPUTS}") from None
        _, _, are_new, digests, numbers = zip(*reports, strict=True)
        if len(set(digests)) > 1:
            users = sorted(set().union(*share(mesh.sp_group, users)))
        if any(are_new) and mesh.sp_size > 1:
            compare_weights(self.model, mesh.sp_group)
        if torch.is_grad_enabled():
            reduce_in_one_order(self.model, self.blocks.values())
        self.ran_whole = None
        with ExitStack() as stack:
            kwargs = stack.enter_context(with_versions(kwargs))
            if mesh.sp_size > 1:
                stack.enter_context(shared_streams(mesh.device, reports))
            stack.enter_context(compared())
            yield Start(mesh, kwargs, any(are_new), users if mesh.sp_size > 1 else [], numbers)
        self.compared.add(kind)

    def warn_of_gathers(self, entries: Mapping[str, Entry], blocks: Mapping[str, Any]) -> None:
        """Warn once of each module in the `blocks` that has gathered its tokens unasked."""
        gathered = [
            name
            for name, entry in entries.items()
            if entry.style == "gather" and name not in self._warned and not entry.reason.startswith(BY_THE_PLAN)
        ]
        self._warned.update(gathered)
        if name := next((name for name in gathered if any(is_in(name, each) for each in blocks)), None):
            warnings.warn(
                f"Parts of the blocks of {type(self.model).__name__} need all tokens ({name}: {entries[name].reason}). "
                f"They run exactly, on the gathered sequence: {self.plan().whole_share:.0%} of the activations are not "
                "split. See seqpar.explain(model).",
                SeqparWarning,
                stacklevel=2,
            )
