"""Towers are split too: exactly, evenly, and with no rank holding all features."""

import copy
import warnings
from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

import seqpar
from seqpar.collectives.traffic import counted
from seqpar.memory import Settings
from seqpar.memory.settings import LEAN
from seqpar.models.placement import Placement
from seqpar.models.relocation import relocated
from seqpar.models.transformers.towers.dealing import spread_of
from seqpar.models.transformers.towers.held import HeldRows
from seqpar.partition.runs import runs_of, union
from seqpar.partition.spread import Spread
from tests.integrations.families import assert_same_gradients, assert_same_step, twins
from tests.models.towers import FAMILIES, batch_for, build, grid_batch, shares_of
from tests.pool import Ranks

MESHES = [2, 3, 4, Ranks(2, ring=2), Ranks(4, ring=2)]


def _exact(mesh, family):
    model, stock = twins(build(family), mesh)
    with warnings.catch_warnings(action="error", category=seqpar.SeqparWarning):
        for images, videos, rows in [(5, 0, 2), (2, 1, 1), (1, 0, 1), (0, 0, 1)]:
            assert_same_step(model, stock, mesh, batch_for(stock, images, videos, rows))
            plan = seqpar.explain(model, quiet=True)
            assert not [entry for entry in plan.values() if "gather" in entry.style + entry.reason], str(plan)


@pytest.mark.parametrize("ranks", MESHES, ids=str)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sample(2)
def test_unequal_images_a_video_one_image_and_none_give_one_devices_step(pool, family, ranks):
    pool.run(ranks, _exact, family)


def _with_setting(mesh, family, setting):
    stock = build(family, "eager" if setting == "eager" else "sdpa")
    batch, tower = batch_for(stock, 3, rows=2), next(iter(stock.model.children()))
    if setting == "frozen":
        tower.requires_grad_(False)
    if setting == "lora":
        stock = get_peft_model(stock, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    if setting == "hook":
        block = next(each for each in tower.modules() if isinstance(each, torch.nn.ModuleList))[0]
        block.register_forward_hook(lambda module, args, y: y - y.mean(0))
    options = {"save_memory": SAVING[setting]} if setting in SAVING else {}
    options |= {"memory_limit": "3MB"} if setting == "auto" else {}
    if setting == "whole":
        options["plan"] = {next(name for name, each in stock.named_modules() if each is tower): "gather"}
    model, stock = twins(stock, mesh, **options)
    if setting.endswith("reentrant"):
        model.gradient_checkpointing_enable({"use_reentrant": setting == "reentrant"})
    if setting == "wrapped":
        apply_activation_checkpointing(model, check_fn=lambda x: type(x).__name__.endswith(("Block", "EncoderLayer")))
    for _ in range(2):  # "auto" measures in the first
        assert_same_step(model, stock, mesh, batch)


SAVING = {kind: Settings(checkpoint=kind) for kind in ("keep_attention", "keep_output", "layers", "two_level")}
SAVING |= {"auto": "auto", "offload": replace(LEAN, tile_loss=4, tile_layers=4, offload="host")}
SETTINGS = [*SAVING, "frozen", "lora", "hook", "eager", "whole", "reentrant", "not reentrant", "wrapped"]


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.sample(1)
def test_a_split_tower_is_exact_under_every_setting(pool, family, setting):
    pool.run(2 + SETTINGS.index(setting) % 2, _with_setting, family, setting)


def _packed(mesh):
    """Qwen3-VL hands its tower the edges of the text's documents, and adds features to the packed row's layers."""
    model, stock = twins(build("qwen3_vl"), mesh)
    parts = [grid_batch(stock, grids) for grids in ([(12, 12), (2, 2)], [(2, 2)], [(2, 4)], [(4, 2)])]
    count = sum(int((part["labels"][:, 1:] != -100).sum()) for part in parts)
    sum(stock(**part, num_items_in_batch=count).loss for part in parts).backward()
    for part in parts:
        part["labels"][:, 0] = -100
    batch = {
        name: torch.cat([part[name] for part in parts], int(x.shape[0] == 1 and "grid" not in name))
        for name, x in grid_batch(stock, [(2, 2)]).items()
    }
    edges = torch.tensor([0, *(part["input_ids"].shape[1] for part in parts)]).cumsum(0).int()
    with mock.patch.object(Placement, "gather", side_effect=AssertionError):
        model(**batch, cu_seq_lens_q=edges, cu_seq_lens_k=edges).loss.backward()
    assert_same_gradients(model, stock, mesh)


def test_packed_samples_see_only_their_own_images_and_nothing_is_gathered(pool):
    pool.run(2, _packed)


def _packed_by_positions(mesh, family, attention):
    stock = build(family, attention)
    if family == "gemma4":
        stock.config.text_config.use_bidirectional_attention = "vision"
    model, stock = twins(stock, mesh)
    parts = [batch_for(stock, images) for images in (2, 0, 2)]
    for part, skipped in zip(parts, (0, 0, 1), strict=True):  # so that their images start at different positions
        real = part.pop("attention_mask")[0].bool()
        for name in {"input_ids", "labels", "token_type_ids", "mm_token_type_ids"} & part.keys():
            part[name] = part[name][:, real][:, skipped:]
        part["labels"][:, 0], part["position_ids"] = -100, torch.arange(part["labels"].shape[1])[None]
    count = sum(int((part["labels"] != -100).sum()) for part in parts)
    sum(stock(**part, num_items_in_batch=count, use_cache=False).loss for part in parts).backward()
    batch = {name: torch.cat([x[name] for x in parts if name in x], int(name in parts[1])) for name in parts[0]}
    model(**batch).loss.backward()
    assert_same_gradients(model, stock, mesh)


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "llava"])
@pytest.mark.parametrize(("ranks", "attention"), [(2, "sdpa"), (1, "sdpa"), (3, "eager")])
@pytest.mark.sample(2)
def test_each_packed_sample_has_its_own_blocks_of_image_tokens(pool, family, ranks, attention):
    pool.run(ranks, _packed_by_positions, family, attention)


