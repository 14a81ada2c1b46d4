"""Rows and packed documents that start alike are computed once, and every row gets what the stock model gives it."""

import json
import math
import random
from dataclasses import replace
from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, LlamaForCausalLM

import seqpar
from seqpar import SeqparError
from seqpar.memory.settings import LEAN, Settings
from seqpar.tools.check.shrink import shrink
from seqpar.train.config_file import load_config
from seqpar.train.loop import Run
from tests.integrations.families import (
    CAUSAL,
    GROUPED,
    NO_DROPOUT,
    VOCAB,
    assert_same_gradients,
    assert_same_step,
    build,
    from_config,
    twins,
)
from tests.memory.work import llama, work_of
from tests.models import test_hybrids
from tests.pool import Ranks

FORMS = "right", "left", "left with positions", "both", "packed"
HYBRIDS = "qwen3_next", "nemotron_h", "lfm2", "jamba", "mamba2", "minimax"


def sequences(draw, count=6, longest=9):
    """Each goes on from any point of an earlier one, or from none."""
    found = [[draw.randrange(3, VOCAB - 5) for _ in range(2 * longest)]]
    for number in range(1, count):
        earlier = draw.choice(found)
        start = earlier[: draw.choice([0, len(earlier), draw.randint(1, len(earlier))]) if number > 1 else longest + 3]
        found.append((start + [draw.randrange(3, VOCAB - 5) for _ in range(draw.randint(not start, longest))])[:30])
    draw.shuffle(found)
    return list(map(torch.tensor, found))


def batch_of(rows, form="right"):
    length = max(map(len, rows))
    if form == "packed":
        positions = torch.cat([torch.arange(len(row)) for row in rows])[None]
        ids = torch.cat(rows)[None]
        return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}
    before = [{"right": 0, "both": 2}.get(form, length - len(row)) for row in rows]
    ids = torch.stack(
        [F.pad(row, (n, length + 2 * (form == "both") - n - len(row))) for row, n in zip(rows, before, strict=True)]
    )
    real = ids != 0
    batch = {
        "input_ids": ids,
        "attention_mask": real.long(),
        "labels": ids.masked_fill(~(real & F.pad(real, (1, -1))), -100),
    }
    return batch | ({"position_ids": (real.cumsum(1) - 1).clamp(min=0)} if "positions" in form else {})


def group(prompt=20, answers=(5, 3, 4, 5)):
    start = torch.randint(3, VOCAB - 5, (prompt,))
    return [
        torch.cat([start, torch.tensor([3 + n]), torch.randint(3, VOCAB - 5, (size - 1,))])
        for n, size in enumerate(answers)
    ]


def prefixes(model):
    return seqpar.explain(model, quiet=True).prefixes


def is_shared(model):
    return prefixes(model).startswith("shared")


def _property(mesh, family, seed):
    draw, is_hybrid = random.Random(seed), family in HYBRIDS
    # A router's loss keeps all padding, some of which sees no key under eager attention with a window.
    settings = {"output_router_logits": False} if family == "gpt_oss" else {}
    model, stock = twins(test_hybrids.build(family) if is_hybrid else build(family, **settings), mesh)
    for form in FORMS:
        rows = sequences(draw)
        batch = batch_of(rows, form)
        batch["labels"][torch.rand(batch["labels"].shape) < 0.3] = -100
        # The stock hybrids let packed documents see each other, so they get a row for each.
        apart = batch_of(rows) if is_hybrid and form == "packed" else None
        if apart:
            apart["labels"][apart["attention_mask"] == 1] = batch["labels"][0]
        assert_same_step(model, stock, mesh, batch, apart)
        assert is_shared(model) or form.startswith("left"), (form, prefixes(model))
        if apart:
            continue
        got, logits = model(**batch, return_log_probs=True).log_probs, stock(**batch, use_cache=False).logits
        expected = F.pad(-F.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:], reduction="none"), (1, 0))
        torch.testing.assert_close(got, expected.float(), rtol=0, atol=1e-4)
        weights = torch.randn(got.shape)
        for each in (got, expected):
            (each * weights).mean().backward()
        assert_same_gradients(model, stock, mesh)


