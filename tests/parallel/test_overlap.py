from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import seqpar
from seqpar import Layout
from tests.parallel.compare import matches_reference
from tests.pool import Ranks
from tests.reference import leaves
from tests.strategies import Problem


def _events(mesh, length, heads, **options):
    layout = Layout(length, mesh=mesh)
    qkv = leaves(*torch.randn(3, 1, heads, layout.local_len, 8))
    with torch.profiler.profile() as profile:
        seqpar.attention(*qkv, layout, **options).sum().backward()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    names = ["kernel" if "_flash_attention_for_cpu" in event.name else event.name for event in events]
    return [name.removeprefix("seqpar::") for name in names if name.startswith(("seqpar::", "kernel"))]


def test_each_chunk_travels_while_its_neighbour_is_computed_in_both_passes(pool):
    def one_pass(there, back, a, b, c):
        return (
            f"{there}[{a}] {there}[{b}] {there}[{a}].wait kernel {back}[{a}] {there}[{c}] {there}[{b}].wait kernel "
            f"{back}[{b}] {back}[{a}].wait {there}[{c}].wait kernel {back}[{c}] {back}[{b}].wait {back}[{c}].wait"
        ).split()

    expected = one_pass("qkv", "out", 0, 1, 2) + one_pass("out.backward", "qkv.backward", 2, 1, 0)
    assert pool.run(Ranks(2, overlap=3), _events, 16, 6) == [expected] * 2


@pytest.mark.parametrize(
    ("ranks", "length", "options", "kernels"),
    [(2, 2048, {}, 2), (2, 512, {}, 1), (Ranks(2, overlap=False), 2048, {}, 1), (Ranks(2, overlap=True), 8, {}, 4)],
)
def test_it_is_on_where_attention_is_long_enough_unless_told(pool, ranks, length, options, kernels):
    assert pool.run(ranks, _events, length, 8, **options)[0].count("kernel") == 2 * kernels


def _recomputed(q, k, v, **options):
    # Recomputation stops at the last saved tensor, while transfers are under way.
    return checkpoint(partial(seqpar.attention, **options), q, k, v, use_reentrant=False)


def test_a_checkpoint_may_stop_in_the_middle(pool):
    pool.run(Ranks(3, overlap=3), matches_reference, Problem(heads=10, kv_heads=5), _recomputed)