WIDE = {"hidden_size": 128, "intermediate_size": 512}
CASES = {
    "equal frames": ("qwen3_vl", [(16, 16)] * 12),
    "one large image": ("qwen2_5_vl", [(48, 40), (8, 8), (6, 10)]),
    "unequal images": ("qwen3_vl", [(16, 20), (10, 12), (24, 18), (8, 30), (14, 14)]),
    "rows": ("gemma3", 12),
    "few rows": ("gemma3", 5),
}


def _shares(mesh, case):
    family, media = CASES[case]
    depth = {"num_hidden_layers": 4} if family == "gemma3" else {"depth": 4}
    model, stock = twins(build(family, **WIDE, **depth), mesh)
    batch = batch_for(stock, media) if family == "gemma3" else grid_batch(stock, media)
    shares = shares_of(model, stock, batch)
    assert seqpar.explain(model, quiet=True).whole_share < 0.1
    return shares


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.sample(1)
def test_a_rank_has_its_share_of_the_products_and_of_the_peak(pool, case, ranks):
    for work, peak in pool.run(ranks, _shares, case):
        assert work <= 1.2 / ranks
        assert peak <= 1.3 / ranks


def _held(mesh):
    model, stock = twins(build("gemma3"), mesh)
    batch = batch_for(stock, 2, rows=2)
    batch = {name: batch[name][:1].repeat(2, 1) for name in ("input_ids", "labels")} | {
        "pixel_values": batch["pixel_values"]
    }
    held = HeldRows(batch["pixel_values"][mesh.sp_rank, None], Spread.even(2, 2))
    assert_same_step(model, stock, mesh, batch | {"pixel_values": held}, batch)


def test_rows_with_one_text_and_other_images_share_nothing_though_each_rank_holds_its_own(pool):
    pool.run(2, _held)


