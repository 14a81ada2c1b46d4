"""Models with recurrences, convolutions, shared keys or indexed attention run on shards throughout."""

import sys
import warnings
from unittest import mock

import pytest
import torch
import transformers
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig

import seqpar
from seqpar import SeqparError, SeqparWarning
from seqpar.memory import Settings
from seqpar.models.transformers import indexed, recurrent
from seqpar.tools.check.compare import any_loss
from seqpar.tools.check.shrink import shrink
from tests.integrations.families import assert_same_gradients, assert_same_step, text, twins
from tests.parallel.test_masks import Sizes
from tests.pool import Ranks

RECURRENT = ["qwen3_5_text", "qwen3_next", "kimi_linear", "nemotron_h", "lfm2", "jamba", "minimax", "mamba", "mamba2"]
RECURRENT += ["zaya", "recurrent_gemma"]
INDEXED = ["deepseek_v32", "glm_moe_dsa", "qwen4_text"]
FAMILIES = [*RECURRENT, *INDEXED, "gemma4_text", "gemma3n_text", "llama4_text"]
SETTINGS = {
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "recurrent_gemma": {"num_hidden_layers": 2, "block_types": ["recurrent", "attention"]},
    "gemma4_text": {"num_kv_shared_layers": 10},
}


def build(family, **settings):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    config = shrink(AutoConfig.for_model(family, **SETTINGS.get(family, {})))
    config.update(settings)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").float().train()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model


def gathered(model):
    return {
        name: entry.reason
        for name, entry in seqpar.explain(model, quiet=True).items()
        if entry.style == "gather" and "layers" in name
    }


def _exact(mesh, family, length):
    # Gemma 3n's sparse activation magnifies float32's rounding, and may put a token on the other side of its kink.
    dtype = torch.float64 if family == "gemma3n_text" else torch.float32
    model, stock = twins(build(family).to(dtype), mesh)
    for batch in (text("right", length=length), text("left", length=2 * mesh.sp_size)):
        assert_same_step(model, stock, mesh, batch, slack=10 if dtype == torch.float64 else 1)  # its norms stay float32
        assert not gathered(model)
        model.gradient_checkpointing_enable()


