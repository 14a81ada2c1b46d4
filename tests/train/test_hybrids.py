"""Models with recurrences, shared keys or indexed attention, from YAML, against each document run alone."""

import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from seqpar.train.config_file import load_config
from tests.models.test_hybrids import FAMILIES, INDEXED, build
from tests.train.runs import ENGINES, engine, final_model, logged, logged_curve, plain_run, refused, train

LEAN = "memory={save: true, tile_loss: 4, tile_layers: 4}"


@pytest.fixture
def saved(tiny_model, tmp_path):
    def saved(family):
        shutil.copytree(tiny_model, tmp_path / family)
        torch.manual_seed(0)
        # With few heads an indexer's scores tie at zero, and then its picks depend on the padding after a document.
        heads = {"index_n_heads": 32, "indexer_n_heads": 32} if family in INDEXED else {}
        model = build(family, vocab_size=257, vocab_size_per_layer_input=257, **heads)
        if family == "gemma3n_text":  # rounding moves tokens across its kink, which tests/models checks in float64
            model.config.activation_sparsity_pattern = [0.0] * model.config.num_hidden_layers
        model.save_pretrained(tmp_path / family)
        return f"model.name={tmp_path / family}"

    return saved


def assert_same_logits(got, expected, atol):
    ids = torch.arange(9)[None]
    got, expected = (model.eval()(ids, use_cache=False).logits for model in (got, expected))
    torch.testing.assert_close(got, expected, rtol=0, atol=atol)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        pytest.param(family, name, marks=[pytest.mark.slow] * ((family, name) not in usual))
        for usual in [[("qwen3_5_text", "zero3"), ("deepseek_v32", "zero3")]]
        for family in FAMILIES
        for name in ("ddp", "fsdp", "zero2", "zero3")
    ],
)
def test_a_packed_run_that_saves_memory_and_then_resumes_without_has_the_plain_curve(
    pool, run_file, saved, family, name
):
    settings = saved(family), "train.steps=3", "train.batch_size=2", "train.lr=1e-3"
    pool.run(4, train, run_file, *settings, *engine(name), "parallel.sp=2", LEAN, stop_after=2)
    pool.run(4, train, run_file, *settings, *engine(name), "parallel.ring=2")
    config = load_config(str(run_file), settings)
    curve, model = plain_run(config)
    assert logged_curve(config.folder) == pytest.approx(curve, rel=1e-3)
    assert_same_logits(final_model(config.folder), model, 1e-2)


@pytest.mark.sample(1)
@pytest.mark.parametrize(("family", "name"), list(zip(FAMILIES, [*ENGINES] * 4, strict=False)))
def test_bfloat16_stays_near_float32(pool, run_file, saved, family, name):
    settings = saved(family), "train.steps=2", "train.lr=1e-4"
    pool.run(4, train, run_file, *settings, *engine(name), "parallel.sp=2", "train.dtype=bfloat16", "memory.save=true")
    config = load_config(str(run_file), settings)
    assert [line["loss"] for line in logged(config.folder)] == pytest.approx(plain_run(config)[0][::2], rel=2e-2)


@pytest.mark.parametrize("family", ["mamba", "nemotron_h", "qwen3_5_text", "jamba", "minimax", "deepseek_v32"])
@pytest.mark.sample(1)
def test_lora_learns_in_every_layer_that_it_adapts(pool, run_file, saved, tmp_path, family):
    model = saved(family)
    pool.run(4, train, run_file, model, "model.lora.rank=2", "parallel.engine=fsdp", "parallel.sp=2", "train.steps=2")
    final = final_model(tmp_path / "out")
    adapted = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(tmp_path / family), tmp_path / "out" / "final" / "adapter"
    )
    learned = {name: p.any().item() for name, p in adapted.named_parameters() if "lora_B" in name}
    assert learned == dict.fromkeys(learned or ["some adapter"], True)
    assert_same_logits(final, adapted, 1e-4)


def test_lora_on_a_layer_whose_weight_a_kernel_reads_is_refused(pool, run_file, saved):
    pool.run(4, refused, run_file, "names dt_proj, .* in_proj, x_proj", saved("mamba"), "model.lora.targets=[dt_proj]")
