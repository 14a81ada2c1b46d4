import contextlib
import io
import re
import runpy
import sys
from unittest import mock

import pytest

import seqpar
from tests.cli.test_commands import PYTHON, ROOT, TORCHRUN, run
from tests.trainers.jobs import alone

# GRPO samples other completions on other ranks, so it has a test of its own.
EXAMPLES = sorted(path.name for path in (ROOT / "examples").glob("*.py") if path.name != "trl_grpo.py")
# These read a launcher's environment.
LAUNCHED = [name for name in EXAMPLES if name.endswith(("_fsdp.py", "_deepspeed.py", "_trainer.py", "_dpo.py"))]


def arguments(example, model):
    return [str(ROOT / "examples" / example), *[str(model)] * example.startswith(("hugging", "trl"))]


def assert_same_losses(one, several):
    one, several = ([float(x) for x in re.findall(r"(?:loss|contrast) (\S+)", text)] for text in (one, several))
    assert len(one) >= 3
    assert several == pytest.approx(one, rel=1e-3)


def _printed(_, argv):
    with mock.patch.object(sys, "argv", argv), contextlib.redirect_stdout(io.StringIO()) as text:
        runpy.run_path(argv[0], run_name="__main__")
    seqpar.destroy()
    return text.getvalue()


@pytest.mark.parametrize("example", [name for name in EXAMPLES if name not in LAUNCHED])
@pytest.mark.sample(3)
def test_an_example_prints_the_same_losses_on_one_rank_and_on_four(pool, example, tiny_model):
    argv = arguments(example, tiny_model)
    assert_same_losses(_printed(None, argv), pool.run(4, _printed, argv)[0])


@pytest.mark.parametrize("example", LAUNCHED)
@pytest.mark.sample(1)
def test_an_example_prints_the_same_losses_alone_and_under_torchrun(example, tiny_model):
    argv = arguments(example, tiny_model)
    # DeepSpeed would leave its state in this process.
    one = run(*PYTHON, *argv).stdout if "deepspeed" in example else alone(_printed, None, argv)
    assert_same_losses(one, run(*TORCHRUN, *argv).stdout)


def test_the_grpo_example_runs_under_torchrun(tiny_model):
    printed = run(*TORCHRUN, *arguments("trl_grpo.py", tiny_model), "3").stdout
    rewards = [float(x) for x in re.findall(r"step \d: reward (\S+)", printed)]
    assert len(rewards) == 3
    assert 0 < max(rewards) <= 1
