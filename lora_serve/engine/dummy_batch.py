"""Plans for steps that serve nobody: warm-up, self-checks and graph capture."""

from array import array
from collections.abc import Iterable
from itertools import cycle, islice
from typing import NamedTuple

from lora_serve.engine.cache.adapter_cache import CachedAdapter
from lora_serve.engine.capacity import MAX_NUM_SCORED_TOKENS, Capacity, num_blocks_for
from lora_serve.engine.plan import StepPlan, build_plan
from lora_serve.engine.request import Request, SamplingParams
from lora_serve.engine.sched.sequence import Sequence

_GREEDY = SamplingParams(temperature=0)
_COSTLIEST = SamplingParams(top_p=0.9, top_k=5, repetition_penalty=1.1, logprobs=1)


class DummySeq(NamedTuple):
    """A sequence that feeds `rows` tokens after `computed` others."""

    num_tokens: int
    num_computed_tokens: int = 0
    adapter: CachedAdapter | None = None
    params: SamplingParams = _GREEDY


def dummy_plan(stand_ins: Iterable[DummySeq], pages: range) -> StepPlan:
    """Built by the function that builds real plans. It scribbles on `pages`, reusing them if they run out."""
    supply, chunks = cycle(pages), []
    for number, (rows, computed, adapter, params) in enumerate(stand_ins):
        prompt = tuple((number + position) % 7 for position in range(computed + rows))
        request = Request(
            id="",
            prompt_token_ids=prompt,
            params=params,
            adapter=None,
            seed=0,
            max_tokens=1,
            eos_token_ids=frozenset(),
        )
        sequence = Sequence(request)
        sequence.num_computed_tokens, sequence.adapter = computed, adapter
        sequence.block_table = array("i", islice(supply, num_blocks_for(len(prompt))))
        chunks.append((sequence, rows))
    return build_plan(chunks)


def warm_up_plans(capacity: Capacity, adapter: CachedAdapter, pages: range) -> list[StepPlan]:
    """The largest steps that the scheduler can make: the most sequences, and the longest chunks."""
    sequences = min(capacity.max_num_seqs, capacity.max_num_batched_tokens)
    widest = [DummySeq(1, 0, adapter if i % 2 == 0 else None, _COSTLIEST) for i in range(sequences)]

    longest = min(capacity.max_model_len, capacity.max_num_batched_tokens)
    scored = DummySeq(
        min(longest, MAX_NUM_SCORED_TOKENS), 0, adapter, SamplingParams(prompt_logprobs=1)
    )
    whole, rest = divmod(capacity.max_num_batched_tokens - scored.num_tokens, longest)
    chunks = [scored, *(DummySeq(rows, 0, adapter) for rows in [longest] * whole + [rest] if rows)]
    return [dummy_plan(widest, pages), dummy_plan(chunks[:sequences], pages)]
