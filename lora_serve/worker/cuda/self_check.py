"""Capturing a shard's graphs, and checking its kernels and graphs on the device before they serve."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
import torch

from lora_kernels.pool import Pool
from lora_serve.engine.cache.adapter_cache import CachedAdapter
from lora_serve.engine.cache.spec import BLOCK_SIZE, num_blocks_for
from lora_serve.engine.capacity import Capacity
from lora_serve.engine.dummy_batch import DummySeq, dummy_plan
from lora_serve.engine.plan import StepPlan, StepResult
from lora_serve.engine.sampling_params import SamplingParams
from lora_serve.errors import ConfigError, LoraServeError
from lora_serve.model.layers.linear import BuildContext
from lora_serve.worker.cuda import dummy_adapters
from lora_serve.worker.cuda.comparison import TOLERANCES, Comparison
from lora_serve.worker.cuda.device import Cuda
from lora_serve.worker.graphs import DecodeGraphs
from lora_serve.worker.memory import is_out_of_memory
from lora_serve.worker.model_runner import ModelRunner

logger = logging.getLogger(__name__)

NO_GRAPHS_VARIABLE = "LORA_SERVE_NO_CUDA_GRAPHS"
_KERNEL_REMEDIES = (
    "On an H100 or H200, try DISABLE_MMA_V3=1; "
    "--kernel-backend portable serves without the kernels, slowly"
)
_LONG_PROMPT = 520
"""Enough for the LoRA kernels' prefill tiling, and for attention to split the context afterwards."""
_SHORT_PROMPTS = (3, 1, 2)
_SCORED = SamplingParams(temperature=0, logprobs=5)


class WarmupContext(NamedTuple):
    """A shard at start-up. Its pool holds `kv_pages(capacity)`, and after them the stand-in `adapters`."""

    runner: ModelRunner
    parts: BuildContext
    pool: Pool
    capacity: Capacity
    adapters: list[CachedAdapter]
    step: Callable[[StepPlan], StepResult]


def kv_pages(capacity: Capacity) -> range:
    return range(sum(map(num_blocks_for, _prompt_lengths(capacity))))


def capture_and_check(stage: WarmupContext, cuda: Cuda) -> None:
    """Raises if a kernel is wrong, and leaves the runner without graphs if a replay is. All shards agree.

    The kernels run on their own before any capture, so that a failure is laid at the right door.
    """
    graphs = stage.runner.graphs = None
    cuda.release()
    if not _on_any_shard(stage, bool(os.environ.get(NO_GRAPHS_VARIABLE))):
        graphs = DecodeGraphs(
            stage.runner.decoder, stage.parts, stage.pool, stage.capacity, cuda.capture
        )
        graphs.mode = "imitate"
        stage.runner.graphs = graphs

    prefill, decode = check_plans(stage)
    with _explaining("the triton kernels failed on this GPU", _KERNEL_REMEDIES):
        _check_kernels(stage, [prefill, decode])
    cuda.release()  # What the reference used is no part of a step's peak.
    if not graphs:
        return

    with _explaining("a CUDA graph failed", f"{NO_GRAPHS_VARIABLE}=1 serves without graphs"):
        graphs.mode = "capture"
        for plan in capture_plans(stage, graphs.sizes):
            stage.step(plan)
        difference = _replay_difference(stage, graphs, decode)
    if _on_any_shard(stage, bool(difference)):
        logger.warning(
            "Serving without CUDA graphs: %s.", difference or "a replay was wrong on another shard"
        )
        stage.runner.graphs = None


def capture_plans(stage: WarmupContext, sizes: Sequence[int]) -> list[StepPlan]:
    """The largest come first, so that the others fit in their memory."""
    return [
        dummy_plan([DummySeq(1, 0, adapter)] * size, kv_pages(stage.capacity))
        for size in reversed(sizes)
        for adapter in (*reversed(stage.adapters), None)
    ]


def check_plans(stage: WarmupContext) -> tuple[StepPlan, StepPlan]:
    """A mixed prefill and the decode step after it: unlike any step that a graph was captured with."""
    lengths, pages = _prompt_lengths(stage.capacity), kv_pages(stage.capacity)
    attention, linears, rest = stage.adapters
    adapters = islice(cycle([linears, rest, attention, None, linears]), len(lengths))
    prompts = [
        DummySeq(length, 0, adapter, _SCORED)
        for length, adapter in zip(lengths, adapters, strict=True)
    ]
    following = [
        prompt._replace(num_tokens=1, num_computed_tokens=prompt.num_tokens) for prompt in prompts
    ]
    return dummy_plan(prompts, pages), dummy_plan(following, pages)


def _prompt_lengths(capacity: Capacity) -> list[int]:
    """None ends a block, so that the decode step's sequences get the same pages again."""
    longest = min(_LONG_PROMPT, capacity.max_model_len - 1, capacity.max_num_batched_tokens)
    lengths = [
        min(length, longest)
        for length in (longest - (longest % BLOCK_SIZE == 0), *_SHORT_PROMPTS, 1)
    ]
    return lengths[: capacity.max_num_batched_tokens]


def _check_kernels(stage: WarmupContext, plans: list[StepPlan]) -> None:
    kv_pool = Pool(stage.pool.layout, len(kv_pages(stage.capacity)), stage.parts.backend.device)
    comparison = Comparison(stage.parts.backend, kv_pool, dummy_adapters.MAX_RANK)
    with comparison.watching():
        for plan in plans:
            stage.step(plan)
    if _on_any_shard(stage, bool(comparison.differences)):
        what = "; ".join(comparison.differences.values()) or "another shard found a difference"
        raise ConfigError(
            f"the triton kernels disagree with plain PyTorch on this GPU: {what}. {_KERNEL_REMEDIES}"
        )


@contextmanager
def _explaining(what: str, remedy: str) -> Iterator[None]:
    """End start-up with a remedy. It cannot go on, since CUDA's errors persist and other shards wait."""
    try:
        yield
    except Exception as error:
        if isinstance(error, LoraServeError) or is_out_of_memory(error):
            raise
        logger.exception(what)
        first_line = str(error).strip().partition("\n")[0]
        raise ConfigError(f"{what} ({type(error).__name__}: {first_line}). {remedy}") from error


def _replay_difference(stage: WarmupContext, graphs: DecodeGraphs, decode: StepPlan) -> str:
    graphs.mode = "imitate"
    expected = np.nan_to_num(stage.step(decode).top_logprobs)
    graphs.mode = "replay"
    errors = np.abs(np.nan_to_num(stage.step(decode).top_logprobs) - expected).max(axis=1)
    if (errors <= 4 * TOLERANCES[stage.parts.backend.dtype]).all():
        return ""
    return f"a replay changed the log-probabilities of row {errors.argmax()} by {errors.max():.3g}"


def _on_any_shard(stage: WarmupContext, holds: bool) -> bool:
    flag = torch.tensor([int(holds)], device=stage.parts.backend.device)
    return any(map(bool, stage.parts.tp_group.all_gather(flag)))
