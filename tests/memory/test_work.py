"""What each memory setting computes again, counted in real passes."""

import copy
import warnings
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

import seqpar
from seqpar.memory import Settings, offloading
from seqpar.memory.settings import LEAN
from tests.integrations.families import assert_same_gradients, assert_same_step, build, text, twins
from tests.memory.work import batch_of, least_products, llama, work_of
from tests.models.test_diffusers import FLUX, WAN, assert_same, sample
from tests.models.test_encoder_decoders import build as encoder_decoder
from tests.models.test_encoder_decoders import two_sequences
from tests.models.test_hybrids import build as hybrid
from tests.pool import Ranks

KEEP_OUTPUT = Settings(tile_loss=32, tile_layers=32, checkpoint="keep_output")
LENGTH, DOCUMENTS = 192, [130, 40, 22]


def _counts(mesh, settings, route, layers=2, **sizes):
    """The products beside the least, and attention's forward work beside that of the default setting."""
    model, stock = twins(llama(layers, **sizes).double(), mesh, save_memory=settings, route=route)
    batch = batch_of(LENGTH, documents=DOCUMENTS)
    assert_same_step(model, stock, mesh, batch)
    work = work_of(lambda: model(**batch).loss.backward(), mesh)
    seqpar.parallelize(model, Settings(head_chunks=model._seqpar.memory.head_chunks), route=route, mesh=mesh)
    with torch.no_grad():
        once = work_of(lambda: model(**batch), mesh).pairs
    return work.products / least_products(model, LENGTH), work.pairs / once


@pytest.mark.parametrize(
    ("route", "ranks"),
    [("ulysses", 2), ("ring", 2), ("halo", 2), ("balanced", 3), ("mixed", 2), ("ring", Ranks(4, ring=2)), ("auto", 1)],
    ids=str,
)
@pytest.mark.sample(2)
def test_keep_output_in_tiles_attends_once_on_every_route(pool, route, ranks):
    products, attention = pool.run(ranks, _counts, KEEP_OUTPUT, route)[0]
    assert attention == 1
    assert 1 < products <= 1.30


@pytest.mark.parametrize(
    ("settings", "most", "runs"),
    [
        (Settings(tile_loss=32), 1, 1),
        (replace(KEEP_OUTPUT, tile_layers=False, head_chunks=2), 1.30, 1),
        (replace(KEEP_OUTPUT, checkpoint="keep_attention"), 1.20, 1),
        (replace(LEAN, tile_loss=32, tile_layers=32), 1.45, 2.375),
    ],
    ids=["default", "keep_output, untiled", "tiles alone", "True"],
)
@pytest.mark.sample(2)
def test_other_settings_repeat_no_more_than_they_must(pool, settings, most, runs):
    products, attention = pool.run(2, _counts, settings, "ulysses", 8, width=32)[0]
    assert attention == runs
    assert 1 <= products <= most


def _loss(mesh):
    model, stock = twins(build("llama"), mesh, save_memory=Settings(tile_loss=4))
    batch = text(length=40)
    batch["labels"][:, :30] = -100
    got, expected = model(**batch).loss, stock(**batch).loss
    for loss in (got, expected):
        (3 * loss).backward(retain_graph=True)
        loss.square().backward()
    assert_same_step(model, stock, mesh, batch)  # which adds to those gradients, and compares the sums
    head = model.lm_head.weight.numel()
    late, all_ = (work_of(lambda x=x: model(**x).loss.backward(), mesh).products for x in (batch, text(length=40)))
    # The tiles of 2 places that begin at 28 and later have a target, and the first rank runs one for no target.
    assert (all_ - late) / (3 * head * 2) == 40 - 12 - 2


def test_the_summed_loss_skips_tiles_with_no_target_and_allows_a_second_backward_pass(pool):
    pool.run(2, _loss)


