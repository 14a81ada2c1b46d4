"""The trainers: each is the mixin before TRL's class."""

import trl

from seqpar.trl.mixin import SequenceParallelMixin


class SFTTrainer(SequenceParallelMixin, trl.SFTTrainer):
    """TRL's trainer for supervised fine-tuning, on split sequences.

    Args:
        sp, ring: As for `seqpar.init`. All others are those of `trl.SFTTrainer`.

    Example:
        >>> trainer = seqpar.trl.SFTTrainer(name, trl.SFTConfig(folder), train_dataset=texts, sp=2)
    """


class DPOTrainer(SequenceParallelMixin, trl.DPOTrainer):
    """TRL's trainer for direct preference optimization, on split sequences. The reference model is split too.

    Args:
        sp, ring: As for `seqpar.init`. All others are those of `trl.DPOTrainer`.

    Example:
        >>> trainer = seqpar.trl.DPOTrainer(name, args=trl.DPOConfig(folder), train_dataset=pairs, sp=2)
    """


class KTOTrainer(SequenceParallelMixin, trl.KTOTrainer):
    """TRL's trainer for learning from answers marked good or bad, on split sequences. The reference model is split too.

    Args:
        sp, ring: As for `seqpar.init`. All others are those of `trl.KTOTrainer`.

    Example:
        >>> trainer = seqpar.trl.KTOTrainer(name, args=trl.KTOConfig(folder), train_dataset=marked, sp=2)
    """


class RewardTrainer(SequenceParallelMixin, trl.RewardTrainer):
    """TRL's trainer for reward models, on split sequences.

    Args:
        sp, ring: As for `seqpar.init`. All others are those of `trl.RewardTrainer`.

    Example:
        >>> trainer = seqpar.trl.RewardTrainer(name, trl.RewardConfig(folder), train_dataset=pairs, sp=2)
    """


class GRPOTrainer(SequenceParallelMixin, trl.GRPOTrainer):
    """TRL's trainer for GRPO, on split sequences. A group's ranks share the prompts out to generate.

    Args:
        sp, ring: As for `seqpar.init`. All others are those of `trl.GRPOTrainer`.

    Example:
        >>> trainer = seqpar.trl.GRPOTrainer(name, reward, trl.GRPOConfig(folder), train_dataset=prompts, sp=2)
    """


class RLOOTrainer(SequenceParallelMixin, trl.RLOOTrainer):
    """TRL's trainer for RLOO, on split sequences. A group's ranks share the prompts out to generate.

    Args:
        sp, ring: As for `seqpar.init`. All others are those of `trl.RLOOTrainer`.

    Example:
        >>> trainer = seqpar.trl.RLOOTrainer(name, reward, trl.RLOOConfig(folder), train_dataset=prompts, sp=2)
    """


class DistillationTrainer(SequenceParallelMixin, trl.DistillationTrainer):
    """TRL's trainer for distillation, on split sequences. The teachers are split too.

    Args:
        sp, ring: As for `seqpar.init`. All others are those of `trl.DistillationTrainer`.

    Example:
        >>> trainer = seqpar.trl.DistillationTrainer(name, teacher, train_dataset=prompts, sp=2)
    """