def _generates(mesh):
    model, stock = twins(build("qwen3_vl").eval(), mesh)
    prompt = {name: x for name, x in grid_batch(stock, [(8, 8), (4, 6)]).items() if name != "labels"}
    options = {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(seqpar.generate(model, **prompt, **options), stock.generate(**prompt, **options))


def test_a_prompt_with_images_generates_the_stock_tokens(pool):
    pool.run(2, _generates)


def _checked(mesh):
    report = seqpar.check(build("qwen3_vl"), seq_len=8, mesh=mesh)
    assert report, str(report)
    assert {"one image", "images", "video"} <= {row.batch for row in report.rows}


def test_check_makes_up_images_and_a_video(pool):
    pool.run(2, _checked)


def _sent(mesh):
    model, stock = twins(build("qwen2_5_vl"), mesh)
    batch, sent = grid_batch(stock, [(4, 8), (8, 8), (8, 4)]), []
    tower, call = type(model.model.visual), type(model.model.visual).forward

    def watched(self, *args, **kwargs):
        with counted() as traffic:
            result = call(self, *args, **kwargs)
        sent.append(traffic.sent)
        return result

    with mock.patch.object(tower, "forward", watched):
        output = model(**batch)
    assert sent == [0]
    if hasattr(output, "image_outputs"):  # they are gathered only when they are read
        whole = stock(**batch).image_outputs.last_hidden_state
        assert len(output.image_outputs.last_hidden_state.local) == len(whole) // 2
        torch.testing.assert_close(output.image_outputs.last_hidden_state.as_subclass(torch.Tensor), whole)


def test_a_tower_sends_nothing_while_each_image_stays_on_one_rank(pool):
    pool.run(2, _sent)


def _relocations(mesh):
    def any_placement(shape):
        dim = int(torch.randint(len(shape), ()))
        owners = torch.randint(int(torch.randint(1, mesh.sp_size + 1, ())), (shape[dim],))
        runs = tuple(runs_of((owners == rank).nonzero().flatten().numpy()) for rank in range(mesh.sp_size))
        return Placement(dim, spread=Spread(shape[dim], runs))

    for _ in range(60):
        whole, grad = torch.randn(2, 3, 7, 5)
        has, needs = any_placement(whole.shape), any_placement(whole.shape)
        x = has.cut(whole, mesh.sp_rank).clone().requires_grad_()
        y = relocated(x, has, needs, mesh)
        y.backward(needs.cut(grad, mesh.sp_rank))
        assert torch.equal(y, needs.cut(whole, mesh.sp_rank))
        assert torch.equal(x.grad, has.cut(grad, mesh.sp_rank))


def test_a_part_goes_from_any_placement_to_any_other_and_its_gradient_back(pool):
    pool.run(3, _relocations)


class Glue(torch.nn.Module):
    """A projector that edits views of what it has had to split in another way."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        x = x.clone()
        x.view(len(x), 12, 12, -1)[:, :, ::2].mul_(2)
        first = x[0]
        x.add_(1)
        x[1:] += first.flip(0)
        return self.inner(torch.stack([each[torch.arange(144).roll(5)] for each in x]))


def _edits(mesh):
    stock = build("gemma3")
    stock.model.multi_modal_projector = Glue(stock.model.multi_modal_projector)
    model = seqpar.parallelize(copy.deepcopy(stock), mesh=mesh)
    for images in (2, 3):
        assert_same_step(model, stock, mesh, batch_for(stock, images))


def test_edits_in_place_reach_a_tensor_that_was_split_in_another_way(pool):
    pool.run(3, _edits)


@given(st.lists(st.integers(1, 300), min_size=1, max_size=30), st.integers(2, 8))
@settings(max_examples=60)
def test_a_deal_gives_out_every_patch_once_and_keeps_groups_of_four_together(lengths, ranks):
    spread = spread_of([4 * n for n in lengths], 64, ranks)
    runs = [run for own in spread.runs for run in own]
    assert union(runs) == (range(spread.length),) == (range(sum(spread.counts)),)
    assert all(run.start % 4 == 0 for run in runs)
    assert max(spread.counts) <= 1.1 * spread.length / ranks + 8
