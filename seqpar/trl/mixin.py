"""What turns one of TRL's trainers into a sequence-parallel one. TRL's losses and loops run unchanged."""

import copy
import warnings
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import accelerate.utils
import trl
from torch import nn
from transformers import PreTrainedModel

from seqpar._compat import trl as private
from seqpar._runtime.changes import Changes, Unsaved
from seqpar.errors import SeqparError, SeqparWarning
from seqpar.integrations.groups import GroupAccelerator
from seqpar.integrations.trainer import Trainer
from seqpar.memory.losses import IGNORED
from seqpar.models.parallelize import parallel_model_in, parallelize
from seqpar.trl.batches import prepare_by_prompt
from seqpar.trl.heads import divergence_on_shards, narrow_tiles, split_fused_head
from seqpar.trl.rollouts import Rollouts, count_by_groups

private.note_given_sizes(trl.GRPOConfig)
private.note_given_sizes(trl.RLOOConfig)
# TRL's trainers import these by name, to gather from all processes.
_GATHERS = {"gather": accelerate.utils.gather, "gather_object": accelerate.utils.gather_object}


class SequenceParallelMixin(Trainer):
    """Makes a subclass of one of TRL's trainers split its sequences. Name it as the first base.

    The policy is split, and so are reference, teacher and reward models. An SP group counts as one device.

    Args:
        sp, ring: As for `seqpar.init`. All others go to the other base.

    Example:
        >>> class Mine(seqpar.trl.SequenceParallelMixin, trl.DPOTrainer):
        ...     pass
        >>> trainer = Mine(name, args=trl.DPOConfig(folder), train_dataset=pairs, sp=2)
    """

    _shares_generation = True

    def __init__(self, *args: Any, sp: int | None = None, ring: int | Literal["auto"] = 1, **kwargs: Any) -> None:
        self._split: list[nn.Module] = []
        if isinstance(self, trl.KTOTrainer):
            self._around(private.PREPARE_DATASET, self._pair_across_groups)
        super().__init__(*args, sp=sp, ring=ring, **kwargs)
        if isinstance(self, trl.DistillationTrainer):  # it keeps one generation's rows to print, and counted every rank
            logs, rows = getattr(self, private.LOGS), self.get_total_train_batch_size(self.args)
            logs.update({name: deque(maxlen=rows) for name in logs})

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        self._around(private.PRECOMPUTE, self._precompute)
        if private.generates(self):
            if isinstance(self.args, trl.GRPOConfig | trl.RLOOConfig):
                count_by_groups(self.args, self.mesh)
                self._around(private.PREPARE_INPUTS, partial(prepare_by_prompt, self))
            rollouts = Rollouts(self, self._seeing)
            self._around(private.GENERATE, rollouts.generate)
            self._around(private.REWARDS, rollouts.rewards)
            self._around(private.SCORE, rollouts.score)
            for name in (private.GENERATE, private.SCORE):
                self._around(name, self._by_group)
        if isinstance(self, trl.DistillationTrainer):
            self._around(private.LOSS, partial(divergence_on_shards, self))
        if isinstance(self, trl.SFTTrainer):
            self._around("prediction_step", self._weigh_by_targets)

    def _seeing(self, processes: GroupAccelerator) -> Changes:
        self._split_models()
        changes, before = super()._seeing(processes), vars(self).get("_gathers", _GATHERS)
        # In a generation every rank has its own rows, and code that exchanges them needs all ranks' answers.
        now = {name: getattr(processes, name) for name in _GATHERS} if processes is self._groups else _GATHERS
        changes.set(self, "_gathers", now)
        for name, function in before.items():
            for module in private.modules_with(self, name, function):
                changes.set(module, name, now[name])
        narrow_tiles(changes)
        return changes

    def _split_models(self) -> None:
        """At their first use: TRL makes some models, and gives them its head, late in its `__init__`."""
        frozen = [getattr(self, "ref_model", None), *getattr(self, "teacher_models", {}).values()]
        for wrapper in (self.model, *frozen, *getattr(self, "reward_funcs", ())):
            modules = wrapper.modules() if isinstance(wrapper, nn.Module) else ()
            model = next((each for each in modules if isinstance(each, PreTrainedModel)), None)
            if model is not None and not any(model is each for each in self._split):
                self._split.append(model)
                fused = model.forward
                if self._parallelize(model):
                    split_fused_head(model, fused)

    def _parallelize(self, model: nn.Module) -> bool:
        if (parallel := parallel_model_in(model)) is not None:
            parallel.mesh = Unsaved(self.mesh)
            return True
        policy = parallel_model_in(self.model)
        how, plan = policy.how, policy.planner.overrides if type(model) is type(policy.anatomy.model) else None
        try:
            options = {"kernel": how.kernel, "route": how.route, "share_prefixes": policy.share_prefixes}
            parallelize(model, policy.memory, plan=plan, mesh=self.mesh, **options)
        except SeqparError as error:
            message = f"The frozen {type(model).__name__} runs whole on every rank, which is exact but slow. {error}"
            warnings.warn(message, SeqparWarning, stacklevel=2)
            return False
        return True

    def _precompute(self, method: Callable[..., Any], /, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """All ranks read the file that the first writes, but a dataset in memory names another file on each."""

        def path_of_first_rank(key: str) -> str:
            once.undo()  # later files are each rank's own
            return accelerate.utils.broadcast_object_list([getattr(dataset, private.CACHE_PATH)(key)])[0]

        with self._seeing(self._groups), Changes() as once:
            once.set(dataset, private.CACHE_PATH, path_of_first_rank)
            return method(dataset, *args, **kwargs)

    def _pair_across_groups(
        self, method: Callable[..., Any], /, dataset: Any, processing_class: Any, args: Any, *rest: Any
    ) -> Any:
        """KTO pairs each prompt with another row's answer from the same batch, which on one device has all the rows."""
        mesh, args = getattr(self, "mesh", None) or getattr(self, "_earlier_mesh", None), copy.copy(args)
        sp = mesh.sp_size if mesh else self._sizes[0]
        if isinstance(sp, int) and 0 < sp <= args.world_size:  # other sizes are refused when the mesh is made
            args.per_device_train_batch_size *= args.world_size // sp
        return method(dataset, processing_class, args, *rest)

    def _weigh_by_targets(
        self, method: Callable[..., Any], /, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """SFT's loss in evaluation is a mean over one group's targets. On one device it is over those of all."""
        loss, *rest = method(model, inputs, *args, **kwargs)
        if self.mesh.dp_size > 1 and self.compute_loss_func is None and loss is not None:
            targets = inputs["shift_labels"] if "shift_labels" in inputs else inputs["labels"][:, 1:]
            mine = (targets != IGNORED).sum().to(loss.device)
            loss = loss * mine / self._groups.reduce(mine).clamp(min=1) / self._groups.portion
        return loss, *rest
