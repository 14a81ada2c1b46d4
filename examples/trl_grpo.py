"""GRPO with each sequence split over all ranks, which also share the generating. The reward is for writing digits.

torchrun --standalone --nproc-per-node 2 examples/trl_grpo.py [MODEL [STEPS]]
"""

import sys
import tempfile

import torch
from datasets import Dataset
from trl import GRPOConfig

from seqpar.trl import GRPOTrainer

TOPICS = "Paris", "Rome", "The Moon", "The Nile", "Everest", "Jupiter", "Tokyo", "The Titanic"


def digits(completions: list[str], **_: object) -> list[float]:
    """The part of each completion's characters that are digits."""
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct", steps: str = "12") -> None:
    prompts = Dataset.from_list([{"prompt": f"{topic} in numbers:"} for topic in TOPICS])
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            use_cpu=not torch.cuda.is_available(),
            bf16=False,
            gradient_checkpointing=False,
            per_device_train_batch_size=8,  # for each SP group: one prompt's completions
            num_generations=8,
            max_completion_length=8,
            pad_to_multiple_of=None,
            max_steps=int(steps),
            learning_rate=3e-5,
            lr_scheduler_type="constant",
            logging_steps=1,
            save_strategy="no",
        )
        trainer = GRPOTrainer(name, digits, config, prompts)
        trainer.train()
    if trainer.is_world_process_zero():
        for line in trainer.state.log_history[:-1]:
            print(f"step {line['step']}: reward {line['reward']:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
