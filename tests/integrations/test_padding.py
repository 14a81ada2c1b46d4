"""Padding is left out of a pass that gives only a loss, and the result stays the stock model's."""

import copy
from dataclasses import replace

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaForCausalLM

import seqpar
from seqpar import SeqparError
from seqpar.memory.settings import LEAN
from seqpar.models.transformers.packing import Packing
from tests.integrations.families import CAUSAL, NO_DROPOUT, assert_same_step, build, from_config, text, twins
from tests.memory.work import batch_of, llama, work_of
from tests.pool import Ranks


def padded(spans, length=24, with_mask=True):
    """Row r has the real tokens `spans[r]`."""
    batch = text(rows=len(spans), length=length)
    real = torch.stack([(start <= torch.arange(length)) & (torch.arange(length) < stop) for start, stop in spans])
    batch["labels"] = batch["labels"].masked_fill(~(real & real.roll(1, 1)), -100)
    return batch | ({"attention_mask": real.long()} if with_mask else {})


def tokens_run(model, stock, mesh, batch):
    """Compare a step with the stock model's, and return the tokens of the packed row; None if there was none."""
    packings, real = [], Packing.__init__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Packing, "__init__", lambda self, *a, **k: packings.append(self) or real(self, *a, **k))
        assert_same_step(model, stock, mesh, batch)
    return next((each.layout.seq_len for each in packings if not each.was_read), None)


def _cost(mesh, rows, side):
    model, full = seqpar.parallelize(llama(2), mesh=mesh), batch_of(2048, rows)
    real = (torch.arange(2048) < 16).roll(-16 * (side == "left")).expand(rows, -1)
    short = full | {"attention_mask": real.long(), "labels": full["labels"].masked_fill(~real, -100)}
    few, all_ = (work_of(lambda batch=batch: model(**batch).loss.backward(), mesh) for batch in (short, full))
    return few.products / all_.products, few.pairs / all_.pairs, few.sent / all_.sent


@pytest.mark.parametrize(("rows", "side"), [(1, "right"), (2, "left")])
@pytest.mark.sample(1)
def test_16_real_tokens_of_2048_cost_under_a_twentieth(pool, rows, side):
    assert all(0 < share < 0.05 for share in pool.run(2, _cost, rows, side)[0])


def _shapes(mesh):
    model, stock = twins(build("llama"), mesh)
    assert tokens_run(model, stock, mesh, padded([(0, 5), (0, 24), (0, 11)])) == 40
    assert tokens_run(model, stock, mesh, padded([(19, 24), (3, 9)])) == 11
    assert tokens_run(model, stock, mesh, padded([(0, 0), (4, 6)])) in (2, 2 + mesh.sp_size)
    # Under a causal mask, nothing reads the tokens after a row's last target.
    assert tokens_run(model, stock, mesh, padded([(0, 9), (0, 14)], with_mask=False)) == 23
    packed = text("packed", length=24)
    packed["labels"][:, 12:] = -100
    assert tokens_run(model, stock, mesh, packed) == 24
    # Padding that has targets, and padding between real tokens, stay.
    batch = padded([(0, 5), (0, 12)])
    batch["labels"][0, 5:8], batch["attention_mask"][1, 3:6] = 2, 0
    assert tokens_run(model, stock, mesh, batch) == 20
    got, expected = (model(**batch, return_log_probs=True, **kw).log_probs for kw in ({}, {"return_logits": True}))
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(model(**batch, return_logits=True).logits[0], stock(**batch).logits[0])


@pytest.mark.parametrize("ranks", [2, 1, Ranks(3, lean=True), Ranks(4, ring=2)], ids=str)
@pytest.mark.sample(2)
def test_only_the_ends_of_rows_are_left_out(pool, ranks):
    pool.run(ranks, _shapes)


def _family(mesh, family, lean):
    settings = replace(LEAN, tile_loss=4, tile_layers=4, checkpoint="keep_output") if lean else False
    extra = {"output_router_logits": False} if family in ("gpt_oss", "mixtral") else {}
    model, stock = twins(build(family, **extra), mesh, save_memory=settings)
    return tokens_run(model, stock, mesh, padded([(0, 7), (5, 24)]))


@pytest.mark.parametrize("lean", [False, True])
@pytest.mark.parametrize("family", CAUSAL)
@pytest.mark.sample(3)
def test_families_leave_their_padding_out(pool, family, lean):
    assert pool.run(2, _family, family, lean) == [26, 26]


