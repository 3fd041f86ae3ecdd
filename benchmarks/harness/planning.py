"""The engine's own time in a step, with no model behind it. On a GPU, this bounds a step."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from lora_serve.commands.bench.workloads import Traffic
from lora_serve.engine.admission import ModelLimits, admit
from lora_serve.engine.cache.adapter_cache import AdapterSize
from lora_serve.engine.capacity import Capacity
from lora_serve.engine.core import EngineCore
from lora_serve.engine.plan import StepPlan, StepResult
from lora_serve.engine.sampling_params import SamplingParams
from lora_serve.engine.sched.fair_share import FairSharePolicy
from lora_serve.identity import AdapterInfo, Digest

PROMPT_TOKENS = 640
NUM_STEPS = 256
LIMITS = ModelLimits(max_model_len=4096, vocab_size=32_000, eos_token_ids=frozenset())


class StepMilliseconds(NamedTuple):
    planning: float
    """Scheduling, and building the plan."""
    applying: float
    """Taking the result."""


class _InstantExecutor:
    """Answers every call at once, and notes when the last plan came."""

    def submit(self, plan: StepPlan) -> None:
        self.submitted_at = time.perf_counter()
        self.plan = plan

    def result(self) -> StepResult:
        return StepResult([1] * len(self.plan.logits_indices), [], [], [], [])

    def read_adapter(self, info: AdapterInfo) -> AdapterSize:
        return AdapterSize(num_pages=4)

    def copy_adapter(self, *arguments: object) -> None:
        pass


class _TasksBetweenSteps:
    """Does the background work at once, and keeps its callbacks for `finish`."""

    def __init__(self) -> None:
        self._callbacks: list[Callable[[], None]] = []

    def run_read(self, work: Callable[[], Any], then: Callable[[Any], None]) -> None:
        self._callbacks.append(partial(then, work()))

    run_copy = run_read

    def finish(self) -> None:
        while self._callbacks:
            self._callbacks.pop(0)()


def step_milliseconds(
    num_seqs: int, num_tenants: int = 0, num_waiting: int = 0
) -> StepMilliseconds:
    """Return medians over steps in which all sequences decode, each with its own adapter.

    They are dealt among `num_tenants`, as are `num_waiting` more that find no slot.
    """
    executor = _InstantExecutor()
    capacity = Capacity(
        num_pages=num_seqs * 400,
        page_bytes=2**20,
        max_model_len=LIMITS.max_model_len,
        max_num_seqs=num_seqs,
        max_num_batched_tokens=4096,
    )
    tasks = _TasksBetweenSteps()
    core = EngineCore(executor, capacity, tasks, make_matcher=None, policy=FairSharePolicy())
    digests = [f"{number % num_seqs:064x}" for number in range(num_seqs + num_waiting)]
    for number, call in enumerate(Traffic(PROMPT_TOKENS).burst(digests)):
        adapter = AdapterInfo(Digest(call.model), num_parameters=1, vocab_size=LIMITS.vocab_size)
        request = admit(call.prompt, SamplingParams(max_tokens=None), adapter, LIMITS)
        tenant = f"tenant {number % num_tenants}" if num_tenants else ""
        core.add_request(replace(request, tenant=tenant))

    planning: list[float] = []
    applying: list[float] = []
    while len(planning) < NUM_STEPS:
        tasks.finish()
        start = time.perf_counter()
        outputs = core.step()
        end = time.perf_counter()
        if any(output.is_last for output in outputs):
            raise RuntimeError(f"a sequence ended before the measurement did: {outputs}")
        if len(outputs) == num_seqs and len(executor.plan.input_ids) == num_seqs:
            planning.append(executor.submitted_at - start)
            applying.append(end - executor.submitted_at)
    return StepMilliseconds(1000 * statistics.median(planning), 1000 * statistics.median(applying))
