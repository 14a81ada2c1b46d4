import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoConfig

import seqpar
from seqpar.tools.check.shrink import shrink
from seqpar.tools.check.targets import load_target
from tests.integrations.families import build
from tests.integrations.test_wrap import Apply, Block, D


class Handwritten(nn.Module):
    def __init__(self, fault=None):
        super().__init__()
        self.first, self.last, self.fault = nn.Linear(D, D), nn.Linear(D, D), fault

    def forward(self, x, layout):
        x = self.first(x)
        if self.fault == "gradient":  # keeps only this rank's term of a gradient that all ranks add to
            x = x + seqpar.collectives.reduce(x.sum(1, keepdim=True), mesh=layout.mesh)
        x = x.unflatten(-1, (3, 4)).transpose(1, 2)
        x = seqpar.attention(x, x, x, layout, causal=True)
        return self.last(x.transpose(1, 2).flatten(2))


def _verdicts(mesh, name):
    torch.manual_seed(mesh.sp_rank)
    x = torch.randn(2, 16, D)
    if name == "a false promise":
        model = build("llama")
        model.model.layers[1].mlp = nn.Sequential(
            Apply(lambda x: x.roll((1, 1), (0, 1)) if x.shape[1] > 14 else x), model.model.layers[1].mlp
        )
        seqpar.parallelize(model, plan={"model.layers.1.mlp.0": "shard"}, mesh=mesh)
    models = {
        "llama": lambda: (build("llama"), None),
        "parallelized": lambda: (seqpar.parallelize(build("gpt2"), mesh=mesh), None),
        "bert": lambda: (build("bert", "AutoModel"), None),
        "block": lambda: (Block(), x),
        "wrapped": lambda: (seqpar.wrap(Block()), x),
        "default mesh": lambda: (Block(attend=lambda q, k, v, mask, is_causal: seqpar.attention(q, k, v)), x),
        "handwritten": lambda: (Handwritten(), x),
        "a false promise": lambda: (model, None),
        "pooling": lambda: (nn.Sequential(Block(), Block(Apply(lambda x: F.avg_pool1d(x.mT, 3, 1, 1).mT))), x),
        "gradient": lambda: (Handwritten("gradient"), x),
        "bloom": lambda: (build("bloom"), None),
    }
    report = seqpar.check(*models[name](), mesh=mesh)
    return bool(report), [(row.batch, row.verdict, row.detail) for row in report.rows], str(report)


@pytest.mark.parametrize("name", ["llama", "parallelized", "bert", "block", "wrapped", "handwritten", "default mesh"])
@pytest.mark.sample(1)
def test_sound_models_pass_on_every_batch(pool, name):
    of_text = ["same start"] * (name in ("llama", "parallelized", "bert"))
    for passed, rows, _ in pool.run(3, _verdicts, name):
        assert rows == [(batch, "exact", "") for batch in ("plain", "odd length", "padded", "packed", *of_text)]
        assert passed


@pytest.mark.parametrize(
    ("name", "verdict", "detail"),
    [
        ("a false promise", "differs", "the output of model.layers.1.mlp.0"),
        ("pooling", "differs", "the output of 1.before"),
        ("gradient", "differs", "the gradient of first.bias"),
        ("bloom", "refused", "BloomForCausalLM cannot be split"),
    ],
)
def test_broken_models_fail_and_the_first_layer_at_fault_is_named(pool, name, verdict, detail):
    first, second = pool.run(2, _verdicts, name)
    passed, rows, table = first
    assert first == second
    assert not passed
    assert {row[1] for row in rows} == {verdict}
    assert detail in table.splitlines()[1]


def _new_group(_):
    torch.distributed.barrier(torch.distributed.new_group())


def test_the_job_can_form_groups_after_some_of_its_ranks_checked_a_module(pool):
    pool.run(2, _verdicts, "handwritten")
    pool.run(4, _new_group)


def test_a_70b_config_is_shrunk_without_building_it(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
    AutoConfig.for_model("llama", num_key_value_heads=8, vocab_size=128256, **sizes).save_pretrained(tmp_path)
    model, _, description = load_target(str(tmp_path / "config.json"), None)
    assert "shrunk from 70,553,706,496 to" in description
    assert model.num_parameters() < 200_000


def test_shrinking_keeps_each_kind_of_layer():
    assert set(shrink(AutoConfig.for_model("gemma3_text")).layer_types) == {"sliding_attention", "full_attention"}