def _adapters(mesh):
    """The stage after attention leaves out the adapters of q, whose dropout must not move that of the others."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(target_modules="all-linear", lora_dropout=0.3, init_lora_weights=False)
    model = seqpar.parallelize(get_peft_model(build("qwen3"), config), replace(KEEP_OUTPUT, tile_layers=4), mesh=mesh)
    batch, trained = text(), [p for p in model.train().parameters() if p.requires_grad]
    direction = [torch.randn_like(p) for p in trained]

    def loss(step):
        with torch.no_grad():
            for p, d in zip(trained, direction, strict=True):
                p += step * d
        torch.manual_seed(1)
        return model(**batch).loss

    loss(0).backward()
    slope = sum((p.grad * d).sum() for p, d in zip(trained, direction, strict=True))
    slope = seqpar.collectives.reduce(slope, mesh=mesh) / mesh.sp_size
    assert ((loss(1e-4) - loss(-2e-4)) / 2e-4).item() == pytest.approx(slope.item(), rel=5e-3, abs=5e-3)


def test_skipped_modules_leave_the_dropout_of_the_others_alone(pool):
    pool.run(2, _adapters)


def _hybrid(mesh, family):
    model, stock = twins(hybrid(family), mesh, save_memory=replace(KEEP_OUTPUT, tile_layers=4))
    batch = text(length=37)
    with warnings.catch_warnings(action="ignore", category=seqpar.SeqparWarning):  # some layers run untiled
        assert_same_step(model, stock, mesh, batch)
        both = work_of(lambda: model(**batch).loss.backward(), mesh).pairs
        with torch.no_grad():
            assert both == work_of(lambda: model(**batch), mesh).pairs > 0
    seqpar.parallelize(model, "auto", memory_limit="1MB", mesh=mesh).zero_grad()
    assert_same_step(model, stock, mesh, batch)


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "jamba", "gemma4_text"])
@pytest.mark.sample(1)
def test_a_hybrids_attention_runs_once(pool, family):
    pool.run(2, _hybrid, family)


def _blocks(mesh, name, folder):
    if name == "Bart":
        stock = encoder_decoder(name)
        inputs = two_sequences(stock, 29, True)
    else:
        stock, inputs = sample(name)
    split = seqpar.parallelize(copy.deepcopy(stock), Settings(checkpoint="keep_output", offload=folder), mesh=mesh)
    split.gradient_checkpointing_enable() if name == "Bart" else split.enable_gradient_checkpointing()

    def compare():
        for each in (split, stock):
            each.zero_grad()
        (assert_same_step(split, stock, mesh, inputs) if name == "Bart" else assert_same(mesh, split, stock, inputs))

    with mock.patch.object(offloading, "SMALLEST_BYTES", 1):
        compare()
    both = work_of(lambda: split(**inputs)[0].sum().backward(), mesh).pairs
    with torch.no_grad():
        assert both == work_of(lambda: split(**inputs), mesh).pairs > 0
    choices = []
    for limit in ("1GB", "1MB"):
        seqpar.parallelize(split, "auto", memory_limit=limit, mesh=mesh)
        for _ in range(2):
            compare()
            choices.append(seqpar.explain(split, quiet=True).memory)
    # The first pass measures the blocks.
    assert choices[:2] == ["layers in all layers", "keep everything in all layers"]


@pytest.mark.parametrize("name", [WAN, "Bart", FLUX])
@pytest.mark.sample(1)
def test_the_attention_of_diffusers_and_encoder_decoders_runs_once(pool, tmp_path, name):
    pool.run(2, _blocks, name, tmp_path)


class ScaledByItsInput(torch.autograd.Function):
    """Its backward pass reads a tensor that autograd does not know of."""

    @staticmethod
    def forward(ctx, x):
        ctx.x = x.detach()
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.x.cos()


def _unsaved(mesh):
    stock = build("llama")
    for layer in stock.model.layers:
        layer.mlp.forward = partial(lambda mlp, x: ScaledByItsInput.apply(type(mlp).forward(mlp, x)), layer.mlp)
    model, stock = twins(stock, mesh, save_memory=replace(KEEP_OUTPUT, tile_layers=4))
    with warnings.catch_warnings(action="error", category=seqpar.SeqparWarning):
        assert_same_step(model, stock, mesh, text())


def test_a_product_is_computed_if_a_function_reads_it_without_saving_it(pool):
    pool.run(2, _unsaved)


def _changed(mesh, settings):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model, stock = twins(get_peft_model(build("llama"), config).requires_grad_(), mesh, save_memory=settings)
    batch = text()
    for each in (model, stock):
        for p in each.parameters():
            p.register_hook(lambda grad: grad / 10)
        first = each(**batch).loss
        for module in each.modules():
            getattr(module, "scale_layer", lambda _: None)(3)
        (first + each(**batch).loss).backward()
    assert_same_gradients(model, stock, mesh)


@pytest.mark.parametrize("tiles", [4, False])
@pytest.mark.sample(1)
def test_a_weights_hook_runs_once_and_a_layer_runs_again_with_the_switches_that_it_had(pool, tiles):
    pool.run(2, _changed, Settings(tile_loss=4, tile_layers=tiles, checkpoint="keep_output"))
