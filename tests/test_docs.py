"""The manual's code runs, its configs load and its links lead somewhere."""

import doctest
import os
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from accelerate.state import AcceleratorState, GradientState

import seqpar
from seqpar.train.config_file import load_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
# What a page takes the reader to have already.
GIVEN = {
    "own-loop.md": """
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, LlamaConfig, TrainingArguments
model = AutoModelForCausalLM.from_pretrained(MODEL)
rows = dataset = [{"input_ids": torch.arange(9), "labels": torch.arange(9)}] * 4
batches, args = list(DataLoader(dataset)), TrainingArguments(FOLDER, use_cpu=True, report_to="none")
sizes = dict(vocab_size=32, hidden_size=32, intermediate_size=32, num_attention_heads=4, num_hidden_layers=1)
AutoModelForCausalLM.from_config(LlamaConfig(**sizes)).save_pretrained(name := FOLDER + "/even")
torch.distributed.barrier()
""",
    "compile.md": """
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM
from examples.plain_gpt import Gpt
seqpar.init()
def block(x, layout):
    heads = x.unflatten(2, (2, 4)).transpose(1, 2)
    return seqpar.attention(heads, heads, heads, layout, causal=True)
x, seq_len, doc_lens, ids = torch.ones(1, 33, 8), 33, [30, 3], torch.arange(33)[None]
model, gpt = AutoModelForCausalLM.from_pretrained(MODEL), Gpt()
""",
}
# Inductor takes a minute on four ranks, and the trainers a quarter of one.
SLOW = {"compile.md", "post-training.md"}
# Its blocks are whole programs, which tests/trainers runs.
PROGRAMS = ROOT / "docs" / "frameworks.md"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def _run(_, code, model, folder):
    rank = str(torch.distributed.get_rank())
    launcher = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "4", "OMP_NUM_THREADS": "1"}
    torch.manual_seed(int(rank))  # as under a launcher, the ranks draw different numbers
    with mock.patch.dict(os.environ, launcher, MASTER_ADDR="localhost"):
        exec(code, {"torch": torch, "seqpar": seqpar, "MODEL": model, "FOLDER": folder})
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    return True


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] * (page.name in SLOW))
        for page in PAGES
        if blocks(page, "python") and page != PROGRAMS
    ],
    ids=lambda page: page.name,
)
@pytest.mark.sample(6)
def test_a_pages_python_runs_on_four_ranks(pool, page, tiny_model, tmp_path):
    code = "\n".join([GIVEN.get(page.name, ""), *blocks(page, "python")])
    code = code.replace('"HuggingFaceTB/SmolLM2-135M-Instruct"', "MODEL").replace('"runs/post"', "FOLDER")
    assert pool.run(4, _run, code, str(tiny_model), str(tmp_path)) == [True] * 4


def _examples(_):
    public = [getattr(owner, name) for owner in (seqpar, seqpar.memory) for name in owner.__all__]
    without, reports = set(), []
    for value in filter(callable, public):
        seqpar.init()
        torch.manual_seed(torch.distributed.get_rank())  # as under a launcher, the ranks draw different numbers
        test = doctest.DocTestParser().get_doctest(value.__doc__, {"torch": torch, "seqpar": seqpar}, "", "", 0)
        doctest.DocTestRunner(verbose=False).run(test, out=reports.append)
        without |= set() if test.examples else {value.__name__}
    return without, reports


def test_the_examples_in_public_docstrings_run_on_four_ranks(pool):
    need_none = {"Mesh", "SeqparError", "SeqparWarning", "destroy", "get_mesh", "is_initialized"}
    assert pool.run(4, _examples) == [(need_none, [])] * 4


def test_whole_runs_in_yaml_load(tmp_path):
    runs = [text for page in PAGES for text in blocks(page, "yaml") if "output:" in text]
    assert runs
    for text in runs:
        (tmp_path / "run.yaml").write_text(text)
        assert load_config(str(tmp_path / "run.yaml")).data.seq_len


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], link
