"""transformers' Trainer, with each SP group standing for one device."""

import os
from functools import partial
from typing import Any, Literal

import torch
import transformers
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import gather_object, recursively_apply
from torch import Tensor
from torch.utils.data import DataLoader
from transformers.trainer_utils import seed_worker

from seqpar._compat.transformers import keep_data_loader
from seqpar._runtime.changes import Unsaved
from seqpar.errors import SeqparError
from seqpar.mesh import init
from seqpar.models.parallelize import parallel_model_in, parallelize


class Trainer(transformers.Trainer):
    """Takes `sp` and `ring`, as `seqpar.init` does, and parallelizes the model. Batch sizes are per SP group.

    The loss needs no correction. Trainer counts each target once per rank, which is `sp` times too often, and then
    multiplies by the number of ranks, which is `sp` times the number of groups.
    """

    def __init__(self, *args: Any, sp: int | None = None, ring: int | Literal["auto"] = 1, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._refuse_other_splits()
        self.mesh = init(sp, ring, device=self.args.device.type)
        if (parallel := parallel_model_in(self.model)) is None:
            parallelize(self.model, mesh=self.mesh)  # type: ignore[type-var]
        else:
            parallel.mesh = Unsaved(self.mesh)
        self.accelerator.prepare_data_loader = self._deal_rows
        self.accelerator.gather_for_metrics = self.gather_function = self._gather_groups

    def _refuse_other_splits(self) -> None:
        args = self.args
        faults = {
            "model_init makes models that are not parallelized. Pass model= instead": self.model_init is not None,
            "train_sampling_strategy='batch_rebalance' gives the ranks of a group different rows. Use another": (
                getattr(args, "train_sampling_strategy", None) == "batch_rebalance"
            ),
            "dispatch_batches=True gives the ranks of a group different rows. Leave it out": (
                self.accelerator.dispatch_batches
            ),
            "split_batches=True divides a batch by the number of ranks. Leave it out": self.accelerator.split_batches,
            "Trainer's own tensor, context or sequence parallelism is on. Turn it off": (
                self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1
            ),
            f"one process has {args.n_gpu} GPUs. Launch one rank per GPU, with torchrun": args.n_gpu > 1,
            "Trainer does not see the launcher's other ranks. On a CPU, pass use_cpu=True": (
                int(os.environ.get("WORLD_SIZE", args.world_size)) != args.world_size
            ),
        }
        for fault, present in faults.items():
            if present:
                raise SeqparError(f"seqpar.Trainer cannot run: {fault}.")

    def get_total_train_batch_size(self, args: transformers.TrainingArguments) -> int:
        return super().get_total_train_batch_size(args) // self.mesh.sp_size

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        return super().floating_point_ops(inputs) // self.mesh.sp_size

    def _track_num_input_tokens(self, inputs: dict[str, Any]) -> None:
        before = self.state.num_input_tokens_seen
        super()._track_num_input_tokens(inputs)
        self.state.num_input_tokens_seen = before + (self.state.num_input_tokens_seen - before) // self.mesh.sp_size

    def prediction_step(
        self, model: Any, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Any, Any, Any]:
        """A parallelized model gathers its logits only when it has no labels, so metrics cost a second pass."""
        labels = [inputs.get(name) for name in self.label_names]
        if prediction_loss_only or not labels or any(label is None for label in labels):
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        rest = {name: value for name, value in inputs.items() if name not in self.label_names}
        loss = super().prediction_step(model, inputs, True, ignore_keys)[0]
        logits = super().prediction_step(model, rest, False, ignore_keys)[1]
        return loss, logits, self._prepare_input(labels[0] if len(labels) == 1 else tuple(labels))

    def _deal_rows(self, loader: DataLoader, device_placement: bool | None = None) -> DataLoader:
        accelerator, mesh = self.accelerator, self.mesh
        if loader.worker_init_fn is not None:
            loader.worker_init_fn = partial(seed_worker, num_workers=loader.num_workers, rank=mesh.dp_rank)
        prepared = prepare_data_loader(
            loader,
            accelerator.device,
            num_processes=mesh.dp_size,
            process_index=mesh.dp_rank,
            put_on_device=True,
            rng_types=list(accelerator.rng_types),
            dispatch_batches=False,
            even_batches=accelerator.even_batches,
            use_seedable_sampler=accelerator.use_seedable_sampler,
            data_seed=accelerator.dataloader_config.data_seed,
            non_blocking=accelerator.non_blocking,
            use_stateful_dataloader=accelerator.use_stateful_dataloader,
        )
        keep_data_loader(accelerator, prepared)
        return prepared

    def _gather_groups(self, data: Any, use_gather_object: bool = False) -> Any:
        """One copy from each group, without the rows that only fill up the last batch."""
        mesh, state = self.mesh, self.accelerator.gradient_state
        real = slice(state.remainder if state.end_of_dataloader and state.remainder > 0 else None)
        if use_gather_object or self.args.eval_use_gather_object:
            return [row for rows in gather_object([data])[:: mesh.sp_size] for row in rows][real]

        def gather(x: Tensor) -> Tensor:
            everyone = self.accelerator.gather(torch.atleast_1d(x))
            return everyone.unflatten(0, (mesh.dp_size, mesh.sp_size, -1))[:, 0].flatten(0, 1)[real]

        return recursively_apply(gather, data)
