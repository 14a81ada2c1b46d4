import os

import pytest
import torch
import torch.distributed as dist

import seqpar


def _sampled(_):
    mesh, orders = seqpar.init(sp=2), []
    sampler = seqpar.GroupSampler(range(8))
    for epoch in (0, 1):
        sampler.set_epoch(epoch)
        orders.append(list(sampler))
    return mesh.dp_rank, orders


def test_a_groups_ranks_get_the_same_rows_and_the_groups_get_each_row_once(pool):
    a, b, c, d = pool.run(4, _sampled)
    assert (a, c) == (b, d)
    for mine, theirs in zip(a[1], c[1], strict=True):
        assert sorted(mine + theirs) == list(range(8))
    assert a[1][0] != a[1][1]


def run_trainer(kind, folder, output, groups, **options):
    import transformers

    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(256, (8, 9), generator=generator)
    data = [{"input_ids": x, "labels": x.masked_fill(torch.arange(9) <= n, -100)} for n, x in enumerate(ids)]
    arguments = transformers.TrainingArguments(
        str(output),
        use_cpu=True,
        per_device_train_batch_size=2 // groups,
        gradient_accumulation_steps=2,
        per_device_eval_batch_size=2 // groups,
        num_train_epochs=2,
        learning_rate=1e-2,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        include_num_input_tokens_seen="all",
    )
    trainer = kind(
        transformers.AutoModelForCausalLM.from_pretrained(folder),
        arguments,
        train_dataset=data,
        compute_metrics=lambda seen: {"sum": abs(seen.predictions * seen.label_ids[..., None]).sum()},
        **options,
    )
    trainer.train()
    curve = [line[name] for line in trainer.state.log_history[:-1] for name in ("loss", "grad_norm")]
    counts = trainer.state.num_input_tokens_seen, trainer.get_total_train_batch_size(arguments)
    return [*curve, *counts, trainer.evaluate(data[:6])["eval_loss"], trainer.evaluate(data[:7])["eval_sum"]]


def _run_on_ranks(_, folder, output, sp):
    from accelerate.state import AcceleratorState, GradientState

    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    launcher = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "OMP_NUM_THREADS": "1"}
    before = dict(os.environ)
    os.environ.update(launcher | {"MASTER_ADDR": "localhost"})
    try:
        return run_trainer(seqpar.Trainer, folder, output, 4 // sp, sp=sp)
    finally:
        os.environ.clear()
        os.environ.update(before)
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()


@pytest.mark.parametrize("sp", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_trainer_gives_the_curve_the_counts_and_the_metrics_of_one_process(pool, tiny_model, tmp_path, sp):
    import transformers

    expected = run_trainer(transformers.Trainer, tiny_model, tmp_path, 1)
    assert expected[8:10] == [2 * 8 * 9, 4]
    for got in pool.run(4, _run_on_ranks, tiny_model, tmp_path, sp):
        assert got == pytest.approx(expected, rel=1e-4)
