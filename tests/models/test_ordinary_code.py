"""Code that people write around a model gives what it gives on one device, or is refused on every rank."""

import copy
import gc
import os
import pickle
import time
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from accelerate.utils import convert_to_fp32, send_to_device
from peft import LoraConfig, get_peft_model

import seqpar
from seqpar import SeqparError
from seqpar._runtime import agreement
from seqpar.tools.check.whole_inputs import two_sequences
from tests.compiler.helpers import RealLedger
from tests.integrations.families import assert_same_gradients, assert_same_step, build, text, twins
from tests.memory.work import work_of
from tests.models.test_diffusers import WAN, sample
from tests.models.test_encoder_decoders import build as encoder_decoder
from tests.models.test_hybrids import build as hybrid


def _decoding(mesh, family):
    model, stock = twins((build if family == "llama" else hybrid)(family, use_cache=True).eval(), mesh)
    ids, name = text()["input_ids"], "past_key_values"
    with torch.no_grad():
        outputs = [each(ids[:, :8]) for each in (model, stock)]
        assert list(outputs[0]) == list(outputs[1])
        with pytest.raises(SeqparError, match="use_cache=True"):
            outputs[0][name].get_seq_length()
        for place in (8, 9):  # the first cache is passed twice, since the model adds to it
            pairs = zip((model, stock), outputs, strict=True)
            got, expected = (each(ids[:, place, None], **{name: first[name]}).logits for each, first in pairs)
            torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
        cache = model(ids)[name]
        ids += 1
        with pytest.raises(SeqparError, match="changed in place"):
            model(ids[:, :1], **{name: cache})


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_decoding_loop_keeps_its_context(pool, family):
    pool.run(2, _decoding, family)


def _order(mesh, family):
    stock = encoder_decoder(family) if family == "T5" else build(family)
    model, batch = seqpar.parallelize(copy.deepcopy(stock), mesh=mesh), text()
    batch = (two_sequences(stock, 11, True) if family == "T5" else batch) | {"output_hidden_states": True}
    got, expected = model(**batch), stock(**batch)
    assert list(got) == list(expected)
    assert len(model(**batch, return_dict=False)) == len(expected)
    torch.testing.assert_close(got[3], expected[3], rtol=1e-4, atol=1e-4)
    for use in (lambda x: x.float(), lambda x: x[0], torch.exp):
        with pytest.raises(SeqparError, match="return_logits=True"):
            use(got[1])
    assert list(send_to_device(convert_to_fp32(got), "cpu")) == list(expected)
    pickle.dumps(got.past_key_values)


@pytest.mark.parametrize("family", ["llama", "T5"])
def test_outputs_have_the_stock_keys_in_the_stock_order(pool, family):
    pool.run(2, _order, family)


def _replaced(mesh, family):
    model, inputs = sample(WAN) if family == WAN else (build(family), text())
    modules = [model] if family == WAN else [model, model.model]

    def products():
        return work_of(lambda: model(**inputs), mesh).products

    whole = products()
    for module in modules:
        add_hook_to_module(module, ModelHook())
    seqpar.parallelize(model, mesh=mesh)
    split = products()
    assert split < 0.9 * whole
    for _ in range(2):
        for module in modules:
            remove_hook_from_module(module)
        assert products() == split
        for module in modules:
            add_hook_to_module(module, ModelHook())
        assert products() == split
    for module in modules:
        module.forward = type(module).forward.__get__(module)
    assert products() == split
    for module in modules:
        module.forward = partial(type(module).forward, module)
    assert products() == split


@pytest.mark.parametrize("family", ["llama", WAN])
def test_a_model_stays_split_when_its_forward_is_replaced_or_restored(pool, family):
    pool.run(2, _replaced, family)


