"""Groups whose batches have other media than each other's, or none, under every engine."""

import copy
import importlib.util
import os

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import seqpar
from tests.models.towers import batch_for, build


def _fsdp(model):
    everyone = init_device_mesh("cpu", (4,))
    stacks = [each for each in model.modules() if isinstance(each, torch.nn.ModuleList)]
    for module in (*(block for stack in stacks for block in stack), model):
        fully_shard(module, mesh=everyone)
    return model, torch.Tensor.backward, lambda p: p.grad if p.grad is None else p.grad.full_tensor(), lambda: None


def _zero(model, stage):
    import deepspeed
    from deepspeed.utils import safe_get_full_grad

    os.environ.setdefault("LOCAL_RANK", "0")
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    linear, zero = torch.nn.functional.linear, {"stage": stage, "stage3_param_persistence_threshold": 0}
    settings = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero | {"reduce_bucket_size": 20_000}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=settings)

    def close():
        engine.destroy()
        torch.nn.functional.linear = linear

    return engine, engine.backward, safe_get_full_grad, close


ENGINES = {
    "fsdp": _fsdp,
    "zero3": lambda model: _zero(model, 3),
    "zero2": lambda model: _zero(model, 2),
    "ddp": lambda model: (DistributedDataParallel(model), torch.Tensor.backward, lambda p: p.grad, lambda: None),
}


def _step(_, engine, family, sp, saves):
    mesh, stock = seqpar.init(sp=sp), build(family)
    batches = [batch_for(stock, *media) for media in [(0, 0), (3, 1), (1, 0), (0, 0)][: mesh.dp_size]]
    if engine == "ddp" and family == "llava_next":  # its tower ends in weights that nothing uses
        stock.model.vision_tower.requires_grad_(False)
    model = seqpar.parallelize(copy.deepcopy(stock), saves)
    run, backward, gradient, close = ENGINES[engine](model)
    expected = [stock(**batch, use_cache=False).loss for batch in batches]
    (sum(expected) / len(expected)).backward()
    loss = run(**batches[mesh.dp_rank]).loss
    torch.testing.assert_close(loss, expected[mesh.dp_rank])
    backward(loss)
    for (name, p), whole in zip(model.named_parameters(), stock.parameters(), strict=True):
        if whole.grad is not None:
            torch.testing.assert_close(gradient(p), whole.grad, rtol=1e-3, atol=2e-5, msg=lambda x, n=name: f"{n}: {x}")
    with torch.no_grad():
        torch.testing.assert_close(run(**batches[-1 - mesh.dp_rank]).loss, expected[-1 - mesh.dp_rank])
    close()


@pytest.mark.parametrize(
    ("family", "sp", "saves"), [("qwen3_vl", 2, False), ("llava_next", 2, "auto"), ("qwen2_5_vl", 1, True)]
)
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.sample(1)
def test_a_group_with_no_image_keeps_up_with_the_others(pool, engine, family, sp, saves):
    if "zero" in engine and importlib.util.find_spec("deepspeed") is None:
        pytest.skip("deepspeed is not installed")
    pool.run(4, _step, engine, family, sp, saves)
