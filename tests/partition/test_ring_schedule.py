import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seqpar.partition.heads import chunk_heads, split_heads
from seqpar.partition.order import balance
from seqpar.partition.schedule import Schedule
from seqpar.partition.spans import spans, split_evenly
from seqpar.partition.tiles import Band, Segment
from tests.strategies import pieces


def schedule(ranks, docs, causal=True, window=None):
    length = sum(docs)
    held = [balance(split_evenly(length, ranks), (tuple(docs),))]
    segments = [Segment(slice(None), span, span, 0, False) for span in spans(docs) if span]
    return Schedule(segments, Band.of(causal, window, length), held, held, by_place=False), held[0]


def log_normal(length, median, sigma, seed):
    draw, docs = random.Random(seed), []
    while length:
        docs.append(min(max(round(median * draw.lognormvariate(0, sigma)), 1), length))
        length -= docs[-1]
    return docs


def imbalance(ranks, docs):
    """The busiest member's causal pairs over the mean, counted from the queries that the schedule gives it."""
    work = [
        sum(len(q) * (q.start + q.stop + 1 - 2 * segment.k.start) for segment, q, *_ in queries)
        for queries in schedule(ranks, docs)[0]._queries
    ]
    assert sum(work) == sum(n * (n + 1) for n in docs)
    return max(work) * ranks / sum(work)


@settings(max_examples=200)
@given(data=st.data(), length=st.integers(1, 150), ranks=st.integers(1, 5), causal=st.booleans())
def test_every_visible_pair_is_computed_once_from_the_keys_that_were_sent(data, length, ranks, causal):
    docs, window = data.draw(pieces(length, 3)), data.draw(st.none() | st.integers(1, 40))
    plan, held = schedule(ranks, docs, causal, window)
    tokens = [[i for run in runs for i in run] for runs in held]
    assert tuple(map(len, tokens)) == split_evenly(length, ranks)
    steps, computed = [plan.steps(member) for member in range(ranks)], Counter()
    for member in range(ranks):
        for distance, step in enumerate(steps[member]):
            owner = (member - distance) % ranks
            keys = [tokens[owner][i] for run in steps[owner][distance].sent for i in run] if distance else tokens[owner]
            assert not distance or {i for piece in step.pieces for i in piece.k} == set(range(step.received))
            for piece in step.pieces:
                pairs = [(tokens[member][i], keys[j]) for i in piece.q for j in piece.k]
                seen = [(i, j) for i, j in pairs if plan.band.nearest <= i - j <= plan.band.farthest]
                assert seen
                computed.update(pairs if piece.tile is None else seen)
    visible = [(i, j) for doc in spans(docs) for i in doc for j in doc if (j <= i or not causal)]
    assert computed == Counter((i, j) for i, j in visible if window is None or abs(i - j) < window)


@pytest.mark.parametrize("ranks", [2, 3, 8, 37, 128, 512])
def test_causal_work_is_even(ranks):
    length = 2048 * ranks + ranks // 2
    assert imbalance(ranks, [length]) <= 1.05
    for seed, (median, sigma) in enumerate([(500, 1), (2000, 1.5), (8000, 2)]):
        assert imbalance(ranks, log_normal(length, median, sigma, seed)) <= 1.15


@pytest.mark.parametrize("ranks", [2, 4, 32, 512])
def test_a_window_sends_only_the_keys_that_it_reaches(ranks):
    plan = schedule(ranks, [2048 * ranks], window=65)[0]
    for member in {0, 1, ranks // 2, ranks - 1}:
        assert sum(len(run) for step in plan.steps(member) for run in step.sent) <= 2 * 64


@given(data=st.data(), kv=st.integers(1, 8), group=st.integers(1, 8), ranks=st.integers(1, 5))
def test_chunks_cover_a_share_and_share_a_kv_head_only_with_the_chunk_before(data, kv, group, ranks):
    share = split_heads(kv * group, kv, ranks)[0]
    count = data.draw(st.integers(1, len(share.q)))
    chunks = chunk_heads(share, group, count)
    assert len(chunks) == count
    assert [head for chunk in chunks for head in chunk.q] == list(share.q)
    assert all(list(chunk.kv) == sorted({head // group for head in chunk.q}) and chunk.q for chunk in chunks)
    assert [head for kv in dict.fromkeys(chunk.kv for chunk in chunks) for head in kv] == list(share.kv)
