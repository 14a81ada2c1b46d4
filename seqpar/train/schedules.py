"""How long a run is, and its learning rate at each step. Both follow from the config and the position alone."""

import inspect
import math
import warnings
from fractions import Fraction
from typing import Any

import torch

from seqpar.errors import SeqparError
from seqpar.train.checkpoints import Position
from seqpar.train.config import Train

_OWN = "constant", "linear", "cosine"


class Schedule:
    """For a run that is at `position`, with `epoch` rows in an epoch."""

    def __init__(self, train: Train, epoch: int, position: Position) -> None:
        self.train, self.steps, self.sequences = train, train.steps, None
        if train.epochs is not None:
            self.sequences = math.ceil(Fraction(str(train.epochs)) * epoch)
            self.steps = position.step + math.ceil(Fraction(self.sequences - position.sequences, train.batch_size))
            if self.sequences < position.sequences:
                raise SeqparError(
                    f"train.epochs={train.epochs:g}, but the run has done {position.sequences / epoch:.3g} already. "
                    "Use at least that many."
                )
        self.warmup = train.warmup_steps or math.ceil(Fraction(str(train.warmup_ratio)) * self.steps)
        self._scheduler: Any = None
        self._at = 1  # the step whose rate the scheduler holds
        if train.schedule in _OWN and train.schedule_options:
            raise SeqparError(f"train.schedule={train.schedule} has no train.schedule_options. Leave them out.")
        if train.schedule not in _OWN:
            try:
                self._library_rate(1)
            except (ValueError, TypeError, KeyError, ArithmeticError) as error:
                raise self._refusal(error) from None

    def batch_size(self, position: Position) -> int:
        """A run of whole epochs ends on a short step, so that no row is taken once more than the others."""
        left = self.train.batch_size if self.sequences is None else self.sequences - position.sequences
        return min(self.train.batch_size, left)

    def rate(self, step: int) -> float:
        """Of a step counted from 1. Our decays would reach their floor one step after the last, so none is wasted."""
        train, from_torch = self.train, self.train.schedule[0].isupper()
        if step <= self.warmup and (from_torch or train.schedule in _OWN):
            return train.lr * step / self.warmup
        if train.schedule not in _OWN:
            try:
                return self._library_rate(step - self.warmup * from_torch)
            except (ValueError, TypeError, KeyError, ArithmeticError) as error:
                raise self._refusal(error) from None
        done = (step - 1 - self.warmup) / (self.steps - self.warmup)
        left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[train.schedule]
        return train.lr * (1 - (1 - train.min_lr_ratio) * (1 - left))

    def _refusal(self, error: Exception) -> SeqparError:
        return SeqparError(
            f"train.schedule={self.train.schedule} refuses its settings: {error}. Mend train.schedule_options."
        )

    def _library_rate(self, step: int) -> float:
        """The library's scheduler drives an optimizer of nothing, and is wound forward after a resume."""
        if self._scheduler is None or self._at > step:
            self._scheduler, self._at = self._make(torch.optim.SGD([torch.zeros(1)], self.train.lr)), 1
        with warnings.catch_warnings(action="ignore"):  # that its optimizer has taken no step
            while self._at < step:
                self._scheduler.step()
                self._at += 1
        return float(self._scheduler.get_last_lr()[0])

    def _make(self, optimizer: torch.optim.Optimizer) -> Any:
        train, length = self.train, max(self.steps - self.warmup, 1)
        floor = train.lr * train.min_lr_ratio
        if train.schedule[0].isupper():
            make = getattr(torch.optim.lr_scheduler, train.schedule)
            known = {"T_max": length, "total_steps": length, "total_iters": length, "max_lr": train.lr}
            known |= {"cycle_momentum": False}
            floors = {"eta_min": floor, "base_lr": floor}
        else:
            from transformers.optimization import TYPE_TO_SCHEDULER_FUNCTION
            from transformers.trainer_utils import SchedulerType

            make = TYPE_TO_SCHEDULER_FUNCTION[SchedulerType(train.schedule)]
            known = {"num_warmup_steps": self.warmup, "num_training_steps": self.steps}
            floors = {"min_lr_ratio": train.min_lr_ratio, "lr_end": floor}
            floors |= {} if "min_lr" in train.schedule_options else {"min_lr_rate": train.min_lr_ratio}
        accepted = inspect.signature(make).parameters
        if train.min_lr_ratio and not floors.keys() & accepted.keys():
            raise ValueError("it has no floor for train.min_lr_ratio to set")
        if refused := [key for key in ("last_epoch", "cycle_momentum") if key in train.schedule_options]:
            raise ValueError(f"{refused[0]} cannot be set here")
        given = {key: value for key, value in (known | floors).items() if key in accepted}
        return make(optimizer, **given | train.schedule_options)
