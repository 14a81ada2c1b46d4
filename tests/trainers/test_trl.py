"""Each of TRL's trainers, split, against the stock one in one process."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from importlib import metadata
from unittest import mock

import datasets
import pytest
import torch
import transformers
import trl
from trl.trainer.utils import add_fused_lm_head

import seqpar
from seqpar.memory.settings import LEAN
from seqpar.trl.heads import split_fused_head
from seqpar.trl.version import require_trl
from tests.compiler.helpers import RealLedger
from tests.integrations.families import as_a_librarys, assert_same_gradients
from tests.trainers.jobs import SIZES, alone, assert_same, on_every_shape, widest_output
from tests.trainers.runs import ONLINE, compare, completions_of, make, rows_for, run


@pytest.mark.sample(4)
@on_every_shape
@pytest.mark.parametrize("name", ["GRPO", "DPO", "SFT", "Distillation", "KTO", "Reward", "RLOO"])
def test_a_trainer_gives_the_logs_and_weights_of_one_process(job, models, tmp_path, name, ranks, sp):
    compare(job, ranks, sp, name, models, tmp_path)


CHECKPOINTS = {"gradient_checkpointing": True, "gradient_accumulation_steps": 2}
OPTIONS = {
    "SFT packed, on the assistant's turns": {
        "packing": True,
        "max_length": 96,
        "assistant_only_loss": True,
        "chats": True,
    },
    "DPO with LoRA and checkpoints": {"lora": True, **CHECKPOINTS},
    "SFT without padding": {"padding_free": True, "max_length": None, **CHECKPOINTS},
    "SFT with LoRA and checkpoints": {"lora": True, **CHECKPOINTS},
    "SFT with smoothed labels": {"label_smoothing_factor": 0.1, "loss_type": "nll"},
    "SFT with the dft loss": {"loss_type": "dft"},
    "SFT of experts": {"model": "experts"},
    "DPO with the reference computed first": {"precompute_ref_log_probs": True},
    "DPO with several losses": {"loss_type": ["ipo", "sft"], "use_weighting": True, "ld_alpha": 0.5, "chats": True},
    "DPO of experts": {"model": "experts"},
    "DPO with a reference that follows": {"sync_ref_model": True, "ref_model_sync_steps": 1},
    "KTO with LoRA and checkpoints": {"lora": True, **CHECKPOINTS},
    "KTO with the reference computed first": {"precompute_ref_log_probs": True},
    "Reward with LoRA and checkpoints": {"lora": True, **CHECKPOINTS},
    "GRPO with LoRA and checkpoints": {"lora": True, "chats": True, **CHECKPOINTS},
    "GRPO with two passes over a generation": {"num_iterations": 2, "loss_type": "bnpo", "steps_per_generation": 2},
    "GRPO with entropies": {"top_entropy_quantile": 0.5, "entropy_coef": 0.1, "temperature": 0.7},
    "GRPO with rows padded to a multiple": {"pad_to_multiple_of": 16, "importance_sampling_level": "sequence"},
    "RLOO with LoRA and checkpoints": {"lora": True, **CHECKPOINTS},
    "Distillation with LoRA and checkpoints": {"lora": True, **CHECKPOINTS},
}


@pytest.mark.sample(1)
@pytest.mark.parametrize("case", OPTIONS)
def test_a_trainers_options_give_the_logs_and_weights_of_one_process(job, models, tmp_path, case):
    compare(job, 2, 2, case.split()[0], models, tmp_path, **OPTIONS[case])


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", ["DPO", "SFT", "GRPO", "Distillation"])
def test_a_ring_gives_the_logs_and_weights_of_one_process(job, models, tmp_path, name):
    compare(job, 2, 2, name, models, tmp_path, split={"given": {"ring": 2}}, evaluate=False)


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", ["SFT", "DPO", "GRPO", "Distillation"])
def test_two_groups_that_accumulate_take_the_steps_of_one_process(job, models, tmp_path, name):
    # Online trainers shuffle rows among a device's passes, and these are means over one pass.
    compare(job, 4, 2, name, models, tmp_path, but=["entropy", "kl"] * (name in ONLINE), gradient_accumulation_steps=2)


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", ["SFT", "DPO"])
def test_two_groups_evaluate_rows_that_do_not_fill_the_last_batch(job, models, tmp_path, name):
    compare(job, 4, 2, name, models, tmp_path, given={"eval_dataset": rows_for(name, 7, 1)}, max_steps=1)


def _shares(name, models, output):
    """For each model, the tokens that its first layer gets, as a part of those that the model gets."""
    trainer, shares = make(name, models, output, 3, max_steps=1), {}
    others = [getattr(trainer, "ref_model", None), *getattr(trainer, "teacher_models", {}).values()]
    others += getattr(trainer, "reward_funcs", [])
    lengths = []

    def note(place, _, args, kwargs):
        if not kwargs.get("use_cache"):
            lengths.append((place, (args[0] if args else kwargs["input_ids"]).numel()))

    @as_a_librarys
    def share(place, _, args):
        if lengths and lengths[-1][0] == place and type(args[0]) is torch.Tensor and not args[0].is_meta:
            shares.setdefault(place, []).append(args[0].shape[:2].numel() / lengths.pop()[1])

    for place, model in enumerate(x for x in (trainer.model, *others) if isinstance(x, torch.nn.Module)):
        model.model.register_forward_pre_hook(lambda *args, place=place: note(place, *args), with_kwargs=True)
        model.model.layers[0].register_forward_pre_hook(partial(share, place))
    trainer.train()
    return shares


@pytest.mark.sample(1)
@pytest.mark.parametrize(("name", "count"), [("DPO", 2), ("GRPO", 3), ("Distillation", 2), ("KTO", 2), ("RLOO", 3)])
def test_every_model_of_a_step_runs_on_a_ranks_tokens(job, models, tmp_path, name, count):
    for shares in job(3, _shares, name, models, tmp_path):
        assert len(shares) == count
        assert max(map(max, shares.values())) < 0.45


def _lean(name, models, output, sp):
    model = transformers.AutoModelForCausalLM.from_pretrained(models / "policy")
    if sp:
        seqpar.parallelize(model, replace(LEAN, tile_layers=4), mesh=seqpar.init(sp))
    return run(name, models, output, sp, model=model, gradient_checkpointing=True)


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", ["SFT", "DPO"])
def test_a_model_that_saves_memory_gives_the_logs_and_weights_of_one_process(job, models, tmp_path, name):
    assert_same(job(2, _lean, name, models, tmp_path, 2), alone(_lean, name, models, tmp_path, None))


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", ["SFT", "DPO", "GRPO", "Distillation"])
def test_trls_default_precision_stays_close_to_one_process(job, models, tmp_path, name):
    options = {"bf16": True, "gradient_checkpointing": True, "max_steps": 1, "evaluate": False}
    results = job(2, run, name, models, tmp_path, 2, **options)
    expected = alone(run, name, models, tmp_path, replay=completions_of(results), **options)["logs"]
    for got in results:
        for log in ("0 loss", "0 grad_norm"):
            assert got["logs"][log] == pytest.approx(expected[log], rel=0.03, abs=0.003)


def _judged(models, output, sp, replay=None):
    torch.manual_seed(0)
    sizes = {"vocab_size": SIZES["vocab_size"], "hidden_size": 8, "n_layer": 1, "n_head": 2, "initializer_range": 1.0}
    judge = transformers.BloomForSequenceClassification(transformers.BloomConfig(**sizes, num_labels=1)).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(models / "policy")
    given = {"reward_funcs": judge, "reward_processing_classes": tokenizer}
    with pytest.warns(seqpar.SeqparWarning, match="Bloom.* runs whole") if sp else nullcontext():
        return run("GRPO", models, output, sp, given=given, replay=replay, beta=0.0, evaluate=False)


def test_a_frozen_model_that_cannot_be_split_runs_whole_with_a_warning(job, models, tmp_path):
    results = job(2, _judged, models, tmp_path, 2)
    assert_same(results, alone(_judged, models, tmp_path, None, completions_of(results)))


def _peak(name, models, output, sp):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES | {"vocab_size": 40_000, "hidden_size": 12, "num_attention_heads": 2})
    rows = datasets.Dataset.from_list([{"prompt": "a" * 20, "chosen": "b" * 230, "rejected": "c" * 230}])
    given = {"train_dataset": rows, "ref_model": transformers.LlamaForCausalLM(config)}
    given["processing_class"] = transformers.AutoTokenizer.from_pretrained(models / "policy")
    trainer = make(
        name, models, output, sp, model=transformers.LlamaForCausalLM(config), rows=1, max_steps=1, given=given
    )
    with RealLedger() as ledger:
        trainer.train()
    return ledger.peak


def test_a_rank_needs_a_fraction_of_the_memory_of_one_process(job, models, tmp_path):
    stock = alone(_peak, "DPO", models, tmp_path, None)
    assert max(job(2, _peak, "DPO", models, tmp_path, 2)) < 0.25 * stock  # half the tokens, in narrower tiles


class Doubled:
    def compute_loss(self, *args, **kwargs):
        return 2 * super().compute_loss(*args, **kwargs)


class Stock(Doubled, trl.SFTTrainer):
    pass


class WithTheMixin(seqpar.trl.SequenceParallelMixin, Stock):
    pass


class UnderTheMixin(Doubled, seqpar.trl.SFTTrainer):
    pass


class TrainerFirst(seqpar.Trainer, Stock):
    pass


class TrainerLast(Stock, seqpar.Trainer):
    def __init__(self, *args, sp, **kwargs):  # TRL's class takes no sp, so all ranks are one group
        super().__init__(*args, **kwargs)


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", [TrainerFirst, WithTheMixin, UnderTheMixin, TrainerLast])
def test_a_users_subclass_is_exact_in_any_order_of_bases(job, models, tmp_path, kind):
    results = job(2, run, "SFT", models, tmp_path, 2, kind=kind)
    assert_same(results, alone(run, "SFT", models, tmp_path, kind=Stock))


def _fused(mesh, path, length):
    model, stock = (transformers.AutoModelForCausalLM.from_pretrained(path).train() for _ in range(2))
    seqpar.parallelize(model, mesh=mesh)
    for each in (model, stock):
        add_fused_lm_head(each, temperature=0.8, outputs=("log_probs", "entropy", "is_top1"))
    split_fused_head(model, model.forward)
    ids = torch.randint(2, SIZES["vocab_size"], (2, length))
    batch = {"input_ids": ids, "labels": ids.masked_fill(ids % 4 == 0, -100), "score_ids": ids[..., None] % 7}
    with widest_output(SIZES["vocab_size"]) as widest:
        got = model(**batch, fused_lm_head=True)
    expected = stock(**batch, fused_lm_head=True)
    torch.testing.assert_close(dict(got), dict(expected), rtol=1e-5, atol=1e-5)
    for output in (got, expected):
        (output.loss + output.entropy.mean() + output.score_log_probs.mean()).backward()
    assert_same_gradients(model, stock, mesh)
    with pytest.raises(seqpar.SeqparError, match="shape of the whole batch"):
        model(input_ids=ids, labels=ids[:, 1:], fused_lm_head=True)
    return widest.rows


@pytest.mark.parametrize(("length", "tokens"), [(14, [6, 6, 5]), (2, [1, 1, 1])])
def test_trls_head_gives_every_output_and_gradient_from_a_ranks_tokens(pool, models, length, tokens):
    assert pool.run(3, _fused, models / "policy", length) == tokens


@pytest.mark.parametrize("found", ["1.19.2", metadata.PackageNotFoundError])
def test_another_trl_or_none_is_refused_with_the_command_that_installs_it(found):
    with (
        mock.patch.object(metadata, "version", side_effect=[found]),
        pytest.raises(seqpar.SeqparError, match=r"pip install 'trl>=1\.20"),
    ):
        require_trl()
