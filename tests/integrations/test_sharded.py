"""`parallelize` with a user's own FSDP2 or ZeRO-3, in either order."""

import copy
import importlib.util
import os
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import seqpar
from seqpar.memory import Settings
from seqpar.memory.tiles import gather_as_one
from seqpar.models.verify import verdicts
from seqpar.tools.check.whole_inputs import two_sequences
from tests.integrations.families import VOCAB, build, text
from tests.models import test_encoder_decoders


def _fsdp(model):
    everyone = init_device_mesh("cpu", (4,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=everyone)
    return model, lambda loss: loss.backward(), lambda p: p.grad.full_tensor(), lambda: None


def _zero3(model, stage=3, **more):
    import deepspeed
    from deepspeed.utils import safe_get_full_grad

    os.environ.setdefault("LOCAL_RANK", "0")
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "memory_efficient_linear": False} | more
    settings = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=settings)
    return engine, engine.backward, safe_get_full_grad, engine.destroy


def _zero2(model):
    return _zero3(model, 2, reduce_bucket_size=2000)


def _zero1(model):
    return _zero3(model, 1, reduce_bucket_size=2000, overlap_comm=True)


def _ddp(model):
    return DistributedDataParallel(model), lambda loss: loss.backward(), lambda p: p.grad, lambda: None


def _require(engine):
    if engine not in (_ddp, _fsdp) and importlib.util.find_spec("deepspeed") is None:
        pytest.skip("deepspeed is not installed")


def _assert_stock_gradients(model, stock, gradient):
    for p, whole in zip(model.parameters(), stock.parameters(), strict=True):
        if whole.requires_grad:
            torch.testing.assert_close(gradient(p), whole.grad, rtol=1e-3, atol=1e-5)


def _compare(_, shard, shard_first):
    mesh, ids = seqpar.init(sp=2), torch.randint(VOCAB, (2, 11))
    stock, model = build("llama").float().train(), build("llama").float().train()
    model.load_state_dict(stock.state_dict())
    if not shard_first:
        seqpar.parallelize(model)
    run, backward, gradient, close = shard(model)
    if shard_first:
        seqpar.parallelize(model)
    stock(ids, labels=ids).loss.backward()
    mine = ids[mesh.dp_rank, None]
    backward(run(input_ids=mine, labels=mine).loss)
    _assert_stock_gradients(model, stock, gradient)
    with mock.patch.object(verdicts, "trace", side_effect=AssertionError):  # what an engine does is no change
        backward(run(input_ids=mine, labels=mine).loss)
    plan = seqpar.explain(model, quiet=True)
    assert {plan[name].style for name in ("model.embed_tokens", "model.layers.1", "lm_head")} == {"shard"}
    assert "gather" not in {entry.style for entry in plan.values()}
    close()


@pytest.mark.parametrize("shard_first", [False, True])
@pytest.mark.parametrize("shard", [_fsdp, _zero3])
@pytest.mark.sample(1)
def test_sharded_weights_get_the_gradient_of_one_process_and_the_fastest_split(pool, shard, shard_first):
    _require(shard)
    pool.run(4, _compare, shard, shard_first)


def _saving(_, engine, setting):
    """The groups' batches differ in length and padding, so "auto" chooses differently for them."""
    mesh, stock = seqpar.init(sp=2), build("llama", num_hidden_layers=4).float().train()
    batches = [text("right", length=30), text(length=1500, rows=1)]
    batches[1]["position_ids"] = torch.arange(1500)[None] % 60
    options = {"memory_limit": "2MB"} if setting == "auto" else {}
    model = seqpar.parallelize(copy.deepcopy(stock), setting, **options)
    run, backward, gradient, close = engine(model)
    expected = [stock(**batch, use_cache=False).loss for batch in batches]
    (sum(expected) / 2).backward()
    loss = run(**batches[mesh.dp_rank]).loss
    torch.testing.assert_close(loss, expected[mesh.dp_rank])
    backward(loss)
    _assert_stock_gradients(model, stock, gradient)
    close()
    return model._seqpar.memory_choice.layers[0].checkpoint


@pytest.mark.parametrize("engine", [_zero2, _ddp, _fsdp, _zero3, _zero1])
@pytest.mark.parametrize("setting", ["auto", Settings(tile_loss=100, tile_layers=100, checkpoint="keep_output")])
@pytest.mark.sample(3)
def test_kept_outputs_and_auto_are_exact_under_every_engine(pool, engine, setting):
    _require(engine)
    first, _, second, _ = pool.run(4, _saving, engine, setting)
    # A replay would gather sharded weights in one group alone.
    leanest = "layers" if engine in (_fsdp, _zero3) else "two_level"
    assert (first, second) == (("off", leanest) if setting == "auto" else ("keep_output",) * 2)


class ByName(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(4, 4)
        self.rest = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 4))

    def forward(self, x):
        return self.rest(input=self.first(x)).square().mean()


def _leaves(_, how):
    mesh = seqpar.init(sp=2)
    if how == "by name":
        stock, given = ByName(), {"x": torch.randn(2, 4)}
        gather_as_one((model := copy.deepcopy(stock)).rest)
    else:
        stock, given = (
            build("llama").float().train(),
            dict.fromkeys(("input_ids", "labels"), torch.randint(VOCAB, (2, 11))),
        )
        stock.model.embed_tokens.requires_grad_(False)
        model = seqpar.parallelize(copy.deepcopy(stock), how == "tiled" and Settings(tile_layers=4))
        if how == "compiled":
            seqpar.compile_blocks(model, backend="aot_eager", fullgraph=True)
    run, backward, gradient, close = _zero3(model)
    expected, got = stock(**given), run(**{name: x[mesh.dp_rank, None] for name, x in given.items()})
    getattr(expected, "loss", expected).backward()
    backward(getattr(got, "loss", got))
    _assert_stock_gradients(model, stock, gradient)
    close()


@pytest.mark.parametrize("how", ["tiled", "by name", pytest.param("compiled", marks=pytest.mark.slow)])
def test_a_module_that_zero3_gathers_as_one_learns_after_frozen_embeddings_and_when_called_by_name(pool, how):
    _require(_zero3)
    pool.run(4, _leaves, how)


def _gathered_inside(_, family):
    """Left to itself, "auto" would keep all in one group, and recompute in the other."""
    mesh = seqpar.init(sp=2)
    if family == "T5":
        stock = test_encoder_decoders.build(family).float().train()
        batches = [two_sequences(stock, length, True) for length in (20, 300)]
    else:
        stock, batches = build(family).float().train(), [text(length=30), text(length=1500, rows=1)]
    model = copy.deepcopy(stock)
    run, backward, gradient, close = _zero3(model, stage3_prefetch_bucket_size=0, stage3_max_reuse_distance=0)
    seqpar.parallelize(model, "auto", memory_limit="2MB")
    (sum(stock(**batch).loss for batch in batches) / 2).backward()
    backward(0 * run(**batches[mesh.dp_rank]).loss)  # in which blocks are measured
    run.optimizer.param_groups[0]["lr"] = 0
    run.step()
    backward(run(**batches[mesh.dp_rank]).loss)
    _assert_stock_gradients(model, stock, gradient)
    close()


@pytest.mark.parametrize("family", ["T5", "llama"])
@pytest.mark.sample(1)
def test_auto_recomputes_in_all_groups_where_zero3_gathers_inside_the_blocks(pool, family):
    _require(_zero3)
    pool.run(4, _gathered_inside, family)
