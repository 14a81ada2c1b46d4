"""The processes that tokenise and load images."""

import gc
import os
import weakref
from contextlib import closing

import torch.distributed as dist

from seqpar.train.data.workers import Workers


class Garbage:
    def __init__(self, holding=None):
        self.cycle, self.holding = self, holding


def _collect(_):
    own = weakref.ref(Garbage())
    gc.collect()
    return own() is None and gc.isenabled()


def test_a_worker_frees_its_own_garbage_and_leaves_an_earlier_runs_process_group_to_the_parent():
    parent, thresholds = os.getpid(), gc.get_threshold()
    gc.set_threshold(0)  # so that the garbage is still there at the fork
    try:
        # A worker that went on to free the group would hang, so it ends first.
        freeing = weakref.finalize(
            Garbage(dist.ProcessGroupGloo(dist.HashStore(), 0, 1)), lambda: os.getpid() == parent or os._exit(1)
        )
        with closing(Workers(None, 2, "collect")) as workers:
            assert workers.result(workers.submit(_collect))
    finally:
        gc.set_threshold(*thresholds)
    assert freeing.alive
    assert gc.isenabled()
    gc.collect()
    assert not freeing.alive
