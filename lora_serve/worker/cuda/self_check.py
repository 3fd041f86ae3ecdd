"""The order of a GPU's start-up: check the kernels, capture the graphs, and check those."""

import logging
import os

from lora_serve.worker.cuda import dummy_adapters
from lora_serve.worker.cuda.capture import UNCAPTURED, buffers_of, capture_all, replay_difference
from lora_serve.worker.cuda.check_plans import check_plans, kv_pages
from lora_serve.worker.cuda.checking import explaining, on_any_worker, runner_like
from lora_serve.worker.cuda.device import Cuda
from lora_serve.worker.cuda.kernel_check import KERNEL_REMEDIES, check_kernels
from lora_serve.worker.graphs import GPU_MIXED_SIZES
from lora_serve.worker.model_runner import ModelRunner
from lora_serve.worker.startup.warmup import dummy_adapters_loaded

logger = logging.getLogger(__name__)

NO_GRAPHS_VARIABLE = "LORA_SERVE_NO_CUDA_GRAPHS"
_COMPARED = UNCAPTURED._replace(mixed_sizes=GPU_MIXED_SIZES[:1])
"""Has only one small mixed size, since the reference could not take a padded prefill."""
_ON_ANOTHER_SHARD = "a replay was wrong on another shard"


def check_and_capture(runner: ModelRunner, cuda: Cuda) -> ModelRunner:
    """Return a runner with CUDA graphs, or `runner` itself if they are off or a replay is wrong.

    A wrong kernel raises. The kernels run on their own before any capture, so that a failure is
    blamed on the right part. What one worker finds decides for all.
    """
    capacity = runner.capacity
    wants_graphs = not on_any_worker(runner, bool(os.environ.get(NO_GRAPHS_VARIABLE)))
    dummies = dummy_adapters.make_dummy_adapters(runner.model.shard.spec)
    with dummy_adapters_loaded(runner, dummies, first_page=kv_pages(capacity).stop) as adapters:
        plans = check_plans(capacity, adapters)
        with explaining("the triton kernels failed on this GPU", KERNEL_REMEDIES):
            check_kernels(runner, plans, _COMPARED if wants_graphs else None)
        cuda.release()  # What the reference used is no part of a step's peak.
        if not wants_graphs:
            return runner

        captured = runner_like(runner, UNCAPTURED._replace(capture=cuda.capture))
        with explaining("a CUDA graph failed", f"{NO_GRAPHS_VARIABLE}=1 serves without graphs"):
            capture_all(captured, adapters)
            decode_fault = replay_difference(captured, plans.prefill, plans.decode)
            mixed_fault = None
            if plans.mixed:
                mixed_fault = replay_difference(captured, plans.prefill, plans.mixed)

    if on_any_worker(runner, bool(decode_fault)):
        logger.warning("Serving without CUDA graphs: %s.", decode_fault or _ON_ANOTHER_SHARD)
        return runner
    if plans.mixed and on_any_worker(runner, bool(mixed_fault)):
        logger.warning("Serving prompts without CUDA graphs: %s.", mixed_fault or _ON_ANOTHER_SHARD)
        buffers_of(captured).mixed_sizes = ()
    return captured