def _bidirectional(mesh):
    model, stock = twins(build("bert", "AutoModelForMaskedLM", **NO_DROPOUT), mesh)
    batch = padded([(0, 9), (0, 14)])
    batch["labels"][:, 4:] = -100
    assert tokens_run(model, stock, mesh, batch) == 23
    assert tokens_run(model, stock, mesh, {name: batch[name] for name in ("input_ids", "labels")}) is None


def test_a_bidirectional_model_keeps_the_real_tokens_after_the_last_target(pool):
    pool.run(2, _bidirectional)


class Pooling(LlamaForCausalLM):
    """Its loss also reads the hidden states of the padding, once `reads` is set."""

    reads = False

    def forward(self, input_ids, labels, attention_mask=None, **kwargs):
        hidden = self.model(input_ids, attention_mask=attention_mask, **kwargs).last_hidden_state
        loss = self.loss_function(self.lm_head(hidden), labels, self.config.vocab_size)
        return seqpar.models.transformers.logits.LogProbsOutput(loss + hidden.mean() if self.reads else loss)


def _readers(mesh):
    batch = padded([(0, 7), (0, 12)])
    model, stock = twins(Pooling(build("llama").config).double(), mesh)
    # Code that is not transformers' own is first tried with all its tokens.
    assert [tokens_run(model, stock, mesh, batch) for _ in range(2)] == [48, 19]
    model.reads = stock.reads = True
    assert [tokens_run(model, stock, mesh, batch) for _ in range(2)] == [None, None]

    hooks = {
        "per token": (lambda _, args, y: 2 * y, 19),
        "across rows": (lambda _, args, y: y - y.mean(0), None),
        "by row": (lambda _, args, y: y * torch.arange(1, len(y) + 1)[:, None, None], None),
        "by place": (lambda _, args, y: y + torch.arange(y.shape[1])[:, None], None),
    }
    for name, (hook, expected) in hooks.items():
        for path in ("model.layers.1.mlp", "model.norm", "model"):
            model, stock = twins(build("llama"), mesh)
            for each in (model, stock):
                change = hook if path != "model" else lambda _, a, out, hook=hook: type(out)(hook(_, a, out[0]))
                each.get_submodule(path).register_forward_hook(change)
            # Outside the modules, a table of all places is a tensor like any other, and is packed.
            tokens = 19 if (name, path) == ("by place", "model") else expected
            assert [tokens_run(model, stock, mesh, batch) for _ in range(2)][1] == tokens, (name, path)


def test_code_that_reads_the_padding_or_mixes_rows_gets_the_whole_batch(pool):
    pool.run(2, _readers)


def _sharded(_):
    mesh, stock = seqpar.init(sp=2), Pooling(build("llama").config).double()
    model, world = seqpar.parallelize(copy.deepcopy(stock)), init_device_mesh("cpu", (4,))
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=world, reshard_after_forward=True)
    batches = [padded([(0, 24), (0, 24)]), padded([(0, 5), (9, 24)])]
    for _ in range(2):
        model(**batches[mesh.dp_rank]).loss.backward()
        sum(stock(**batch, use_cache=False).loss / 2 for batch in batches).backward()
    for p, q in zip(model.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(p.grad.full_tensor(), q.grad, rtol=0, atol=1e-6)
    model(**batches[1]).loss.backward()
    model.reads = True
    with pytest.raises(SeqparError, match="return_logits=True"):
        model(**batches[1])


def test_one_group_may_have_padding_while_it_shares_weights_with_one_that_has_none(pool):
    pool.run(4, _sharded)


def _eager(mesh, family):
    """The last pad before a row predicts its first token, and sees no key."""
    model, stock = twins(from_config(build(family).config, "AutoModelForCausalLM", "eager"), mesh)
    batch = padded([(7, 24), (0, 9)])
    assert tokens_run(model, stock, mesh, batch) == 26
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    assert_same_step(model, stock, mesh, batch)
    assert_same_step(model, stock, mesh, batch | {"labels": batch["input_ids"]})


@pytest.mark.parametrize("ranks", [2, Ranks(2, ring=2, lean=True), 1], ids=str)
@pytest.mark.parametrize("family", ["gemma2", "llama"])
@pytest.mark.sample(2)
def test_a_query_that_sees_no_key_gives_what_eager_attention_does(pool, family, ranks):
    pool.run(ranks, _eager, family)
