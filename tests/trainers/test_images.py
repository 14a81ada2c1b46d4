"""TRL's trainers and `seqpar.Trainer` on chats with images, against the stock trainers on one process."""

import datasets
import pytest
import torch
import torch.distributed as dist
import transformers

import seqpar
from tests.train.media import sample_of, say, write_image, write_model
from tests.trainers.jobs import SGD, alone, assert_same, outcome
from tests.trainers.runs import compare, vowels


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    for number in range(8):
        write_image(folder / f"{number}.png", number, (16 + 8 * (number % 3), 16))
    for family in ("idefics3", "gemma3"):
        write_model(folder / family, family)
    return folder


def _rows(name, folder):
    def row(number):
        prompt, good, bad = (
            [say("user", f"What is {number}?")],
            [say("assistant", "A" * number)],
            [say("assistant", "No.")],
        )
        text = {"SFT": {"messages": prompt + good}, "DPO": {"prompt": prompt, "chosen": good, "rejected": bad}}
        return text.get(name, {"prompt": prompt}) | {
            "images": [str(folder / f"{(number + n) % 8}.png") for n in range(1 + number % 2)]
        }

    def as_text(example):
        return {
            key: [x | {"content": x["content"][0]["text"]} for x in value]
            for key, value in example.items()
            if key != "images"
        }

    rows = datasets.Dataset.from_list([(example := row(number)) | as_text(example) for number in range(1, 9)])
    return rows.cast_column("images", datasets.List(datasets.Image()))


@pytest.mark.parametrize(("ranks", "sp"), [(2, 2), (4, 2)])
@pytest.mark.parametrize(("name", "family"), [("SFT", "idefics3"), ("DPO", "gemma3"), ("GRPO", "gemma3")])
@pytest.mark.sample(1)
def test_trl_trains_on_images_as_on_one_process(job, folder, tmp_path, name, family, ranks, sp):
    given = {"train_dataset": _rows(name, folder), "eval_dataset": None}
    given |= {"reward_funcs": [vowels]} if name == "GRPO" else {}
    options = (
        {"generation_kwargs": {"suppress_tokens": list(range(258, 280))}} if name == "GRPO" else {"max_length": None}
    )
    compare(job, ranks, sp, name, folder, tmp_path, model=family, given=given, evaluate=False, **options)


class Collator:
    """For one chat in each pass. Every other one has no image."""

    def __init__(self, folder):
        self.folder, self.processor = folder, transformers.AutoProcessor.from_pretrained(folder / "idefics3")

    def __call__(self, rows):
        ((number,),) = (row.values() for row in rows)
        images = [{"type": "image", "path": str(self.folder / f"{n}.png")} for n in range(number % 2 * number)]
        batch, labels = sample_of(self.processor, [say("user", *images, "And?"), say("assistant", "So" * (number + 1))])
        return batch | {"labels": labels}


def _with_trainer(folder, output, sp=None):
    groups = dist.get_world_size() // sp if sp else 1
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2 // groups, "max_steps": 2}
    args = transformers.TrainingArguments(
        output, **SGD, **sizes, remove_unused_columns=False, ddp_find_unused_parameters=False
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder / "idefics3")
    given = {"data_collator": Collator(folder), "train_dataset": [{"number": number} for number in range(4)]}
    trainer = seqpar.Trainer(model, args, **given, sp=sp) if sp else transformers.Trainer(model, args, **given)
    trainer.train()
    return outcome(trainer)


def test_the_trainer_takes_a_group_with_no_image(job, folder, tmp_path):
    results = job(4, _with_trainer, folder, tmp_path / "split", 2)
    assert_same(results, alone(_with_trainer, folder, tmp_path / "stock"))
