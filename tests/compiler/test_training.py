import pytest
import torch
from torch._dynamo.utils import counters

from seqpar.train.config_file import load_config
from tests.train.runs import engine, logged_curve, plain_run, train


def _train(mesh, path, *overrides):
    torch.compiler.reset()
    counters.clear()
    # The trainer has no key for a backend, and Inductor would take a minute.
    with torch.compiler.set_stance(force_backend="aot_eager"):
        train(mesh, path, *overrides)
    return counters["stats"]["unique_graphs"], len(counters["graph_break"])


@pytest.mark.parametrize("name", ["fsdp", *(pytest.param(name, marks=pytest.mark.slow) for name in ("ddp", "zero3"))])
def test_compiled_and_checkpointed_layers_give_the_curve_of_plain_transformers(pool, run_file, name):
    overrides = "parallel.sp=2", "train.compile=true", "train.gradient_checkpointing=true"
    for graphs, breaks in pool.run(4, _train, run_file, *engine(name), *overrides):
        assert 1 <= graphs <= 3
        assert breaks == 0
    config = load_config(str(run_file))
    assert logged_curve(config.folder) == pytest.approx(plain_run(config)[0], rel=1e-4)
