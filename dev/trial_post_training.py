"""Measures a rank's peak memory in a step of DPO and of GRPO, beside that of TRL's trainer in one process. Linux only.

python dev/trial_post_training.py [DPO,GRPO [TOKENS [VOCABULARY [HIDDEN [LAYERS]]]]]

Both sides have activation checkpointing and TRL's tiled head. The figure is what the step adds to resident memory,
so it includes the gradients.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import datasets
import torch
import transformers
import trl
from tokenizers import Tokenizer, models, pre_tokenizers

import seqpar.trl
from seqpar.tools.bench.measure import watch_memory

MIB = 2**20
PROMPT = 64


def write_model(folder: str, tokens: int, vocabulary: int, hidden: int, layers: int) -> None:
    words = Tokenizer(models.WordLevel({"<pad>": 0, "<end>": 1} | {str(n): n for n in range(2, 1000)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": hidden, "intermediate_size": 4 * hidden, "num_attention_heads": hidden // 64}
    config = transformers.LlamaConfig(
        **sizes,
        vocab_size=vocabulary,
        num_hidden_layers=layers,
        max_position_embeddings=tokens,
        tie_word_embeddings=True,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def step(name: str, folder: str, tokens: int) -> None:
    """Two rows of `tokens` each: a chosen and a rejected answer, or two completions of a prompt."""
    ids = torch.randint(100, 1000, (2, tokens - PROMPT), generator=torch.Generator().manual_seed(0)).tolist()
    prompt, library = " ".join(["7"] * PROMPT), seqpar.trl if "RANK" in os.environ else trl
    settings = {"use_cpu": True, "bf16": False, "optim": "sgd", "max_steps": 1, "logging_steps": 1}
    settings["save_strategy"] = "no"
    if name == "DPO":
        chosen, rejected = (" " + " ".join(map(str, row[:-1])) + "<end>" for row in ids)
        rows = datasets.Dataset.from_list([{"prompt": prompt, "chosen": chosen, "rejected": rejected}])
        config = trl.DPOConfig(folder, **settings, per_device_train_batch_size=1, max_length=None)
        trainer = library.DPOTrainer(folder, args=config, train_dataset=rows)
        assert trainer.data_collator([trainer.train_dataset[0]])["input_ids"].shape == (2, tokens)
    else:

        def given(prompts: list[str], _: object) -> dict:
            mine = ids[int(os.environ.get("RANK", 0)) :][: len(prompts)]
            return {"prompt_ids": [[7] * PROMPT] * len(prompts), "completion_ids": mine, "logprobs": None}

        def reward(completion_ids: list[list[int]], **_: object) -> list[int]:
            return [row[0] for row in completion_ids]

        config = trl.GRPOConfig(folder, **settings, per_device_train_batch_size=2, num_generations=2)
        config.pad_to_multiple_of = None
        rows = datasets.Dataset.from_list([{"prompt": prompt}])
        trainer = library.GRPOTrainer(folder, reward, config, rows, rollout_func=given)
    peak = watch_memory(torch.device("cpu"))
    trainer.train()
    print(f"\npeak {peak()} bytes")


def main(
    names: str = "DPO,GRPO", tokens: str = "8192", vocabulary: str = "150000", hidden: str = "128", layers: str = "2"
) -> None:
    # Or glibc keeps freed tensors resident.
    os.environ.update(MALLOC_MMAP_THRESHOLD_="65536", HF_HUB_DISABLE_TELEMETRY="1", TRL_EXPERIMENTAL_SILENCE="1")
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # or most of the time goes to page faults
    torchrun, ratios = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"], []
    with tempfile.TemporaryDirectory() as folder:
        write_model(folder, int(tokens), int(vocabulary), int(hidden), int(layers))
        for name in names.split(","):
            peaks = []
            for launcher in ([], torchrun):
                command = [sys.executable, *launcher, str(Path(__file__)), "step", name, folder, tokens]
                printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
                peaks.append(max(map(int, re.findall(r"peak (\d+) bytes", printed))) / MIB)
                print(f"{name} on {len(peaks)} rank(s): {peaks[-1]:.0f} MiB", flush=True)
            ratios.append(peaks[1] / peaks[0])
            print(
                f"{name}: stock {peaks[0]:.0f} MiB, the larger of 2 ranks {peaks[1]:.0f} MiB, {ratios[-1]:.2f}",
                flush=True,
            )
    sys.exit(max(ratios) > 0.6)


if __name__ == "__main__":
    if sys.argv[1:2] == ["step"]:
        step(sys.argv[2], sys.argv[3], int(sys.argv[4]))
    else:
        main(*sys.argv[1:])
