"""`seqpar.generate` gives the stock model's tokens, from a cache of which each rank holds its share."""

import copy
import warnings

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import seqpar
from seqpar import SeqparError, SeqparWarning
from tests.integrations.families import build, twins
from tests.integrations.test_prefixes import batch_of, group
from tests.memory.work import llama, work_of
from tests.models import test_hybrids
from tests.pool import Ranks

HYBRIDS = "qwen3_next", "nemotron_h", "lfm2", "qwen3_5_text", "mamba2", "kimi_linear", "gemma4_text"
WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}


def prompts(rows):
    return {name: x for name, x in batch_of(rows, "left").items() if name != "labels"}


def assert_same_generation(model, stock, inputs, new=7, is_split=True, **options):
    options |= WITH_LOGITS | {"max_new_tokens": new, "min_new_tokens": new}
    torch.manual_seed(1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error" if is_split else "ignore", "This generation runs whole", SeqparWarning)
        got = seqpar.generate(model, **inputs, **options)
    torch.manual_seed(1)
    expected = stock.generate(**inputs, **options)
    assert torch.equal(got.sequences, expected.sequences)
    torch.testing.assert_close(got.logits, expected.logits, rtol=0, atol=2e-4)
    return [next(x for name, x in each.items() if "cache" in name or "past" in name) for each in (got, expected)]


def _greedy(mesh, family):
    model, stock = twins((test_hybrids.build(family) if family in HYBRIDS else build(family)).eval(), mesh)
    model.config.output_router_logits = stock.config.output_router_logits = False  # or the stock generate fails
    rows = group(14, (5, 5, 2))
    for some in (rows[:1], [*rows, rows[0], rows[0][:14], rows[1][-4:]], [rows[0][:1]]):
        assert_same_generation(model, stock, prompts(some))


@pytest.mark.parametrize("ranks", [2, 3, 4, Ranks(4, ring=2), Ranks(2, lean=True), 1], ids=str)
@pytest.mark.parametrize("family", ["llama", "qwen2", *HYBRIDS, "gpt_oss", "gemma2", "gpt2", "mistral", "deepseek_v3"])
@pytest.mark.sample(2)
def test_greedy_tokens_and_their_logits_are_the_stock_ones(pool, family, ranks):
    pool.run(ranks, _greedy, family)


def _strategies(mesh):
    adapted = get_peft_model(build("qwen2"), LoraConfig(target_modules=["q_proj"], init_lora_weights=False)).eval()
    inputs = prompts(group(14, (5, 2)))
    for model, stock in (twins(adapted, mesh), twins(test_hybrids.build("lfm2").eval(), mesh)):
        assert_same_generation(model, stock, inputs, do_sample=True, top_k=10, num_return_sequences=3)
        assert_same_generation(model, stock, inputs, num_beams=3, repetition_penalty=1.3)
    stop = int(stock.generate(**inputs, max_new_tokens=3)[0, -1])
    options = {"max_new_tokens": 9, "eos_token_id": stop, "pad_token_id": 0}
    for more in ({}, {"use_cache": False}):
        got = seqpar.generate(model, inputs["input_ids"][:1], **options, **more)
        assert torch.equal(got, stock.generate(inputs["input_ids"][:1], **options))
    torch.manual_seed(mesh.sp_rank)
    return seqpar.generate(model, **inputs, do_sample=True, max_new_tokens=5).tolist()


def test_sampling_beams_and_stopping_are_transformers_own_and_alike_on_all_ranks(pool):
    first, *others = pool.run(3, _strategies)
    assert others == [first, first]


def _share(mesh, window):
    settings = {"max_position_embeddings": 1024, "sliding_window": window}
    model, stock = twins(build("mistral", **settings).eval(), mesh)
    ours, theirs = assert_same_generation(model, stock, prompts(group(200, (5,))), new=100)
    return ours.nbytes / sum(x.nbytes for layer in theirs.layers for x in (layer.keys, layer.values)) * mesh.sp_size


@pytest.mark.parametrize("ranks", [4, 3, 2])
@pytest.mark.parametrize("window", [None, 128])
@pytest.mark.sample(2)
def test_a_rank_holds_its_share_of_the_cache(pool, window, ranks):
    assert all(0.8 < share <= 1.2 for share in pool.run(ranks, _share, window))


def _samples(mesh):
    model, inputs = seqpar.parallelize(llama(2).eval(), mesh=mesh), prompts(group(400, (5,)))
    caches = []

    def sample(count):
        options = WITH_LOGITS | {"do_sample": True, "num_return_sequences": count, "max_new_tokens": 2}
        caches.append(seqpar.generate(model, **inputs, **options).to_tuple()[-1].nbytes)

    one, eight = (work_of(lambda n=n: sample(n), mesh).products for n in (1, 8))
    return eight / one, caches[-1] / caches[0]


def test_samples_of_a_prompt_share_its_prefill_and_its_cache(pool):
    assert all(ratio < 1.1 for ratios in pool.run(2, _samples) for ratio in ratios)


def _limits(mesh):
    inputs = prompts(group(14, (5, 2)))
    model, stock = twins(test_hybrids.build("jamba").eval(), mesh)
    assert_same_generation(model, stock, inputs, is_split=False)
    with pytest.warns(SeqparWarning, match="cannot go on from a state"):
        seqpar.generate(model, **inputs, max_new_tokens=1)
    # The first has a cache of its own, and the second's forgets tokens that its mask shows.
    for stock in (test_hybrids.build("minimax"), build("llama", sliding_window=4)):
        assert_same_generation(*twins(stock.eval(), mesh), inputs, is_split=False)
    model, stock = twins(build("llama").eval(), mesh)
    assert_same_generation(model, stock, inputs, is_split=False, output_hidden_states=True)
    for positions in (2 * torch.arange(19), torch.arange(19) % 10):
        assert_same_generation(
            model, stock, {"input_ids": inputs["input_ids"][:1], "position_ids": positions[None]}, is_split=False
        )
    cache, _ = assert_same_generation(model, stock, inputs)
    with pytest.raises(SeqparError, match="cannot be passed back"):
        model(inputs["input_ids"][:, :1], past_key_values=cache)
    with pytest.raises(SeqparError, match="max_time"):
        seqpar.generate(model, **inputs, max_time=1.0)
    with pytest.raises(SeqparError, match="max_new_tokens"):
        seqpar.generate(model, **inputs, max_new_tokens=2 + mesh.sp_rank)
    with pytest.raises(SeqparError, match="has not seen"):
        seqpar.generate(stock, **inputs)
    assert torch.equal(model.generate(**inputs, max_new_tokens=3), stock.generate(**inputs, max_new_tokens=3))


def test_what_cannot_be_split_runs_whole_or_is_refused(pool):
    pool.run(2, _limits)


def _sharded(_):
    mesh, stock = seqpar.init(sp=2), build("llama").eval()
    model, world = seqpar.parallelize(copy.deepcopy(stock)), init_device_mesh("cpu", (4,))
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=world, reshard_after_forward=True)
    assert_same_generation(model, stock, prompts([group(9, (3, 2)), group(20, (4,))][mesh.dp_rank]))


def test_groups_that_share_their_weights_generate_from_their_own_prompts(pool):
    pool.run(4, _sharded)
