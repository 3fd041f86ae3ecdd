"""The dummy steps with which a GPU's kernels are checked and its graphs captured."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from typing import NamedTuple

import numpy as np

from lora_serve.engine.cache.adapter_cache import CachedAdapter
from lora_serve.engine.cache.spec import BLOCK_SIZE
from lora_serve.engine.capacity import Capacity
from lora_serve.engine.dummy_batch import DummySeq, dummy_plan
from lora_serve.engine.plan import StepPlan
from lora_serve.engine.sampling_params import SamplingParams
from lora_serve.worker.graphs import MAX_QUERY_LEN

_LONG_PROMPT_LEN = 520
"""Enough for the kernels of long prefills, and for attention to split the context later."""
_SHORT_PROMPT_LENS = (3, 1, 2, 1)
_MIXED_CHUNK_LEN = 11
"""Beside the short sequences, it leaves the smallest mixed graph one token of padding."""
_WITH_LOGPROBS = SamplingParams(temperature=0, logprobs=5)


class CheckPlans(NamedTuple):
    """A prefill and two steps that can follow it. No graph is captured with steps like them."""

    prefill: StepPlan
    decode: StepPlan
    mixed: StepPlan | None
    """The long sequence feeds its last tokens again. It is None if none can be so long."""


def kv_pages(capacity: Capacity) -> range:
    """Return the pages for the checks' KV and state. The dummy adapters lie after them."""
    num_pages = sum(
        group.pages_per_block if group.is_state else group.table_len(length)
        for length in _prompt_lens(capacity)
        for group in capacity.cache_groups
    )
    return range(num_pages)


def capture_plans(
    capacity: Capacity, adapters: Sequence[CachedAdapter], size: int, *, is_mixed: bool
) -> list[StepPlan]:
    """Return a plan for each variant of one size of graph, the costliest first."""
    chunk_len = min(size, capacity.max_model_len) if is_mixed else 1
    lengths = [min(chunk_len, size - first) for first in range(0, size, chunk_len)]
    return [
        _plan(capacity, [DummySeq(length, adapter=adapter) for length in lengths])
        for adapter in (*reversed(adapters), None)
    ]


def check_plans(capacity: Capacity, adapters: Sequence[CachedAdapter]) -> CheckPlans:
    """Return the steps in which one long sequence and a few short ones mix all the adapters."""
    on_attention, on_linears, with_gains = adapters
    in_turn = cycle([on_linears, with_gains, on_attention, None, on_linears])
    prefills = []
    decodes = []
    for length, adapter in zip(_prompt_lens(capacity), in_turn, strict=False):
        prefill = DummySeq(length, adapter=adapter, params=_WITH_LOGPROBS)
        prefills.append(prefill)
        decodes.append(prefill._replace(num_tokens=1, num_computed_tokens=length))

    long, *short = decodes
    seq_len = long.num_computed_tokens + 1
    chunk_len = min(_MIXED_CHUNK_LEN, seq_len, capacity.max_num_batched_tokens)
    chunk = long._replace(num_tokens=chunk_len, num_computed_tokens=seq_len - chunk_len)
    return CheckPlans(
        prefill=_ending_in_drafts(_plan(capacity, prefills)),
        decode=_plan(capacity, decodes),
        mixed=_plan(capacity, [chunk, *short]) if chunk_len > MAX_QUERY_LEN else None,
    )


def _ending_in_drafts(plan: StepPlan) -> StepPlan:
    """Keep each prompt's last token out of its state, since drafts have code of their own."""
    return replace(plan, state_lens=np.maximum(plan.state_lens - 1, 1))


def _plan(capacity: Capacity, dummies: Sequence[DummySeq]) -> StepPlan:
    return dummy_plan(dummies, kv_pages(capacity), capacity.cache_groups)


def _prompt_lens(capacity: Capacity) -> list[int]:
    """Choose lengths that end no block, so that the later steps get the same pages again."""
    longest = min(_LONG_PROMPT_LEN, capacity.max_model_len - 1, capacity.max_num_batched_tokens)
    if longest % BLOCK_SIZE == 0:
        longest -= 1
    lengths = [longest, *(min(length, longest) for length in _SHORT_PROMPT_LENS)]
    return lengths[: capacity.max_num_batched_tokens]
