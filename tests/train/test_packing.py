"""Best-fit packing, mixes, and the balance between groups."""

import random
from collections import Counter
from fractions import Fraction
from itertools import islice

import numpy as np
import pytest

from seqpar.train.data import packing, records
from seqpar.train.data.order import deal, draws
from seqpar.train.data.rows import Mix
from tests.train.marking import TEMPLATE, documents, say


def answers(lengths):
    """As ready tokens, which take no time to tokenise."""
    return [
        {"input_ids": [1 + n % 250] * length, "loss_mask": [0, 0] + [1] * (length - 2)}
        for n, length in enumerate(lengths)
    ]


def log_normal(count, median, longest):
    chance = random.Random(0)
    return [min(max(round(median * chance.lognormvariate(0, 1)), 3), longest) for _ in range(count)]


def test_chats_of_log_normal_lengths_are_packed_whole_with_under_2_percent_padding(pack, tokenizer, monkeypatch):
    monkeypatch.setattr(packing, "_WINDOW_ROWS", 64)  # so that there are several windows
    monkeypatch.setattr(packing, "_WINDOW_TOKENS", (1, 2**26))
    tokenizer.chat_template = TEMPLATE
    chats = [
        {"messages": [say("user", str(n)), say("assistant", "a" * k)]} for n, k in enumerate(log_normal(500, 100, 480))
    ]
    in_order, best = (pack("a.jsonl", chats, seq_len=512, packing=name) for name in ("in_order", "best_fit"))
    assert sorted(documents(best, tokenizer)) == sorted(documents(in_order, tokenizer))
    paddings = [np.mean(rows.flags == 0) for rows in (in_order, best)]
    assert paddings[0] > 0.15 > 0.02 > paddings[1]
    assert f"with {paddings[0]:.1%} padding" in in_order.describe()
    assert "data.packing=best_fit would leave less" in in_order.describe()


def test_the_summary_has_the_spread_of_lengths(pack):
    summary = pack("a.jsonl", answers(range(3, 103)), seq_len=128).describe()
    assert "100 document(s), 5,250 tokens (5,050 targets)" in summary
    assert "shortest 3, median 52, 90% 92, 99% 101, longest 102" in summary


def test_best_fit_cuts_only_a_text_that_is_longer_than_a_row(pack, tokenizer, monkeypatch):
    monkeypatch.setattr(records, "PASSAGE", 8)
    rows = pack("a.jsonl", [{"text": "ab"}, {"text": "c d e f g h i j k l"}, {"text": "mno"}], 8, packing="best_fit")
    assert rows.count == 4
    assert sorted(documents(rows, tokenizer)) == ["a⟦b<end>⟧", "c⟦ d e f ⟧", "g⟦ h i j ⟧", "k⟦ l<end>⟧", "m⟦no<end>⟧"]
    assert "1 text(s) run on" in rows.describe()


def test_with_4_groups_the_slowest_is_within_10_percent_of_the_mean(pack):
    rows = pack("a.jsonl", answers(log_normal(6000, 40, 256)), seq_len=256, packing="best_fit")

    def slowest(batch, mix, dealer):
        for step in range(mix.count // batch):
            costs = [mix.cost([row]) for row in mix.order(0, step * batch, batch)]
            hands = dealer(costs)
            assert sorted(index for hand in hands for index in hand) == list(range(batch))
            assert {len(hand) for hand in hands} == {batch // 4}
            yield max(sum(costs[index] for index in hand) for hand in hands) / (sum(costs) / 4)

    assert max(slowest(8, Mix([rows], batch=8), lambda costs: deal(costs, 4))) < 1.1
    assert max(slowest(32, Mix([rows]), lambda costs: deal(costs, 4))) < 1.1
    assert max(slowest(32, Mix([rows]), lambda costs: [range(group, 32, 4) for group in range(4)])) > 1.2


@pytest.mark.parametrize("batch", [None, 3])
def test_an_epoch_takes_each_row_once_wherever_a_run_is_resumed(pack, batch):
    sets = [pack("a.jsonl", answers(log_normal(count, 6, 16))) for count in (20, 9)]
    mix = Mix(sets, batch=batch)
    order = mix.order(7, 0, 2 * mix.count)
    assert sorted(order[: mix.count]) == sorted(order[mix.count :]) == list(range(mix.count))
    assert order[: mix.count] != order[mix.count :]
    assert [Mix(sets, batch=batch).order(7, place, 1)[0] for place in range(len(order))] == order


def test_every_stretch_of_a_mix_has_the_shares_of_its_weights():
    weights = [Fraction(7, 10), Fraction(1, 4), Fraction(1, 20)]
    whole = list(islice(draws(weights, 0), 400))
    for start in range(0, 300, 7):
        assert list(islice(draws(weights, start), 100)) == whole[start : start + 100]
        assert Counter(which for which, _ in whole[start : start + 100]) == {0: 70, 1: 25, 2: 5}
