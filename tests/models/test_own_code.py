"""A user's own code in and around a transformers model runs as it does on one device."""

import copy
import io
import pickle
import random
import warnings
from unittest import mock

import numpy
import pytest
import torch
import torch.nn.functional as F
from transformers import AttentionInterface, AttentionMaskInterface, AutoConfig, LlamaForCausalLM
from transformers.integrations.neftune import neftune_post_forward_hook
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

import seqpar
from seqpar import SeqparError, SeqparWarning
from tests.integrations.families import (
    VOCAB,
    assert_same_gradients,
    assert_same_step,
    build,
    from_config,
    text,
    tokens_at,
    twins,
)
from tests.pool import Ranks

MESHES = pytest.mark.parametrize("ranks", [2, Ranks(2, lean=True), 3, Ranks(2, ring=2)], ids=str)


def last_two_raised(module, args, y):
    y = y.clone()
    y[:, -2:] += 1
    return y


def rescale(model, factor):
    for layer in model.model.layers:
        layer.self_attn.scaling *= factor


def mean_per_row(logits, labels, **_):
    losses = F.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="none")
    return (losses.sum(1) / (labels[:, 1:] != -100).sum(1)).mean()


def weighs_a_token(logits, labels, **_):
    weight = torch.ones(VOCAB, dtype=logits.dtype).index_fill(0, labels[0, 3:4], 10)
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), weight)


def focal(logits, labels, **_):
    log_p = logits[:, :-1].log_softmax(-1).gather(-1, labels[:, 1:, None].clamp(min=0))
    return -((1 - log_p.exp()) ** 2 * log_p)[labels[:, 1:] != -100].mean()


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, grad: grad.flip(1))


def reversed_after(module, args, output):
    output["last_hidden_state"] = Reversal.apply(output.last_hidden_state)


def mlp(model):
    return model.model.layers[0].mlp


CHANGES = {
    "a hook that rolls": lambda m: mlp(m).register_forward_hook(lambda _, args, y: y + y.roll(1, 1)),
    "a hook on the last tokens": lambda m: m.model.layers[0].register_forward_hook(last_two_raised),
    "a hook before": lambda m: mlp(m).register_forward_pre_hook(lambda _, args: args[0] / args[0].shape[1]),
    "a hook on gradients": lambda m: mlp(m).register_full_backward_pre_hook(lambda _, g: (g[0].cumsum(1),)),
    "a hook on the embedding": lambda m: m.model.embed_tokens.register_forward_hook(last_two_raised),
    "a hook on the head": lambda m: m.lm_head.register_forward_hook(lambda _, args, y: y - y.mean(1, keepdim=True)),
    "a function on the trunk's output": lambda m: m.model.register_forward_hook(reversed_after),
    "a forward": lambda m: setattr(mlp(m), "forward", lambda x: x.flip(1)),
    "a setting": lambda m: rescale(m, 3),
    "one layer less": lambda m: setattr(m.model, "layers", m.model.layers[:1]),
    "a mean per row": lambda m: setattr(m, "loss_function", mean_per_row),
    "a weighted loss": lambda m: setattr(m, "loss_function", weighs_a_token),
    "a focal loss": lambda m: setattr(m, "loss_function", focal),
    "eager attention": lambda m: m.set_attn_implementation("eager"),
}


def _changed(mesh, change):
    model, stock = twins(build("llama"), mesh)
    assert_same_step(model, stock, mesh, text())
    CHANGES[change](model)
    CHANGES[change](stock)
    for batch in (text(length=14), text("packed")):
        assert_same_step(model, stock, mesh, batch)


@MESHES
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.sample(3)
def test_a_change_after_the_first_call_takes_effect(pool, change, ranks):
    pool.run(ranks, _changed, change)


def _kept_by_a_hook(mesh, path):
    model, stock = twins(build("llama"), mesh)
    batch, losses = text(), []
    for each in (model, stock):
        kept = []
        each.get_submodule(path).register_forward_hook(lambda _, args, y, kept=kept: kept.append(y))
        losses.append(each(**batch).loss + kept[0][:, -1].square().mean())
        losses[-1].backward()
    torch.testing.assert_close(*losses, check_dtype=False)
    assert_same_gradients(model, stock, mesh)


@pytest.mark.parametrize("path", ["model.layers.0", "model.layers.1.mlp.up_proj", "model.norm", "lm_head"])
def test_a_hook_that_keeps_an_output_gets_all_tokens(pool, path):
    pool.run(2, _kept_by_a_hook, path)


def _hook_on_one_rank(mesh, path):
    model, stock = twins(build("llama"), mesh)
    assert_same_step(model, stock, mesh, text())
    logged = []
    for each in (model, stock) if mesh.sp_rank == 0 else ():
        each.get_submodule(path).register_forward_hook(lambda _, args, y: logged.append(y[0].sum().item()))
    for _ in range(2):
        assert_same_step(model, stock, mesh, text())
    assert logged[::2] == pytest.approx(logged[1::2])


