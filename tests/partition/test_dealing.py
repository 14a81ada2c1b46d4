"""Packed documents are dealt out at the model's input, so that attention has little to send."""

import random
from statistics import fmean

import pytest
import torch

from seqpar.collectives.traffic import counted
from seqpar.kernels import Mask
from seqpar.partition import routes
from seqpar.partition.dealing import dealt
from seqpar.partition.division import Holdings
from seqpar.partition.runs import count, meeting, union
from seqpar.partition.spans import spans, split_evenly
from tests.integrations.families import assert_same_step, build, twins
from tests.pool import Ranks
from tests.strategies import log_normal

LENGTH, RANKS, WIDTHS = 1 << 17, 8, routes.Widths(32, 8, 512)


def costs(median, seed, overlap):
    """The route that "auto" takes on consecutive shards and on dealt ones, the documents cut, and Ulysses."""
    lengths = (tuple(log_normal(LENGTH, median, 1.0, seed)),)
    visibility = Mask(LENGTH, LENGTH, True, None, lengths, lengths).visibility(1)
    consecutive, documents = [(span,) for span in spans(split_evenly(LENGTH, RANKS))], tuple(spans(lengths[0]))
    hands = dealt(documents, [visibility], RANKS, 1) or consecutive
    assert (union(sum(hands, ())), sum(map(count, hands))) == ((range(LENGTH),), LENGTH)
    assert max(map(count, hands)) <= 1.025 * LENGTH / RANKS
    found = [routes.routes(visibility, Holdings(x, x), WIDTHS, 1, overlap=overlap) for x in (consecutive, hands)]
    before, after = (routes.choose(each, WIDTHS, 1, lean=False, dense=False)[0] for each in found)
    cut = sum(len(list(meeting(documents, run))) for hand in hands for run in hand) - len(documents)
    return before, after, cut, found[0]["ulysses"]


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("median", [512, 2048])
def test_at_128k_on_8_ranks_the_bytes_are_under_half_and_the_work_is_even(median, overlap):
    before, after, cut, ulysses = zip(*(costs(median, seed, overlap) for seed in range(20)), strict=True)
    shares = [fmean(sum(x.sent) / sum(y.sent) for x, y in zip(each, ulysses, strict=True)) for each in (before, after)]
    print(f"of Ulysses' bytes {shares}, balance {max(x.balance for x in after)}, cuts {fmean(cut)}")
    assert shares[1] <= shares[0] / 2
    assert max(route.balance for route in after) <= 1.1
    assert max(cut) <= 3 * (RANKS - 1)  # for each hand: a document that is too long, and both ends of a filling


def test_any_documents_are_dealt_out_once_each_and_evenly():
    draw, deals = random.Random(0), 0
    for _ in range(300):
        lengths = (
            tuple(draw.choice([1, draw.randint(1, 30), draw.randint(1, 900)]) for _ in range(draw.randint(9, 90))),
        )
        length, members, size = sum(lengths[0]), draw.randint(2, 9), draw.choice([1, 1, 2])
        mask = Mask(length, length, draw.random() < 0.8, draw.choice([None, 50]), lengths, lengths)
        if hands := dealt(spans(lengths[0]), [mask.visibility(1)], members, size):
            assert (union(sum(hands, ())), sum(map(count, hands))) == ((range(length),), length)
            assert 0 < min(map(count, hands)) <= max(map(count, hands)) <= 1.025 * length / len(hands) + 2
            deals += 1
    assert deals > 100


def _model(mesh, family, route):
    model, stock = twins(build(family, max_position_embeddings=512), mesh, route=route)
    lengths = [200, 180, 190, 170, *[20] * 43]
    ids, positions = torch.randint(3, 45, (1, sum(lengths))), torch.cat(list(map(torch.arange, lengths)))[None]
    batch = {"input_ids": ids, "position_ids": positions, "labels": ids}
    assert_same_step(model, stock, mesh, batch)
    torch.testing.assert_close(
        model(ids, position_ids=positions).logits, stock(**batch, use_cache=False).logits, rtol=0, atol=1e-5
    )


@pytest.mark.parametrize("ranks", [4, Ranks(4, ring=2), Ranks(2, lean=True), 3], ids=str)
@pytest.mark.parametrize("route", ["ulysses", "ring", "halo", "mixed", "balanced"])
@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
@pytest.mark.sample(2)
def test_dealt_documents_give_the_stock_results_on_every_route(pool, family, route, ranks):
    pool.run(ranks, _model, family, route)


def _bytes(mesh):
    model = twins(build("llama", max_position_embeddings=512, num_hidden_layers=8), mesh, route="balanced")[0]
    lengths = [400, 400, *[20] * 40]
    ids, positions = torch.randint(3, 45, (1, sum(lengths))), torch.cat(list(map(torch.arange, lengths)))[None]
    sent = []
    for more in ({}, {"return_shards": True}):  # which are consecutive
        with counted() as traffic:
            model(input_ids=ids, position_ids=positions, labels=ids, **more).loss.backward()
        sent.append(traffic.sent)
    return sent


def test_a_model_moves_its_documents_once_and_not_in_each_layer(pool):
    once, in_each_layer = map(sum, zip(*pool.run(2, _bytes), strict=True))
    assert 0 < once < in_each_layer / 4
