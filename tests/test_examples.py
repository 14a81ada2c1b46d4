import contextlib
import io
import re
import runpy
import sys
from unittest import mock

import pytest

import seqpar
from tests.cli.test_commands import PYTHON, ROOT, TORCHRUN, run

EXAMPLES = sorted(path.name for path in (ROOT / "examples").glob("*.py"))
# These read a launcher's environment.
LAUNCHED = [name for name in EXAMPLES if name.endswith(("_fsdp.py", "_deepspeed.py", "_trainer.py"))]


def arguments(example, model):
    return [str(ROOT / "examples" / example), *[str(model)] * ("hugging" in example)]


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
def test_an_example_prints_the_same_losses_on_one_rank_and_on_four(pool, example, tiny_model):
    argv = arguments(example, tiny_model)
    assert_same_losses(_printed(None, argv), pool.run(4, _printed, argv)[0])


@pytest.mark.slow
@pytest.mark.parametrize("example", LAUNCHED)
def test_an_example_prints_the_same_losses_alone_and_under_torchrun(example, tiny_model):
    assert_same_losses(*(run(*start, *arguments(example, tiny_model)).stdout for start in (PYTHON, TORCHRUN)))
