"""How the ranks of a group share out the generating and rewarding of the online trainers."""

import random
import shutil
from contextlib import contextmanager

import datasets
import pytest
import torch
import torch.distributed as dist
import transformers
import trl
from tokenizers import decoders
from trl.chat_template_utils import qwen3_chat_template

import seqpar
from seqpar.models.parallelize import parallel_model_in
from seqpar.models.transformers.generation.cache import Recorder
from seqpar.trl.long_prompts import generate_together
from tests.integrations.families import build, twins
from tests.integrations.test_prefixes import group
from tests.models.test_generate import prompts
from tests.trainers.jobs import SIZES, alone, assert_same, outcome
from tests.trainers.runs import ONLINE, compare, completions_of, make, run, vowels
from tests.trainers.vllm_server import as_if_colocated, as_if_installed, serving


def test_the_ranks_generate_different_rows_and_none_twice(job, models, tmp_path):
    results = job(4, run, "GRPO", models, tmp_path, 2, rows=8, beta=0.0, evaluate=False, given={"reward_funcs": vowels})
    assert [list(map(len, x["turns"])) for x in results] == [[2, 2]] * 4
    first, second = ([tuple(completion) for _, completion in turn] for turn in completions_of(results))
    assert len({*first, *second}) >= 15  # of 16, for two prompts; two may end at once


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_a_group_may_have_more_ranks_than_rows(job, models, tmp_path, name):
    compare(job, 3, 3, name, models, tmp_path, rows=2, evaluate=False)


def _served(name, models, output, sp, url, rows):
    with as_if_installed(url):
        trainer = make(name, models, output, sp, rows=rows, use_vllm=True, vllm_mode="server", vllm_server_base_url=url)
        trainer.train()
    return outcome(trainer)


@pytest.mark.sample(1)
@pytest.mark.parametrize(("ranks", "sp", "rows"), [(3, 3, 2), (2, 2, 4), (4, 2, 4)])
@pytest.mark.parametrize("name", ONLINE)
def test_a_vllm_server_gets_the_requests_and_weights_of_one_process(job, models, tmp_path, name, ranks, sp, rows):
    with serving() as theirs, serving() as ours:
        expected = alone(_served, name, models, tmp_path, None, theirs.url, rows)
        results = job(ranks, _served, name, models, tmp_path, sp, ours.url, rows)
    # TRL takes the mean of each device's mean for these.
    assert_same(results, expected, but=["sampling_ratio/mean", "difference/mean"] * (ranks > sp))
    assert len(theirs.prompts) == len(set(theirs.weights)) == 2
    assert ours.prompts == theirs.prompts
    assert ours.weights == pytest.approx(theirs.weights, rel=1e-7)


def _colocated(models, output, sp, engine):
    options = {"use_vllm": True, "vllm_mode": "colocate", "vllm_tensor_parallel_size": engine}
    with as_if_colocated() as drawn:
        make("GRPO", models, output, sp, beta=0.0, given={"reward_funcs": vowels}, **options).train()
    return drawn


@pytest.mark.sample(1)
@pytest.mark.parametrize(("sp", "engine"), [(4, 2), (2, 4), (2, 2)])
def test_the_ranks_of_a_colocated_engine_draw_alike_and_no_draw_comes_twice(job, models, tmp_path, sp, engine):
    drawn = job(4, _colocated, models, tmp_path, sp, engine)
    assert drawn == [drawn[rank - rank % engine] for rank in range(4)]
    rows = [tuple(row) for calls in drawn[::engine] for call in calls for row in call]
    assert len(set(rows)) == len(rows) == 8


def _rollout(prompts, trainer):
    ids = trainer.processing_class(prompts)["input_ids"]
    trainer.played = getattr(trainer, "played", 0) + len(prompts)
    first = {0: 0, 1: 2, 2: 3}[trainer.args.process_index]  # of four rows on three ranks
    completions = [[2 + place, *row[::-1]] for place, row in enumerate(ids, first)]
    masks = [[place % 3 != 1 for place in range(len(row))] for row in completions]
    return {"prompt_ids": ids, "completion_ids": completions, "logprobs": None, "env_mask": masks, "bonus": completions}


async def _bonus(bonus, **_):
    return [row[0] ** 2 / 3 for row in bonus]


def _rolled_out(models, output, sp):
    trainer = make("GRPO", models, output, sp, given={"rollout_func": _rollout, "reward_funcs": _bonus})
    trainer.train()
    return outcome(trainer) | {"played": trainer.played}


@pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")
def test_a_rollout_function_gets_a_ranks_share_and_its_fields_reach_the_rewards(job, models, tmp_path):
    results = job(3, _rolled_out, models, tmp_path, 3)
    assert_same(results, alone(_rolled_out, models, tmp_path, None))
    assert [x["played"] for x in results] == [4, 2, 2]


def _judge(completions, **_):
    return [random.SystemRandom().random() for _ in completions]


def test_a_reward_that_is_never_the_same_twice_leaves_the_ranks_alike(job, models, tmp_path):
    first, second = job(2, run, "GRPO", models, tmp_path, 2, beta=0.0, evaluate=False, given={"reward_funcs": _judge})
    assert_same([first], second)


@pytest.mark.sample(1)
@pytest.mark.parametrize("sizes", [{"generation_batch_size": 8}, {"steps_per_generation": 2}], ids=str)
def test_a_generation_has_the_rows_that_it_has_in_one_process(job, models, tmp_path, sizes):
    results = compare(job, 2, 2, "GRPO", models, tmp_path, evaluate=False, **sizes)
    assert list(map(len, completions_of(results))) == [8]


def _too_few(completions, **_):
    return [1.0]


def _fails_in_one_group(completions, **_):
    return [1 / (dist.get_rank() - 2)] * len(completions)


