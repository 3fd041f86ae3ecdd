"""Workers that many owners share, and the jobs that they run."""

import asyncio
import pickle
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from lora_serve.errors import OverloadedError
from lora_serve.sandbox.fair_queue import FairQueue, Standing, Turn
from lora_serve.sandbox.messages import Call, Reply
from lora_serve.sandbox.process import (
    ForkServer,
    LimitError,
    ProcessLostError,
    SandboxProcess,
    TimeLimitError,
)

T = TypeVar("T")

MAX_WAIT_SECONDS = 5
"""A job that has waited this long is refused when another goes past a cap, so that no backlog builds up."""
_QUICK_SHARE = 0.1
"""Of the cap on CPU time. An owner whose job took more counts as slow."""


def pack(function: Callable[..., Any], *arguments: Any) -> bytes:
    """A job's payload. The worker imports the function by its name."""
    return pickle.dumps((function, arguments), pickle.HIGHEST_PROTOCOL)


class Job(Generic[T]):
    """One call in a sandbox. It is cancelled when its caller stops waiting.

    `subject` begins the message of a `LimitError`, as in "the chat template", and `param` is the field that
    it blames. `setup` is a call that the worker must have run before, such as the load of a tokenizer.
    """

    def __init__(
        self,
        payload: bytes,
        *,
        owner: Hashable,
        subject: str,
        param: str,
        setup: Call | None = None,
    ) -> None:
        self.payload = payload
        self.owner = owner
        self.subject = subject
        self.param = param
        self.setup = setup
        self.created = time.monotonic()
        self.future: Future[T] = Future()

    def result(self) -> T:
        try:
            return self.future.result()
        finally:
            self._abandon()

    async def wait(self) -> T:
        try:
            return await asyncio.wrap_future(self.future)
        finally:
            self._abandon()

    def settle(self, value: Any = None, error: BaseException | None = None) -> None:
        if isinstance(error, LimitError):
            error = type(error)(f"{self.subject} {error}", self.param)
        with suppress(InvalidStateError):  # cancelled meanwhile
            if error:
                self.future.set_exception(error)
            else:
                self.future.set_result(value)

    def _abandon(self) -> None:
        self.future.cancel()
        self.payload = b""


@dataclass(frozen=True, slots=True, kw_only=True)
class SandboxSettings:
    cpu_seconds: float
    """For each job."""
    memory_bytes: int
    """For each worker, beyond what it was forked with."""
    num_processes: int = 4
    max_per_owner: int = 2
    interrupts: bool = True
    """Whether a cancelled job's worker is killed, which loses what it has cached."""


class Sandbox:
    """Runs jobs in the order of a `FairQueue`. No thread or process starts before it is needed.

    A job that runs out of time goes on to `overflow`, if there is one.
    """

    def __init__(
        self, server: ForkServer, settings: SandboxSettings, overflow: "Sandbox | None" = None
    ) -> None:
        self._settings = settings
        self._overflow = overflow
        self._lock = threading.Lock()
        self._queue: FairQueue[Job[Any]] = FairQueue(settings.num_processes, settings.max_per_owner)
        self._idle = [_Slot(server, settings, self._run) for _ in range(settings.num_processes)]
        """The least recently used first."""

    def submit(self, job: Job[T]) -> Job[T]:
        with self._lock:
            self._queue.put(job, job.owner, len(job.payload))
            self._dispatch()
        return job

    def _dispatch(self) -> None:
        while turn := self._queue.take():
            if turn.job.future.cancelled():
                self._queue.finish(turn, None)
                continue
            slot = self._choose_slot(turn.job.setup)
            self._idle.remove(slot)
            slot.start(turn)

    def _choose_slot(self, setup: Call | None) -> "_Slot":
        """The latest that is prepared for the job, or else one with nothing to lose, or else the oldest."""
        for wanted in (setup, None):
            for slot in reversed(self._idle):
                if slot.setup == wanted:
                    return slot
        return self._idle[0]

    def _run(self, slot: "_Slot", turn: Turn[Job[Any]]) -> None:
        """On the slot's thread."""
        job = turn.job
        value = error = standing = None
        try:
            reply = slot.call(job)
            value, error = reply.value, reply.error
            is_quick = reply.cpu_seconds < _QUICK_SHARE * self._settings.cpu_seconds
            standing = Standing.QUICK if is_quick else Standing.SLOW
        except LimitError as raised:
            error, standing = raised, Standing.SLOW
        except Exception as raised:
            error = raised

        with self._lock:
            self._queue.finish(turn, standing)
            self._idle.append(slot)
            refused = (
                self._queue.remove_if(_has_waited_too_long) if isinstance(error, LimitError) else []
            )
            self._dispatch()
        for other in refused:
            reason = (
                f"{other.subject} is waiting behind others that run too long; try again shortly"
            )
            other.settle(error=OverloadedError(reason, other.param))
        if self._overflow and isinstance(error, TimeLimitError):
            self._overflow.submit(job)
        else:
            job.settle(value, error)


def tiers(server: ForkServer, *settings: SandboxSettings) -> Sandbox:
    """Pools with ever more time, each the overflow of the last. Quick jobs then never wait for slow ones."""
    first, *others = settings
    return Sandbox(server, first, tiers(server, *others) if others else None)


def _has_waited_too_long(job: Job[Any]) -> bool:
    return time.monotonic() - job.created > MAX_WAIT_SECONDS


def _interrupt_if_cancelled(worker: SandboxProcess, future: Future[Any]) -> None:
    if future.cancelled():
        worker.interrupt()


class _Slot:
    """A thread, and the worker that it waits for."""

    def __init__(
        self,
        server: ForkServer,
        settings: SandboxSettings,
        run: Callable[["_Slot", Turn[Job[Any]]], None],
    ) -> None:
        self.setup: Call | None = None
        """What its worker has been prepared with."""
        self._server = server
        self._settings = settings
        self._run = run
        self._worker: SandboxProcess | None = None
        self._turns: SimpleQueue[Turn[Job[Any]]] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="sandbox", daemon=True)

    def start(self, turn: Turn[Job[Any]]) -> None:
        if self._thread.ident is None:
            self._thread.start()
        self._turns.put(turn)

    def call(self, job: Job[Any]) -> Reply:
        call = Call(job.payload, self._settings.cpu_seconds, self._settings.memory_bytes)
        try:
            return self._attempt(job, call)
        except ProcessLostError:
            if job.future.cancelled():
                raise
            return self._attempt(job, call)  # it may have been killed long before this job

    def _serve(self) -> None:
        while True:
            self._run(self, self._turns.get())

    def _attempt(self, job: Job[Any], call: Call) -> Reply:
        try:
            worker = self._prepared_worker(job.setup)
            if job.future.cancelled():
                raise CancelledError
            if self._settings.interrupts:
                job.future.add_done_callback(partial(_interrupt_if_cancelled, worker))
            reply = worker.call(call)
        except CancelledError:
            raise
        except Exception:
            self._discard_worker()
            raise
        # What one job leaves in a cache must not use up the memory of the next owner's.
        if job.setup is None and reply.peak_bytes > call.memory_bytes // 4:
            self._discard_worker()
        return reply

    def _prepared_worker(self, setup: Call | None) -> SandboxProcess:
        if self._worker and self.setup == setup:
            return self._worker
        self._discard_worker()
        self._worker = SandboxProcess(self._server)
        if setup:
            error = self._worker.call(setup).error
            if error:
                raise error
        self.setup = setup
        return self._worker

    def _discard_worker(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = self.setup = None
