"""Offload to the host, around a side stream that copies as late as CUDA's rules allow."""

import weakref
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode

from seqpar.memory import offloading


class LateStream(TorchFunctionMode):
    """A copy on it happens only when the main stream waits for a later event. New memory holds NaN."""

    def __init__(self):
        super().__init__()
        self.queue, self.done, self.is_current, self.follows_main, self.pinned = [], 0, False, False, []
        self.main = mock.Mock(wait_event=self.run_until)
        self.side = mock.MagicMock(wait_stream=self.follow, record_event=lambda: len(self.queue))
        self.side.__enter__.side_effect = lambda: vars(self).update(is_current=True)
        self.side.__exit__.side_effect = lambda *_: vars(self).update(is_current=False, follows_main=False)

    def follow(self, stream):
        self.follows_main = stream is self.main

    def run_until(self, event):
        for index in range(self.done, event):
            # CUDA holds no reference: memory that was freed would have been given to another tensor.
            assert all(storage() is not None for storage, *_ in self.queue[index]), "freed while it was being copied"
            target, source = (torch.empty(0).set_(storage(), *place) for storage, *place in self.queue[index])
            target.copy_(source)
        self.done = max(self.done, event)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func is torch.empty:
            is_pinned, x = kwargs.pop("pin_memory", False), func(*args, **kwargs).fill_(torch.nan)
            self.pinned += [x] * is_pinned  # their allocator does keep them until a copy has ended
            return x
        if func is torch.Tensor.copy_ and self.is_current:
            assert self.follows_main, "the copy may start before its source is written"
            return self.queue.append([(weakref.ref(x.untyped_storage()), x.storage_offset(), x.shape) for x in args])
        return func(*args, **kwargs)


@pytest.fixture
def stream():
    with (
        LateStream() as stream,
        mock.patch.object(offloading, "_side_stream", return_value=stream.side),
        mock.patch("torch.Tensor.record_stream", side_effect=AssertionError("its memory would be freed late")),
        mock.patch("torch.accelerator.current_stream", return_value=stream.main),
    ):
        yield stream


def test_the_main_stream_waits_before_it_frees_or_reads_what_is_being_copied(stream):
    expected = torch.rand(5, 7)
    x = expected.clone()
    storage = weakref.ref(x.untyped_storage())
    parked = offloading._OnHost(x)
    del x
    assert (stream.done, storage() is None) == (0, False)
    parked.settle()
    assert (stream.done, storage() is None) == (1, True)
    parked.start_back()
    assert (stream.done, len(stream.queue)) == (1, 2)
    back = parked.wait()
    assert torch.equal(back, expected)


@pytest.mark.parametrize("copies", [1, 2], ids=["leaving", "fetched ahead"])
def test_a_tensor_that_is_dropped_in_mid_copy_is_freed_after_the_main_stream_waits(stream, copies):
    parked = offloading._OnHost(torch.rand(5, 7))
    if copies == 2:
        parked.start_back()
    assert stream.done == copies - 1
    del parked
    assert stream.done == copies
    assert [storage() is None for storage, *_ in stream.queue[-1]] == [copies == 2, copies == 1]


@pytest.mark.parametrize("shape", [(1024, 1024), (1025, 1024), (3, 777, 501)])
def test_pinned_blocks_lose_next_to_nothing_to_rounding(stream, shape):
    x = torch.rand(shape)
    parked = offloading._OnHost(x)
    assert 0 <= sum(1 << (block.nbytes - 1).bit_length() for block in stream.pinned) - x.nbytes < 1 << 16
    parked.start_back()
    assert torch.equal(parked.wait(), x)
