"""The step loop: one thread that runs an `EngineCore`, and the queue by which others reach it."""

import threading
from collections.abc import Callable, Iterable, Set
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue

from lora_serve.engine.background import BackgroundThreads, Command
from lora_serve.engine.capacity import Capacity
from lora_serve.engine.core import EngineCore
from lora_serve.engine.executor import Executor
from lora_serve.engine.request import Output, Request
from lora_serve.engine.sched.policy import SchedulingPolicy
from lora_serve.engine.stats import EngineSnapshot
from lora_serve.engine.structured_output.manager import MatcherFactory
from lora_serve.identity import AdapterInfo, Digest


class Engine:
    """Steps an `EngineCore` for as long as it has work. Any thread may call the public methods.

    They put a command in a queue and return at once. The loop runs the commands between steps, so
    the core needs no locks. `emit` gets each step's outputs, on the loop's thread, and `on_crash`
    gets the error that ended the loop.
    """

    def __init__(
        self,
        executor: Executor,
        capacity: Capacity,
        make_matcher: MatcherFactory,
        emit: Callable[[list[Output]], object],
        on_crash: Callable[[BaseException], None],
        policy: SchedulingPolicy | None = None,
    ) -> None:
        self._emit = emit
        self._on_crash = on_crash
        self._commands: SimpleQueue[Command] = SimpleQueue()
        self._background = BackgroundThreads(self._commands.put)
        self._core = EngineCore(executor, capacity, self._background, make_matcher, policy)
        self._is_open = True
        self._thread = threading.Thread(target=self._run, name="step-loop", daemon=True)
        self._thread.start()

    def add_requests(self, *requests: Request) -> None:
        """Queue requests. Those of one call reach the scheduler before the same step."""

        def add_all() -> None:
            for request in requests:
                self._core.add_request(request)

        self._commands.put(add_all)

    def abort_request(self, request_id: str) -> None:
        self._commands.put(partial(self._core.abort_request, request_id))

    def place(
        self,
        pins: list[Digest],
        prefetches: Iterable[AdapterInfo],
        operator_pins: Set[Digest] = frozenset(),
    ) -> None:
        """Say which adapters to keep in the pool, and which to load ahead of their requests."""
        loader = self._core.adapter_loader
        self._commands.put(partial(loader.place, pins, prefetches, operator_pins))

    def retire(self, digest: Digest) -> None:
        """Free all that an unloaded adapter holds, unless a request still wants it."""
        self._commands.put(partial(self._core.adapter_loader.retire, digest))

    def snapshot(self) -> Future[EngineSnapshot]:
        """Describe the engine between two steps, after all that was asked for before."""
        future: Future[EngineSnapshot] = Future()
        future.set_running_or_notify_cancel()
        self._commands.put(lambda: future.set_result(self._core.snapshot()))
        return future

    def request_ids_in_flight(self) -> list[str]:
        """Name the requests of the steps that are running, or that crashed the loop."""
        return self._core.request_ids_in_flight()

    def close(self) -> None:
        """Stop the loop after the step that it is in, and wait for that."""
        self._commands.put(self._stop)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        try:
            while self._is_open:
                if outputs := self._core.step():
                    self._emit(outputs)
                self._background.wait_for_new_masks()
                self._run_commands(wait=self._core.is_idle)
        except BaseException as error:
            self._on_crash(error)
        finally:
            self._background.close()

    def _run_commands(self, *, wait: bool) -> None:
        """Run the commands that have arrived, in order. With `wait`, first wait for one."""
        if wait:
            self._run_next_command()
        for _ in range(self._commands.qsize()):
            self._run_next_command()

    def _run_next_command(self) -> None:
        command = self._commands.get()
        command()

    def _stop(self) -> None:
        self._is_open = False
