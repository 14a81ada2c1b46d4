"""transformers' Trainer with each sequence split over all ranks. The one change is the class's name.

torchrun --standalone --nproc-per-node 2 examples/hugging_face_trainer.py [MODEL]
"""

import inspect
import sys
import tempfile
import textwrap

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

import seqpar


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    tokens = AutoTokenizer.from_pretrained(name)(inspect.getsource(textwrap), return_tensors="pt").input_ids[0]
    rows = [{"input_ids": ids, "labels": ids} for ids in tokens[: 6 * 255].split(255)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=not torch.cuda.is_available(),
            per_device_train_batch_size=1,  # for each SP group
            gradient_accumulation_steps=2,
            num_train_epochs=1,
            learning_rate=1e-4,
            logging_steps=1,
            save_strategy="no",
        )
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        trainer = seqpar.Trainer(model, arguments, train_dataset=rows)
        trainer.train()
    if trainer.is_world_process_zero():
        for line in trainer.state.log_history[:-1]:
            print(f"step {line['step']}: loss {line['loss']:.5f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
