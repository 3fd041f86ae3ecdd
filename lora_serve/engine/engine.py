"""The step loop: the one thread that touches the scheduler. Everything else reaches it through its inbox."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Set
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import TypeVar

from lora_serve.engine.cache.adapter_cache import AdapterHandle, AdapterSize, CachedAdapter
from lora_serve.engine.cache.adapter_loader import LoadCalls
from lora_serve.engine.capacity import Capacity
from lora_serve.engine.command_queue import CommandQueue
from lora_serve.engine.executor import Executor, ExecutorLostError
from lora_serve.engine.plan import build_plan
from lora_serve.engine.request import Output, Request
from lora_serve.engine.sched.outputs import apply_result
from lora_serve.engine.sched.scheduler import Scheduler
from lora_serve.engine.sched.sequence import Sequence
from lora_serve.engine.stats import EngineStats
from lora_serve.engine.structured_output.matcher import GrammarMatcher
from lora_serve.engine.structured_output.threads import GrammarThreads
from lora_serve.errors import AdapterError, GenerationError, LoraServeError, RequestError
from lora_serve.identity import AdapterInfo, Digest

logger = logging.getLogger(__name__)
T = TypeVar("T")

MASK_WAIT_SECONDS = 0.002
"""Most grammar masks take less, and then their sequences miss no step."""
_NO_ROOM = "the pool cannot hold this request beside its adapter and the pins; raise --pool-memory"


class Engine:
    """Its public methods may be called from any thread, and return at once.

    `emit` gets each step's outputs, on the loop's thread. `on_crash` gets the error that ended the loop.
    """

    def __init__(
        self,
        executor: Executor,
        capacity: Capacity,
        make_guide: Callable[[Request], GrammarMatcher],
        emit: Callable[[list[Output]], object],
        on_crash: Callable[[BaseException], None],
    ) -> None:
        self._executor = executor
        self._make_guide = make_guide
        self._emit = emit
        self._on_crash = on_crash
        self._inbox = CommandQueue()
        self._readers = ThreadPoolExecutor(4, "adapter-reader")
        self._copiers = ThreadPoolExecutor(
            2, "adapter-copier"
        )  # so that no copy waits behind reads
        loader = LoadCalls(self._read_adapter, self._copy_adapter, self._drop_adapter)
        self._scheduler = Scheduler(capacity, loader)
        self._guides: dict[str, GrammarMatcher] = {}
        self._grammar_threads = GrammarThreads()
        self._mask_tasks: dict[str, Future[None]] = {}
        self._is_open = True
        self._thread = threading.Thread(target=self._run, name="step-loop", daemon=True)
        self._thread.start()

    def submit(self, *requests: Request) -> None:
        self._inbox.put(partial(self._add, requests))

    def cancel(self, request_id: str) -> None:
        self._inbox.put(partial(self._remove, request_id))

    def place(
        self,
        pins: list[Digest],
        prefetches: Iterable[AdapterInfo],
        operator_pins: Set[Digest] = frozenset(),
    ) -> None:
        self._inbox.put(
            partial(self._scheduler.adapter_loader.place, pins, prefetches, operator_pins)
        )

    def retire(self, digest: Digest) -> None:
        self._inbox.put(partial(self._scheduler.retire, digest))

    def stats(self) -> Future[EngineStats]:
        return self.between_steps(Scheduler.stats)

    def between_steps(self, look: Callable[[Scheduler], T]) -> Future[T]:
        """Run `look` on the loop, after all that was asked for before."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        self._inbox.put(lambda: future.set_result(look(self._scheduler)))
        return future

    def close(self) -> None:
        self._inbox.put(partial(setattr, self, "_is_open", False))
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        try:
            while self._is_open:
                self._inbox.run_all(wait=not self._step())
        except BaseException as error:
            self._on_crash(error)
        finally:
            self._grammar_threads.close()
            for threads in (self._readers, self._copiers):
                threads.shutdown(wait=False, cancel_futures=True)

    def _step(self) -> bool:
        """False if nothing can happen until the inbox brings news."""
        scheduler = self._scheduler
        chunks = scheduler.schedule()
        if rejected := scheduler.take_rejected():
            self._fail(rejected, RequestError(_NO_ROOM))
        if not chunks:
            return bool(rejected)
        plan = build_plan(chunks)
        outputs = apply_result(scheduler, chunks, plan, self._executor.step(plan))
        if outputs:
            self._emit(outputs)
        if self._guides:
            self._follow_grammars(outputs)
        return True

    def _add(self, requests: Iterable[Request]) -> None:
        for request in requests:
            try:
                self._add_one(request)
            except Exception as error:  # it is one request's fault, so the loop goes on
                self._remove(request.id)
                failure = _explained(error, RequestError, "the request could not be started")
                self._emit([Output(request.id, error=failure)])

    def _add_one(self, request: Request) -> None:
        sequence = self._scheduler.add(request)
        if request.params.grammar:
            self._guides[request.id] = self._make_guide(request)
            self._request_masks(sequence, list(request.output_token_ids))

    def _remove(self, request_id: str) -> None:
        self._forget_guide(request_id)
        if sequence := self._scheduler.sequences.get(request_id):
            self._scheduler.remove(sequence)

    def _fail(self, sequences: list[Sequence], error: LoraServeError) -> None:
        for sequence in sequences:
            self._remove(sequence.request.id)
        self._emit([Output(sequence.request.id, error=error) for sequence in sequences])

    def _follow_grammars(self, outputs: list[Output]) -> None:
        started = []
        for output in outputs:
            if output.is_last:
                self._forget_guide(output.request_id)
            elif output.request_id in self._guides:
                sequence = self._scheduler.sequences[output.request_id]
                started.append(self._request_masks(sequence, [token.id for token in output.tokens]))
        wait(started, MASK_WAIT_SECONDS)

    def _request_masks(self, sequence: Sequence, accepted: list[int]) -> Future[None]:
        def take(masks: list[bytes] | Exception) -> None:
            if self._scheduler.sequences.get(sequence.request.id) is not sequence:
                return
            if isinstance(masks, Exception):
                self._fail([sequence], _explained(masks, GenerationError, "the grammar failed"))
            else:
                sequence.grammar_masks, sequence.draft_token_ids = (
                    masks,
                    sequence.draft_token_ids[: len(masks) - 1],
                )

        sequence.grammar_masks = None
        request = sequence.request
        work = partial(self._guides[request.id].masks, accepted, sequence.draft_token_ids)
        owner = hash(request.params.grammar)
        task = self._grammar_threads.submit(owner, partial(self._inbox.report, work, take))
        self._mask_tasks[request.id] = task
        return task

    def _forget_guide(self, request_id: str) -> None:
        self._guides.pop(request_id, None)
        if task := self._mask_tasks.pop(request_id, None):
            task.cancel()

    def _read_adapter(self, info: AdapterInfo) -> None:
        def record(outcome: AdapterSize | Exception) -> None:
            self._scheduler.adapter_loader.on_read(
                info.digest, None if isinstance(outcome, Exception) else outcome
            )

        self._load(self._readers, info, partial(self._executor.read_adapter, info), record)

    def _copy_adapter(self, resident: CachedAdapter) -> None:
        def record(error: Exception | None) -> None:
            self._scheduler.adapter_loader.on_copied(resident, succeeded=not error)

        work = partial(self._executor.copy_adapter, resident.info, resident.pages, resident.handle)
        self._load(self._copiers, resident.info, work, record)

    def _drop_adapter(self, entry: AdapterHandle | None, host_copy: Digest | None) -> None:
        self._copiers.submit(self._executor.drop_adapter, entry, host_copy)

    def _load(
        self,
        threads: ThreadPoolExecutor,
        info: AdapterInfo,
        work: Callable[[], T],
        record: Callable[[T | Exception], None],
    ) -> None:
        """One stage of a load. If it fails, so do the requests for that adapter, and no others."""
        started = time.monotonic()

        def finish(outcome: T | Exception) -> None:
            record(outcome)
            self._scheduler.counters.load_seconds += time.monotonic() - started
            if isinstance(outcome, ExecutorLostError):
                raise outcome
            if isinstance(outcome, Exception):
                waiting = [
                    sequence
                    for sequence in self._scheduler.waiting
                    if sequence.digest == info.digest
                ]
                self._fail(
                    waiting, _explained(outcome, AdapterError, "the adapter could not be loaded")
                )

        self._inbox.after(threads, work, finish)


def _explained(error: Exception, kind: type[LoraServeError], what: str) -> LoraServeError:
    if isinstance(error, LoraServeError):
        return error
    logger.error(what, exc_info=error)
    return kind(f"{what}: {error}")
