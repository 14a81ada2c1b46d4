"""Damaged checkpoints, changed settings and files, finished runs, and files that are not ours."""

import contextlib
import json
import os
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

from seqpar import SeqparError
from seqpar.train import ranks
from seqpar.train.checkpoints import Checkpoints
from seqpar.train.config_file import load_config
from tests.train.runs import engine, engines, final_model, logged, logged_curve, plain_run, refused, said, slow, train
from tests.train.test_engines import same_weights


def _passed_over_for_each_flip(_, out):
    """Flips a bit at each end and in the middle of every file of the last checkpoint, one at a time."""
    paths = sorted(path for path in (out / "checkpoints" / "step-00000002").rglob("*") if path.is_file())
    for path in paths:
        for share in (0, 0.5, 1):
            whole = path.read_bytes()
            dist.barrier()
            at, lines = int(share * (len(whole) - 1)), []
            if dist.get_rank() == 0:
                path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
            assert Checkpoints(out).soundest(lines.append).position.step == 1
            assert "step-00000002 is damaged" in lines[0]
            assert path.name in lines[0]
            if dist.get_rank() == 0:
                path.write_bytes(whole)
            dist.barrier()
    return len(paths)


@engines("fsdp")
def test_one_flipped_bit_in_any_file_is_noticed_and_the_run_goes_on_from_the_one_before(pool, run_file, name):
    overrides, config = (*engine(name), "checkpoint.every=1"), load_config(str(run_file))
    pool.run(4, train, run_file, *overrides, stop_after=2)
    assert pool.run(4, _passed_over_for_each_flip, config.folder)[0] >= 7
    largest = max((config.folder / "checkpoints").glob("*2/**/*.*"), key=os.path.getsize)
    with largest.open("r+b") as file:
        file.seek(os.path.getsize(largest) // 2)
        file.write(b"\xff" * 32)
    assert "step-00000002 is damaged" in pool.run(4, said, run_file, *overrides)[0]
    assert logged_curve(config.folder) == pytest.approx(plain_run(config)[0], rel=1e-4)
    assert sorted(os.listdir(config.folder / "checkpoints")) == [
        "step-00000002-damaged",
        "step-00000003",
        "step-00000004",
    ]


def test_a_run_whose_every_checkpoint_is_damaged_is_refused_and_left_as_it_is(pool, run_file, tmp_path):
    pool.run(4, train, run_file, stop_after=2)
    (tmp_path / "out" / "checkpoints" / "step-00000002" / "state.xxh128").unlink()
    pool.run(4, refused, run_file, "step-00000002 is damaged: state.xxh128 is missing. There is no whole one")
    assert len(logged(tmp_path / "out")) == 2


@engines("zero2")
def test_changed_optimizer_settings_take_effect_at_a_resume(pool, run_file, name):
    later = {"weight_decay": 3.0, "betas": [0.5, 0.6], "eps": 1e-3, "max_grad_norm": 0.05}
    pool.run(4, train, run_file, *engine(name), stop_after=2)
    pool.run(4, train, run_file, *engine(name), *(f"train.{key}={value}" for key, value in later.items()))
    config = load_config(str(run_file))
    curve, model = plain_run(config, later=later)
    assert logged_curve(config.folder) == pytest.approx(curve, rel=1e-4)
    same_weights(final_model(config.folder), model, atol=2e-4)


def _in(mesh, folder, work, *args, **kwargs):
    with contextlib.chdir(folder):
        return work(mesh, *args, **kwargs)


def test_paths_may_be_spelled_another_way_but_the_models_config_may_not_change(pool, run_file, tiny_model, tmp_path):
    path = shutil.copytree(tiny_model, tmp_path / "model") / "config.json"
    pool.run(4, _in, tmp_path, train, run_file, "model.name=model", "data.files=*.txt", stop_after=2)
    before, again = path.read_text(), ("model.name=./model/", "data.files=[./a text.txt, ./*.txt]")
    path.write_text(before.replace("10000.0", "5.0"))
    message = r"config.json has changed .*rope_parameters.rope_theta was 10000.0 and is 5.0"
    pool.run(4, _in, tmp_path, refused, run_file, message, *again)
    path.write_text(json.dumps(json.loads(before), indent=4))
    assert pool.run(4, _in, tmp_path, train, run_file, *again)[0] == [3, 4]


@engines("ddp")
def test_a_finished_run_is_extended_by_more_steps_and_refuses_other_data(pool, run_file, tmp_path, name):
    pool.run(4, train, run_file, *engine(name), "train.steps=2")
    text = tmp_path / "b text.txt"
    before, model = text.read_text(), (tmp_path / "out" / "final" / "model.safetensors").read_bytes()
    text.write_text(before.upper())
    for steps in (2, 4):
        pool.run(4, refused, run_file, "training data, or the tokenizer, has changed", f"train.steps={steps}")
    text.write_text(before)
    assert pool.run(4, train, run_file, *engine(name), "train.steps=2")[0] == "finished"
    assert pool.run(4, train, run_file, *engine(name), "train.steps=5", stop_after=4)[0] == [3, 4]
    assert pool.run(4, train, run_file, *engine(name), "train.steps=5")[0] == [5]
    curve, expected = plain_run(load_config(str(run_file), ["train.steps=5"]))
    assert logged_curve(tmp_path / "out") == pytest.approx(curve, rel=1e-4)
    same_weights(final_model(tmp_path / "out"), expected)
    assert (tmp_path / "out" / "final-step-2" / "model.safetensors").read_bytes() == model


def test_a_finished_run_with_no_checkpoint_says_how_to_go_on(pool, run_file, tmp_path):
    pool.run(4, train, run_file, "train.steps=1", "checkpoint.last=false")
    pool.run(4, refused, run_file, "has no checkpoint to go on from.*model.name=.*final")
    assert (tmp_path / "out" / "final").is_dir()


def test_files_that_we_did_not_write_stay_as_they_are(pool, run_file, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    theirs = {"config.yaml": f"# Mine\n{run_file.read_text()}", "config-2.yaml": "a: b", "loss.png": "a drawing"}
    for name, text in theirs.items():
        (out / name).write_text(text)
    for steps in (1, 2):
        pool.run(4, train, out / "config.yaml", f"train.steps={steps}")
    assert {name: (out / name).read_text() for name in theirs} == theirs
    assert sorted(path.name for path in out.glob("*-?.*")) == ["config-2.yaml", "config-3.yaml", "loss-2.png"]
    assert load_config(str(out / "config-3.yaml")).train.steps == 2


@pytest.mark.parametrize("name", ["metrics.jsonl", "final/notes", "seqpar.json", "checkpoints/step-00000001/notes"])
@pytest.mark.sample(2)
def test_another_programs_results_are_refused(pool, run_file, tmp_path, name):
    path = tmp_path / "out" / name
    path.parent.mkdir(parents=True)
    path.write_text('{"step": 1}\n')
    shutil.copy(run_file, tmp_path / "out" / "config.yaml")
    pool.run(4, refused, run_file, "some other program|is not seqpar's|is damaged")
    assert path.read_text() == '{"step": 1}\n'


def _said_with_broken(mesh, name, *args):
    with mock.patch(name, side_effect=OSError("no room")):
        return said(mesh, *args)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("matplotlib.figure.Figure.savefig", "The plot was not drawn: no room"),
        ("torch.utils.tensorboard.SummaryWriter.add_scalar", "log.tensorboard failed at step 1"),
    ],
)
@pytest.mark.sample(1)
def test_a_failed_plot_or_log_does_not_cost_the_model(pool, run_file, tmp_path, name, message):
    assert message in pool.run(4, _said_with_broken, name, run_file, "train.steps=2")[0]
    same_weights(final_model(tmp_path / "out"), plain_run(load_config(str(run_file), ["train.steps=2"]))[1])


