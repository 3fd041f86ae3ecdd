"""Slow work beside the step loop: reading and copying adapters, and computing grammar masks."""

from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Protocol, TypeVar

from lora_serve.engine.structured_output.threads import GrammarThreads

T = TypeVar("T")
Work = Callable[[], T]
Callback = Callable[[T | Exception], None]
Command = Callable[[], object]
"""A call that the step loop makes between two steps."""

MASK_WAIT_SECONDS = 0.002
"""How long the loop waits for new grammar masks. Most take less, and so miss no step."""


class BackgroundTasks(Protocol):
    """Runs `work` elsewhere. Between two steps, `then` gets its result or its error.

    Each kind of work has its own threads, so that no copy waits behind reads.
    """

    def run_read(self, work: Work[T], then: Callback[T]) -> None: ...

    def run_copy(self, work: Work[T], then: Callback[T]) -> None: ...

    def run_mask(self, grammar: Hashable, work: Work[T], then: Callback[T]) -> Future[None]:
        """Cancelling the future drops the work, if it has not begun."""


class BackgroundThreads:
    """`BackgroundTasks` on thread pools. `send` hands a command to the step loop."""

    def __init__(self, send: Callable[[Command], None]) -> None:
        self._send = send
        self._readers = ThreadPoolExecutor(4, "adapter-reader")
        self._copiers = ThreadPoolExecutor(2, "adapter-copier")
        self._grammar_threads = GrammarThreads()
        self._new_masks: list[Future[None]] = []

    def run_read(self, work: Work[T], then: Callback[T]) -> None:
        self._readers.submit(self._run, work, then)

    def run_copy(self, work: Work[T], then: Callback[T]) -> None:
        self._copiers.submit(self._run, work, then)

    def run_mask(self, grammar: Hashable, work: Work[T], then: Callback[T]) -> Future[None]:
        future = self._grammar_threads.submit(grammar, partial(self._run, work, then))
        self._new_masks.append(future)
        return future

    def wait_for_new_masks(self) -> None:
        """Give the masks that were asked for since the last call a moment to arrive."""
        if self._new_masks:
            wait(self._new_masks, MASK_WAIT_SECONDS)
            self._new_masks = []

    def close(self) -> None:
        self._grammar_threads.close()
        self._readers.shutdown(wait=False, cancel_futures=True)
        self._copiers.shutdown(wait=False, cancel_futures=True)

    def _run(self, work: Work[T], then: Callback[T]) -> None:
        try:
            self._send(partial(then, work()))
        except Exception as error:
            self._send(partial(then, error))
        except BaseException as panic:
            # A panic in Rust code is no `Exception`, and a request would wait for ever.
            self._send(partial(then, RuntimeError(f"{type(panic).__name__}: {panic}")))
