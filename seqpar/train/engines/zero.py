"""DeepSpeed ZeRO. It is not told about SP: untold, it averages over all ranks, which is exact."""

import math
import os
from collections.abc import Callable, Iterable
from datetime import timedelta
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine import TorchCheckpointEngine
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.fp16.loss_scaler import LossScaleConfig, LossScaler
from deepspeed.runtime.zero.config import ZeroStageEnum
from deepspeed.utils import safe_get_full_fp32_param, safe_set_full_fp32_param, safe_set_local_fp32_param
from deepspeed.utils.tensor_fragment import fragment_address
from torch import Tensor, nn

from seqpar._compat.deepspeed import around_recovery_script, partitioned_shape, set_clipping
from seqpar.errors import SeqparError
from seqpar.integrations.deepspeed_start import require_same_accelerator, start_deepspeed
from seqpar.mesh import Mesh
from seqpar.train import files
from seqpar.train.config import Config
from seqpar.train.engines.base import Engine, Values, assign, own_loss
from seqpar.train.engines.dcp import cannot_load
from seqpar.train.engines.zero_settings import zero_settings
from seqpar.train.optimizers import SHARE_OF_LR, make_optimizers, set_rate
from seqpar.train.ranks import together
from seqpar.train.weights import Part

_TAG = "deepspeed"
_SETTINGS = "betas", "eps", "weight_decay", SHARE_OF_LR
_PLAIN_DATA = [LossScaler, LossScaleConfig, ZeroStageEnum, fragment_address]


class _Files(TorchCheckpointEngine):
    """Loads no code, and keeps a failed write for later: raising it would leave the other ranks in a barrier."""

    failure: BaseException | None = None

    def attempt(self, write: Callable[..., object], *args: Any) -> None:
        try:
            write(*args)
        except (OSError, RuntimeError) as error:
            self.failure = self.failure or error

    def save(self, state_dict: Any, path: str) -> None:
        def write() -> None:
            with open(path, "wb") as file:
                torch.save(state_dict, file)
                file.flush()
                os.fsync(file.fileno())

        self.attempt(write)

    def load(self, path: str, map_location: Any = None, mmap: bool = False) -> Any:
        with torch.serialization.safe_globals(_PLAIN_DATA):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)


class Zero(Engine):
    def __init__(self, config: Config, mesh: Mesh) -> None:
        super().__init__(config, mesh)
        self.settings, self.linear = zero_settings(config, dist.get_world_size()), nn.functional.linear
        self.engine: Any = None
        self.stage = self.settings["zero_optimization"]["stage"]
        self.format = (
            f"parallel.engine=deepspeed, parallel.zero_stage={self.stage} and train.dtype={config.train.dtype} on "
            f"{dist.get_world_size()} rank(s)"
        )
        require_same_accelerator(mesh)
        start_deepspeed(mesh)
        try:
            DeepSpeedConfig(self.settings)
        except (ValueError, AssertionError, TypeError) as error:
            said = " ".join(line.strip() for line in str(error).splitlines() if "https://" not in line)
            raise SeqparError(f"DeepSpeed refuses {config.parallel.deepspeed_config}: {said}. Mend it.") from None

    def start(self, model: nn.Module, weights: Iterable[Part]) -> None:
        dtype = getattr(torch, self.config.train.dtype)
        for part in weights:
            filled = nn.ParameterList()
            for slot, value in part:
                is_parameter = isinstance(slot.get(), nn.Parameter)
                assign(slot, value.to(dtype) if is_parameter and dtype != torch.float32 else value, self.mesh.device)
                filled.extend([slot.get()] * is_parameter)
            if self.stage == 3 and filled:
                deepspeed.zero.Init(module=filled, config_dict_or_path=self.settings, dtype=dtype)
        (optimizer,) = make_optimizers(model, self.config.train)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=self.settings)
        self.engine = engine
        engine.seq_data_parallel_group.set_timeout(timedelta(seconds=self.config.parallel.timeout))
        self.files = engine.checkpoint_engine = _Files()
        around_recovery_script(engine, self.files.attempt)
        if dtype != torch.float32:  # DeepSpeed made its master weights from the rounded ones
            for part in weights:
                for slot, value in part:
                    if slot.get().requires_grad:
                        self._set_master(slot.get(), value)

    def _set_master(self, weight: Tensor, value: Tensor) -> None:
        if self.stage < 3:
            safe_set_full_fp32_param(weight, value.to(self.mesh.device))
            return
        # DeepSpeed's own cut fails on a weight that does not divide by the ranks.
        ranks = dist.get_world_size()
        parts = nn.functional.pad(value.flatten(), (0, -value.numel() % ranks)).view(ranks, -1)
        safe_set_local_fp32_param(weight, parts[dist.get_rank()].to(self.mesh.device))

    def accumulate(self, batch: dict[str, Tensor], scale: float, values: Values = own_loss, *, last: bool) -> Tensor:
        self.engine.set_gradient_accumulation_boundary(last)
        found = values(self.engine(**batch))
        self.engine.backward(found[0] * scale, scale_wrt_gas=False)
        if not last:
            self.engine.step()  # only counts the pass
        return found.detach()

    def update(self, lr: float) -> float:
        set_rate(self.engine.optimizer, lr)
        self.engine.step()
        return float(self.engine.get_global_grad_norm()) if self.engine.was_step_applied() else math.inf

    def infer(self, batch: dict[str, Any]) -> Any:
        return self.engine(**batch)

    def whole(self, tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            return safe_get_full_fp32_param(tensor).detach()
        with deepspeed.zero.GatheredParameters([tensor], enabled=partitioned_shape(tensor) is not None):
            return tensor.detach().clone()

    def learned(self) -> Iterable[Tensor]:
        return (self.whole(p) for p in self.engine.module.parameters() if p.requires_grad)

    def optimizer_states(self) -> Iterable[dict[str, Any]]:
        return self.engine.optimizer.optimizer.state.values()

    def save(self, folder: Path) -> None:
        def make_folder() -> None:
            with files.writing(folder.parent):
                (folder / _TAG).mkdir(exist_ok=True)

        def report() -> None:
            if self.files.failure is not None:
                raise files.cannot_write(folder.parent, self.files.failure)

        together("saving a checkpoint", make_folder)
        self.files.failure = None
        self.engine.save_checkpoint(str(folder), _TAG, save_latest=False, exclude_frozen_parameters=True)
        together("saving a checkpoint", report)

    def load(self, folder: Path, step: int) -> None:
        def look() -> None:
            """DeepSpeed reads between collectives, where one rank's error would hang the others."""
            for path in sorted((folder / _TAG).glob("*.pt"))[dist.get_rank() :: dist.get_world_size()]:
                try:
                    self.files.load(str(path), mmap=True)
                except Exception as error:  # unpickling damaged bytes can raise anything
                    raise cannot_load(folder, f"{path.name} is damaged, or holds more than plain data") from error

        together("reading a checkpoint", look)
        optimizer = self.engine.optimizer
        wanted = [{key: group[key] for key in _SETTINGS if key in group} for group in optimizer.param_groups]
        # Not strict, because frozen weights are not saved.
        self.engine.load_checkpoint(str(folder), _TAG, load_module_strict=False)
        # That also brought back the settings of the run that saved it.
        for group, settings in zip(optimizer.param_groups, wanted, strict=True):
            group.update(settings)
        set_clipping(self.engine, self.settings["gradient_clipping"])

    def close(self) -> None:
        nn.functional.linear = self.linear  # ZeRO-3 replaces it for the whole process
        if self.engine is not None:
            self.engine.destroy()
            self.engine = None
