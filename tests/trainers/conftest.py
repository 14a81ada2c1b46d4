import pytest

from tests.pool import WORLD, Pool
from tests.trainers.jobs import launched, write_models


@pytest.fixture(scope="package")
def job(pool):
    """`job(3, fn, ...)` calls `fn(...)` on all ranks of a job of three, as torchrun would start them."""
    pools = {WORLD: pool}

    def run(ranks, fn, *args, **kwargs):
        return pools.setdefault(ranks, Pool(ranks)).run(ranks, launched, fn, *args, **kwargs)

    yield run
    for each in pools.values():
        if each is not pool:
            each.close()


@pytest.fixture(scope="package")
def models(tmp_path_factory):
    return write_models(tmp_path_factory.mktemp("models"))
