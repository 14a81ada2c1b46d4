"""Tokenising, and loading images, on every core. Results come in the order of the data, a few batches at a time."""

import gc
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from functools import cached_property
from itertools import chain, islice
from typing import Any, TypeVar

import torch

from seqpar._runtime.garbage import without_collection
from seqpar.errors import SeqparError
from seqpar.train.data.passage import Passage
from seqpar.train.data.tally import Tally
from seqpar.train.data.tokens import Encoded, Encoder

T = TypeVar("T")
BATCH = 2**17  # characters
_MOST_WORKERS = 16
_state: Any  # in a worker


class Workers:
    """Processes that call functions on a copy of `state`. A daemon may have no children, so it gets threads."""

    def __init__(self, state: Any, count: int | None, job: str, sharing: int = 1) -> None:
        """By default, they have the cores to themselves, but for the others of the `sharing` ranks."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self.count, self.job, self.state = count or min(max(cores // sharing, 1), _MOST_WORKERS), job, state
        self.are_threads = multiprocessing.current_process().daemon

    @cached_property
    def _pool(self) -> Executor:
        if self.are_threads:
            return ThreadPoolExecutor(self.count)
        # Forked, because a new process would import torch again. The workers touch no device and no process group.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        pool = ProcessPoolExecutor(self.count, multiprocessing.get_context("fork"), _begin, (self.state, os.getpid()))
        with without_collection():  # in a worker, until `_begin`
            pool.submit(bool)  # the first task forks them all
        return pool

    def submit(self, function: Callable[..., T], *args: Any) -> "Future[T]":
        """Start `function(state, *args)`."""
        try:
            return self._pool.submit(*(function, self.state) if self.are_threads else (_call, function), *args)
        except BrokenProcessPool as error:
            failed: Future[T] = Future()
            failed.set_exception(error)
            return failed

    def start(self) -> None:
        """Fork now. A later fork would keep its own copy of each page of weights that training then changes."""
        self.result(self.submit(bool))

    def result(self, future: "Future[T]") -> T:
        try:
            return future.result()
        except BrokenProcessPool:
            raise SeqparError(
                f"One of the {self.count} processes that {self.job} was killed, usually for lack of memory. Lower "
                "data.workers."
            ) from None

    def close(self) -> None:
        if "_pool" in vars(self):
            self._pool.shutdown(cancel_futures=True)


def encoded(passages: Iterable[Passage], encoder: Encoder, count: int | None) -> Iterator[tuple[list[Encoded], Tally]]:
    batches, workers = _batches(passages), Workers(encoder, count, "tokenise")
    first = list(islice(batches, 4))
    if workers.count == 1 or len(first) < 4 or workers.are_threads:
        yield from map(encoder.encode, chain(first, batches))
        return
    waiting: deque[Future] = deque()
    with closing(workers):
        for batch in chain(first, batches):
            waiting.append(workers.submit(Encoder.encode, batch))
            if len(waiting) > 2 * workers.count:
                yield workers.result(waiting.popleft())
        while waiting:
            yield workers.result(waiting.popleft())


def _batches(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    batch, size = [], 0
    for passage in passages:
        batch.append(passage)
        size += passage.size + 100
        if size >= BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _begin(state: Any, parent: int) -> None:
    global _state
    _state = state
    # The parent's garbage is the parent's to free. An earlier run's process group would wait here for threads that a
    # fork does not have, or crash.
    gc.freeze()
    gc.enable()
    torch.set_num_threads(1)  # the parent's threads are not in a fork, and work for them would wait for ever
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    # A stop is sent to all of a job's processes. The parent answers it, and needs its workers to end its step.
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def end_with_parent() -> None:
        """A worker holds copies of the run's locks, and would wait for work for ever."""
        while os.getppid() == parent:
            if (sent := signal.sigtimedwait([signal.SIGTERM], 0.2)) and sent.si_pid == parent:
                break
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _call(function: Callable[..., T], *args: Any) -> T:
    return function(_state, *args)
