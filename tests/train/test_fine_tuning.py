"""Epochs, mixes, optimizers, schedules, trackers and DPO, each against the plain library."""

import copy
import json
import math
import os
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers import AutoModelForCausalLM

from seqpar import SeqparError
from seqpar.train.checkpoints import Position
from seqpar.train.config import Train
from seqpar.train.config_file import load_config
from seqpar.train.data.rows import shuffled
from seqpar.train.schedules import Schedule
from tests.train.runs import (
    alone,
    engine,
    engines,
    final_model,
    logged,
    logged_curve,
    plain_rows,
    plain_run,
    refused,
    said,
    slow,
    token_losses,
    train,
)
from tests.train.test_engines import other_model, same_weights


def test_epochs_take_each_row_that_many_times_whatever_the_batch_size(pool, run_file):
    config = load_config(str(run_file), ["train.epochs=2"])
    pool.run(4, train, run_file, "train.epochs=2", "parallel.sp=2", stop_after=2)
    assert pool.run(4, train, run_file, "train.epochs=2", "train.batch_size=3")[0] == [3, 4]
    assert pool.run(4, train, run_file, "train.epochs=3", "train.batch_size=4")[0] == [5, 6]
    lines, size = logged(config.folder), sum(len(part) for row in plain_rows(config) for part in row)
    assert [line["epoch"] for line in lines] == [0.6, 1.2, 1.8, 2, 2.8, 3]
    assert (lines[3]["tokens"], lines[5]["tokens"]) == (2 * size, 3 * size)
    assert pool.run(4, train, config.folder / "config.yaml")[0] == "finished"


def test_a_weighted_best_fit_mix_has_one_curve_on_any_groups(pool, run_file, tiny_model, tmp_path):
    (tmp_path / "a.csv").write_text("body\n" + "\n".join("x" * (n % 9 + 1) for n in range(30)))
    mix = (
        f"data.mix=[{{files: '{tmp_path}/*.txt', weight: 3}}, {{files: {tmp_path}/a.csv, text_field: body, weight: 1}}]"
    )
    model = other_model(tiny_model, tmp_path / "drops", "llama", attention_dropout=0.3)
    overrides = "data.files=null", mix, "data.packing=best_fit", "data.order=by_cost", "train.batch_size=6", model
    overrides += "data.eval_fraction=0.2", "train.steps=3"
    summary = pool.run(4, said, run_file, *overrides, "parallel.sp=1", f"output={tmp_path}/four")[0]
    assert "data.mix.0 gives 75.0% of the sequences" in summary
    assert "data.mix.1.files: 30 document(s)" in summary
    # One group runs the same passes in their order, so each must get its own dropout wherever it is dealt.
    alone(train, None, run_file, *overrides)
    assert logged_curve(tmp_path / "four") == pytest.approx(logged_curve(tmp_path / "out"), rel=1e-4)


