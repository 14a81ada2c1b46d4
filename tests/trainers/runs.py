"""One short run of each of TRL's trainers, stock or split. A step has the same rows for any number of groups."""

import random
from contextlib import nullcontext

import datasets
import peft
import torch
import torch.distributed as dist
import trl

import seqpar.trl
from tests.trainers.jobs import LETTERS, SGD, alone, assert_same, outcome

ONLINE = ["GRPO", "RLOO", "Distillation"]


def rows_for(name, count, seed=0, chats=False):
    draw = random.Random(seed)

    def text(role):
        letters = "".join(draw.choices(LETTERS[:26], k=draw.randint(3, 12)))
        return [{"role": role, "content": letters}] if chats else letters

    def row(place):
        prompt, good, bad = text("user"), text("assistant"), text("assistant")
        if name == "SFT":
            return {"messages": prompt + good + text("user") + bad} if chats else {"prompt": prompt, "completion": good}
        if name == "KTO":
            return {"prompt": prompt, "completion": good, "label": place % 3 > 0}
        return {"prompt": prompt} | ({} if name in ONLINE else {"chosen": good, "rejected": bad})

    return datasets.Dataset.from_list([row(place) for place in range(count)])


def vowels(completions, prompts, log_metric, **_):
    texts = [each if isinstance(each, str) else each[0]["content"] for each in completions]
    log_metric("letters", sum(map(len, texts)) / len(texts))
    return [sum(map(text.count, "aeiou")) + len(text) / 7 for text in texts]


def make(name, models, output, sp=None, *, kind=None, model=None, rows=4, lora=False, chats=False, given=(), **config):
    """Stock without `sp`. `given` goes to the trainer, and `config` to its config."""
    groups = dist.get_world_size() // sp if sp else 1
    sizes = dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), rows // groups)
    settings = SGD | sizes | {"max_steps": 2, "gradient_checkpointing": False}
    given = {"train_dataset": rows_for(name, 24, chats=chats), "eval_dataset": rows_for(name, 8, 1, chats)} | dict(
        given
    )
    if name in ONLINE:
        settings |= {"max_completion_length": 9, "pad_to_multiple_of": None}
    if name in ("GRPO", "RLOO"):
        settings |= {"num_generations": rows, "beta": 0.1}
        given.setdefault("reward_funcs", [vowels, str(models / "judge")])
    if name == "Distillation":
        given.setdefault("teacher_model", str(models / "teacher"))
    if lora:
        task = "SEQ_CLS" if name == "Reward" else "CAUSAL_LM"
        given["peft_config"] = peft.LoraConfig(r=2, task_type=task, init_lora_weights=False)
    torch.manual_seed(0)
    args = getattr(trl, f"{name}Config")(str(output), **settings | config)
    kind = kind or getattr(seqpar.trl if sp else trl, f"{name}Trainer")
    model = model or ("judge" if name == "Reward" else "policy")
    return kind(
        str(models / model) if isinstance(model, str) else model, args=args, **given, **{"sp": sp} if sp else {}
    )


def run(name, models, output, sp=None, *, replay=None, resume=None, evaluate=True, watch=nullcontext, **options):
    """Online trainers sample their completions and report them, or repeat those in `replay`."""
    trainer, turns = make(name, models, output, sp, **options), []
    if name in ONLINE:
        trainer._generate_single_turn = _recorded(trainer._generate_single_turn, turns, replay and iter(replay))
    with watch(trainer):
        trainer.train(resume_from_checkpoint=resume)
        if evaluate:
            trainer.evaluate()
    return outcome(trainer) | {"turns": turns}


def _recorded(generate, turns, replay):
    def turn(prompts, *args, **kwargs):
        with torch.random.fork_rng(enabled=bool(replay)):
            result = generate(prompts, *args, **kwargs)
        completions = result[0] if isinstance(result, tuple) else result
        if replay:
            rows = next(replay)[: len(prompts)]
            assert [prompt for prompt, _ in rows] == prompts
            completions[:] = [completion for _, completion in rows]
        turns.append(list(zip(prompts, map(list, completions), strict=True)))
        return result

    return turn


def completions_of(results):
    """Those of each generation, in the order of the ranks."""
    return [[row for rows in turn for row in rows] for turn in zip(*(x["turns"] for x in results), strict=True)]


def compare(job, ranks, sp, name, models, output, but=(), split=(), **options):
    """`split` has options for the split run alone."""
    results = job(ranks, run, name, models, output / "split", sp, **options | dict(split))
    expected = alone(run, name, models, output / "stock", replay=completions_of(results), **options)
    assert_same(results, expected, but)
    return results
