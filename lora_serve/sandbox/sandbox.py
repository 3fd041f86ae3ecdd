"""Sandboxes: sets of capped processes that many owners share, and the jobs that they run."""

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
from lora_serve.tenancy import current_tenant

T = TypeVar("T")

MAX_WAIT_SECONDS = 5
"""When a job goes past a cap, those of its tenant that have waited this long are refused."""
_QUICK_SHARE = 0.1
"""An owner counts as slow once its job has taken this share of the cap on CPU time."""


def pack(function: Callable[..., Any], *arguments: Any) -> bytes:
    """Make a job's payload. The sandbox process imports the function by its name."""
    return pickle.dumps((function, arguments), pickle.HIGHEST_PROTOCOL)


class Job(Generic[T]):
    """One call in a sandbox. It is cancelled when its caller stops waiting.

    `subject` begins the message of a `LimitError`, as in "the chat template", and `param` is the
    field that the error blames. `setup` is a call that the process must have run before, such as
    the load of a tokenizer.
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
        self.tenant = current_tenant.get()
        self.subject = subject
        self.param = param
        self.setup = setup
        self.created = time.monotonic()
        self.future: Future[T] = Future()

    def result(self) -> T:
        """Block until the job has ended, and return its value or raise its error."""
        try:
            return self.future.result()
        finally:
            self._abandon()

    async def wait(self) -> T:
        """Do as `result` does, without blocking the event loop."""
        try:
            return await asyncio.wrap_future(self.future)
        finally:
            self._abandon()

    def settle(self, value: Any = None, error: BaseException | None = None) -> None:
        """Give the job its outcome, unless it has been cancelled meanwhile."""
        if isinstance(error, LimitError):
            error = type(error)(f"{self.subject} {error}", self.param)
        with suppress(InvalidStateError):
            if error:
                self.future.set_exception(error)
            else:
                self.future.set_result(value)

    def _abandon(self) -> None:
        self.future.cancel()
        self.payload = b""


@dataclass(frozen=True, slots=True, kw_only=True)
class SandboxSettings:
    """The size and the caps of one sandbox."""

    cpu_seconds: float
    """For each job."""
    memory_bytes: int
    """For each process, beyond what it was forked with."""
    num_processes: int = 4
    max_per_owner: int = 2
    interrupts: bool = True
    """Whether a cancelled job's process is killed, which loses what the process has cached."""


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
        self._idle = [_Runner(server, settings, self._run) for _ in range(settings.num_processes)]
        """The least recently used first."""

    def submit(self, job: Job[T]) -> Job[T]:
        """Queue the job and return it. Any thread may call this."""
        with self._lock:
            self._queue.put(job, job.owner, len(job.payload), job.tenant)
            self._dispatch()
        return job

    def _dispatch(self) -> None:
        """Start every job that the queue lets start. The caller holds the lock."""
        while turn := self._queue.take():
            if turn.job.future.cancelled():
                self._queue.finish(turn, None)
                continue
            runner = self._choose_runner(turn.job.setup)
            self._idle.remove(runner)
            runner.start(turn)

    def _choose_runner(self, setup: Call | None) -> "_Runner":
        """Choose an idle runner that has this setup, or else none to lose, or else the oldest."""
        for wanted in (setup, None):
            for runner in reversed(self._idle):
                if runner.setup == wanted:
                    return runner
        return self._idle[0]

    def _run(self, runner: "_Runner", turn: Turn[Job[Any]]) -> None:
        """Run one job on the runner's thread, start the next jobs, and settle this one."""
        job = turn.job
        value = error = standing = None
        try:
            reply = runner.call(job)
            value = reply.value
            error = reply.error
            is_quick = reply.cpu_seconds < _QUICK_SHARE * self._settings.cpu_seconds
            standing = Standing.QUICK if is_quick else Standing.SLOW
        except LimitError as raised:
            error = raised
            standing = Standing.SLOW
        except Exception as raised:
            error = raised

        refused = []
        with self._lock:
            self._queue.finish(turn, standing)
            self._idle.append(runner)
            if isinstance(error, LimitError):
                refused = self._queue.remove_if(partial(_has_waited_too_long, job.tenant))
            self._dispatch()
        for other in refused:
            reason = "is waiting behind others that run too long; try again shortly"
            other.settle(error=OverloadedError(f"{other.subject} {reason}", other.param))
        if self._overflow and isinstance(error, TimeLimitError):
            self._overflow.submit(job)
        else:
            job.settle(value, error)


def tiers(server: ForkServer, *settings: SandboxSettings) -> Sandbox:
    """Chain sandboxes with ever more time, each the overflow of the last, and return the first.

    Quick jobs then never wait for slow ones.
    """
    first, *others = settings
    overflow = tiers(server, *others) if others else None
    return Sandbox(server, first, overflow)


def _has_waited_too_long(tenant: str, job: Job[Any]) -> bool:
    return job.tenant == tenant and time.monotonic() - job.created > MAX_WAIT_SECONDS


def _interrupt_if_cancelled(process: SandboxProcess, future: Future[Any]) -> None:
    if future.cancelled():
        process.interrupt()


class _Runner:
    """Owns one sandbox process, which it replaces as needed, and the thread that waits for it."""

    def __init__(
        self,
        server: ForkServer,
        settings: SandboxSettings,
        run: Callable[["_Runner", Turn[Job[Any]]], None],
    ) -> None:
        self.setup: Call | None = None
        """The call that its process has been prepared with."""
        self._server = server
        self._settings = settings
        self._run = run
        self._process: SandboxProcess | None = None
        self._turns: SimpleQueue[Turn[Job[Any]]] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="sandbox", daemon=True)

    def start(self, turn: Turn[Job[Any]]) -> None:
        """Hand a turn to the thread."""
        if self._thread.ident is None:
            self._thread.start()
        self._turns.put(turn)

    def call(self, job: Job[Any]) -> Reply:
        """Run the job in the process, and once more in a new process if that one is lost."""
        call = Call(job.payload, self._settings.cpu_seconds, self._settings.memory_bytes)
        try:
            return self._attempt(job, call)
        except ProcessLostError:
            if job.future.cancelled():
                raise
            return self._attempt(job, call)  # It may have been killed long before this job.

    def _serve(self) -> None:
        while True:
            self._run(self, self._turns.get())

    def _attempt(self, job: Job[Any], call: Call) -> Reply:
        try:
            process = self._prepared_process(job.setup)
            if job.future.cancelled():
                raise CancelledError
            if self._settings.interrupts:
                job.future.add_done_callback(partial(_interrupt_if_cancelled, process))
            reply = process.call(call)
        except CancelledError:
            raise
        except Exception:
            self._discard_process()
            raise
        # What one job leaves in a cache must not use up the memory of the next owner's.
        if job.setup is None and reply.peak_bytes > call.memory_bytes // 4:
            self._discard_process()
        return reply

    def _prepared_process(self, setup: Call | None) -> SandboxProcess:
        """Return a process that has run `setup` and no other setup."""
        if self._process and self.setup == setup:
            return self._process
        self._discard_process()
        self._process = SandboxProcess(self._server)
        if setup:
            error = self._process.call(setup).error
            if error:
                raise error
        self.setup = setup
        return self._process

    def _discard_process(self) -> None:
        if self._process:
            self._process.close()
        self._process = None
        self.setup = None