@pytest.mark.parametrize("ranks", [2, 3, Ranks(2, ring=2), Ranks(2, lean=True), 4, Ranks(4, ring=2)], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sample(2)
def test_a_family_is_exact_with_padding_and_with_shards_shorter_than_its_convolution(pool, family, ranks):
    pool.run(ranks, _exact, family, 37)


@pytest.mark.sample(1)
@pytest.mark.parametrize("ranks", [2, 3, 4, Ranks(4, ring=2)], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_exact_at_511_tokens(pool, family, ranks):
    pool.run(ranks, _exact, family, 511)


def _packed(mesh, family, route):
    model, stock = twins(build(family), mesh, route=route)
    ids, lengths = text(rows=1, length=97)["input_ids"], [40, 3, 54]
    edges = torch.tensor([0, 40, 43, 97], dtype=torch.int32)
    positions = {"position_ids": torch.cat([torch.arange(n) for n in lengths])[None]}
    for marks in (positions, positions | {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges}):
        got = model(ids, **marks).logits
        expected = torch.cat([stock(part, use_cache=False).logits for part in ids.split(lengths, 1)], 1)
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
        (any_loss(got, None) + any_loss(expected, None)).backward()
        assert_same_gradients(model, stock, mesh)


@pytest.mark.parametrize(
    ("ranks", "route"), [(2, "halo"), (3, "ulysses"), (Ranks(2, ring=2), "auto"), (1, "auto")], ids=str
)
@pytest.mark.parametrize("family", [*RECURRENT, *INDEXED])
@pytest.mark.sample(2)
def test_packed_documents_equal_separate_runs(pool, family, ranks, route):
    pool.run(ranks, _packed, family, route)


def _packed_and_gathered(mesh, family):
    model = build(family, **{"attention_bias": True} if family == "zaya" else {})
    with pytest.warns(SeqparWarning, match="gathered"):
        seqpar.parallelize(model, mesh=mesh)
    return {row.batch: (row.verdict, row.detail) for row in seqpar.check(model, seq_len=24, mesh=mesh).rows}["packed"]


@pytest.mark.parametrize(("family", "verdict"), [("zaya", "refused"), ("inkling_text", "exact")])
@pytest.mark.sample(1)
def test_packed_documents_pass_a_gathered_part_only_if_it_is_stock_attention(pool, family, verdict):
    for found, detail in pool.run(2, _packed_and_gathered, family):
        assert (found, "would see each other" in detail) == (verdict, verdict == "refused")


def _dynamic(mesh):
    from transformers.models.inkling2_loop.modeling_inkling2_loop import dynamic_causal_conv1d_fn as stock

    layout = seqpar.Layout(23, doc_lens=[9, 2, 12], mesh=mesh)
    x, static, own = (torch.randn(*shape, requires_grad=True) for shape in ((2, 6, 23), (4, 6), (2, 23, 3, 4)))
    site = mock.Mock(halo=lambda x, dim, before, apply: seqpar.halo(x, layout, dim, before=before, apply=apply))
    got = layout.gather(recurrent.dynamic_convolution(site, stock, layout.shard(x, 2), static, layout.shard(own, 1)), 1)
    documents = zip(x.split([9, 2, 12], 2), own.split([9, 2, 12], 1), strict=True)
    torch.testing.assert_close(got, torch.cat([stock(a, static, b) for a, b in documents], 1))


@pytest.mark.skipif("inkling2_loop_text" not in transformers.CONFIG_MAPPING, reason="this transformers lacks it")
def test_a_convolution_with_weights_for_each_token_keeps_documents_apart(pool):
    pool.run(Ranks(4, ring=2), _dynamic)


def _hooked(mesh):
    model, stock = twins(build("zaya"), mesh)
    for each in (model, stock):
        each.model.layers[0].self_attn.qkv_proj.q_proj.register_forward_hook(lambda _, __, y: y + y.roll(5, 1))
    with pytest.warns(SeqparWarning, match="qkv_proj"):
        assert_same_step(model, stock, mesh, text(length=24))


def test_a_hook_inside_a_chain_of_convolutions_still_sees_all_tokens(pool):
    pool.run(2, _hooked)


def saved_bytes(model, batch):
    weights, saved = {p.untyped_storage().data_ptr() for p in model.parameters()}, {}

    def note(x):
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage()
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        model(**batch, use_cache=False)
    return sum(storage.nbytes() for address, storage in saved.items() if address not in weights)


def _share(mesh, family):
    model, stock = twins(build(family), mesh)
    batch = text(rows=1, length=512)
    return saved_bytes(model, batch) / saved_bytes(stock, batch)


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sample(2)
def test_a_rank_keeps_its_share_of_the_activations(pool, family, ranks):
    shares = pool.run(ranks, _share, family)
    print(f"{family} on {ranks}: {max(shares):.3f}")
    assert max(shares) <= 1.2 / ranks


def _largest(mesh, length):
    model = seqpar.parallelize(build("deepseek_v32"), Settings(tile_loss=32), mesh=mesh)
    with mock.patch.object(indexed, "_CPU_SCORES", 1 << 15), Sizes() as seen:
        model(**text(rows=1, length=length)).loss.backward()
    return seen.largest


def test_indexed_attention_makes_nothing_of_the_length_squared(pool):
    short, long = (pool.run(2, _largest, length)[0] for length in (200, 2000))
    assert long <= 12 * short
    assert long < 2000 * 2000 / 2


def _kernels(mesh):
    model, stock = twins(build("nemotron_h"), mesh)
    file = sys.modules[type(stock).__module__]
    before, batch = dict(vars(file)), text(length=12)

    def fused(projected, *args, outproj_weight, **kwargs):
        return projected[..., : len(outproj_weight)].cumsum(1)

    expected = stock(**batch).loss
    with (
        mock.patch("seqpar.models.transformers.mixers.package_of", return_value="transformers"),
        mock.patch.object(file, "mamba2_split_conv1d_scan_combined", fused),
        mock.patch.object(file, "mamba2_chunk_scan", mock.Mock(wraps=file.mamba2_chunk_scan)) as kernel,
        warnings.catch_warnings(action="error", category=SeqparWarning),
    ):
        torch.testing.assert_close(model(**batch).loss, expected)
        assert kernel.called
        assert stock(**batch, use_cache=False).loss != expected
    # A function of the user's own is not taken for a convolution.
    with mock.patch.object(file, "causal_conv1d_fn", lambda x, *args, **kwargs: x.flip(2)):
        with pytest.warns(SeqparWarning, match="flip mixes tokens"):
            assert_same_step(model, stock, mesh, batch)
        with pytest.raises(seqpar.SeqparError, match="packed documents would see each other"):
            model(**text("packed"))
    assert vars(file) == before


def test_the_installed_kernel_is_reached_a_fused_one_is_not_and_other_models_keep_both(pool):
    pool.run(2, _kernels)


def _jetmoe(mesh):
    model, stock = twins(build("jetmoe"), mesh)
    assert_same_step(model, stock, mesh, text("right", length=19))
    assert_same_step(model, stock, mesh, text(length=19) | {"output_router_logits": True})
    assert not gathered(model)


def test_experts_around_attention_run_on_shards(pool):
    pool.run(3, _jetmoe)


def _sharded_inside(mesh):
    model = seqpar.parallelize(build("deepseek_v32"), mesh=mesh)
    fully_shard(model.model.layers[0].self_attn.indexer.wk, mesh=DeviceMesh.from_group(mesh.sp_group, "cpu"))
    with pytest.raises(SeqparError, match="Shard it as one unit"):
        model(**text())


def test_an_indexer_whose_parts_gather_their_own_weights_is_refused(pool):
    pool.run(2, _sharded_inside)