def _refusals(models, output):
    def train(**options):
        make("GRPO", models, output, 2, beta=0.0, **options).train()

    attempts = {
        "num_generations=8 does not divide": lambda: train(num_generations=8),
        "_too_few failed.* 1 rewards for 2": lambda: train(given={"reward_funcs": _too_few}),
        "On rank 2: .*ZeroDivisionError": lambda: train(given={"reward_funcs": _fails_in_one_group}),
        "per_device_eval_batch_size": lambda: make("GRPO", models, output, 2, per_device_eval_batch_size=1).evaluate(),
        "SequenceParallelMixin": lambda: train(kind=type("Mine", (seqpar.Trainer, trl.GRPOTrainer), {})),
    }
    for message, attempt in attempts.items():
        with pytest.raises(seqpar.SeqparError, match=message), torch.enable_grad():
            attempt()


def test_sizes_that_do_not_fit_and_rewards_that_fail_are_errors_on_every_rank(job, models, tmp_path):
    job(4, _refusals, models, tmp_path)


class Counter:
    def reset(self, **_):
        self.total = 0
        return " Count."

    def add(self, number: int) -> int:
        """Adds to the total.

        Args:
            number: What to add.
        """
        self.total += number
        return self.total

    def get_reward(self):
        return float(self.total)


def _played(folder, output, sp):
    rows = datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": "x" * n}], "n": n} for n in range(1, 9)])
    given = {"environment_factory": Counter, "reward_funcs": None, "train_dataset": rows}
    trainer = make("GRPO", folder, output, sp, given=given, max_completion_length=200, beta=0.0, max_steps=1)
    tokenizer, first = trainer.processing_class, dist.get_rank() * 2 if sp else 0

    def scripted(prompts, *args, num_generations=None, **kwargs):
        """Three rows of four call the tool, each with its own number, and then all stop."""
        call = '<tool_call>\n{"name": "add", "arguments": {"number": %d}}\n</tool_call>'
        texts = [call % row**2 if row and num_generations is None else "So." for row in range(first, 4)]
        return [tokenizer.encode(text + "<|im_end|>") for text in texts[: len(prompts)]], None, None

    trainer._generate_single_turn = scripted
    trainer.train()
    return outcome(trainer)


@pytest.mark.filterwarnings("ignore:You are using 'environment_factory'")
def test_environments_are_played_and_rewarded_on_the_rank_that_has_their_row(job, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "policy")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, chat_template=qwen3_chat_template)
    tokenizer.backend_tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "pad_token": "<end>"})
    tokenizer.save_pretrained(folder)
    config = transformers.LlamaConfig(**SIZES | {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id})
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    expected = alone(_played, tmp_path, tmp_path / "out", None)
    assert (expected["logs"]["0 tools/call_frequency"], expected["logs"]["0 reward"]) == (3 / 4, (1 + 4 + 9) / 4)
    assert_same(job(2, _played, tmp_path, tmp_path / "out", 2), expected)


def _long_prompts(name, models, output, sp, **options):
    """The split run counts its prefills, and notes the distinct prompts of each training pass."""
    prefills, passes = [], []

    @contextmanager
    def watch(trainer):
        def noted(model, inputs, *args, loss=trainer.compute_loss, **kwargs):
            result = loss(model, inputs, *args, **kwargs)
            passes.append((len(inputs["prompt_ids"].unique(dim=0)), seqpar.explain(model, quiet=True).prefixes[:6]))
            return result

        trainer.compute_loss, start = noted, Recorder.__init__
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("seqpar.trl.long_prompts.LONG_PROMPT", 3)
            patch.setattr("seqpar.trl.batches.SHORTEST_PROMPT", 3)
            patch.setattr(
                Recorder, "__init__", lambda *given: prefills.append(given[1].prompts.tolist()) or start(*given)
            )
            yield

    return run(name, models, output, sp, watch=watch, **options) | {"prefills": prefills, "passes": passes}


@pytest.mark.sample(1)
@pytest.mark.parametrize(("name", "ranks"), [("GRPO", 3), ("RLOO", 2)])
def test_long_prompts_are_prefilled_once_and_their_rows_stay_in_one_pass(job, models, tmp_path, name, ranks):
    options = {"gradient_accumulation_steps": 2, "evaluate": False, "beta": 0.0, "given": {"reward_funcs": vowels}}
    results = job(ranks, _long_prompts, name, models, tmp_path / "split", ranks, **options)
    expected = alone(run, name, models, tmp_path / "stock", replay=completions_of(results), **options)
    assert_same(results, expected, but=["entropy", "clip_ratio"])  # TRL logs the mean of each pass's mean
    for result in results:
        assert result["prefills"] == [[0] * 4 + [1] * 4] * 2
        assert result["passes"] == [(1, "shared")] * 4


def _together(mesh):
    """The ranks have two rows, one and none, of other lengths."""
    (model, stock), rows = twins(build("llama").eval(), mesh), group(9, (6, 1, 3))
    own, parallel = prompts([rows[:2], rows[2:], rows[:1]][mesh.sp_rank]), parallel_model_in(model)
    options = {"generation_config": transformers.GenerationConfig(max_new_tokens=4, min_new_tokens=4, pad_token_id=0)}
    with pytest.MonkeyPatch.context() as patch, parallel.as_stock():
        patch.setattr("seqpar.trl.long_prompts.LONG_PROMPT", 15)
        got = generate_together(parallel, [2, 1, 0], model.generate, **own, **options)
    assert torch.equal(got, stock.generate(**own, **options))
    return parallel.ran_whole


def test_each_rank_gets_its_own_rows_back_from_a_generation_of_the_whole_group(pool):
    assert pool.run(3, _together) == [None] * 3