@pytest.mark.parametrize("ranks", [2, 3, 4, Ranks(4, ring=2), Ranks(2, lean=True), Ranks(3, ring=3), 1], ids=str)
@pytest.mark.parametrize("family", ["llama", "qwen2", "mixtral", *HYBRIDS, "gemma2", "gpt_oss", "gpt2", "deepseek_v3"])
@pytest.mark.sample(2)
def test_loss_log_probs_and_gradients_are_those_of_the_unshared_rows(pool, family, ranks):
    pool.run(ranks, _property, family, f"{family}{ranks}")


def _outputs(mesh):
    model, stock = twins(build("mixtral"), mesh)
    batch = batch_of(group(), "both")
    del batch["labels"]
    for more in ({"output_hidden_states": True}, {"logits_to_keep": 4}):
        got, expected = model(**batch, **more), stock(**batch, **more, use_cache=False)
        assert is_shared(model)
        for name in expected.keys() - {"aux_loss"}:
            torch.testing.assert_close(got[name], expected[name], rtol=0, atol=1e-5)
        weights = torch.randn(got.logits.shape)
        for each in (got, expected):
            ((each.logits * weights).mean() + each.aux_loss).backward()
        assert_same_gradients(model, stock, mesh)
    # Two batches with one tree, in which the last row repeats another one.
    for order in ([0, 1, 0], [0, 1, 1]):
        ids = batch["input_ids"][order, 2:22].index_fill(1, torch.tensor([19]), 3)
        ids[:, -1] += torch.tensor(order)
        torch.testing.assert_close(model(ids).router_logits, stock(ids).router_logits, rtol=0, atol=1e-5)
    model, stock = twins(build("llama", "AutoModelForSequenceClassification"), mesh)
    assert_same_step(model, stock, mesh, batch | {"labels": torch.tensor([0, 1, 1, 0])})
    assert is_shared(model)


def test_logits_hidden_states_and_a_reward_head_come_back_for_every_row(pool):
    pool.run(3, _outputs)


def _entropy(mesh, shares):
    model, stock = twins(build("gemma2"), mesh, share_prefixes=shares)
    batch = batch_of(group())
    got, expected = model(**batch, return_log_probs=True, temperature=0.7, return_entropy=True), stock(**batch)
    assert is_shared(model) == shares
    every, labels = (expected.logits[:, :-1] / 0.7).log_softmax(2), batch["labels"][:, 1:]
    wanted = every.gather(2, labels.clamp(min=0)[..., None])[..., 0], -(every.exp() * every).sum(2)
    wanted = expected.loss, *(F.pad(x * (labels != -100), (1, 0)) for x in wanted)
    torch.testing.assert_close((got.loss, got.log_probs, got.entropy), wanted, rtol=0, atol=1e-4)
    for loss, log_probs, entropy in (got.values(), wanted):
        (loss + log_probs.sin().mean() + entropy.mean()).backward()
    assert_same_gradients(model, stock, mesh)
    for wrong in ({"return_entropy": True}, {"temperature": 2.0}, {"return_log_probs": True, "temperature": 0}):
        with pytest.raises(SeqparError, match=r"return_log_probs=True|above 0"):
            model(**batch, **wrong)


@pytest.mark.parametrize(("ranks", "shares"), [(Ranks(2, lean=True), True), (3, False)], ids=str)
def test_log_probs_take_a_temperature_and_come_with_entropies(pool, ranks, shares):
    pool.run(ranks, _entropy, shares)


