"""Captures a worker's CUDA graphs, and compares a replay with the launches that it holds."""

import logging
import time
from collections.abc import Sequence

import numpy as np

from lora_serve.engine.cache.adapter_cache import CachedAdapter
from lora_serve.engine.plan import StepPlan
from lora_serve.worker.cuda.check_plans import capture_plans
from lora_serve.worker.cuda.checking import on_any_worker, runner_like
from lora_serve.worker.cuda.comparison import TOLERANCES
from lora_serve.worker.graphs import GPU_MIXED_SIZES, GPU_SIZES, GraphBuffers, GraphConfig
from lora_serve.worker.model_runner import ModelRunner

logger = logging.getLogger(__name__)

UNCAPTURED = GraphConfig(
    capture=lambda run_layers: run_layers, sizes=GPU_SIZES, mixed_sizes=GPU_MIXED_SIZES
)
"""Makes the very launches that the graphs would hold, but one by one."""
CAPTURE_SECONDS = 25
"""After so long, no more sizes of mixed graphs are captured. A start-up may capture twice."""


def capture_all(runner: ModelRunner, adapters: Sequence[CachedAdapter]) -> None:
    """Capture the graphs by running a step for each, and leave out what there is no time for.

    The largest come first, so that the others fit in their memory. A step whose mixed size is
    left out is padded to the next, so the powers of two come before the sizes between them.
    """
    started = time.monotonic()
    deadline = started + CAPTURE_SECONDS
    buffers = buffers_of(runner)

    def capture(size: int, *, is_mixed: bool) -> None:
        for plan in capture_plans(runner.capacity, adapters, size, is_mixed=is_mixed):
            runner.step(plan)

    if buffers.mixed_sizes:
        capture(buffers.mixed_sizes[-1], is_mixed=True)
    for size in reversed(buffers.sizes):
        capture(size, is_mixed=False)

    left_out = sorted(buffers.mixed_sizes[:-1], key=lambda size: (size.bit_count() > 1, -size))
    while left_out and not on_any_worker(runner, time.monotonic() > deadline):
        capture(left_out.pop(0), is_mixed=True)
    buffers.mixed_sizes = [size for size in buffers.mixed_sizes if size not in left_out]
    logger.info(
        "Captured %d decode and %d mixed sizes of CUDA graphs in %.0f s.",
        len(buffers.sizes),
        len(buffers.mixed_sizes),
        time.monotonic() - started,
    )


def buffers_of(runner: ModelRunner) -> GraphBuffers:
    assert runner.layers.buffers
    return runner.layers.buffers


def replay_difference(captured: ModelRunner, prefill: StepPlan, plan: StepPlan) -> str:
    """Describe how a replay differs from the same launches made one by one, if it does."""
    uncaptured = runner_like(captured, UNCAPTURED)
    buffers_of(uncaptured).mixed_sizes = buffers_of(captured).mixed_sizes

    def logprobs_from(runner: ModelRunner) -> np.ndarray:
        # Captures have overwritten the pages, and each step advances any recurrent state.
        uncaptured.step(prefill)
        return np.nan_to_num(runner.step(plan).top_logprobs)

    expected = logprobs_from(uncaptured)
    actual = logprobs_from(captured)
    errors = np.abs(actual - expected).max(axis=1)
    if (errors <= 4 * TOLERANCES[captured.backend.activation_dtype]).all():
        return ""
    return f"a replay changed the log-probabilities of row {errors.argmax()} by {errors.max():.3g}"
