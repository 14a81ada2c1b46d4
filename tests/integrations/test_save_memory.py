import copy
import warnings
from dataclasses import replace

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import seqpar
from seqpar import SeqparError, SeqparWarning
from seqpar.memory import Settings
from seqpar.memory.settings import LEAN
from tests.integrations.families import CAUSAL, VOCAB, assert_same_step, build, text, twins
from tests.parallel.test_masks import Sizes
from tests.pool import Ranks

TINY = replace(LEAN, tile_loss=4, tile_layers=4)
PARTS = {
    "loss": Settings(tile_loss=4),
    "layers": Settings(tile_layers=4),
    "heads": Settings(head_chunks=3),
    "checkpoint": Settings(checkpoint="layers"),
    "two levels": Settings(checkpoint="two_level"),
    "keep attention": Settings(checkpoint="keep_attention"),
    "keep attention, tiled": replace(TINY, checkpoint="keep_attention"),
    "keep output": Settings(checkpoint="keep_output"),
    "keep output, tiled": replace(TINY, checkpoint="keep_output"),
    "all": TINY,
}


def _family(mesh, family):
    model, stock = twins(build(family), mesh, save_memory=TINY)
    assert list(model.state_dict()) == list(stock.state_dict())
    with warnings.catch_warnings(record=True, action="always") as caught:
        for kind in ("left", "packed"):
            assert_same_step(model, stock, mesh, text(kind))
    return any("untiled" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("family", CAUSAL)
@pytest.mark.sample(2)
def test_families_stay_exact_in_tiles(pool, family):
    assert pool.run(2, _family, family) == [False] * 2


def _part(mesh, settings):
    model, stock = twins(build("llama", num_hidden_layers=6), mesh, save_memory=settings)
    assert_same_step(model, stock, mesh, text("packed", length=19))
    model.gradient_checkpointing_enable()
    assert_same_step(model, stock, mesh, text("right"))


@pytest.mark.parametrize("ranks", [1, 2, Ranks(4, ring=2)], ids=str)
@pytest.mark.parametrize("name", PARTS)
@pytest.mark.sample(2)
def test_each_part_is_exact(pool, name, ranks):
    pool.run(ranks, _part, PARTS[name])


def _calls(mesh, settings):
    model, settings = build("llama", num_hidden_layers=6), replace(settings, head_chunks=None)
    seqpar.parallelize(model, settings, route="ulysses", mesh=mesh)
    with torch.profiler.profile() as profile:
        model(**text()).loss.backward()
    names = [event.name for event in profile.events()]
    return [names.count(name) for name in ("seqpar::qkv", "aten::_scaled_dot_product_flash_attention_for_cpu")]


@pytest.mark.parametrize(
    ("name", "runs"), [("keep attention", 6), ("keep attention, tiled", 6), ("checkpoint", 12), ("all", 14)]
)
@pytest.mark.sample(1)
def test_attention_and_its_exchange_run_as_often_as_promised(pool, name, runs):
    # A rank's three heads take two kernel calls, because they cut through a group.
    assert pool.run(2, _calls, PARTS[name]) == [[runs, 2 * runs]] * 2


def _largest(mesh, settings, **sizes):
    model = seqpar.parallelize(build("llama", max_position_embeddings=4096, **sizes).float(), settings, mesh=mesh)
    with Sizes() as seen:
        model(**text(rows=1, length=4096)).loss.backward()
    return seen.largest / 4 / 2048


def test_whole_logits_never_exist_by_default_nor_a_whole_mlp_when_asked(pool):
    assert pool.run(2, _largest, Settings(tile_loss=False), vocab_size=800)[0] == 800
    assert pool.run(2, _largest, False, vocab_size=800)[0] == 800 / 4
    assert pool.run(2, _largest, True, intermediate_size=800)[0] == 800 / 4


def _dropout(mesh, name):
    """With dropout the stock model draws other masks, so the gradient is compared with the loss's own slope."""
    rates = {"attn_pdrop": 0.3, "resid_pdrop": 0.3, "num_hidden_layers": 4}
    model, batch = seqpar.parallelize(build("gpt2", **rates), PARTS[name], mesh=mesh), text()
    direction = [torch.randn_like(p) for p in model.parameters()]

    def loss(step):
        with torch.no_grad():
            for p, d in zip(model.parameters(), direction, strict=True):
                p += step * d
        torch.manual_seed(1)
        return model(**batch).loss

    loss(0).backward()
    slope = sum((p.grad * d).sum() for p, d in zip(model.parameters(), direction, strict=True))
    slope = seqpar.collectives.reduce(slope, mesh=mesh) / mesh.sp_size
    assert ((loss(1e-4) - loss(-2e-4)) / 2e-4).item() == pytest.approx(slope.item(), rel=2e-3, abs=5e-3)


@pytest.mark.parametrize("name", ["all", "two levels", "keep attention", "keep output, tiled"])
def test_every_run_of_a_layer_drops_the_same_units(pool, name):
    pool.run(2, _dropout, name)


def _lora(mesh):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(target_modules=["q_proj", "down_proj", "lm_head"], init_lora_weights=False)
    model, stock = twins(get_peft_model(build("llama", num_hidden_layers=4), config), mesh, save_memory=TINY)
    assert_same_step(model, stock, mesh, text())


def test_lora_on_a_frozen_base_and_on_the_output_layer(pool):
    pool.run(2, _lora)


def _sharded(_, tied):
    mesh, stock = seqpar.init(sp=2), build("llama", num_hidden_layers=6, tie_word_embeddings=tied)
    model, world = seqpar.parallelize(copy.deepcopy(stock), TINY), init_device_mesh("cpu", (4,))
    for unit in (*model.model.layers, *[model.lm_head][tied:], model):
        fully_shard(unit, mesh=world, reshard_after_forward=True)
    # The groups have different numbers of tiles, and the first rank of each has no target.
    batches = [text(rows=1, length=length) for length in (12, 31)]
    for batch in batches:
        batch["labels"][:, :-6] = -100
    for _ in range(2):
        model(**batches[mesh.dp_rank]).loss.backward()
        sum(stock(**batch).loss / 2 for batch in batches).backward()
    for p, q in zip(model.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(p.grad.full_tensor(), q.grad, rtol=0, atol=1e-6)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.sample(1)
def test_fsdp2_with_uneven_tiles_and_targets(pool, tied):
    pool.run(4, _sharded, tied)


def _disk(mesh, folder, checkpoint):
    settings = replace(TINY, tile_loss=True, tile_layers=True, checkpoint=checkpoint, offload=folder)
    model, stock = twins(build("llama", num_hidden_layers=4, hidden_size=384), mesh, save_memory=settings)
    assert_same_step(model, stock, mesh, text(rows=4, length=60))


@pytest.mark.parametrize("checkpoint", ["keep_output", "off", "keep_attention", "layers", "halves"])
@pytest.mark.sample(2)
def test_activations_come_back_from_disk(pool, tmp_path, checkpoint):
    pool.run(2, _disk, tmp_path, checkpoint)
    assert not list(tmp_path.iterdir())


def _changes(mesh):
    model, stock = twins(build("gemma2"), mesh, save_memory=TINY)
    for each in (model, stock):
        each.lm_head.register_forward_hook(lambda _, args, logits: logits + torch.arange(VOCAB))
        each.model.layers[0].mlp.register_forward_hook(lambda _, args, y: 2 * y)
    with pytest.warns(SeqparWarning, match="forward hooks"):
        assert_same_step(model, stock, mesh, text())

    model, stock = twins(build("gemma2"), mesh)
    model.config.final_logit_softcapping = stock.config.final_logit_softcapping = 1.0
    assert_same_step(model, stock, mesh, text())
    assert_same_step(seqpar.parallelize(model, True, mesh=mesh), stock, mesh, text())
    for bad, message in (("yes", "'auto', True, False or"), (Settings(offload="/no/such"), "writable folder")):
        with pytest.raises(SeqparError, match=message):
            seqpar.parallelize(model, bad, mesh=mesh)


def test_hooks_and_later_changes_are_honoured_or_refused(pool):
    pool.run(2, _changes)
