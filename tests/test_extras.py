"""A package that is missing is named with the command that installs it."""

import sys
from unittest import mock

import pytest
import torch

import seqpar
from seqpar.cli import main
from seqpar.kernels import packages, varlen


def test_the_deepspeed_engine_without_deepspeed(run_file, capsys, monkeypatch):
    seqpar.destroy()
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    assert main(["train", str(run_file), "parallel.engine=deepspeed"]) == 1
    seqpar.destroy()
    assert "pip install --no-build-isolation 'deepspeed" in capsys.readouterr().err


@pytest.mark.parametrize(("kernel", "command"), [("flash2", "isolation flash-attn"), ("flash4", "--pre flash-attn-4")])
def test_a_flash_kernel_without_its_package(kernel, command):
    q, mesh = torch.ones(1, 1, 4, 8).bfloat16(), seqpar.init()
    with (
        mock.patch.object(varlen, "capability", return_value=9),
        mock.patch.object(packages, "load", packages.load.__wrapped__),
        mock.patch.object(packages.metadata, "version", side_effect=packages.metadata.PackageNotFoundError),
        pytest.raises(seqpar.SeqparError, match=f"not installed .pip install .*{command}"),
    ):
        seqpar.attention(q, q, q, kernel=kernel, mesh=mesh)
    seqpar.destroy()