@pytest.mark.parametrize("path", ["model.layers.0.mlp", "model.norm", "model"])
def test_a_hook_that_logs_on_one_rank_hangs_nothing(pool, path):
    pool.run(2, _hook_on_one_rank, path)


def _router_weight(mesh):
    model, stock = twins(build("mixtral"), mesh)
    assert_same_step(model, stock, mesh, text())
    for each in (model, stock):
        each.router_aux_loss_coef = each.config.router_aux_loss_coef = 3.0
    assert_same_step(model, stock, mesh, text())


def test_a_router_loss_has_its_present_weight(pool):
    pool.run(2, _router_weight)


class Student(LlamaForCausalLM):
    def forward(self, input_ids=None, labels=None, teacher_logits=None, token_weights=None, **kwargs):
        output = super().forward(input_ids, labels=labels, **kwargs)
        if teacher_logits is not None:
            output["loss"] += F.kl_div(output.logits.log_softmax(-1), teacher_logits.softmax(-1), reduction="batchmean")
        if token_weights is not None:
            losses = F.cross_entropy(output.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="none")
            output["loss"] = (losses * token_weights[:, 1:].flatten()).mean()
        return output


def _subclass(mesh):
    model, stock = twins(Student(build("llama").config).double(), mesh)
    for extra in ({}, {"teacher_logits": torch.randn(2, 11, VOCAB).double()}, {"token_weights": torch.rand(2, 11)}):
        assert_same_step(model, stock, mesh, text() | extra)


@MESHES
@pytest.mark.sample(2)
def test_a_subclass_computes_its_own_loss_from_its_own_arguments(pool, ranks):
    pool.run(ranks, _subclass)


def banded(module, q, k, v, attention_mask, **kwargs):
    places = torch.arange(q.shape[2])
    band = (places[:, None] - places).abs() < 3
    return sdpa_attention_forward(module, q, k, v, band[None, None], **kwargs)


def not_causal(module, q, k, v, attention_mask, **kwargs):
    return sdpa_attention_forward(module, q, k, v, None, **kwargs | {"is_causal": False})


def by_head(module, q, k, v, attention_mask, **kwargs):
    return sdpa_attention_forward(module, q * torch.arange(q.shape[1])[:, None, None], k, v, attention_mask, **kwargs)


def _own_attention(mesh, function, how):
    AttentionInterface.register("own", function)
    AttentionMaskInterface.register("own", sdpa_mask)
    stock = build("llama", num_attention_heads=12, num_key_value_heads=6)
    if how == "before":
        stock.set_attn_implementation("own")
    model, stock = twins(stock, mesh)
    assert_same_step(model, stock, mesh, text())
    for each in (model, stock) if how == "later" else ():
        each.set_attn_implementation("own")
    with (
        mock.patch.dict(AttentionInterface._global_mapping, {"sdpa": function} if how == "replaced" else {}),
        warnings.catch_warnings(record=True, action="always", category=SeqparWarning) as caught,
    ):
        assert_same_step(model, stock, mesh, text("right"))
    assert any("for all heads" in str(each.message) for each in caught) == (function is by_head or mesh.ring_size > 1)


@MESHES
@pytest.mark.parametrize("function", [banded, not_causal, by_head])
@pytest.mark.parametrize("how", ["before", "later", "replaced"])
@pytest.mark.sample(2)
def test_an_attention_function_of_ones_own_is_used(pool, function, how, ranks):
    pool.run(ranks, _own_attention, function, how)


