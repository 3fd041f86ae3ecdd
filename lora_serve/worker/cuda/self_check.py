"""Checks a worker's kernels on its GPU, captures its graphs, and checks those too."""

import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from lora_kernels.interface import Backend
from lora_kernels.pool import Pool
from lora_serve.engine.cache.adapter_cache import CachedAdapter
from lora_serve.engine.plan import StepPlan
from lora_serve.errors import ConfigError, LoraServeError
from lora_serve.worker.cuda import dummy_adapters
from lora_serve.worker.cuda.check_plans import CheckPlans, capture_plans, check_plans, kv_pages
from lora_serve.worker.cuda.comparison import HAVE_SIMPLER_WAYS, TOLERANCES, ComparingBackend
from lora_serve.worker.cuda.device import Cuda
from lora_serve.worker.graphs import GPU_MIXED_SIZES, GPU_SIZES, GraphBuffers, GraphConfig
from lora_serve.worker.model_runner import ModelRunner
from lora_serve.worker.startup.memory import is_out_of_memory
from lora_serve.worker.startup.warmup import dummy_adapters_loaded

logger = logging.getLogger(__name__)

NO_GRAPHS_VARIABLE = "LORA_SERVE_NO_CUDA_GRAPHS"
UNCAPTURED = GraphConfig(
    capture=lambda run_layers: run_layers, sizes=GPU_SIZES, mixed_sizes=GPU_MIXED_SIZES
)
"""Makes the very launches that the graphs would hold, but one by one."""
_COMPARED = UNCAPTURED._replace(mixed_sizes=GPU_MIXED_SIZES[:1])
"""The same with one small mixed size, since the reference could not take a padded prefill."""
_HOPPER_REMEDY = "On an H100 or H200, try DISABLE_MMA_V3=1"
_KERNEL_REMEDIES = f"{_HOPPER_REMEDY}; --kernel-backend portable serves without the kernels, slowly"
_ON_ANOTHER_SHARD = "a replay was wrong on another shard"
CAPTURE_SECONDS = 25
"""After so long, no more sizes of mixed graphs are captured. A start-up may capture twice."""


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
        with explaining("the triton kernels failed on this GPU", _KERNEL_REMEDIES):
            _check_kernels(runner, plans, _COMPARED if wants_graphs else None)
        cuda.release()  # What the reference used is no part of a step's peak.
        if not wants_graphs:
            return runner

        captured = runner_like(runner, UNCAPTURED._replace(capture=cuda.capture))
        with explaining("a CUDA graph failed", f"{NO_GRAPHS_VARIABLE}=1 serves without graphs"):
            _capture_all(captured, adapters)
            decode_fault = _replay_difference(captured, plans.prefill, plans.decode)
            mixed_fault = None
            if plans.mixed:
                mixed_fault = _replay_difference(captured, plans.prefill, plans.mixed)

    if on_any_worker(runner, bool(decode_fault)):
        logger.warning("Serving without CUDA graphs: %s.", decode_fault or _ON_ANOTHER_SHARD)
        return runner
    if plans.mixed and on_any_worker(runner, bool(mixed_fault)):
        logger.warning("Serving prompts without CUDA graphs: %s.", mixed_fault or _ON_ANOTHER_SHARD)
        _buffers(captured).mixed_sizes = ()
    return captured


def runner_like(
    runner: ModelRunner, graph_config: GraphConfig | None, backend: Backend | None = None
) -> ModelRunner:
    """Return a runner of the same model and pool, with other graphs or another backend."""
    backend = backend or runner.backend
    return ModelRunner(runner.model, backend, runner.lora_manager, runner.capacity, graph_config)


def _check_kernels(
    runner: ModelRunner, plans: CheckPlans, graph_config: GraphConfig | None
) -> None:
    """Compare the kernels with plain PyTorch. A wrong one gives way to a simpler, or raises."""
    differences = _find_differences(runner, plans, graph_config)
    if not on_any_worker(runner, bool(differences)):
        return
    suspects = [name for name in HAVE_SIMPLER_WAYS if on_any_worker(runner, name in differences)]
    remedies = [remedy for name in suspects if (remedy := runner.backend.simplify(name))]
    if remedies:
        first_finding = _describe(differences)
        differences = _find_differences(runner, plans, graph_config)
        if not on_any_worker(runner, bool(differences)):
            logger.warning(
                "Serving more slowly: %s. On this GPU, %s. %s.",
                "; ".join(remedies),
                first_finding,
                _HOPPER_REMEDY,
            )
            return
    raise ConfigError(
        f"the triton kernels disagree with plain PyTorch on this GPU: {_describe(differences)}. "
        f"{_KERNEL_REMEDIES}"
    )


def _find_differences(
    runner: ModelRunner, plans: CheckPlans, graph_config: GraphConfig | None
) -> dict[str, str]:
    pool_layout = runner.lora_manager.pool.layout
    kv_pool = Pool(pool_layout, len(kv_pages(runner.capacity)), runner.backend.device)
    backend = ComparingBackend(runner.backend, kv_pool, dummy_adapters.MAX_RANK)
    comparing = runner_like(runner, graph_config, backend)
    for plan in filter(None, plans):
        comparing.step(plan)
    return backend.differences


def _describe(differences: dict[str, str]) -> str:
    return "; ".join(differences.values()) or "another shard found a difference"


def _capture_all(runner: ModelRunner, adapters: Sequence[CachedAdapter]) -> None:
    """Capture the graphs by running a step for each, and leave out what there is no time for.

    The largest come first, so that the others fit in their memory. A step whose mixed size is
    left out is padded to the next, so the powers of two come before the sizes between them.
    """
    started = time.monotonic()
    deadline = started + CAPTURE_SECONDS
    buffers = _buffers(runner)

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


def _buffers(runner: ModelRunner) -> GraphBuffers:
    assert runner.layers.buffers
    return runner.layers.buffers


def _replay_difference(captured: ModelRunner, prefill: StepPlan, plan: StepPlan) -> str:
    """Describe how a replay differs from the same launches made one by one, if it does."""
    uncaptured = runner_like(captured, UNCAPTURED)
    _buffers(uncaptured).mixed_sizes = _buffers(captured).mixed_sizes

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


@contextmanager
def explaining(what: str, remedy: str) -> Iterator[None]:
    """End start-up with a remedy, since CUDA's errors persist and the other workers wait."""
    try:
        yield
    except Exception as error:
        if isinstance(error, LoraServeError) or is_out_of_memory(error):
            raise
        logger.exception(what)
        first_line = str(error).strip().partition("\n")[0]
        raise ConfigError(f"{what} ({type(error).__name__}: {first_line}). {remedy}") from error


def on_any_worker(runner: ModelRunner, holds: bool) -> bool:
    own = torch.tensor([int(holds)], device=runner.backend.device)
    return any(bool(flag) for flag in runner.model.tp_group.all_gather(own))
