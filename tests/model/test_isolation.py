"""On the CPU backend, nothing but the request itself decides a single bit of its result."""

import random

import numba
import pytest

from lora_kernels.cpu.runtime import launch
from lora_serve import SamplingParams
from lora_serve.engine.cache import snapshots
from tests.local import LocalLLM, greedy
from tests.tiny import VARIANTS, make_medusa, make_model
from tests.tiny_configs import FAMILIES

SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 1.0},
    {"temperature": 0.8, "top_p": 0.9, "top_k": 40, "min_p": 0.01},
    {"temperature": 0.5, "repetition_penalty": 1.2, "frequency_penalty": 0.3, "logit_bias": {5: 2}},
    {"temperature": 0, "prompt_logprobs": 4},
]
ADAPTERS = [
    "plain",
    "patterns",
    "dora",
    "embedding_and_head",
    "larger_vocabulary",
    "medusa_with_lora",
]
SAMPLE = [
    ("llama", "auto", 1),
    ("llama", "float32", 3),
    ("mixtral", "float32", 2),
    ("mistral", "bfloat16", 1),
    ("qwen3_moe", "auto", 1),
    ("qwen3_5_text", "auto", 1),
    ("qwen3_5_moe_text", "float32", 2),
    ("gemma2", "bfloat16", 2),
    ("gemma4_text", "auto", 1),
    ("phi3_longrope", "auto", 1),
]
REST = [
    pytest.param(family, dtype, shards, marks=pytest.mark.exhaustive)
    for family in (*FAMILIES, "phi3_longrope")
    for dtype in ("auto", "float32", "bfloat16")
    for shards in (1, 2, 3)
    if (family, dtype, shards) not in SAMPLE
]


def bits(completions):
    return [(completion.tokens, completion.prompt_logprobs) for completion in completions]


@pytest.mark.parametrize(("family", "dtype", "shards"), SAMPLE + REST)
def test_batch_chunks_cache_and_preemption_change_no_bit(
    tmp_path, monkeypatch, family, dtype, shards
):
    # So that even these short prompts keep a snapshot of any recurrent state.
    monkeypatch.setattr(snapshots, "END_MARGIN", 1)
    monkeypatch.setattr(snapshots, "MIN_END_GAIN", 16)
    model, rng = make_model(tmp_path / "model", family), random.Random(0)
    made = [None, *(VARIANTS[name](tmp_path / name, model) for name in ADAPTERS)]
    adapters = made * 2
    prompts = [rng.choices(range(256), k=rng.randint(1, 50)) for _ in adapters]
    params = [
        SamplingParams(max_tokens=24, seed=i, logprobs=i % 4, ignore_eos=True, **SAMPLINGS[i % 5])
        for i in range(len(adapters))
    ]

    with LocalLLM(model, shards, dtype=dtype) as llm:
        jobs = zip(prompts, params, adapters, strict=True)
        alone = bits(
            llm.generate([prompt], setting, adapter)[0] for prompt, setting, adapter in jobs
        )
        crowd = bits(llm.generate([[9] * 30], greedy(50)))
        cached = llm.generate(prompts, params, adapters)
        assert sum(completion.cached_tokens for completion in cached) > 100
        assert bits(cached) == alone
        capacity = llm.executor.shards[0].capacity
        largest = max(
            len(r.pages) for r in llm._engine._core.scheduler.adapter_cache.adapters.values()
        )

    with LocalLLM(model, shards, dtype=dtype) as llm:
        assert bits(llm.generate(prompts[::-1], params[::-1], adapters[::-1]))[::-1] == alone

    num_cache_pages = min(8 * capacity.num_pages_for(1), 2 * capacity.num_pages_for(80))
    tight = {
        "pool_memory": (largest + num_cache_pages) * capacity.page_bytes,
        "max_model_len": 80,
        "max_num_batched_tokens": 13,
    }
    with LocalLLM(model, shards, dtype=dtype, **tight) as llm:
        jobs = [prompts + [[9] * 30] * 12, params + [greedy(50)] * 12, adapters + [None] * 12]
        assert bits(llm.generate(*jobs)) == alone + crowd * 12
        counters = llm.stats().counters
        assert counters.num_preemptions and counters.num_evictions


def test_the_thread_count_changes_no_bit(model, lora, monkeypatch):
    """A launch is cut into a part for each thread, however many cores there are."""
    adapters = [lora(), lora("dora"), lora("saved_head", seed=1), lora(r=70, seed=2), None]
    prompts = [list(range(length)) for length in (40, 3, 17, 70, 9)]
    params = SamplingParams(max_tokens=4, seed=1, logprobs=3, prompt_logprobs=1, ignore_eos=True)
    run_launches = launch._run
    counts_used = []

    def note_and_run(threads, launches):
        counts_used.append(threads)
        run_launches(threads, launches)

    def generate_with(threads):
        counts_used.clear()
        monkeypatch.setattr(numba, "get_num_threads", lambda: threads)
        with LocalLLM(model) as llm:
            completions = llm.generate(prompts, params, adapters)
        assert set(counts_used) == {threads}
        return bits(completions)

    monkeypatch.setattr(launch, "_run", note_and_run)
    alone = generate_with(1)
    for threads in 2, 5, 16:
        assert generate_with(threads) == alone


@pytest.mark.parametrize(
    ("version", "heads", "shards"), [(1, 1, 1), (2, 5, 1), (1, 3, 2), (2, 2, 2)]
)
def test_medusa_changes_no_bit(model, lora, version, heads, shards):
    plain, drafting = lora(seed=3), make_medusa(lora(seed=3), model, version, heads)
    params = [
        SamplingParams(max_tokens=30, seed=i, logprobs=2, ignore_eos=True, **s)
        for i, s in enumerate(SAMPLINGS)
    ]
    params += [
        SamplingParams(max_tokens=30, seed=1, temperature=t, logprobs=2, top_k=2) for t in (0, 0.3)
    ]
    prompts = [[7 + i] * 12 for i in range(len(params))]
    with LocalLLM(model, shards) as llm:
        expected, drafted = (
            llm.generate(prompts, params, adapter) for adapter in (plain, drafting)
        )
    assert bits(drafted) == bits(expected)
    assert sum(c.drafted_tokens for c in drafted) > sum(c.accepted_tokens for c in drafted) > 0
