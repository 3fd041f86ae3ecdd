"""The threads that compute grammars' masks. A slow grammar delays only its own sequences."""

import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from lora_serve.sandbox.fair_queue import FairQueue, Standing, Turn

_NUM_THREADS = 16
_MAX_THREADS_PER_GRAMMAR = 8
_SLOW_SECONDS = 0.05
"""The CPU time above which a mask is slow. An ordinary one takes a millisecond or less."""


class _Task(NamedTuple):
    work: Callable[[], None]
    future: Future[None]


class GrammarThreads:
    """A thread pool that the grammars share fairly.

    A grammar that is new or slow has one thread at most, however many sequences follow it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue: FairQueue[_Task] = FairQueue(_NUM_THREADS, _MAX_THREADS_PER_GRAMMAR)
        self._threads = ThreadPoolExecutor(_NUM_THREADS, "grammar")

    def submit(self, grammar: Hashable, work: Callable[[], None]) -> Future[None]:
        """Run `work`, which must not raise. Cancelling the future drops it if it has not begun."""
        task = _Task(work, Future())
        with self._lock:
            self._queue.put(task, grammar)
            self._dispatch()
        return task.future

    def close(self) -> None:
        with self._lock:
            self._queue.remove_if(lambda _: True)
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _dispatch(self) -> None:
        while turn := self._queue.take():
            if turn.job.future.set_running_or_notify_cancel():
                self._threads.submit(self._run, turn)
            else:
                self._queue.finish(turn, None)

    def _run(self, turn: Turn[_Task]) -> None:
        started = time.thread_time()
        try:
            turn.job.work()
        finally:
            is_slow = time.thread_time() - started > _SLOW_SECONDS
            turn.job.future.set_result(None)
            with self._lock:
                self._queue.finish(turn, Standing.SLOW if is_slow else Standing.QUICK)
                self._dispatch()