def _work(mesh, form):
    model, rows = seqpar.parallelize(llama(2), mesh=mesh), group(500, (40, 33, 25, 40, 12, 40, 31, 9))
    batch, distinct = batch_of(rows, form), batch_of([torch.cat([rows[0], *(row[500:] for row in rows[1:])])])
    shared, alone = (work_of(lambda x=x: model(**x).loss.backward(), mesh) for x in (batch, distinct))
    # The count takes a causal call for a whole square.
    visible = 2 * 8 * (540**2 + sum((len(row) - 500) * len(row) for row in rows[1:]))
    return shared.products / alone.products, shared.pairs / visible


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.sample(2)
def test_the_work_is_that_of_the_distinct_tokens_under_any_padding(pool, form):
    products, pairs = pool.run(2, _work, form)[0]
    assert 0.9 < products <= 1.1
    assert 0.5 < pairs <= 1.15


def _shift(mesh, family, is_ignored):
    model, stock = twins(build(family, **{} if family in CAUSAL else GROUPED).float(), mesh)
    assert_same_step(model, stock, mesh, batch_of(group(answers=(5, 1, 3)), "left"))
    assert is_shared(model) == is_ignored, prefixes(model)


@pytest.mark.parametrize(
    ("family", "is_ignored"),
    [("qwen2", True), ("gpt2", False), ("hunyuan_v1_dense", False), ("ministral3", False), ("gemma3_text", True)],
)
@pytest.mark.sample(2)
def test_rows_in_other_columns_share_only_where_the_model_ignores_the_shift(pool, family, is_ignored):
    pool.run(2, _shift, family, is_ignored)


class ByRow(LlamaForCausalLM):
    """Each row gets a vector of its own, which is zero: only its gradient tells the rows apart."""

    def __init__(self, config):
        super().__init__(config)
        self.by_row = torch.nn.Parameter(torch.zeros(4, 1, config.hidden_size))

    def forward(self, input_ids, **kwargs):
        return super().forward(inputs_embeds=self.model.embed_tokens(input_ids) + self.by_row, **kwargs)


def _reasons(mesh):
    batch = batch_of(group())

    def reason(model, batch=batch, change=None, **options):
        model, stock = twins(model, mesh, **options)
        for each in (model, stock) if change else ():
            change(each)
        for _ in range(2):
            assert_same_step(model, stock, mesh, batch)
        return prefixes(model)

    def by_row(path):
        def hook(module, args, y):
            return y + module.by_row

        def change(model):
            model.get_submodule(path).by_row = torch.nn.Parameter(torch.zeros(4, 1, 24).double())
            model.get_submodule(path).register_forward_hook(hook)

        return change

    assert reason(build("llama")) == "shared, so 37 of 100 tokens are computed"
    assert reason(build("llama"), batch_of(group()[:1] * 4)) == "shared, so 25 of 100 tokens are computed"
    assert reason(build("llama"), batch | {"shift_labels": F.pad(batch["labels"], (-1, 1), value=-100)}).startswith(
        "shared"
    )
    assert "share_prefixes is False" in reason(build("llama"), share_prefixes=False)
    assert "too few" in reason(build("llama"), batch_of(group(1, (30, 30, 30))))
    assert "not causal" in reason(build("bert", "AutoModelForMaskedLM", **NO_DROPOUT))
    assert "code of yours" in reason(ByRow(build("llama").config).double())
    assert "code of yours" in reason(build("llama"), change=by_row("model.embed_tokens"))
    assert "from model.layers.1 on" in reason(build("llama"), change=by_row("model.layers.1.mlp"))
    assert reason(build("llama"), change=by_row("model.norm")).startswith("shared")
    model = seqpar.parallelize(build("llama", attention_dropout=0.5), mesh=mesh)
    first, second = model(input_ids=batch["input_ids"][:1].repeat(2, 1)).logits
    assert "dropout" in prefixes(model)
    assert not torch.allclose(first, second)
    model.eval()(**batch)
    assert is_shared(model)
    model(inputs_embeds=torch.ones(2, 9, 24).double())
    assert "input_ids" in prefixes(model)


def test_nothing_is_shared_where_it_could_change_the_result_and_explain_says_why(pool):
    pool.run(2, _reasons)


