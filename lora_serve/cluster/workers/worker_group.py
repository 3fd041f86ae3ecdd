"""A replica's end of the sockets to its workers."""

import pickle
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Client, Connection, wait
from typing import Any, NoReturn

from lora_serve.cluster.workers.calls import Call, CopyAdapter, DropAdapter, Ping, ReadAdapter, Step
from lora_serve.engine.cache.adapter_cache import AdapterHandle, AdapterSize
from lora_serve.engine.executor import ExecutorLostError
from lora_serve.engine.plan import StepPlan, StepResult
from lora_serve.identity import AdapterInfo, Digest

PING_SECONDS = 10
"""A worker's process must answer a ping within this, even in the middle of a step."""
STEP_SECONDS = 300
"""A step that takes longer is stuck, say in a collective."""


class WorkerGroup:
    """Is an `Executor` that sends each call to the `WorkerServer` of every worker.

    Each thread has connections of its own, on which replies come in the order of its calls.
    """

    def __init__(self, addresses: list[str], key: bytes) -> None:
        self._addresses = addresses
        self._key = key
        self._per_thread = threading.local()

    def submit(self, plan: StepPlan) -> None:
        self._send(Step(plan))

    def result(self) -> StepResult:
        replies = {}
        for tp_rank, reply in self._replies(STEP_SECONDS):
            # Raise at once: workers that wait for a failed one in a collective would never answer.
            if isinstance(reply, Exception):
                raise reply
            replies[tp_rank] = reply
        return replies[0]

    def read_adapter(self, info: AdapterInfo) -> AdapterSize:
        return max(self._call(ReadAdapter(info)))

    def copy_adapter(self, info: AdapterInfo, pages: list[int], handle: AdapterHandle) -> None:
        self._call(CopyAdapter(info, pages, handle))

    def drop_adapter(self, handle: AdapterHandle | None, host_copy: Digest | None) -> None:
        self._call(DropAdapter(handle, host_copy))

    def watch(self) -> NoReturn:
        """Ping the workers, and raise as soon as one of them dies or stops answering."""
        while True:
            self._call(Ping(), PING_SECONDS)
            wait(self._connections(), timeout=1)  # ends early only if a connection closes

    def _call(self, call: Call, timeout_seconds: float | None = None) -> list[Any]:
        """Make a call, and read every reply before raising one, so that none is left behind."""
        self._send(call)
        replies = [reply for _, reply in self._replies(timeout_seconds)]
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        return replies

    def _send(self, call: Call) -> None:
        data = pickle.dumps(call, pickle.HIGHEST_PROTOCOL)
        with _reporting_death():
            for connection in self._connections():
                connection.send_bytes(data)

    def _replies(self, timeout_seconds: float | None) -> Iterator[tuple[int, Any]]:
        """Yield each tp_rank with its reply to this thread's oldest open call, as they arrive."""
        started = time.monotonic()
        pending = dict(enumerate(self._connections()))
        while pending:
            seconds_left = None
            if timeout_seconds is not None:
                seconds_left = max(0, started + timeout_seconds - time.monotonic())
            ready = wait(list(pending.values()), seconds_left)
            if not ready:
                raise ExecutorLostError(f"a worker did not answer within {timeout_seconds} s")
            answered = [tp_rank for tp_rank, connection in pending.items() if connection in ready]
            for tp_rank in answered:
                with _reporting_death():
                    reply = pending.pop(tp_rank).recv()
                yield tp_rank, reply

    def _connections(self) -> list[Connection]:
        """Return this thread's connection to each worker, connecting on first use."""
        if not hasattr(self._per_thread, "connections"):
            self._per_thread.connections = [
                Client(address, "AF_UNIX", self._key) for address in self._addresses
            ]
        return self._per_thread.connections


@contextmanager
def _reporting_death() -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError) as error:
        raise ExecutorLostError("a worker died") from error