class MuonAndAdamW:
    def __init__(self, groups, model):
        inner = [p for p in model.model.layers.parameters() if p.ndim == 2]
        outer = [p for p in groups[0]["params"] if all(p is not q for q in inner)]
        self.both = (
            torch.optim.Muon(inner, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW([{"params": outer}, groups[1]], weight_decay=0.1),
        )
        self.param_groups = [group for optimizer in self.both for group in optimizer.param_groups]

    def step(self):
        for optimizer in self.both:
            optimizer.step()

    def zero_grad(self):
        for optimizer in self.both:
            optimizer.zero_grad()


OPTIMIZERS = {
    "sgd": (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
    "adam": (torch.optim.Adam, {"amsgrad": True}),
    "adamax": (torch.optim.Adamax, {}),
    "nadam": (torch.optim.NAdam, {}),
    "radam": (torch.optim.RAdam, {}),
    "asgd": (torch.optim.ASGD, {}),
    "rmsprop": (torch.optim.RMSprop, {"centered": True}),
    "adagrad": (partial(torch.optim.Adagrad, eps=1e-8), {"lr_decay": 0.1}),
    "adadelta": (partial(torch.optim.Adadelta, eps=1e-8), {}),
    "adafactor": (partial(transformers.Adafactor, lr=1, scale_parameter=False, relative_step=False), {}),
    "torch_adafactor": (torch.optim.Adafactor, {}),
    "muon": (MuonAndAdamW, {}),
}


@pytest.mark.parametrize(
    ("optimizer", "name"),
    [
        ("sgd", "zero2"),
        ("nadam", "fsdp"),
        ("adafactor", "ddp"),
        *[slow(optimizer, "ddp") for optimizer in ("torch_adafactor", "muon", "sgd", "adadelta")],
        *[slow(optimizer, "fsdp") for optimizer in ("adam", "asgd", "rmsprop", "adagrad")],
        *[
            slow(*case)
            for case in (("adagrad", "zero1"), ("adagrad", "zero3"), ("adamax", "zero3"), ("radam", "zero2"))
        ],
    ],
)
@pytest.mark.sample(1)
def test_an_optimizer_gives_its_librarys_curve_across_a_resume(pool, run_file, optimizer, name):
    kind, options = OPTIMIZERS[optimizer]
    config = load_config(str(run_file), ["train.weight_decay=0.1"])
    overrides = (
        f"train.optimizer={optimizer}",
        f"train.optimizer_options={json.dumps(options)}",
        "train.weight_decay=0.1",
    )
    pool.run(4, train, run_file, *engine(name), *overrides, stop_after=2)
    pool.run(4, train, run_file, *engine(name), *overrides, "parallel.sp=2")
    model = AutoModelForCausalLM.from_pretrained(config.model.name)
    make = partial(kind, model=model) if optimizer == "muon" else partial(kind, **options)
    # Muon's iteration runs in bfloat16.
    tolerance = 2e-2 if optimizer == "muon" else 5e-4
    assert logged_curve(config.folder) == pytest.approx(plain_run(config, model, make=make)[0], rel=tolerance)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.optimizer=adafactor", "parallel.engine=fsdp"], "works on whole matrices"),
        (["train.optimizer=sgd", "train.betas=[0.5, 0.5]"], "train.betas does nothing"),
        (["train.optimizer_options.momentum=0.9"], "has momentum.*amsgrad"),
        (["train.optimizer=sgd", "train.optimizer_options.nesterov=true"], "requires a momentum"),
        (["train.schedule=warmup_stable_decay"], "num_decay_steps"),
        (["train.schedule=inverse_sqrt", "train.min_lr_ratio=0.1"], "no floor"),
        (["dpo={}"], "is plain text, but dpo needs"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(pool, run_file, overrides, message):
    pool.run(4, refused, run_file, message, *overrides)


def rates_of(scheduler, steps):
    rates = []
    for _ in range(steps):
        rates.append(scheduler.get_last_lr()[0])
        scheduler.optimizer.step()
        scheduler.step()
    return rates


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("constant_with_warmup", {}),
        ("cosine_with_restarts", {"num_cycles": 2}),
        ("cosine_with_min_lr", {"min_lr": 0.1}),
        ("cosine_warmup_with_min_lr", {"min_lr_rate": 0.2}),
        ("polynomial", {"power": 2, "lr_end": 0.1}),
        ("inverse_sqrt", {}),
        ("warmup_stable_decay", {"num_decay_steps": 4}),
        ("StepLR", {"step_size": 2}),
        ("MultiStepLR", {"milestones": [1, 5]}),
        ("ExponentialLR", {"gamma": 0.5}),
        ("CosineAnnealingWarmRestarts", {"T_0": 3}),
        ("OneCycleLR", {"max_lr": 0.5, "total_steps": 9}),
    ],
)
def test_a_schedule_has_its_librarys_rates_from_any_step(name, options):
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.5)
    if name[0].isupper():
        expected = [0.5 / 3, 1 / 3, 0.5, *rates_of(getattr(torch.optim.lr_scheduler, name)(optimizer, **options), 9)]
    else:
        expected = rates_of(transformers.get_scheduler(name, optimizer, 3, 12, options), 12)
    train = Train(steps=12, lr=0.5, warmup_ratio=0.25, schedule=name, schedule_options=options)
    schedule = Schedule(train, 5, Position())
    assert [schedule.rate(step) for step in range(1, 13)] == pytest.approx(expected)
    assert Schedule(train, 5, Position(8)).rate(9) == pytest.approx(expected[8])


def test_a_schedule_with_an_unknown_option_is_refused():
    with pytest.raises(SeqparError, match="unexpected keyword argument 'cycles'"):
        Schedule(Train(schedule="cosine_with_restarts", schedule_options={"cycles": 2}), 5, Position())


LOCAL = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ALLOW_FILE_STORE": "true", "WANDB_ERROR_REPORTING": "false"}


def _train_locally(mesh, folder, *args, **kwargs):
    homes = {f"WANDB_{name}_DIR": str(folder / name) for name in ("CONFIG", "CACHE", "DATA")}
    with mock.patch.dict(os.environ, LOCAL | homes, WANDB_MODE="offline"):
        return train(mesh, *args, **kwargs)


