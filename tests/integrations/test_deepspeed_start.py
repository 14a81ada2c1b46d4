"""DeepSpeed is told the mesh's device."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from seqpar import SeqparError
from seqpar.integrations.deepspeed_start import require_same_accelerator, start_deepspeed

deepspeed = pytest.importorskip("deepspeed")


@pytest.mark.parametrize(
    ("launcher", "index"),
    [({"LOCAL_RANK": "3"}, 0), ({"LOCAL_RANK": "1"}, 5), ({"OMPI_COMM_WORLD_LOCAL_RANK": "2"}, 0), ({}, 1)],
    ids=["one visible device", "a device of the user's choice", "Open MPI", "no launcher"],
)
def test_an_engine_takes_the_device_of_the_mesh(launcher, index):
    engine = mock.Mock()
    with (
        mock.patch.dict(os.environ, launcher),
        mock.patch("deepspeed.init_distributed"),
        mock.patch("torch.distributed.get_backend"),
    ):
        start_deepspeed(SimpleNamespace(device=torch.device("cuda", index)))
        deepspeed.DeepSpeedEngine._configure_with_arguments(engine, None, None)
    assert engine.local_rank == index


def test_an_engine_on_another_kind_of_device_is_refused():
    with pytest.raises(SeqparError, match=r"on cuda, but DeepSpeed would put the model on cpu.*DS_ACCELERATOR=cuda"):
        require_same_accelerator(SimpleNamespace(device=torch.device("cuda", 0)))
