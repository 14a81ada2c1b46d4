"""`parallelize` with a user's own FSDP2 or ZeRO-3, in either order."""

import importlib.util
import os
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import seqpar
from seqpar.models import verify
from tests.integrations.families import VOCAB, build


def _fsdp(model):
    everyone = init_device_mesh("cpu", (4,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=everyone)
    return model, lambda loss: loss.backward(), lambda p: p.grad.full_tensor(), lambda: None


def _zero3(model):
    import deepspeed
    from deepspeed.utils import safe_get_full_grad

    os.environ.setdefault("LOCAL_RANK", "0")
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "memory_efficient_linear": False}
    settings = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=settings)
    return engine, engine.backward, safe_get_full_grad, engine.destroy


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
    for p, expected in zip(model.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(gradient(p), expected.grad, rtol=1e-3, atol=1e-5)
    with mock.patch.object(verify, "trace", side_effect=AssertionError):  # what an engine does is no change
        backward(run(input_ids=mine, labels=mine).loss)
    plan = seqpar.explain(model, quiet=True)
    assert {plan[name].style for name in ("model.embed_tokens", "model.layers.1", "lm_head")} == {"shard"}
    assert "gather" not in {entry.style for entry in plan.values()}
    close()


@pytest.mark.parametrize("shard_first", [False, True])
@pytest.mark.parametrize("shard", [_fsdp, _zero3])
@pytest.mark.sample(2)
def test_sharded_weights_get_the_gradient_of_one_process_and_the_fastest_split(pool, shard, shard_first):
    if shard is _zero3 and importlib.util.find_spec("deepspeed") is None:
        pytest.skip("deepspeed is not installed")
    pool.run(4, _compare, shard, shard_first)
