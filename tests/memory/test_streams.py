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
        self.queue, self.done, self.is_current, self.follows_main, self.recorded = [], 0, False, False, []
        self.main = mock.Mock(wait_event=self.run_until)
        self.side = mock.MagicMock(wait_stream=self.follow, record_event=lambda: len(self.queue))
        self.side.__enter__.side_effect = lambda: vars(self).update(is_current=True)
        self.side.__exit__.side_effect = lambda *_: vars(self).update(is_current=False, follows_main=False)

    def follow(self, stream):
        self.follows_main = stream is self.main

    def run_until(self, event):
        for index in range(self.done, event):
            target, source = self.queue[index]
            # CUDA holds no reference: memory that was freed would have been given to another tensor.
            assert source() is not None, "a tensor was freed while it was being copied"
            target().copy_(source())
        self.done = max(self.done, event)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func is torch.empty:
            kwargs.pop("pin_memory", None)
            return func(*args, **kwargs).fill_(torch.nan)
        if func is torch.Tensor.copy_ and self.is_current:
            assert self.follows_main, "the copy may start before its source is written"
            return self.queue.append([weakref.ref(x) for x in args])
        return func(*args, **kwargs)


@pytest.fixture
def stream():
    with (
        LateStream() as stream,
        mock.patch.object(offloading, "_side_stream", return_value=stream.side),
        mock.patch("torch.Tensor.record_stream", lambda x, _: stream.recorded.append(x.data_ptr())),
        mock.patch("torch.accelerator.current_stream", return_value=stream.main),
    ):
        yield stream


def test_the_main_stream_waits_before_it_frees_or_reads_what_is_being_copied(stream):
    expected = torch.rand(5, 7)
    x = expected.clone()
    storage, address = weakref.ref(x.untyped_storage()), x.data_ptr()
    parked = offloading._OnHost(x)
    del x
    assert (stream.done, storage() is None) == (0, False)
    parked.settle()
    assert (stream.done, storage() is None) == (1, True)
    parked.start_back()
    assert (stream.done, len(stream.queue)) == (1, 2)
    back = parked.wait()
    assert torch.equal(back, expected)
    assert {address, back.data_ptr()} <= set(stream.recorded)
