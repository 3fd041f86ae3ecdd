"""Checks a worker's kernels on its GPU, captures its graphs, and checks those too."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import cycle
from typing import NamedTuple

import numpy as np
import torch

from lora_kernels.interface import Backend
from lora_kernels.pool import Pool
from lora_serve.engine.cache.adapter_cache import CachedAdapter
from lora_serve.engine.cache.spec import BLOCK_SIZE
from lora_serve.engine.capacity import Capacity
from lora_serve.engine.dummy_batch import DummySeq, dummy_plan
from lora_serve.engine.plan import StepPlan
from lora_serve.engine.sampling_params import SamplingParams
from lora_serve.errors import ConfigError, LoraServeError
from lora_serve.worker.cuda import dummy_adapters
from lora_serve.worker.cuda.comparison import HAVE_SIMPLER_WAYS, TOLERANCES, ComparingBackend
from lora_serve.worker.cuda.device import Cuda
from lora_serve.worker.graphs import GPU_SIZES, GraphConfig
from lora_serve.worker.model_runner import ModelRunner
from lora_serve.worker.startup.memory import is_out_of_memory
from lora_serve.worker.startup.warmup import dummy_adapters_loaded

logger = logging.getLogger(__name__)

NO_GRAPHS_VARIABLE = "LORA_SERVE_NO_CUDA_GRAPHS"
UNCAPTURED = GraphConfig(capture=lambda run_layers: run_layers, sizes=GPU_SIZES)
"""Makes the very launches that the graphs would hold, but one by one."""
_HOPPER_REMEDY = "On an H100 or H200, try DISABLE_MMA_V3=1"
_KERNEL_REMEDIES = f"{_HOPPER_REMEDY}; --kernel-backend portable serves without the kernels, slowly"
_LONG_PROMPT_LEN = 520
"""Enough for the LoRA kernels' prefill tiling, and for attention to split the context later."""
_SHORT_PROMPT_LENS = (3, 1, 2, 1)
_WITH_LOGPROBS = SamplingParams(temperature=0, logprobs=5)


class CheckPlans(NamedTuple):
    """A mixed prefill and the decode step after it. No graph is captured with steps like them."""

    prefill: StepPlan
    decode: StepPlan


def check_and_capture(runner: ModelRunner, cuda: Cuda) -> ModelRunner:
    """Return a runner with CUDA graphs, or `runner` itself if they are off or a replay is wrong.

    A wrong kernel raises. The kernels run on their own before any capture, so that a failure is
    laid at the right door. What one worker finds decides for all.
    """
    capacity = runner.capacity
    wants_graphs = not on_any_worker(runner, bool(os.environ.get(NO_GRAPHS_VARIABLE)))
    dummies = dummy_adapters.make_dummy_adapters(runner.model.shard.spec)
    with dummy_adapters_loaded(runner, dummies, first_page=kv_pages(capacity).stop) as adapters:
        plans = check_plans(capacity, adapters)
        with explaining("the triton kernels failed on this GPU", _KERNEL_REMEDIES):
            _check_kernels(runner, plans, UNCAPTURED if wants_graphs else None)
        cuda.release()  # What the reference used is no part of a step's peak.
        if not wants_graphs:
            return runner

        captured = runner_like(runner, GraphConfig(cuda.capture, GPU_SIZES))
        assert captured.layers.buffers
        with explaining("a CUDA graph failed", f"{NO_GRAPHS_VARIABLE}=1 serves without graphs"):
            for plan in capture_plans(capacity, adapters, captured.layers.buffers.sizes):
                captured.step(plan)
            difference = _replay_difference(captured, plans)

    if on_any_worker(runner, bool(difference)):
        reason = difference or "a replay was wrong on another shard"
        logger.warning("Serving without CUDA graphs: %s.", reason)
        return runner
    return captured


def runner_like(
    runner: ModelRunner, graph_config: GraphConfig | None, backend: Backend | None = None
) -> ModelRunner:
    """Return a runner of the same model and pool, with other graphs or another backend."""
    backend = backend or runner.backend
    return ModelRunner(runner.model, backend, runner.lora_manager, runner.capacity, graph_config)


def kv_pages(capacity: Capacity) -> range:
    """Return the pages for the checks' KV and state. The dummy adapters lie after them."""
    num_pages = sum(
        group.pages_per_block if group.is_state else group.table_len(length)
        for length in _prompt_lens(capacity)
        for group in capacity.cache_groups
    )
    return range(num_pages)


def capture_plans(
    capacity: Capacity, adapters: Sequence[CachedAdapter], sizes: Sequence[int]
) -> list[StepPlan]:
    """Return a plan for each graph. The largest come first, so the others fit in their memory."""
    return [
        _plan(capacity, [DummySeq(1, adapter=adapter)] * size)
        for size in reversed(sizes)
        for adapter in (*reversed(adapters), None)
    ]


def check_plans(capacity: Capacity, adapters: Sequence[CachedAdapter]) -> CheckPlans:
    on_attention, on_linears, with_gains = adapters
    mixed = cycle([on_linears, with_gains, on_attention, None, on_linears])
    prefills = []
    decodes = []
    for length, adapter in zip(_prompt_lens(capacity), mixed, strict=False):
        prefill = DummySeq(length, adapter=adapter, params=_WITH_LOGPROBS)
        prefills.append(prefill)
        decodes.append(prefill._replace(num_tokens=1, num_computed_tokens=length))
    return CheckPlans(_ending_in_drafts(_plan(capacity, prefills)), _plan(capacity, decodes))


def _ending_in_drafts(plan: StepPlan) -> StepPlan:
    """Keep each prompt's last token out of its state, since drafts have code of their own."""
    return replace(plan, state_lens=np.maximum(plan.state_lens - 1, 1))


def _plan(capacity: Capacity, dummies: Sequence[DummySeq]) -> StepPlan:
    return dummy_plan(dummies, kv_pages(capacity), capacity.cache_groups)


def _prompt_lens(capacity: Capacity) -> list[int]:
    """Choose lengths that end no block, so that the decode step gets the same pages again."""
    longest = min(_LONG_PROMPT_LEN, capacity.max_model_len - 1, capacity.max_num_batched_tokens)
    if longest % BLOCK_SIZE == 0:
        longest -= 1
    lengths = [longest, *(min(length, longest) for length in _SHORT_PROMPT_LENS)]
    return lengths[: capacity.max_num_batched_tokens]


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
    for plan in plans:
        comparing.step(plan)
    return backend.differences


def _describe(differences: dict[str, str]) -> str:
    return "; ".join(differences.values()) or "another shard found a difference"


def _replay_difference(captured: ModelRunner, plans: CheckPlans) -> str:
    """Describe how a replay differs from the same launches made one by one, if it does."""
    uncaptured = runner_like(captured, UNCAPTURED)

    def decode_with(runner: ModelRunner) -> np.ndarray:
        # Captures have overwritten the pages, and each decode step advances any recurrent state.
        uncaptured.step(plans.prefill)
        return np.nan_to_num(runner.step(plans.decode).top_logprobs)

    expected = decode_with(uncaptured)
    actual = decode_with(captured)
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
