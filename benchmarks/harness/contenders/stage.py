"""Keeps several contenders ready, and lets one run at a time."""

import signal
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self, TypeVar

from lora_serve.commands.bench.workloads import Call

from .processes import family, signal_all

SETTLE_SECONDS = 1.0


class Contender(Protocol):
    """A server or a library, in processes of its own."""

    pid: int

    def tokens_per_second(self, calls: Sequence[Call]) -> float: ...

    def close(self) -> None: ...


C = TypeVar("C", bound=Contender)


class Stage:
    """Starts contenders, and pauses all but the one in use, since even an idle server polls."""

    def __init__(self) -> None:
        self._started: dict[Callable[[], Any], Any] = {}
        self._active: Contender | None = None

    def use(self, start: Callable[[], C]) -> C:
        """Switch to the contender that `start` makes, which is started on first use."""
        contender = self._started.get(start)
        if contender is not None and contender is self._active:
            return contender
        if self._active:
            signal_all(family(self._active.pid), signal.SIGSTOP)
            self._active = None
        if contender is None:
            contender = self._started[start] = start()
        signal_all(family(contender.pid), signal.SIGCONT)
        self._active = contender
        time.sleep(SETTLE_SECONDS)  # Its overdue timers all fire now.
        return contender

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for contender in self._started.values():
            signal_all(family(contender.pid), signal.SIGCONT)
        for contender in self._started.values():
            contender.close()
