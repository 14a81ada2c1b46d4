from hypothesis import given
from hypothesis import strategies as st

from seqpar.partition.heads import regular_runs, split_heads
from seqpar.partition.spans import split_evenly
from seqpar.partition.tiles import Band, tiles


@given(st.integers(0, 500), st.integers(1, 40))
def test_the_first_ranks_take_the_remainder(total, parts):
    assert list(split_evenly(total, parts)) == [total // parts + (part < total % parts) for part in range(parts)]


@given(st.integers(1, 12), st.integers(1, 9), st.integers(1, 20))
def test_every_query_head_runs_once_beside_its_own_kv_head(kv_heads, group, ranks):
    pairs = []
    for share in split_heads(kv_heads * group, kv_heads, ranks):
        assert set(share.kv) == {head // group for head in share.q}
        runs = regular_runs(share, group)
        assert len(runs) <= 3
        for run in runs:
            pairs += [(head, run.kv[i // (len(run.q) // len(run.kv))]) for i, head in enumerate(run.q)]
    assert pairs == [(head, head // group) for head in range(kv_heads * group)]


spans = st.builds(lambda start, size: range(start, start + size), st.integers(0, 9), st.integers(0, 14))
maybe = st.none() | st.integers(1, 6)


@given(spans, spans, st.integers(-9, 9), st.booleans(), maybe, maybe, maybe)
def test_tiles_cover_each_visible_pair_once_and_none_is_empty(q, k, shift, causal, window, q_block, k_block):
    def visible(i, j):
        return (not causal or j <= i + shift) and (window is None or abs(i + shift - j) < window)

    covered = []
    for tile in tiles(q, k, shift, Band.of(causal, window, 40), q_block, k_block):
        pairs = [(i, j) for i in tile.q for j in tile.k if visible(i, j)]
        assert pairs
        assert tile.offset == tile.q[0] + shift - tile.k[0]
        covered += pairs
    assert sorted(covered) == [(i, j) for i in q for j in k if visible(i, j)]
