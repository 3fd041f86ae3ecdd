"""How other threads get work done on the step loop, which then needs no locks."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")


class CommandQueue:
    def __init__(self) -> None:
        self._queue: SimpleQueue[Callable[[], object]] = SimpleQueue()

    def put(self, action: Callable[[], object]) -> None:
        self._queue.put(action)

    def after(
        self,
        threads: ThreadPoolExecutor,
        work: Callable[[], T],
        then: Callable[[T | Exception], None],
    ) -> Future[None]:
        """Run `work` on one of `threads`, and `then` on the loop with its result or its error."""
        return threads.submit(self.report, work, then)

    def report(self, work: Callable[[], T], then: Callable[[T | Exception], None]) -> None:
        """Run `work` on this thread, and `then` on the loop with its result or its error."""
        try:
            self.put(partial(then, work()))
        except Exception as error:
            self.put(partial(then, error))
        except (
            BaseException
        ) as error:  # a panic in Rust code, for which someone would wait for ever
            self.put(partial(then, RuntimeError(f"{type(error).__name__}: {error}")))

    def run_all(self, *, wait: bool) -> None:
        """Run what has arrived, in order. With `wait`, first wait for something to arrive."""
        if wait:
            self._queue.get()()
        for _ in range(self._queue.qsize()):
            self._queue.get()()