def _documents(mesh, family, marks):
    model, stock = twins((build if family == "llama" else hybrid)(family), mesh)
    ids, lengths = text(rows=1, length=20)["input_ids"], [7, 3, 8]
    numbers = torch.tensor([[1] * 7 + [2] * 3 + [3] * 8 + [0] * 2])
    positions = torch.cat([*map(torch.arange, lengths), torch.zeros(2).long()])[None]
    blocks = (numbers[0, :, None] == numbers[0]).tril()[None, None]
    masks = {"numbers": numbers, "padding": (numbers > 0).long(), "blocks": blocks}
    got = model(ids, position_ids=positions, attention_mask=masks[marks]).logits[:, :18]
    expected = torch.cat([stock(part, use_cache=False).logits for part in ids[:, :18].split(lengths, 1)], 1)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
    (got.square().mean() + expected.square().mean()).backward()
    assert_same_gradients(model, stock, mesh, slack=10)
    with torch.no_grad(), pytest.raises(SeqparError, match="use_cache=False"):
        model.eval()(ids, position_ids=positions, attention_mask=masks[marks], use_cache=True)


@pytest.mark.parametrize(
    ("family", "marks"),
    [("llama", "numbers"), ("qwen3_5_text", "numbers"), ("qwen3_5_text", "padding"), ("qwen3_5_text", "blocks")],
)
def test_packed_documents_stay_apart_however_they_are_marked(pool, family, marks):
    pool.run(2, _documents, family, marks)


def _weights(mesh, family):
    model, inputs = sample(WAN) if family == WAN else (build(family), text())
    name, weight = list(model.named_parameters())[3]
    before = weight.detach().clone()
    weight.data.view(-1)[0] += 1e-3 * mesh.sp_rank
    with pytest.raises(SeqparError, match=rf"(?s){name}: checksum.*same checkpoint"):
        seqpar.parallelize(model, mesh=mesh)(**inputs)
    weight.data.copy_(before)
    model(**inputs)


@pytest.mark.parametrize("family", ["llama", WAN])
def test_ranks_with_different_weights_are_refused(pool, family):
    pool.run(2, _weights, family)


def _garbage(mesh, family):
    model, inputs = sample(WAN) if family == WAN else (build(family), text())
    seqpar.parallelize(model, mesh=mesh)
    with torch.no_grad():
        with RealLedger():  # its first use imports modules, which leaves cycles
            model(**inputs)
        gc.collect()
        gc.disable()
        try:
            with RealLedger() as ledger:
                model(**inputs)
            left = ledger.held()
            gc.collect()
            return left - ledger.held()
        finally:
            gc.enable()


@pytest.mark.parametrize("family", ["llama", WAN])
@pytest.mark.sample(1)
def test_no_tensor_of_a_pass_waits_for_the_garbage_collector(pool, family):
    assert pool.run(2, _garbage, family) == [0, 0]


def _logging(mesh, family, on_all_ranks):
    stock, inputs = sample(WAN) if family == WAN else (build(family), text())
    model, logged = seqpar.parallelize(copy.deepcopy(stock), mesh=mesh), []

    def log(module, args, y):
        if torch.distributed.get_rank(mesh.sp_group) == 0 and os.getpid():
            logged.append(y.std().item())

    for each in (model, stock) if on_all_ranks or mesh.sp_rank == 0 else ():
        (each.blocks[1].ffn if family == WAN else each.model.layers[1].mlp).register_forward_hook(log)
    for _ in range(2):
        got, expected = model(**inputs)[0], stock(**inputs)[0]
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
        (got.sum() + expected.sum()).backward()
        assert_same_gradients(model, stock, mesh)
    assert logged[::2] == pytest.approx(logged[1::2], rel=1e-4)
    return len(logged)


@pytest.mark.parametrize("on_all_ranks", [False, True])
@pytest.mark.parametrize("family", ["llama", WAN])
def test_a_hook_that_reads_all_tokens_on_one_rank_gets_them(pool, family, on_all_ranks):
    assert pool.run(2, _logging, family, on_all_ranks) == [4, 0]


