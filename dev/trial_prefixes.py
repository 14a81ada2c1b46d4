"""Times what sharing prefixes and a split prefill gain, each beside the same work without. Use an idle machine.

torchrun --standalone --nproc-per-node 2 dev/trial_prefixes.py [grpo dpo nothing prefill]

GRPO and DPO are TRL's own training steps, on given completions. Memory is the peak of the tensors that a step writes.
"""

import copy
import statistics
import sys
import tempfile
import time
from functools import partial

import datasets
import torch
import torch.distributed as dist
import transformers
import trl
from trial_post_training import write_model

import seqpar.trl
from seqpar.tools.plan.fake_job import Ledger
from seqpar.train.ranks import from_first

PROMPT, ANSWER, LONG = 8192, 256, 16384
SIZES = {"tokens": 2 * LONG, "vocabulary": 8192, "hidden": 256, "layers": 4}


def in_turns(steps, rounds):
    """Each step's seconds in each round, after one to warm up. The slowest rank counts."""
    times = [[] for _ in steps]
    for turn in range(rounds + 1):
        for step, own in list(zip(steps, times, strict=True))[:: 1 if turn % 2 else -1]:
            dist.barrier()
            start = time.perf_counter()
            step()
            if torch.accelerator.is_available():
                torch.accelerator.synchronize()
            dist.barrier()
            own.append(time.perf_counter() - start)
    return [own[1:] for own in times]


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def compare(what, steps, rounds=2):
    ours, other = in_turns(steps, rounds)
    ratio = statistics.median(b / a for a, b in zip(ours, other, strict=True))
    say(f"{what}: {statistics.median(ours):.3f} s against {statistics.median(other):.3f} s, {ratio:.3f}x as fast")


class RealLedger(Ledger):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return self._note(func(*args, **kwargs or {}))


def peak_of(step):
    with RealLedger() as ledger:
        step()
    return ledger.peak


def update(name, folder, shares):
    """A step of the trainer on one batch, which is prepared once."""
    ids = torch.randint(100, 1000, (8, PROMPT + ANSWER), generator=torch.Generator().manual_seed(0))
    prompt, answers = ids[0, :PROMPT].tolist(), ids[:, PROMPT:].tolist()
    model = seqpar.parallelize(transformers.AutoModelForCausalLM.from_pretrained(folder), share_prefixes=shares)
    settings = {"use_cpu": not torch.accelerator.is_available(), "bf16": False, "gradient_checkpointing": False}
    settings |= {"optim": "sgd", "max_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    text = " ".join(map(str, prompt))
    if name == "dpo":
        chosen, rejected = (" " + " ".join(map(str, row[:-1])) + "<end>" for row in answers[:2])
        rows = datasets.Dataset.from_list([{"prompt": text, "chosen": chosen, "rejected": rejected}])
        config = trl.DPOConfig(folder, **settings, per_device_train_batch_size=1, max_length=None)
        trainer = seqpar.trl.DPOTrainer(model, args=config, train_dataset=rows)
    else:

        def given(prompts, _):
            mine = answers[dist.get_rank() * len(prompts) :][: len(prompts)]
            return {
                "prompt_ids": [prompt] * len(mine),
                "completion_ids": mine,
                "logprobs": [[0.0] * ANSWER] * len(mine),
            }

        def reward(completion_ids, **_):
            return [float(row[0]) for row in completion_ids]

        config = trl.GRPOConfig(folder, **settings, per_device_train_batch_size=8, max_completion_length=ANSWER)
        rows = datasets.Dataset.from_list([{"prompt": text}])
        trainer = seqpar.trl.GRPOTrainer(model, reward, config, train_dataset=rows, rollout_func=given)
    calls, loss = [], trainer.compute_loss
    trainer.compute_loss = lambda *args, **kwargs: calls.append(partial(loss, *args, **kwargs)) or calls[-1]()
    trainer.train()

    def step():
        calls[0]().backward()
        trainer.optimizer.step()
        model.zero_grad()

    return step


def trainers(name, folder):
    steps = [update(name, folder, shares) for shares in (True, False)]
    compare(f"{name}, with shared prefixes and without", steps)
    ours, other = map(peak_of, steps)
    say(f"{name}: a peak of {ours / 2**20:,.0f} MiB against {other / 2**20:,.0f} MiB, {ours / other:.2f} of it")


def nothing(folder):
    model, mesh = transformers.AutoModelForCausalLM.from_pretrained(folder), seqpar.get_mesh()
    ids = torch.randint(100, 1000, (4, 512), generator=torch.Generator().manual_seed(0)).to(mesh.device)
    ids[:, 0] = 2
    models = [seqpar.parallelize(copy.deepcopy(model).to(mesh.device), share_prefixes=x) for x in (True, False)]
    compare("nothing to share", [lambda x=x: x(input_ids=ids, labels=ids).loss.backward() for x in models], 60)


def prefill(folder):
    mesh = seqpar.get_mesh()
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder).to(mesh.device)
    ids = torch.randint(100, 1000, (1, LONG), generator=torch.Generator().manual_seed(0)).to(mesh.device)
    split, options = seqpar.parallelize(copy.deepcopy(stock)), {"input_ids": ids, "max_new_tokens": 1}
    steps = [lambda: seqpar.generate(split, **options), lambda: dist.get_rank() or stock.generate(**options)]
    compare(f"a prefill of {LONG:,} tokens, on all ranks and on one", steps, 7)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    seqpar.init()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as own:
        place = from_first("writing the model", lambda: write_model(own, **SIZES) or own)
        trials = {
            "grpo": partial(trainers, "grpo"),
            "dpo": partial(trainers, "dpo"),
            "nothing": nothing,
            "prefill": prefill,
        }
        for trial in sys.argv[1:] or trials:
            trials[trial](place)