@pytest.mark.parametrize("name", ["ddp", slow("fsdp"), slow("zero3")])
def test_a_model_with_a_vision_tower_trains_on_text_and_keeps_the_tower(pool, run_file, tiny_model, tmp_path, name):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    text = sizes | {"num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 8, "vocab_size": 260}
    vision = sizes | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
    tokens = {"boi_token_index": 257, "eoi_token_index": 258, "image_token_index": 259, "mm_tokens_per_image": 4}
    torch.manual_seed(0)
    start = transformers.Gemma3ForConditionalGeneration(
        transformers.Gemma3Config(text_config=text, vision_config=vision, **tokens)
    )
    start.save_pretrained(tmp_path / "gemma")
    overrides = f"model={{name: {tmp_path}/gemma, tokenizer: {tiny_model}}}", "train.weight_decay=1"
    pool.run(4, train, run_file, *engine(name), *overrides, "parallel.sp=2", stop_after=2)
    pool.run(4, train, run_file, *engine(name), *overrides, "parallel.sp=2")
    curve, model = plain_run(load_config(str(run_file), overrides[1:]), start)
    assert logged_curve(tmp_path / "out") == pytest.approx(curve, rel=1e-3)
    same_weights(final_model(tmp_path / "out").model.vision_tower, model.model.vision_tower, atol=0)


def _train_with_a_spare_weight(mesh, *args):
    build = transformers.LlamaModel.__init__

    def with_spare(model, config):
        build(model, config)
        model.spare = torch.nn.Linear(2, 2)

    with mock.patch.object(transformers.LlamaModel, "__init__", with_spare):
        return train(mesh, *args)


def test_ddp_does_not_wait_for_a_weight_that_no_pass_uses(pool, run_file):
    assert pool.run(4, _train_with_a_spare_weight, run_file, "model.pretrained=false", "parallel.sp=2")[0] == [
        1,
        2,
        3,
        4,
    ]


def _largest_message(mesh, *args):
    with mock.patch.object(ranks, "share", wraps=ranks.share) as share:
        train(mesh, *args)
    return max(repr(call.args[1]).count(".txt") for call in share.call_args_list)


def test_the_list_of_files_stays_on_the_first_rank(pool, run_file, tmp_path):
    for number in range(50):
        (tmp_path / f"{number}.txt").write_text("More.")
    assert max(pool.run(4, _largest_message, run_file, "train.steps=1")) == 0


def test_a_tracker_without_its_package_is_named_with_the_command(monkeypatch, run_file):
    from seqpar.train.trackers import require_trackers

    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(SeqparError, match="pip install mlflow-skinny"):
        require_trackers(load_config(str(run_file), ["log.mlflow={}"]).log)
