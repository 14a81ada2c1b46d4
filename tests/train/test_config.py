from dataclasses import replace

import pytest

from seqpar import SeqparError
from seqpar.memory.settings import LEAN, Settings
from seqpar.train.config_file import load_config
from seqpar.train.prepare import memory_settings
from seqpar.train.text import find_files, read_text

CLEAN = "model: {name: m}\ndata:\n  files: a.txt\n  seq_len: 8\ntrain:\n  lr: 0.0001\n  seed: 10\noutput: '2024'\n"


@pytest.fixture
def load(tmp_path):
    def load(text=CLEAN, *overrides, encoding="utf-8"):
        (tmp_path / "run.yaml").write_bytes(text.encode(encoding))
        return load_config(str(tmp_path / "run.yaml"), overrides)

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them_read_like_clean_ones(load, encoding):
    messy = CLEAN.replace("0.0001", "1e-4 # small").replace("10", "010").replace("'", "").replace("a.txt", "[a.txt]")
    assert load(f"---\n{messy}parallel:\n".replace("\n", "\r\n\r\n"), encoding=encoding) == load()


def test_overrides_are_typed_by_the_schema_and_text_stays_text(load):
    config = load(
        CLEAN,
        "train.lr=3e-5",
        "parallel.sp=2",
        "data.files=[x y.txt, z]",
        "output=runs/a #1: b=c",
        "train.max_grad_norm=null",
    )
    assert (config.train.lr, config.parallel.sp, config.train.max_grad_norm) == (3e-5, 2, None)
    assert (config.data.files, config.output) == (["x y.txt", "z"], "runs/a #1: b=c")


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        (CLEAN, ["train.step=3"], "train.step is not a setting. Did you mean train.steps"),
        (CLEAN, ["lr=3"], "Did you mean train.lr"),
        (CLEAN, ["train.steps=true", "train.lr=nan"], "train.steps is 'true'.*\n.*train.lr is 'nan'"),
        (CLEAN, ["train.steps"], "not an override"),
        (CLEAN, ["output.x=1"], "not a section"),
        (CLEAN, ["model=gpt2"], "section with model.name"),
        (CLEAN + "output: b\n", [], "line 9 .* output is given twice"),
        (CLEAN.replace("  ", "\t"), [], "not tabs"),
        (CLEAN.replace("  seq_len: 8\n", ""), [], "data.seq_len is missing"),
        ("output: !!python/object/apply:os.getcwd []", [], "not valid YAML"),
        ("a: " + "[" * 17 + "]" * 17, [], "more than 16 levels"),
        ("a: &a [x]\nb: *a", [], "line 2 .* aliases"),
        pytest.param("#" * 2**20 + "\n", [], "larger than the limit", id="large"),
        (CLEAN, ["model.lora.rnak=2"], "Did you mean model.lora.rank"),
        (CLEAN, ["parallel.ring=some"], "parallel.ring is 'some'. Use a whole number from 1 up, or auto.$"),
        (CLEAN, ["parallel.zero_stage=3"], "Use parallel.engine=deepspeed"),
        (CLEAN, ["data.dataset=d"], "both given"),
        (CLEAN, ["eval.every=2"], "needs held-out data"),
        (CLEAN, ["data.seq_len=1.3k"], "data.seq_len is '1.3k'. Use a whole number of tokens, such as"),
        (CLEAN, ["train={steps: 2, epochs: 1}"], "train.steps and train.epochs are both given"),
        (CLEAN, ["data.files=null", "data.mix=[{files: a, weight: 1}, {files: b}]"], "Only some entries"),
        (CLEAN, ["data.mix=[{files: a, wieght: 1}]"], "Did you mean data.mix.weight"),
        (CLEAN, ["data.mix=[{files: a}]", "data.mix.1.weight=2"], "a list of 1, counted from 0"),
        ("", [], "holds no settings"),
    ],
)
def test_a_fault_is_named(load, text, overrides, message):
    with pytest.raises(SeqparError, match=message):
        load(text, *overrides)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], Settings()),
        (["memory={save: true, tile_loss: 1, tile_layers: false}"], replace(LEAN, tile_loss=1, tile_layers=False)),
        (
            ["train.gradient_checkpointing=true", "memory.tile_layers=true"],
            Settings(tile_layers=True, checkpoint="layers"),
        ),
    ],
)
def test_memory_keys_refine_what_save_implies(load, overrides, expected):
    assert repr(memory_settings(load(CLEAN, *overrides))) == repr(expected)


def test_lengths_may_be_written_in_k_and_m(load):
    lengths = [load(CLEAN, f"data.seq_len={text}").data.seq_len for text in ("128k", "1.5K", "1m", "128_000")]
    assert lengths == [131072, 1536, 2**20, 128000]
    assert load(CLEAN, "memory.tile_loss=4k").memory.tile_loss == 4096


def test_overrides_reach_into_lists_and_take_the_place_of_their_rivals(load):
    config = load(CLEAN + "dpo:\n", "data.files=null", "data.mix=[{files: a, weight: 1}]", "data.mix.0.weight=2e-1")
    assert (config.data.mix[0].weight, config.dpo.beta) == (0.2, 0.1)
    assert load(CLEAN, "train.steps=5", "train.epochs=2").train.epochs == 2
    assert load(CLEAN, "train.epochs=2", "train.steps=5").train.epochs is None
    options = load(CLEAN, "train.optimizer_options={a: 1e-4, b: true, c: [1, x]}").train.optimizer_options
    assert repr(options) == "{'a': 0.0001, 'b': True, 'c': [1, 'x']}"


def test_files_are_found_once_and_literal_names_win(tmp_path):
    for name in ("b[1].txt", "a.txt"):
        (tmp_path / name).touch()
    assert [path.name for path in find_files([f"{tmp_path}/b[1].txt", f"{tmp_path}/*.txt"])] == ["b[1].txt", "a.txt"]
    for pattern, message in (("d.txt", "matches no file"), ("", "names the folder")):
        with pytest.raises(SeqparError, match=message):
            find_files([f"{tmp_path}/{pattern}"])


@pytest.mark.parametrize(
    ("data", "message"), [(b"ok\ncaf\xe9", "line 2, is not utf-8"), ("ok".encode("utf-16-le"), "NUL")]
)
def test_text_in_an_unknown_encoding_is_refused(tmp_path, data, message):
    (tmp_path / "a.txt").write_bytes(data)
    with pytest.raises(SeqparError, match=message):
        read_text(tmp_path / "a.txt", 100)
