"""Each of TRL's trainers, split, against the stock one in one process."""

import pytest

from tests.trainers.jobs import on_every_shape
from tests.trainers.runs import OFFLINE, ONLINE, compare


@on_every_shape
@pytest.mark.parametrize("name", OFFLINE + ONLINE)
def test_a_trainer_gives_the_logs_and_weights_of_one_process(job, models, tmp_path, name, ranks, sp):
    compare(job, ranks, sp, name, models, tmp_path)
