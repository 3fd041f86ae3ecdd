"""Plans for steps that serve nobody: warm-up, self-checks and graph capture."""

from array import array
from collections.abc import Iterable, Iterator
from itertools import cycle, islice
from typing import NamedTuple

from lora_serve.engine.cache.adapter_cache import CachedAdapter
from lora_serve.engine.cache.spec import BLOCK_SIZE, CacheGroup
from lora_serve.engine.capacity import MAX_NUM_SCORED_TOKENS, Capacity
from lora_serve.engine.plan import StepPlan
from lora_serve.engine.request import Request
from lora_serve.engine.sampling_params import SamplingParams
from lora_serve.engine.sched.plan_builder import build_plan
from lora_serve.engine.sequence import ScheduledSeq, Sequence

_GREEDY = SamplingParams(temperature=0)
_COSTLIEST = SamplingParams(top_p=0.9, top_k=5, repetition_penalty=1.1, logprobs=1)


class DummySeq(NamedTuple):
    """A sequence that feeds `num_tokens` after `num_computed_tokens` others."""

    num_tokens: int
    num_computed_tokens: int = 0
    adapter: CachedAdapter | None = None
    params: SamplingParams = _GREEDY


def dummy_plan(
    dummies: Iterable[DummySeq],
    pages: range,
    cache_groups: tuple[CacheGroup, ...] = (CacheGroup(),),
) -> StepPlan:
    """Build a plan as real ones are built. Its KV goes to `pages`, over and over if they run out.

    Each sequence takes the next pages for all its blocks in every group, whatever the window. Its
    state is read and written in one block.
    """
    page_supply = cycle(pages)
    batch = []
    for index, dummy in enumerate(dummies):
        seq_len = dummy.num_computed_tokens + dummy.num_tokens
        request = Request(
            id="",
            prompt_token_ids=tuple((index + position) % 7 for position in range(seq_len)),
            params=dummy.params,
            adapter=None,
            seed=0,
            max_tokens=1,
            eos_token_ids=frozenset(),
        )
        seq = Sequence(request)
        seq.num_computed_tokens = dummy.num_computed_tokens
        seq.use_adapter(dummy.adapter)
        for group in cache_groups:
            seq.block_tables.append(_take_block_table(page_supply, group, seq_len))
        batch.append(ScheduledSeq(seq, dummy.num_tokens))
    return build_plan(batch, step_id=None)


def warm_up_plans(capacity: Capacity, adapter: CachedAdapter, pages: range) -> list[StepPlan]:
    """Return the largest steps that the scheduler can make: most sequences, and longest chunks."""
    num_seqs = min(capacity.max_num_seqs, capacity.max_num_batched_tokens)
    decodes = [
        DummySeq(1, adapter=None if index % 2 else adapter, params=_COSTLIEST)
        for index in range(num_seqs)
    ]
    if num_seqs > 1:  # Beside a greedy row, the sampler copies the logits of the others.
        decodes[-1] = decodes[-1]._replace(params=_GREEDY)

    max_chunk_len = min(capacity.max_model_len, capacity.max_num_batched_tokens)
    num_scored_tokens = min(max_chunk_len, MAX_NUM_SCORED_TOKENS)
    scoring = SamplingParams(prompt_logprobs=1)
    prefills = [DummySeq(num_scored_tokens, adapter=adapter, params=scoring)]
    token_budget = capacity.max_num_batched_tokens - num_scored_tokens
    while token_budget and len(prefills) < num_seqs:
        chunk_len = min(token_budget, max_chunk_len)
        prefills.append(DummySeq(chunk_len, adapter=adapter))
        token_budget -= chunk_len

    return [dummy_plan(batch, pages, capacity.cache_groups) for batch in (decodes, prefills)]


def small_plans(capacity: Capacity, adapter: CachedAdapter, pages: range) -> list[StepPlan]:
    """Return steps of one token and of a few, for each of which the CPU has kernels of its own."""
    chunk_len = min(BLOCK_SIZE, capacity.max_model_len, capacity.max_num_batched_tokens)
    seqs = [DummySeq(1, adapter=adapter), DummySeq(chunk_len, adapter=adapter)]
    return [dummy_plan([seq], pages, capacity.cache_groups) for seq in seqs]


def _take_block_table(pages: Iterator[int], group: CacheGroup, seq_len: int) -> "array[int]":
    if group.is_state:
        block = array("i", islice(pages, group.pages_per_block))
        return block + block
    return array("i", islice(pages, group.table_len(seq_len)))
