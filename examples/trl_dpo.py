"""DPO with each sequence split over all ranks. The model learns to prefer a bare number to a wordy answer.

torchrun --standalone --nproc-per-node 2 examples/trl_dpo.py [MODEL]
"""

import sys
import tempfile

import torch
from datasets import Dataset
from trl import DPOConfig

from seqpar.trl import DPOTrainer


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    pairs = [
        {
            "prompt": f"Question: What is {a} + {b}?\nAnswer:",
            "chosen": f" {a + b}",
            "rejected": " Let me think about it.",
        }
        for a in range(4)
        for b in range(3)
    ]
    with tempfile.TemporaryDirectory() as folder:
        config = DPOConfig(
            folder,
            use_cpu=not torch.cuda.is_available(),
            bf16=False,
            per_device_train_batch_size=2,  # for each SP group
            num_train_epochs=1,
            learning_rate=1e-5,
            logging_steps=1,
            save_strategy="no",
        )
        trainer = DPOTrainer(name, args=config, train_dataset=Dataset.from_list(pairs))
        trainer.train()
    if trainer.is_world_process_zero():
        for line in trainer.state.log_history[:-1]:
            print(f"step {line['step']}: loss {line['loss']:.5f} margin {line['rewards/margins']:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