MEMORY = [Settings(checkpoint=kind) for kind in ("layers", "keep_output", "keep_attention", "two_level")]
MEMORY += ["auto", True, replace(LEAN, tile_loss=4, tile_layers=4), "compiled", "checkpointing"]


def _memory(mesh, family, setting):
    stock = test_hybrids.build(family) if family in HYBRIDS else build(family)
    options = {} if setting in ("compiled", "checkpointing") else {"save_memory": setting}
    model, stock = twins(stock, mesh, **options, **{"memory_limit": "10GB"} if setting == "auto" else {})
    if setting == "compiled":
        seqpar.compile_blocks(model, backend="aot_eager")
    if setting == "checkpointing":
        model.gradient_checkpointing_enable()
    for answers in ((5, 3, 4), (2, 7)):
        assert_same_step(model, stock, mesh, batch_of(group(answers=answers), "both"))
        assert is_shared(model)


@pytest.mark.parametrize("setting", MEMORY[::-1], ids=range(len(MEMORY)))
@pytest.mark.parametrize("family", ["mixtral", "qwen2", "qwen3_next"])
@pytest.mark.sample(2)
def test_a_tree_works_with_every_memory_setting_and_compiled(pool, family, setting):
    pool.run(2, _memory, family, setting)


def _sharded(_):
    mesh, stock = seqpar.init(sp=2), build("llama")
    model, world = twins(stock, mesh)[0], init_device_mesh("cpu", (4,))
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=world, reshard_after_forward=True)
    batches = [batch_of(group()), batch_of(group(1, (20, 20)))]
    for _ in range(2):
        model(**batches[mesh.dp_rank]).loss.backward()
        sum(stock(**batch, use_cache=False).loss / 2 for batch in batches).backward()
    for p, q in zip(model.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(p.grad.full_tensor(), q.grad, rtol=0, atol=1e-6)
    return is_shared(model)


def test_one_group_may_share_tokens_while_it_shares_weights_with_one_that_does_not(pool):
    assert pool.run(4, _sharded) == [True, True, False, False]


def _masks_from_outside(mesh):
    """Gemma 3 makes its masks before it calls its language model."""
    config = shrink(AutoConfig.for_model("gemma3"))
    model, stock = twins(from_config(config, "AutoModelForImageTextToText"), mesh)
    rows = group()
    assert_same_step(model, stock, mesh, (batch := batch_of(rows)) | {"token_type_ids": 0 * batch["input_ids"]})
    assert is_shared(model)
    packed, edges = batch_of(rows, "packed"), torch.tensor([0, *map(len, rows)]).cumsum(0).int()
    listed = {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges, "attention_mask": torch.ones_like(packed["input_ids"])}
    assert_same_step(
        model,
        stock,
        mesh,
        packed | listed | {"token_type_ids": 0 * packed["input_ids"]},
        batch | {"token_type_ids": 0 * batch["input_ids"]},
    )
    assert is_shared(model)


def test_a_model_that_makes_its_masks_around_its_trunk_shares_and_keeps_documents_apart(pool):
    pool.run(2, _masks_from_outside)


def _pairs(_, path, overrides):
    with Run(load_config(str(path), overrides)) as run:
        run.load()
        return [(metrics["loss"], is_shared(run.model)) for metrics in islice(run.steps(), 2)]


def test_the_pairs_of_a_run_share_their_prompts(pool, run_file, tmp_path):
    pairs = [{"prompt": f"Question {n}?", "chosen": "yes"[: n % 3 + 1], "rejected": "never"} for n in range(9)]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    overrides = [f"data={{files: {tmp_path}/pairs.jsonl, seq_len: 40}}", "dpo={}", "train.batch_size=1"]
    first, second = pool.run(4, _pairs, run_file, overrides)[0]
    assert first[0] == pytest.approx(math.log(2), rel=1e-5)
    assert (first[1], second[1]) == (True, True)