def test_mlflow_gets_one_run_with_every_step_across_a_resume(pool, run_file, tmp_path):
    with mock.patch.dict(os.environ, LOCAL):
        client = pytest.importorskip("mlflow").MlflowClient((tmp_path / "store").as_uri())
        setting = f"log={{tensorboard: false, mlflow: {{tracking_uri: '{client.tracking_uri}'}}}}"
        pool.run(4, _train_locally, tmp_path, run_file, setting, stop_after=2)
        pool.run(4, _train_locally, tmp_path, run_file, setting, "train.lr=0.02")
        (run,) = client.search_runs([client.get_experiment_by_name("seqpar").experiment_id])
        history = client.get_metric_history(run.info.run_id, "train/loss")
    assert [(x.step, x.value) for x in history] == [(line["step"], line["loss"]) for line in logged(tmp_path / "out")]
    assert (run.info.status, run.data.params["train.lr"], run.data.tags["resumed with train.lr"]) == (
        "FINISHED",
        "0.01",
        "0.02",
    )
    assert not (tmp_path / "out" / "tensorboard").exists()


def test_wandb_gets_every_step_under_one_id_across_a_resume(pool, run_file, tmp_path):
    pytest.importorskip("wandb")
    pool.run(4, _train_locally, tmp_path, run_file, "log.wandb={mode: offline}", stop_after=2)
    pool.run(4, _train_locally, tmp_path, run_file, "log.wandb={mode: offline}")
    paths = list((tmp_path / "out" / "wandb").glob("offline-run-*/*.wandb"))
    assert len({path.name for path in paths}) == 1
    written = b"".join(path.read_bytes() for path in paths)
    assert all(repr(line["loss"]).encode() in written for line in logged(tmp_path / "out"))


PAIRS = [{"prompt": f"Q{'?' * n}", "chosen": "yes"[: n % 3 + 1], "rejected": "never"[: 5 - n % 4]} for n in range(9)]


def plain_dpo(config, tokenizer, rows):
    """The curve, the model and the loss of the last row, from a second model and one answer at a time."""
    model = AutoModelForCausalLM.from_pretrained(config.model.name)
    reference, curve = copy.deepcopy(model).requires_grad_(False), []
    optimizer = torch.optim.SGD(model.parameters(), config.train.lr)

    def log_prob(net, pair, side):
        ids = torch.tensor([*tokenizer(pair["prompt"] + pair[side]).input_ids, tokenizer.eos_token_id])
        return -token_losses(net, ids)[len(pair["prompt"]) - 1 :].sum()

    def loss_of(pairs):
        gains = [[log_prob(model, p, s) - log_prob(reference, p, s) for s in ("chosen", "rejected")] for p in pairs]
        rewards = config.dpo.beta * torch.stack([chosen - rejected for chosen, rejected in gains])
        return F.binary_cross_entropy_with_logits(rewards, torch.full_like(rewards, 1 - config.dpo.label_smoothing))

    for step in range(config.train.steps):
        places = (divmod(3 * step + i, len(rows) - 1) for i in range(3))
        loss = loss_of([p for epoch, index in places for p in rows[shuffled(index, len(rows) - 1, 0, epoch)]])
        loss.backward()
        curve += [loss.item(), torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()]
        optimizer.step()
        optimizer.zero_grad()
    return curve, model, loss_of(rows[-1]).item()


@engines("ddp")
def test_dpo_has_the_loss_and_gradients_of_two_plain_models(pool, run_file, tokenizer, tiny_model, tmp_path, name):
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, PAIRS)))
    overrides = f"data={{files: {tmp_path}/pairs.jsonl, seq_len: 24, eval_fraction: 0.2}}", *engine(name)
    overrides += "dpo={beta: 0.5, label_smoothing: 0.1}", "train={batch_size: 3, optimizer: sgd, lr: 0.3}"
    overrides += "train.max_grad_norm=null", "train.steps=4"
    overrides += (other_model(tiny_model, tmp_path / "drops", "llama", attention_dropout=0.5),)
    # The first run scores only the rows of its one step, so the second needs the starting weights again.
    pool.run(4, train, run_file, *overrides, "parallel.sp=2", "train.steps=1")
    pool.run(4, train, run_file, *overrides, "memory={save: true, tile_loss: 4, tile_layers: 4}")
    rows = [PAIRS[:3], PAIRS[3:5], PAIRS[5:7], PAIRS[7:8], PAIRS[8:]]
    curve, model, held_out = plain_dpo(load_config(str(run_file), overrides), tokenizer, rows)
    lines = logged(tmp_path / "out")
    assert lines[0]["loss"] == pytest.approx(math.log(2), rel=1e-5)
    assert logged_curve(tmp_path / "out") == pytest.approx(curve, rel=1e-3)
    assert lines[-1]["eval_loss"] == pytest.approx(held_out, rel=1e-3)
    same_weights(final_model(tmp_path / "out"), model, atol=1e-4)
