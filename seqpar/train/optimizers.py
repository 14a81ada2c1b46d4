"""The optimizers of torch, transformers and bitsandbytes, by name."""

import inspect
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from seqpar._compat.deepspeed import partitioned_shape
from seqpar.errors import SeqparError
from seqpar.train.adam8bit import AdamW8bit, fits_8_bits
from seqpar.train.config import Config, Train
from seqpar.train.frozen import require_bitsandbytes
from seqpar.train.towers import seeing_parts

# These look at a whole matrix at once. The others treat each number alone, so they may be sharded in any way.
_NEED_MATRICES = "adafactor", "torch_adafactor", "muon"
# In a group of weights that has a rate of its own.
SHARE_OF_LR = "share_of_lr"
_OURS = "params", "lr", "betas", "weight_decay", "maximize", "differentiable", "relative_step", "warmup_init"


def make_optimizers(model: nn.Module, train: Train) -> list[Optimizer]:
    """Return one, or two where the chosen optimizer is only for some matrices and AdamW takes the rest."""
    trained = [p for p in model.parameters() if p.requires_grad]
    towers = (
        {id(p) for part in seeing_parts(model).values() for p in part.parameters()}
        if train.tower_lr is not None
        else ()
    )
    if train.optimizer not in ("muon", "adamw_8bit"):
        return [_make(train.optimizer, trained, train, train.optimizer_options, towers)]
    own = matrices_for(train.optimizer, model)
    matrices, others = ([p for p in trained if (id(p) in own) == wanted] for wanted in (True, False))
    parts = (train.optimizer, matrices, train.optimizer_options), ("adamw", others, dict[str, Any]())
    return [_make(name, parameters, train, options, towers) for name, parameters, options in parts if parameters]


def set_rate(optimizer: Any, lr: float) -> None:
    """`lr` is the schedule's rate for `train.lr`."""
    for group in optimizer.param_groups:
        group["lr"] = lr * group.get(SHARE_OF_LR, 1)


def matrices_for(name: str, model: nn.Module) -> set[int]:
    """Return the ids of the weights that Muon or 8-bit AdamW takes. Neither suits an embedding's rare updates."""
    tables = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)}
    if name == "adamw_8bit":
        return {id(p) for p in model.parameters() if fits_8_bits(p.shape)} - tables
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return {id(p) for layers in lists for p in layers.parameters() if p.ndim == 2} - tables


def check_optimizer(config: Config) -> None:
    """Refuse a setting that the optimizer lacks, before any weights are read."""
    train, name = config.train, config.train.optimizer
    if name in _NEED_MATRICES and config.parallel.engine != "ddp":
        raise SeqparError(
            f"train.optimizer={name} works on whole matrices, which parallel.engine={config.parallel.engine} cuts up. "
            "Use parallel.engine=ddp, or another optimizer."
        )
    if name == "adamw_8bit":
        require_bitsandbytes("train.optimizer=adamw_8bit")
        if config.parallel.engine == "deepspeed":
            raise SeqparError(
                "train.optimizer=adamw_8bit rounds each row of a weight on its own, and DeepSpeed joins all rows. Use "
                "parallel.engine=fsdp."
            )
    taken = _shared("adamw" if name == "muon" else name, train)
    for key in ("betas", "eps"):
        if key not in taken and getattr(train, key) != Train.model_fields[key].default:
            raise SeqparError(f"train.{key} does nothing with train.optimizer={name}. Use train.optimizer_options.")
    known = [key for key in inspect.signature(_kind(name)).parameters if key not in (*_OURS, *_shared(name, train))]
    if unknown := sorted(train.optimizer_options.keys() - set(known)):
        raise SeqparError(
            f"train.optimizer_options has {unknown[0]}, which is not for it to set with train.optimizer={name}. Use "
            f"some of {', '.join(known)}, and train.lr, train.betas, train.eps and train.weight_decay."
        )
    parameter = nn.Parameter(torch.ones(2, 2))
    parameter.grad = torch.ones(2, 2)
    options = {key: value for key, value in train.optimizer_options.items() if key != "capturable"}
    try:
        _make(name, [parameter], train, options).step()
    except (ValueError, TypeError, RuntimeError, IndexError) as error:
        raise SeqparError(
            f"train.optimizer={name} refuses its settings: {error}. Mend train.optimizer_options."
        ) from None


def _kind(name: str) -> Any:
    if name == "adamw_8bit":
        return AdamW8bit
    if name == "adafactor":
        from transformers.optimization import Adafactor

        return Adafactor
    return next(
        getattr(torch.optim, kind)
        for kind in dir(torch.optim)
        if kind[0].isupper() and kind.lower() == name.removeprefix("torch_")
    )


def _shared(name: str, train: Train) -> dict[str, Any]:
    """Those of the run's own settings that mean to this optimizer what they mean to AdamW."""
    accepted = () if name in _NEED_MATRICES else inspect.signature(_kind(name)).parameters
    return {key: getattr(train, key) for key in ("betas", "eps") if key in accepted}


def _make(
    name: str, parameters: Iterable[nn.Parameter], train: Train, options: dict[str, Any], towers: Container[int] = ()
) -> Optimizer:
    groups: dict[tuple[bool, Any, bool], list[nn.Parameter]] = {}
    for p in parameters:  # a fused step takes the weights of one mesh
        key = len(partitioned_shape(p) or p.shape) > 1, getattr(p, "device_mesh", None), id(p) in towers
        groups.setdefault(key, []).append(p)
    ours: dict[str, dict[str, Any]] = {
        "adamw": {"fused": not options.get("foreach")},
        "adafactor": {"scale_parameter": False, "relative_step": False},  # as transformers' Trainer has it
        "muon": {"adjust_lr_fn": "match_rms_adamw"},  # so that one learning rate serves it and AdamW
    }
    listed = [{"params": params, "weight_decay": train.weight_decay * key[0]} for key, params in groups.items()]
    for group, (*_, is_tower) in zip(listed, groups, strict=True):
        group |= {SHARE_OF_LR: (train.tower_lr or 0) / train.lr} if is_tower else {}
    return _kind(name)(listed, lr=train.lr, **_shared(name, train), **ours.get(name, {}) | options)
