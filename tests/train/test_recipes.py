import json
import runpy
from pathlib import Path

import pytest

from seqpar.train.config_file import load_config, recipes
from seqpar.train.text import find_files
from tests.train.media import write_model, write_run
from tests.train.runs import engine, final_model, logged, train
from tests.train.test_engines import other_model

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", recipes())
@pytest.mark.sample(1)
def test_a_recipe_trains_with_a_tiny_model_in_place_of_its_own(pool, name, tiny_model, tmp_path):
    config = load_config(name)
    assert name in recipes()[name].read_text().partition("model:")[0]
    assert (config.parallel.sp or 1) % config.parallel.ring == 0
    if config.parallel.engine == "deepspeed":
        engine("zero3")
    assert config.data.packing == "best_fit"
    pairs = [{"prompt": f"Pair number {n}:", "chosen": " good words", "rejected": " bad"} for n in range(3)]
    records = pairs if config.dpo else [{"text": "Some words to learn. " * 9}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    sizes = f"parallel.sp={min(config.parallel.sp or 4, 4)}", f"parallel.ring={min(config.parallel.ring, 2)}"
    small = f"model.name={tiny_model}", f"data.files={tmp_path}/a.jsonl", "data.seq_len=32", "train.batch_size=2"
    if config.parallel.ep > 1:
        experts = {"num_local_experts": 4, "max_position_embeddings": 256}
        small += other_model(tiny_model, tmp_path / "moe", "mixtral", **experts), "parallel.ep=4"
    if config.model.tower != "frozen":
        write_run(tmp_path, write_model(tmp_path / "seeing", "idefics3"))
        small += f"model.name={tmp_path}/seeing", f"data.files={tmp_path}/chats.jsonl", "data.seq_len=200"
        small += ("data.video_options=null",)
    pool.run(4, train, name, *sizes, *small, "train.steps=1", f"output={tmp_path}/out")
    assert len(logged(tmp_path / "out")) == 1
    if config.model.tower != "frozen":
        return
    factor = config.model.rope_scaling.factor if config.model.rope_scaling else 1
    assert final_model(tmp_path / "out").config.max_position_embeddings == 256 * factor


def test_the_quickstart_needs_no_files_of_the_users():
    assert find_files(load_config("quickstart").data.files)


def test_the_config_reference_is_that_of_the_schema(capsys):
    runpy.run_path(str(ROOT / "dev" / "config_reference.py"), run_name="__main__")
    assert (ROOT / "docs" / "config.md").read_text() == capsys.readouterr().out, "Run dev/config_reference.py."
