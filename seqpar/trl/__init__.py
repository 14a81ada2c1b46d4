"""TRL's trainers with each sequence split over an SP group. They take TRL's arguments, and `sp` and `ring`."""

from seqpar.trl.version import require_trl

require_trl()

from seqpar.trl.mixin import SequenceParallelMixin  # noqa: E402
from seqpar.trl.trainers import (  # noqa: E402
    DistillationTrainer,
    DPOTrainer,
    GRPOTrainer,
    KTOTrainer,
    RewardTrainer,
    RLOOTrainer,
    SFTTrainer,
)

__all__ = [
    "DPOTrainer",
    "DistillationTrainer",
    "GRPOTrainer",
    "KTOTrainer",
    "RLOOTrainer",
    "RewardTrainer",
    "SFTTrainer",
    "SequenceParallelMixin",
]