def _activated_lora(mesh, start):
    from peft import LoraConfig, get_peft_model

    settings = {"target_modules": ["q_proj", "down_proj"], "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    stock = get_peft_model(build("llama"), LoraConfig(alora_invocation_tokens=[VOCAB - 1], **settings))
    model, stock = twins(stock, mesh)
    batch = text(length=16)
    batch["input_ids"][:, start] = VOCAB - 1
    assert_same_step(model, stock, mesh, batch)
    assert seqpar.check(model, batch, mesh=mesh)


@pytest.mark.parametrize(("start", "ranks"), [(3, 2), (11, Ranks(2, lean=True))], ids=str)
def test_activated_lora_starts_at_its_token(pool, start, ranks):
    pool.run(ranks, _activated_lora, start)


def _prefix_tuning(mesh):
    from peft import PrefixTuningConfig, get_peft_model

    model = get_peft_model(build("llama"), PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(SeqparError, match=r"as prefix tuning does.*prompt tuning and LoRA work") as caught:
        seqpar.parallelize(model, mesh=mesh)(**text(), use_cache=False)
    assert "use_cache" not in str(caught.value)


def test_prefix_tuning_is_refused_by_its_name(pool):
    pool.run(2, _prefix_tuning)


def _drawing(mesh, kind):
    if kind == "stochastic depth":
        sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3, "image_size": 8, "patch_size": 2}
        config = AutoConfig.for_model("dinov2", drop_path_rate=0.5, **sizes)
        stock = from_config(config, "AutoModelForImageClassification")
        batch = {"pixel_values": torch.randn(32, 3, 8, 8).double(), "labels": torch.randint(2, (32,))}
    elif kind == "layer drop":
        stock, batch = build("opt", layerdrop=0.5, dropout=0.0, num_hidden_layers=6, word_embed_proj_dim=24), text()
    else:
        stock, batch = build("llama", num_hidden_layers=4), text()
    if kind == "neftune":
        stock.model.embed_tokens.neftune_noise_alpha = 5
        stock.model.embed_tokens.register_forward_hook(neftune_post_forward_hook)
    for layer in stock.model.layers if kind == "python" else ():
        layer.mlp.register_forward_hook(lambda _, args, y: y * (random.random() < 0.5))
    model, stock = twins(stock, mesh)
    losses = []
    for each in (model, stock):
        torch.manual_seed(1)
        random.seed(1)
        numpy.random.seed(1)
        losses.append(each(**batch).loss)
        losses[-1].backward()
    torch.testing.assert_close(*losses, check_dtype=False)
    assert_same_gradients(model, stock, mesh)
    torch.manual_seed(mesh.sp_rank)
    random.seed(mesh.sp_rank)
    return [model(**batch).loss.item() for _ in range(4)]


@pytest.mark.parametrize("kind", ["stochastic depth", "layer drop", "neftune", "python"])
@pytest.mark.sample(2)
def test_draws_for_a_whole_sample_are_one_devices_and_alike_whatever_the_seeds(pool, kind):
    first, second = pool.run(2, _drawing, kind)
    assert first == second
    assert len(set(first)) > 1


def _logits(mesh):
    model, stock = twins(build("llama"), mesh)
    batch = text()
    output = model(**batch)
    assert not isinstance(output["logits"], torch.Tensor)
    for read in (lambda x: x[:, -1], lambda x: x.shape, lambda x: x / 2, lambda x: F.softmax(x, -1)):
        with pytest.raises(SeqparError, match="return_logits=True"):
            read(output.logits)
    torch.testing.assert_close(model(**batch, return_logits=True).logits, stock(**batch).logits)


def test_logits_beside_a_loss_come_when_asked_for_and_say_so_otherwise(pool):
    pool.run(2, _logits)


def _pickled(mesh):
    model, stock = twins(build("llama"), mesh, save_memory=True)
    assert_same_step(model, stock, mesh, text())
    torch.save(model, file := io.BytesIO())
    with seqpar.mesh.as_default(mesh):
        for twin in (pickle.loads(pickle.dumps(model)), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
            seen = tokens_at(twin.model.layers[0])
            assert_same_step(twin, stock, mesh, text(length=12))
            assert set(seen) == {6}


def test_a_pickled_model_comes_back_parallelized(pool):
    pool.run(2, _pickled)


def saved_bytes(model, batch):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
        model(**batch)
    return sum(sizes)


def _checkpointing_returns(mesh):
    model, batch = seqpar.parallelize(build("llama"), mesh=mesh), text(length=60)
    plain = saved_bytes(model, batch)
    model.gradient_checkpointing_enable()
    before = saved_bytes(model, batch)
    seqpar.parallelize(model, True, mesh=mesh)(**batch).loss.backward()
    assert saved_bytes(seqpar.parallelize(model, False, mesh=mesh), batch) == before < plain / 2


def test_gradient_checkpointing_outlasts_save_memory(pool):
    pool.run(2, _checkpointing_returns)


class IgnoresTheMask:
    name = "careless"

    def supports(self, q, k, v, request):
        return True

    def attend(self, q, k, v, request):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=request.scale, enable_gqa=True)


def _checked(mesh):
    model = seqpar.parallelize(build("llama"), kernel=IgnoresTheMask(), route="ulysses", mesh=mesh)
    verdicts = [row.verdict for row in seqpar.check(model, mesh=mesh).rows]
    assert verdicts == ["exact", "exact", "differs", "differs", "exact"]  # such a kernel gets no tree
    stock = build("llama")
    mlp(stock).register_forward_hook(lambda module, args, y: y.roll(1, 1) if module.training else y)
    trusting = seqpar.parallelize(copy.deepcopy(stock), plan={"model.layers.0.mlp": "shard"}, mesh=mesh)
    assert [bool(seqpar.check(each, mesh=mesh)) for each in (stock, trusting, trusting.eval())][::2] == [True, True]
    assert not seqpar.check(trusting.train(), mesh=mesh)


def test_check_has_the_users_kernel_plan_and_mode(pool):
    pool.run(2, _checked)


def _low_precision(mesh):
    stock = build("llama").bfloat16()
    mlp(stock).register_forward_hook(lambda _, args, y: y + 1e-4 * y.roll(1, 1))
    with pytest.warns(SeqparWarning, match=r"Layers \[0\].*roll mixes tokens"):
        seqpar.parallelize(stock, mesh=mesh)


def test_mixing_below_the_rounding_of_bfloat16_is_found(pool):
    pool.run(2, _low_precision)