def _jvp(mesh):
    model, inputs = sample(WAN)
    seqpar.parallelize(model, mesh=mesh)
    x = inputs.pop("hidden_states")
    with pytest.raises(SeqparError, match="jvp"):
        torch.func.jvp(lambda x: model(x, **inputs)[0], (x,), (x,))


def test_a_transform_of_torch_func_is_refused_by_its_name(pool):
    pool.run(2, _jvp)


def _scale_changes(mesh):
    from peft import LoraConfig

    stock, inputs = sample(WAN)
    stock.add_adapter(LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False))
    model = seqpar.parallelize(copy.deepcopy(stock), True, mesh=mesh)
    for each in (model, stock):
        each(**inputs, attention_kwargs={"scale": 3.0})[0].square().mean().backward()
    assert_same_gradients(model, stock, mesh)


def test_a_block_is_recomputed_with_the_adapter_scale_of_its_pass(pool):
    pool.run(2, _scale_changes)


def _towers(mesh):
    from transformers import AutoConfig, AutoModelForImageTextToText

    words = {"model_type": "llama", "vocab_size": 60, "hidden_size": 24, "intermediate_size": 32, "pad_token_id": 0}
    words |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 12}
    sight = {"hidden_size": 24, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    sight |= {"image_size": 32, "patch_size": 4}
    config = AutoConfig.for_model("smolvlm", text_config=words, vision_config=sight, image_token_id=59, pad_token_id=0)
    model, stock = twins(AutoModelForImageTextToText.from_config(config), mesh, plan={"model.vision_model": "gather"})
    batch = text(rows=1, length=30)
    assert_same_step(model, stock, mesh, batch | {"use_cache": False}, batch)
    assert seqpar.explain(model, quiet=True).whole_share < 0.05
    batch["input_ids"][:, 2:18] = 59
    assert_same_step(model, stock, mesh, batch | {"pixel_values": torch.randn(1, 1, 3, 32, 32)})
    plan = seqpar.explain(model, quiet=True)
    assert plan["model.vision_model"].style == "gather"
    assert plan["model.text_model.layers.1"].style == "shard"
    assert 0.5 < plan.whole_share < 0.95
    with torch.no_grad():
        model.eval()(batch["input_ids"], use_cache=True)
    assert "it had a cache" in seqpar.explain(model, quiet=True)[""].reason


def test_explain_counts_a_whole_tower_and_tells_what_the_latest_call_did(pool):
    pool.run(2, _towers)


def _read_later(mesh):
    (model, inputs), kept = sample(WAN)[:2], []
    model.blocks[0].register_forward_hook(lambda module, args, y: kept.append(y.detach()))
    model(**inputs)
    seqpar.parallelize(model, mesh=mesh)(**inputs)
    torch.testing.assert_close(kept[1].flip(1), kept[0].flip(1), rtol=1e-4, atol=1e-4)
    if mesh.sp_rank == 1:
        time.sleep(1)
        return agreement._gather_ints(mesh.sp_group, "the message that the other rank has left behind", [0])
    patience = mock.patch.object(agreement, "_SHORT_PATIENCE", timedelta(seconds=0.1))
    with patience, pytest.raises(SeqparError, match="that a hook has kept"):
        kept[1].std()


def test_a_kept_tensor_that_one_rank_reads_alone_after_the_pass_is_refused_soon(pool):
    pool.run(2, _read_later)


def _changed_before_the_cache_is_made(mesh, family, change):
    stock = (encoder_decoder(family) if family == "T5" else build(family, use_cache=True)).eval()
    stock = get_peft_model(stock, LoraConfig(target_modules=["q", "q_proj"], init_lora_weights=False)).eval()
    model, ids = seqpar.parallelize(copy.deepcopy(stock), mesh=mesh), text()["input_ids"]
    first, second = ({"input_ids": x} for x in (ids, ids[:, :1]))
    if family == "T5":
        first, second = ({"input_ids": ids, "decoder_input_ids": x} for x in (ids, ids[:, :1]))
    if change == "hook":
        model.get_input_embeddings().register_forward_hook(lambda *_: None)
    with torch.no_grad():
        with model.disable_adapter() if change == "adapter" else nullcontext():
            cache = model(**first).past_key_values
        with pytest.raises(SeqparError, match="use_cache=True to the call") if change else nullcontext():
            got = model(**second, past_key_values=cache).logits
            expected = stock(**second, past_key_values=stock(**first).past_key_values).logits
            torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("change", [None, "adapter", "hook"])
@pytest.mark.parametrize("family", ["llama", "T5"])
def test_a_cache_is_made_later_only_if_that_gives_the_same(pool, family, change):
    pool.run(2, _changed_before_the_cache_is_made, family, change)


def _sizes(mesh, kind):
    (model, stock), notes = twins(build("llama"), mesh), ({"count": 0}, {"count": 0})
    for each, noted in zip((model, stock), notes, strict=True):
        attach = lambda path, hook, each=each, noted=noted: each.get_submodule(path).register_forward_hook(  # noqa: E731
            partial(hook, noted)
        )
        attach("model.embed_tokens", lambda noted, _, args, y: noted.update(count=noted["count"] + y.shape[:2].numel()))
        attach("model.layers.0.mlp", lambda noted, _, args, y: noted.update(shape=y.shape))
        attach("model.layers.1.mlp", lambda noted, _, args, y: y * noted.get("shape", (1, 1))[1] / 10)
    for _ in range(2):
        assert_same_step(model, stock, mesh, text(kind))
    assert notes[0] == notes[1]


@pytest.mark.parametrize("kind", ["plain", "left"])
def test_a_hook_that_keeps_a_size_gets_the_whole_batchs(pool, kind):
    pool.run(2, _sizes, kind)


def _gradient_norms(mesh, family, kind, on_all_ranks):
    stock, inputs = sample(WAN)[:2] if family == "Wan" else (x := encoder_decoder(family), two_sequences(x, 11, True))
    model, norms = seqpar.parallelize(copy.deepcopy(stock), mesh=mesh), ([], [])
    for each, noted in zip((model, stock), norms, strict=True):

        def note(grad, noted=noted):
            if mesh.sp_rank == 0:
                noted.append(grad.norm().item())

        part = each.blocks[0] if family == "Wan" else each.encoder.block[0].layer[1]
        if kind == "module" and (on_all_ranks or mesh.sp_rank == 0):
            part.register_full_backward_hook(lambda _, inputs, outputs, note=note: note(outputs[0]))
        elif on_all_ranks or mesh.sp_rank == 0:
            part.register_forward_hook(lambda _, args, y, note=note: y.register_hook(note) and None)
        each(**inputs)[0].sin().sum().backward()
    assert_same_gradients(model, stock, mesh, slack=10)
    assert len(norms[0]) == (mesh.sp_rank == 0)
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)
    assert not on_all_ranks or "gather" not in {x.style for x in seqpar.explain(model, quiet=True).values()}


@pytest.mark.parametrize("on_all_ranks", [False, True])
@pytest.mark.parametrize("kind", ["module", "tensor"])
@pytest.mark.parametrize("family", ["Wan", "T5"])
def test_one_rank_may_log_the_norm_of_a_gradient(pool, family, kind, on_all_ranks):
    pool.run(2, _gradient_norms, family, kind, on_all_ranks)


def _joined_to_nothing(mesh):
    stock, inputs = sample(WAN)[:2]
    stock.blocks[0].ffn.register_forward_hook(
        lambda _, args, y: torch.cat([torch.zeros(*y.shape[:2], 0, y.shape[2]), y[:, :, None]], 2).sum(2)
    )
    model = seqpar.parallelize(copy.deepcopy(stock), mesh=mesh)
    torch.testing.assert_close(model(**inputs)[0], stock(**inputs)[0], rtol=1e-4, atol=1e-4)


def test_tokens_may_be_joined_to_an_empty_tensor_along_another_dim(pool):
    pool.run(2, _joined_to_nothing)
