"""The engine's own time in a step, with no model behind it. On a GPU, this is what bounds a step."""

import statistics
import time

from lora_serve.commands.bench.workloads import Traffic
from lora_serve.engine.admission import ModelLimits, admit
from lora_serve.engine.cache.adapter_cache import AdapterSize
from lora_serve.engine.cache.adapter_loader import LoadCalls
from lora_serve.engine.capacity import Capacity
from lora_serve.engine.plan import StepResult, build_plan
from lora_serve.engine.request import SamplingParams
from lora_serve.engine.sched.outputs import apply_result
from lora_serve.engine.sched.scheduler import Scheduler
from lora_serve.identity import AdapterInfo, Digest

PROMPT_TOKENS = 640
STEPS = 256
LIMITS = ModelLimits(max_model_len=4096, vocab_size=32_000, eos_token_ids=frozenset())


def busy_scheduler(sequences: int) -> Scheduler:
    """Each sequence has an adapter of its own, which loads at once."""
    loader = LoadCalls(
        read=lambda info: scheduler.adapter_loader.on_read(info.digest, AdapterSize(num_pages=4)),
        copy=lambda resident: scheduler.adapter_loader.on_copied(resident, succeeded=True),
        drop=lambda entry, host_copy: None,
    )
    scheduler = Scheduler(
        Capacity(sequences * 400, 2**20, LIMITS.max_model_len, sequences, 4096), loader
    )
    for call in Traffic(PROMPT_TOKENS).burst([f"{i:064x}" for i in range(sequences)]):
        adapter = AdapterInfo(Digest(call.model), num_parameters=1, vocab_size=LIMITS.vocab_size)
        scheduler.add(admit(call.prompt, SamplingParams(max_tokens=None), adapter, LIMITS))
    return scheduler


def step_milliseconds(sequences: int) -> tuple[float, float]:
    """Medians over steps in which all sequences decode: scheduling and planning, then taking the result."""
    scheduler = busy_scheduler(sequences)
    planning: list[float] = []
    applying: list[float] = []
    while len(planning) < STEPS:
        start = time.perf_counter()
        chunks = scheduler.schedule()
        if not chunks:
            continue
        plan = build_plan(chunks)
        planned = time.perf_counter()
        apply_result(
            scheduler, chunks, plan, StepResult([1] * len(plan.logits_indices), [], [], [], [])
        )
        if len(chunks) == len(plan.input_ids) == sequences:
            planning.append(planned - start)
            applying.append(time.perf_counter() - planned)
    return 1000 * statistics.median(planning), 1000 * statistics.median(applying)
