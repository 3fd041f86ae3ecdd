"""Checks at start-up that a step which is launched behind another gives what it gives in turn."""

import logging
from dataclasses import replace

import numpy as np

from lora_serve.engine.capacity import Capacity
from lora_serve.engine.dummy_batch import DummySeq, dummy_plan
from lora_serve.engine.plan import PENDING, StepPlan, StepResult
from lora_serve.engine.sampling_params import SamplingParams
from lora_serve.worker.cuda.checking import explaining, on_any_worker
from lora_serve.worker.cuda.comparison import TOLERANCES
from lora_serve.worker.cuda.device import Cuda
from lora_serve.worker.model_runner import ModelRunner
from lora_serve.worker.startup.settings import OVERLAP_VARIABLE

logger = logging.getLogger(__name__)

_PROMPT_LENS = (1, 3, 2)
_WITH_LOGPROBS = SamplingParams(temperature=0, logprobs=5)


def can_overlap(runner: ModelRunner, cuda: Cuda | None) -> bool:
    """Tell whether overlapped steps are right on every worker, and warn if they are not."""
    remedy = f"{OVERLAP_VARIABLE}=0 runs one step at a time"
    with explaining("overlapped steps failed", remedy):
        difference = _overlap_difference(runner, cuda)
    if not on_any_worker(runner, bool(difference)):
        return True
    reason = difference or "they were wrong on another shard"
    logger.warning("Serving without overlapped steps: %s.", reason)
    return False


def _overlap_difference(runner: ModelRunner, cuda: Cuda | None) -> str:
    """Describe how a prefill and a decode step differ when nobody waits between them, if at all."""
    prefill, decode = _check_plans(runner.capacity)
    # Each sequence gets another's token, so that a mix-up of rows shows.
    rows = np.roll(np.arange(len(decode.input_ids), dtype=np.int32), 1)
    pending = replace(decode, input_ids=np.full_like(rows, PENDING), pending_rows=rows)

    # These come first, or memory that was read too early might still hold the right values.
    launched = [runner.launch(prefill, cuda), runner.launch(pending, cuda)]
    overlapped = [wait_for_result() for wait_for_result in launched]

    serial = [runner.step(prefill)]
    token_ids = np.array(serial[0].token_ids, np.int32).clip(min=0)
    serial.append(runner.step(replace(decode, input_ids=token_ids[rows])))

    error = np.abs(_logprobs(overlapped) - _logprobs(serial)).max()
    if error <= 4 * TOLERANCES[runner.backend.activation_dtype]:
        return ""
    return f"overlap changed a log-probability by {error:.3g}"


def _check_plans(capacity: Capacity) -> tuple[StepPlan, StepPlan]:
    lengths = [min(length, capacity.max_model_len - 1) for length in _PROMPT_LENS]
    if sum(lengths) > capacity.max_num_batched_tokens or len(lengths) > capacity.max_num_seqs:
        lengths = lengths[:1]
    prefills = [DummySeq(length, params=_WITH_LOGPROBS) for length in lengths]
    decodes = [DummySeq(1, length, params=_WITH_LOGPROBS) for length in lengths]
    pages = range(capacity.num_pages)
    return (
        dummy_plan(prefills, pages, capacity.cache_groups),
        dummy_plan(decodes, pages, capacity.cache_groups),
    )


def _logprobs(results: list[StepResult]) -> np.ndarray:
    return np.nan_to_num([result.top_logprobs for result in results])
