"""A small run, and ranks that start in a moment, for the scripts that put the trainer on trial."""

import json
import multiprocessing
import os
import random
import socket
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from seqpar.cli import main

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(
    ["__main__", "seqpar.train.loop", "torch.utils.tensorboard", "matplotlib.figure", "torch._dynamo", "deepspeed"]
)


def write_corpus(path: Path, documents: int) -> None:
    chance, words = random.Random(0), "a long context needs the same gradient on every rank of one group".split()
    with path.open("w") as file:
        for _ in range(documents):
            print(json.dumps({"text": " ".join(chance.choices(words, k=chance.randint(5, 200)))}), file=file)


def write_run(folder: Path, width: int = 48, layers: int = 2) -> Path:
    """A random Llama, a tokenizer with a token per byte, some text, and the YAML file that names them."""
    bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(bytewise.alphabet()))}, []))
    tokenizer.pre_tokenizer = bytewise
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder / "model")
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    config = LlamaConfig(vocab_size=257, num_attention_heads=6, num_key_value_heads=2, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder / "model", max_shard_size="100MB")
    write_corpus(folder / "text.jsonl", 20)
    settings = {
        "model": {"name": str(folder / "model")},
        "data": {"files": str(folder / "text.jsonl"), "seq_len": 128},
        "train": {"steps": 12, "batch_size": 3, "lr": 3e-3, "warmup_steps": 3, "schedule": "cosine"},
        "output": str(folder / "out"),
    }
    (folder / "run.yaml").write_text(json.dumps(settings))
    return folder / "run.yaml"


def _rank(environment: dict[str, str], arguments: list[str]) -> None:
    os.environ.update(environment)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    torch.set_num_threads(1)
    sys.exit(main(arguments))


def start(ranks: int, *arguments: object) -> list:
    """`seqpar train` as one process per rank."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TOKENIZERS_PARALLELISM": "false"}
    processes = []
    for rank in range(ranks):
        environment = {name: str(value) for name, value in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
        processes.append(_forks.Process(target=_rank, args=(environment, ["train", *map(str, arguments)]), daemon=True))
        processes[-1].start()
    return processes


def finish(processes: list) -> None:
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        sys.exit(f"The ranks ended with {[process.exitcode for process in processes]}.")


def metrics(output: Path) -> list[dict]:
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


def steps_logged(output: Path) -> int:
    return (output / "metrics.jsonl").read_bytes().count(b"\n") if (output / "metrics.jsonl").exists() else 0


def distance(output: Path, reference: Path) -> float:
    """The largest relative gap in loss or gradient norm. Exits if that is over 1e-3, or a step is not there once."""
    got, expected = metrics(output), metrics(reference)
    if [line["step"] for line in got] != list(range(1, len(expected) + 1)):
        sys.exit(f"{output} has the steps {[line['step'] for line in got]}.")
    worst = max(abs(a[key] / b[key] - 1) for a, b in zip(got, expected, strict=True) for key in ("loss", "grad_norm"))
    if not worst < 1e-3:
        sys.exit(f"{output} is {worst:.1e} from the reference.")
    LlamaForCausalLM.from_pretrained(output / "final")
    return worst
