"""`seqpar eval`, and a run's evaluations before and after."""

import json
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from seqpar import SeqparError
from seqpar.cli import main
from seqpar.train.config_file import load_config
from seqpar.train.context import report
from seqpar.train.context.measure import measure
from seqpar.train.context.passages import Passages, tokens_of_files
from seqpar.train.loop import Run

TEXT = "".join(f"Line {n} of a held-out text, <end> and all.\n" for n in range(40))
SMALL = ["--lengths", "160", "200", "--depths", "2", "--samples", "3"]


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "held out.md").write_text(TEXT)
    return path


def _reader(mesh, folder, path):
    """A model that copies the answer, if the needle is among its last 150 tokens."""
    tokenizer, lengths = AutoTokenizer.from_pretrained(folder), []

    def infer(batch):
        ids = batch["input_ids"]
        lengths.append(ids.shape[1])
        if "labels" in batch:
            return SimpleNamespace(log_probs=-torch.arange(ids.shape[1])[None].float())
        seen = "".join(tokenizer.convert_ids_to_tokens(ids[0, -150:])).replace("Ġ", " ")
        logits = 30.0 * F.one_hot(ids.roll(-1), len(tokenizer)) * (seen.count(seen[-10:]) == 2)
        return SimpleNamespace(logits=logits[:, -batch["logits_to_keep"] :])

    passages = Passages(tokens_of_files([path], tokenizer), tokenizer, 400, 2)
    return measure(infer, mesh, passages, [150, 400], 3, lambda _: None), sorted(set(lengths))


def test_needles_stand_at_their_depths_and_losses_at_their_positions(pool, tiny_model, text):
    result, lengths = pool.run(1, _reader, tiny_model, text)[0]
    assert lengths == [150, 400]
    assert [each["found"] for each in result["needles"]] == [1, 1, 1, 0, 0, 1]
    assert [round(each["probability"], 3) for each in result["needles"]] == [1, 1, 1, 0, 0, 1]
    assert result["loss_by_position"].items() >= {"1-16": 8.5, "17-32": 24.5, "257-399": 328}.items()
    name = "$\\frac{a}$ _model\x1b[2J"
    assert "\x1b" not in report.as_table({name: result})
    assert report.as_picture({name: result}).startswith(b"\x89PNG")


def _train(_, path, overrides):
    with Run(load_config(str(path), overrides)) as run:
        run.load()
        return [metrics["loss"] for metrics in run.steps()]


def _command(_, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("seqpar.cli.join_launcher", lambda _: None)
        patch.setenv("WORLD_SIZE", "4")
        return main(["eval", *map(str, arguments)])


@pytest.mark.parametrize("lora", [[], ["model.lora.rank=2", "model.lora.merge=false"]], ids=["whole", "adapter"])
@pytest.mark.sample(1)
def test_a_run_and_the_command_measure_the_same_before_and_after(pool, run_file, tiny_model, text, tmp_path, lora):
    settings = ["eval.before=true", "eval.lengths=[160, 200]", "eval.depths=2", "eval.samples=3", f"eval.text={text}"]
    split = ["parallel.sp=2", "parallel.engine=fsdp", "train.steps=2", "data.eval_fraction=0.2", *lora]
    pool.run(4, _train, run_file, [*settings, *split])
    own = json.loads((tmp_path / "out" / "eval.json").read_text())
    assert list(own) == ["before", "after step 2"]
    assert own["before"]["eval_loss"] != own["after step 2"]["eval_loss"]
    (tmp_path / "eval.json").write_text("mine")
    assert pool.run(4, _command, tiny_model, tmp_path / "out", *SMALL, "--output", tmp_path) == [0] * 4
    assert (tmp_path / "eval.json").read_text() == "mine"
    assert all((folder / "eval.png").stat().st_size for folder in (tmp_path, tmp_path / "out"))
    for theirs, ours in zip(json.loads((tmp_path / "eval-2.json").read_text()).values(), own.values(), strict=True):
        assert theirs["loss_by_position"] == pytest.approx(ours["loss_by_position"], rel=1e-4)
        assert theirs["needles"] == [pytest.approx(each, rel=1e-3, abs=0) for each in ours["needles"]]

    tokens = torch.tensor(AutoTokenizer.from_pretrained(tiny_model)(TEXT, split_special_tokens=True).input_ids[:600])
    ids, stock = tokens.view(3, 200)[:, :17], AutoModelForCausalLM.from_pretrained(tiny_model)
    assert own["before"]["loss_by_position"]["1-16"] == pytest.approx(stock(ids, labels=ids).loss.item(), rel=1e-5)


def test_what_cannot_be_evaluated_is_refused_with_its_fix(run_file, tiny_model, text, tmp_path, capfd):
    (tmp_path / "rows.jsonl").write_text("{}")
    for arguments, words in (
        ([run_file], "no final model yet"),
        ([tmp_path / "nothing"], "cannot be loaded"),
        ([tiny_model, "--text", tmp_path / "rows.jsonl"], "holds records"),
        ([tiny_model, "--text", text, "--lengths", "4k"], "give more of it"),
        ([tiny_model, "--text", text, "--lengths", "20"], "too short"),
        ([tiny_model, "--output", text], "is a file"),
    ):
        assert main(["eval", "--output", str(tmp_path), *map(str, arguments)]) == 1
        assert words in capfd.readouterr().err
    for override, words in (("eval.before=true", "held-out data"), ("eval.depths=2", "beside eval.lengths")):
        with pytest.raises(SeqparError, match=words):
            load_config(str(run_file), [override])
