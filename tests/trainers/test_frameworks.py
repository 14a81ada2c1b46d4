"""accelerate, Lightning and sentence-transformers, with a group as one device."""

import contextlib
import io
import os
import re
from unittest import mock

import accelerate
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, get_linear_schedule_with_warmup

import seqpar
from tests.test_docs import PROGRAMS, blocks
from tests.trainers.jobs import alone

# What makes each of the page's programs one for a single device, with no seqpar in it.
STOCK = {
    "accelerate": {"seqpar.Accelerator(sp=2,": "__import__('accelerate').Accelerator("},
    "lightning": {
        "self.mesh = seqpar.init(sp=2)": "",
        "seqpar.parallelize": "",
        " // self.mesh.dp_size, sampler=seqpar.GroupSampler(rows, shuffle=False)": "",
        'devices=4, strategy="ddp"': "devices=1",
    },
    "sentence-transformers": {"seqpar.TrainerMixin, ": "", ", sp=2": ""},
}


def _losses(code):
    with contextlib.redirect_stdout(io.StringIO()) as text, mock.patch.dict(os.environ, MASTER_PORT="1"):
        exec(code, {})
    return [float(x) for x in re.findall(r"loss ([0-9.]+)\n", text.getvalue())]


@pytest.mark.parametrize("name", STOCK)
@pytest.mark.sample(1)
def test_a_program_of_the_manual_has_the_losses_of_its_library_alone(job, tiny_model, name):
    code = blocks(PROGRAMS, "python")[list(STOCK).index(name)]
    stock = code = code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny_model))
    for ours, theirs in STOCK[name].items():
        assert ours in stock
        stock = stock.replace(ours, theirs)
    expected = alone(_losses, stock)
    assert len(expected) == 3
    assert job(4, _losses, code)[0] == pytest.approx(expected, rel=1e-4)


def _loop(model, sp=None, split_batches=False):
    """Return the weights, the rates and the rows seen of a loop that accumulates, with an uneven end."""
    kind = accelerate.Accelerator if sp is None else seqpar.Accelerator
    options = {"dataloader_config": accelerate.DataLoaderConfiguration(split_batches)} | ({"sp": sp} if sp else {})
    accelerator = kind(cpu=True, gradient_accumulation_steps=2, **options)
    model = AutoModelForCausalLM.from_pretrained(model).train()
    size = 2 if split_batches else 2 // accelerator.num_processes
    loader, rest = DataLoader(torch.arange(96).view(8, 12) % 30, size), DataLoader(torch.arange(5), size)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = get_linear_schedule_with_warmup(optimizer, 0, len(loader))
    model, optimizer, loader, rest, scheduler = accelerator.prepare(model, optimizer, loader, rest, scheduler)
    rates = []
    for ids in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(input_ids=ids, labels=ids).loss)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        rates += scheduler.get_last_lr()
    with accelerator.split_between_processes([1, 2]) as own:
        total = accelerator.reduce(torch.tensor(sum(own))).item()
    seen = [row for rows in rest for row in accelerator.gather_for_metrics(rows).tolist()]
    return [p.detach().numpy() for p in model.parameters()], rates, seen, total


@pytest.mark.parametrize(("sp", "options"), [(2, {}), (4, {}), (2, {"split_batches": True})], ids=str)
@pytest.mark.sample(1)
def test_prepare_makes_a_group_one_device(job, models, sp, options):
    weights, *expected = alone(_loop, models / "policy", **options)
    for got, *others in job(4, _loop, models / "policy", sp, **options):
        torch.testing.assert_close(got, weights, rtol=0, atol=1e-6)
        assert others == [pytest.approx(expected[0]), [0, 1, 2, 3, 4], 3]


def _with_a_plain_accelerator(folder):
    accelerator = accelerate.Accelerator(cpu=True)
    seqpar.init(sp=2)
    model, rows = seqpar.parallelize(AutoModelForCausalLM.from_pretrained(folder)), torch.arange(24).view(4, 6)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = get_linear_schedule_with_warmup(optimizer, 0, 8)
    optimizer, loader, scheduler = accelerator.prepare(optimizer, DataLoader(rows), scheduler)
    with pytest.raises(seqpar.SeqparError, match=r"2 times too fast.*seqpar\.Accelerator\(sp=2\)"):
        scheduler.step()
    with pytest.raises(seqpar.SeqparError, match="input_ids"):
        model(input_ids=next(iter(loader)))
    with pytest.raises(seqpar.SeqparError, match="deals the rows out already"):
        seqpar.Accelerator(cpu=True, sp=2).prepare(DataLoader(rows, sampler=seqpar.GroupSampler(rows)))
    return dist.get_rank()


def test_what_a_plain_accelerator_would_get_wrong_is_refused(job, models):
    assert job(4, _with_a_plain_accelerator, models / "policy") == [0, 1, 2, 3]
