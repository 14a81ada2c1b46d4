import pytest
import torch

from seqpar import Layout, SeqparError


def _round_trip(mesh, length, dim):
    layout, x = Layout(length, mesh=mesh), torch.randn(2, length, 3).movedim(1, dim)
    local = layout.shard(x, dim).requires_grad_()
    assert torch.equal(local, x.index_select(dim, layout.positions))
    whole = layout.gather(local, dim)
    assert torch.equal(whole, x)
    whole.backward(x * (mesh.sp_rank + 1))
    torch.testing.assert_close(local.grad, local.detach() * sum(range(mesh.sp_size + 1)))
    return layout.positions.tolist()


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize(
    ("length", "positions"),
    [(2, [[0, 1]]), (7, [[0, 1, 2, 3], [4, 5, 6]]), (4, [[0, 1], [2], [3]]), (3, [[0], [1], [2], []])],
)
def test_gather_undoes_shard_and_sums_gradients(pool, length, positions, dim):
    assert pool.run(len(positions), _round_trip, length, dim) == positions


def _immutable(mesh):
    docs, padding = [[1, 2]], torch.tensor([[1, 1, 0]]).bool()
    layout = Layout(3, docs, padding, mesh=mesh)
    docs[0][0], padding[0, 0], layout.padding_mask[0, 1] = 9, False, False
    assert (layout.doc_lens, layout.padding_mask.tolist()) == (((1, 2),), [[True, True, False]])
    with pytest.raises(AttributeError, match="immutable"):
        layout.seq_len = 4


def test_a_layout_cannot_change(pool):
    pool.run(1, _immutable)


def _bad(mesh):
    for arguments, message in [
        ({"seq_len": 0}, "at least one token"),
        ({"seq_len": 2.5}, "whole numbers"),
        ({"doc_lens": [[4], [1, 2]]}, "row 1 add up to 3"),
        ({"doc_lens": [[5, -1]]}, "whole numbers"),
        ({"doc_lens": []}, "no documents"),
        ({"padding_mask": torch.ones(4)}, r"\[B, 4\]"),
        ({"padding_mask": torch.tensor([[1, 1, 2, 2]])}, "other than 0 and 1"),
        ({"doc_lens": [[4]], "padding_mask": torch.ones(2, 4)}, "1 rows and padding_mask has 2"),
        ({"shard_lens": [1, 1]}, "add up to"),
    ]:
        with pytest.raises(SeqparError, match=message):
            Layout(**{"seq_len": 4} | arguments, mesh=mesh)
    with pytest.raises(SeqparError, match="whole sequence of 4"):
        Layout(4, mesh=mesh).shard(torch.ones(2, 4), 0)
    with pytest.raises(SeqparError, match=r"On rank 3: Layout\.gather got shape \[3\]"):
        Layout(4, mesh=mesh).gather(torch.ones(2 + mesh.sp_rank), 0)
    with pytest.raises(SeqparError, match="dtype"):
        Layout(4, mesh=mesh).gather(torch.ones(2, dtype=[torch.float32, torch.int32][mesh.sp_rank]), 0)
    assert Layout(4, mesh=mesh).gather(torch.ones(2), 0).sum() == 4


def test_bad_layouts_name_their_fault(pool):
    pool.run(2, _bad)
