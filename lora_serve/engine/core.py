"""The engine without its threads: requests in, one step at a time, outputs out."""

import logging
import time
from dataclasses import replace
from itertools import count

from lora_serve.engine.background import BackgroundTasks
from lora_serve.engine.cache.adapter_loader import AdapterLoader
from lora_serve.engine.cache.page_allocator import PageAllocator
from lora_serve.engine.capacity import Capacity
from lora_serve.engine.executor import Executor
from lora_serve.engine.request import Output, Request
from lora_serve.engine.sched.outputs import update_from_result
from lora_serve.engine.sched.plan_builder import build_plan
from lora_serve.engine.sched.policy import FCFSPolicy, SchedulingPolicy
from lora_serve.engine.sched.scheduler import Scheduler
from lora_serve.engine.sequence import Sequence
from lora_serve.engine.spec_decode.speculator import start_drafting
from lora_serve.engine.stats import Counters, EngineSnapshot, EngineStats
from lora_serve.engine.structured_output.manager import MatcherFactory, StructuredOutputManager
from lora_serve.errors import AdapterError, GenerationError, LoraServeError, RequestError
from lora_serve.identity import Digest

logger = logging.getLogger(__name__)

_NO_ROOM = "the pool cannot hold this request beside its adapter and the pins; raise --pool-memory"


class EngineCore:
    """Schedules requests and runs them on an executor. Only one thread may use it.

    A fault of one request, adapter or grammar ends only the requests that it concerns. A step that
    fails raises, and the core cannot go on: KV is written in place, and a CUDA fault persists.
    """

    def __init__(
        self,
        executor: Executor,
        capacity: Capacity,
        background: BackgroundTasks,
        make_matcher: MatcherFactory,
        policy: SchedulingPolicy | None = None,
    ) -> None:
        self.counters = Counters()
        self.allocator = PageAllocator(capacity.num_pages)
        self.adapter_loader = AdapterLoader(
            self.allocator,
            capacity,
            executor,
            background,
            self.counters,
            self._on_load_failure,
            self._on_load_progress,
        )
        self.scheduler = Scheduler(
            capacity, self.allocator, self.adapter_loader, policy or FCFSPolicy(), self.counters
        )
        self.is_idle = True
        """Whether the last step found nothing to do. Only a call or a callback can change that."""
        self._executor = executor
        self._capacity = capacity
        self._structured_output = StructuredOutputManager(
            make_matcher, background, self._on_grammar_failure
        )
        self._step_ids = count()
        self._failures: list[Output] = []

    def step(self) -> list[Output]:
        """Submit a batch, and wait for the oldest result unless one more can be submitted first.

        Returns that result's outputs, and the failures since the last call.
        """
        scheduler = self.scheduler
        has_submitted = scheduler.can_schedule and self._submit_batch()
        outputs = self._take_failures()
        self.is_idle = not scheduler.in_flight and not outputs
        if not scheduler.in_flight or (has_submitted and scheduler.can_schedule):
            return outputs

        outputs += update_from_result(scheduler, self._executor.result())
        self._structured_output.advance(outputs)
        self.counters.num_steps += 1
        return outputs

    def add_request(self, request: Request) -> None:
        """Queue a request. If it breaks on the way in, it alone fails."""
        try:
            seq = self.scheduler.add(request)
            start_drafting(self.scheduler, seq)
            if request.params.grammar:
                self._structured_output.add(seq)
        except Exception as error:
            self._fail(
                request.id, _explain(error, RequestError, "the request could not be started")
            )

    def abort_request(self, request_id: str) -> None:
        """Forget a request, with no output. It may have ended already."""
        self._structured_output.remove(request_id)
        if seq := self.scheduler.seqs.get(request_id):
            self.scheduler.remove(seq)

    def request_ids_in_flight(self) -> list[str]:
        """Name the requests of the steps that are running, or that raised. Any thread may ask."""
        steps = self.scheduler.in_flight
        return list(dict.fromkeys(seq.request.id for step in steps for seq, _ in step.batch))

    def snapshot(self) -> EngineSnapshot:
        loader = self.adapter_loader
        return EngineSnapshot(
            stats=self._stats(),
            cached_adapters=tuple(adapter.info for adapter in loader.cache.adapters.values()),
            is_loading=loader.is_prefetching or loader.is_busy,
        )

    def _submit_batch(self) -> bool:
        """Schedule a step and give it to the workers. False if there was nothing to run."""
        batch = self.scheduler.schedule()
        for seq in self.scheduler.take_rejected():
            self._fail(seq.request.id, RequestError(_NO_ROOM))
        if not batch:
            return False

        plan = build_plan(batch, next(self._step_ids))
        self.scheduler.begin_step(batch, plan)
        self._executor.submit(plan)
        return True

    def _stats(self) -> EngineStats:
        page_bytes = self._capacity.page_bytes
        cache = self.adapter_loader.cache
        ready = frozenset(digest for digest, adapter in cache.adapters.items() if adapter.is_ready)
        return EngineStats(
            num_waiting=len(self.scheduler.waiting),
            num_running=len(self.scheduler.running),
            pool_bytes=self._capacity.num_pages * page_bytes,
            kv_bytes=(self.allocator.num_held - cache.num_pages) * page_bytes,
            adapter_bytes=cache.num_pages * page_bytes,
            adapter_budget_bytes=self._capacity.adapter_budget * page_bytes,
            kv_capacity_tokens=self._capacity.kv_capacity_tokens,
            resident=ready,
            pinned=ready & cache.pinned(),
            awaited=frozenset(seq.digest for seq in self.scheduler.waiting if seq.digest),
            counters=replace(self.counters),
        )

    def _on_load_progress(self, digest: Digest, began_at: float) -> None:
        now = time.monotonic()
        for seq in self.scheduler.waiting:
            if seq.digest == digest:
                seq.load_seconds += now - max(began_at, seq.arrived_at)

    def _on_load_failure(self, digest: Digest, error: Exception) -> None:
        failure = _explain(error, AdapterError, "the adapter could not be loaded")
        for seq in list(self.scheduler.waiting):
            if seq.digest == digest:
                self._fail(seq.request.id, failure)

    def _on_grammar_failure(self, seq: Sequence, error: Exception) -> None:
        self._fail(seq.request.id, _explain(error, GenerationError, "the grammar failed"))

    def _fail(self, request_id: str, error: LoraServeError) -> None:
        self.abort_request(request_id)
        self._failures.append(Output(request_id, error=error))

    def _take_failures(self) -> list[Output]:
        failures = self._failures
        self._failures = []
        return failures


def _explain(error: Exception, kind: type[LoraServeError], what: str) -> LoraServeError:
    """Return an error for the client. One that nobody foresaw is also logged."""
    if isinstance(error, LoraServeError):
        return error
    logger.error(what, exc_info=error)
    return kind(f"{what}: {error}")
