"""What one call's arguments, and the model's earlier calls, allow its pass to do with the batch."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from seqpar.mesh import Mesh
from seqpar.models.plan import is_in
from seqpar.models.transformers import prefixes, results
from seqpar.models.transformers.anatomy import Anatomy
from seqpar.models.transformers.arranging import Wish
from seqpar.models.transformers.marks import Marks, main_input
from seqpar.models.transformers.padding import SCORED, Gain, History, Mode, needed_in
from seqpar.models.transformers.passes import Pass
from seqpar.parallel.options import Options
from seqpar.partition.runs import count


class Intent:
    """Each rank makes a proposal before the pass, and they take the most careful one."""

    def __init__(self, anatomy: Anatomy, asked: dict[str, Any], kind: tuple, history: History, mesh: Mesh) -> None:
        self.anatomy, self.asked, self.kind, self.history, self.mesh = anatomy, asked, kind, history, mesh
        self.mode, self.wish, self.size = Mode.KEEP, Wish(None, None), (0, 0)
        self.why_apart: str | None = None
        self._key: Hashable = kind  # in the history

    def proposal(self, marks: Marks, how: Options, attention: str, may_share: bool) -> int:
        asked, main = self.asked, main_input(self.asked)
        if main is None:
            return Mode.KEEP
        self.size, is_several = (main.shape[0], main.shape[1]), len(main) > 1 or marks.likely is not None
        if is_several and (reason := self._why_apart(marks, how, may_share)):
            self.why_apart = f"since {reason}"
        deals = marks.likely is not None and self.mesh.sp_size > 1 and not asked.get("return_shards")
        gain = Gain(is_several and self.why_apart is None, deals, len(main) > 1)
        if (needed := needed_in(self.anatomy, asked, marks, gain.shares)) is None and not (gain.shares or deals):
            return Mode.KEEP
        self.wish = Wish(needed, asked if gain.shares else None)
        self._key = *self.kind, results.LOSS in asked, SCORED in asked, needed is None, gain
        mode = self.history.mode(self._key, self.anatomy, attention, self.mesh, gain)
        if gain.shares and mode == Mode.KEEP:
            self.why_apart = "since the model has an attention function of its own"
        return mode + len(Mode) * gain.shares

    def settle(self, proposals: Sequence[int]) -> None:
        if len({each // len(Mode) for each in proposals}) == 1:
            self.mode = Mode(min(proposals) % len(Mode))
        else:
            self.why_apart = "since the ranks differ in their settings or their code"

    def apply_to(self, running: Pass, users: Sequence[str]) -> None:
        """`users` are the modules that run code of the user's."""
        running.why_apart = self.why_apart
        if self.mode == Mode.KEEP:
            return
        running.wish, running.asked_size, running.is_trial = self.wish, self.size, self.mode == Mode.TRY
        running.users = frozenset(name for name in users if not is_in(name, self.anatomy.stack_name))
        keeps, head = self.asked.get("logits_to_keep"), self.anatomy.model.get_output_embeddings()
        is_per_token = SCORED in self.asked or (head is not None and not (isinstance(keeps, Tensor) or keeps))
        running.head_takes_a_tree = is_per_token and not running.users

    def before_a_restart(self, running: Pass) -> None:
        if running.packing.was_mixed:
            self.history.apart.add(self.kind)
        self.history.before_a_restart(self._key, self.anatomy, self.mesh)
        self.mode, self.why_apart = Mode.KEEP, running.why_apart
        if running.packing.shares:
            self.why_apart = "since the model's code needs the rows of the batch"

    def after(self, running: Pass) -> str | None:
        """Remember whether the pass could stay packed, and return what became of its prefixes."""
        if (packing := running.packing) is not None:
            self.history.known[self._key] = not packing.was_read
        if running.why_apart is not None or packing is None or not packing.shares:
            return running.why_apart and f"not shared, {running.why_apart}"
        return f"shared, so {count(packing.row.sources):,} of {len(packing.row.places):,} tokens are computed"

    def _why_apart(self, marks: Marks, how: Options, may_share: bool) -> str | None:
        if not may_share:
            return "share_prefixes is False"
        if self.kind in self.history.apart:
            return "the model's code adds other tensors to its hidden states"
        return prefixes.why_apart(self.anatomy, self.asked, marks, how)
