import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from seqpar.train.config_file import load_config
from seqpar.train.output import Output
from tests.train.runs import engine, engines, final_model, logged, plain_rows, refused, token_losses, train


@engines("ddp")
def test_held_out_loss_is_that_of_plain_transformers_at_each_position(pool, run_file, name):
    config = load_config(str(run_file))
    pool.run(4, train, run_file, *engine(name), "parallel.sp=2", "data.eval_fraction=0.6", "eval.every=3")
    lines, model = logged(config.folder), final_model(config.folder)
    assert [line["step"] for line in lines if "eval_loss" in line] == [3, 4]
    losses = [token_losses(model, part) for row in plain_rows(config)[2:] for part in row]
    assert lines[-1]["eval_loss"] == pytest.approx(torch.cat(losses).mean().item(), rel=1e-4)
    spans = {"1-16": slice(0, 16), "17-32": slice(16, 32)}
    expected = {name: torch.cat([x[span] for x in losses]).mean().item() for name, span in spans.items()}
    assert lines[-1]["eval_loss_by_position"] == pytest.approx(expected, rel=1e-4)
    assert lines[-1]["epoch"] == 6  # 12 rows taken from the 2 that are not held out


def test_a_run_leaves_its_config_events_and_plot_and_counts_tokens_once(pool, run_file):
    overrides = "parallel.sp=2", "train.batch_size=5", "checkpoint.every=2"
    config = load_config(str(run_file), overrides)
    pool.run(4, train, run_file, *overrides, crash_after=3)
    pool.run(4, train, run_file, *overrides)
    assert load_config(str(config.folder / "config.yaml")) == config
    assert (config.folder / "loss.png").read_bytes().startswith(b"\x89PNG")
    lines, size = logged(config.folder), sum(len(part) for row in plain_rows(config) for part in row)
    assert [line["tokens"] for line in lines] == [size, 2 * size, 3 * size, 4 * size]
    events = EventAccumulator(str(config.folder / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.value for event in events] == pytest.approx([line["loss"] for line in lines])


def test_the_log_has_each_kind_of_layers_route_and_the_bytes_sent(pool, run_file, tmp_path):
    logs = {}
    for route in ("ulysses", "halo"):
        pool.run(4, train, run_file, "parallel.sp=2", f"parallel.route={route}", f"output={tmp_path / route}")
        logs[route] = logged(tmp_path / route)
        assert [line["routes"] for line in logs[route]] == [{"causal": [route]}] * 4
        assert [line["kernels"] for line in logs[route]] == [{"causal": ["sdpa"]}] * 4
    # Of 33 tokens, one rank sends 17 for one query head and the other 16 for two; all cross for the KV head.
    heads, layers_and_passes = 17 + 2 * 16 + 33, 2 * 4
    sent = sorted(line["bytes_sent"] for line in logs["ulysses"])
    assert sent[0] < sent[-1] == heads * 2 * (2 * 4 * 4) * layers_and_passes  # one row has padding, which is not sent
    for ulysses, halo in zip(*logs.values(), strict=True):
        assert halo["loss"] == pytest.approx(ulysses["loss"], rel=1e-5)
        # A step with padding also moves its real tokens once, to even the ranks out.
        assert 0 < halo["bytes_sent"] < ulysses["bytes_sent"] / (4 if ulysses["bytes_sent"] == sent[-1] else 3)


def test_results_are_never_overwritten(pool, run_file):
    folder = load_config(str(run_file)).folder
    pool.run(4, train, run_file)
    before = (folder / "metrics.jsonl").read_text()
    assert pool.run(4, train, run_file, "parallel.sp=2") == ["finished"] * 4
    pool.run(4, refused, run_file, "other train settings: train.lr was 0.01 and is 1.0", "train.lr=1")
    assert (folder / "metrics.jsonl").read_text() == before


def test_two_jobs_do_not_share_a_folder(pool, run_file):
    other = Output(load_config(str(run_file)))
    other.claim()
    pool.run(4, refused, run_file, "Another job is writing")
    other.release()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("parallel.sp=3", "does not divide the 4 ranks"),
        ("data.seq_len=257", "beyond the 256 positions"),
        ("data.files={folder}/none.txt", "matches no file"),
        ("data.eval_files={folder}/a text.txt", "in both data.files and data.eval_files"),
        ("data.eval_fraction=0.99", "leaves none of the 5"),
        ("model.name={folder}", "cannot be loaded"),
        ("model.lora.targets=query", "names query.*q_proj"),
        ("output={folder}/run.yaml/out", "Cannot write"),
    ],
)
@pytest.mark.sample(2)
def test_a_run_that_cannot_go_on_says_why_on_every_rank(pool, run_file, override, message):
    pool.run(4, refused, run_file, message, override.format(folder=run_file.parent))
    assert not (run_file.parent / "out" / "final").exists()


@engines("ddp")
def test_a_step_that_is_not_finite_is_neither_logged_nor_saved(pool, run_file, name):
    overrides = *engine(name), "train.lr=1e30", "checkpoint.every=2"
    pool.run(4, refused, run_file, "stops before the update", *overrides)
    lines, out = logged(run_file.parent / "out"), run_file.parent / "out"
    assert torch.tensor([[line["loss"], line["grad_norm"]] for line in lines]).isfinite().all()
    assert not list(out.glob("checkpoints/*"))


def test_a_models_own_code_runs_only_when_asked_for(pool, run_file, tmp_path):
    (tmp_path / "custom").mkdir()
    (tmp_path / "custom" / "config.json").write_text('{"model_type": "mine", "auto_map": {"AutoConfig": "mine.Mine"}}')
    (tmp_path / "custom" / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    pool.run(4, refused, run_file, "set model.trust_remote_code=true", f"model.name={tmp_path}/custom")
    assert not (tmp_path / "ran").exists()
