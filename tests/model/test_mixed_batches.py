"""Ways in which other servers have mixed up adapters, each checked against PEFT."""

import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.local import LocalLLM, assert_matches_peft, greedy
from tests.tiny import make_adapter, make_model

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
PROMPT = list(range(10, 21))
LONG_PROMPT = list(range(100))
BACKENDS = ["cpu", "portable"]


def run_together(llm, prompts, params, adapters):
    """With the adapters resident first, so that all rows are in the same steps."""
    llm.generate([[1]] * len(adapters), greedy(1), adapters)
    return llm.generate(prompts, params, adapters)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_base_row_beside_an_adapter_is_the_base(model, lora, backend):
    adapter = lora(r=16, target_modules=ATTENTION)
    with LocalLLM(model, kernel_backend=backend) as llm:
        (alone,) = llm.generate([PROMPT], greedy())
        for order in [None, adapter], [adapter, None]:
            completions = dict(
                zip(order, run_together(llm, [PROMPT] * 2, greedy(), order), strict=True)
            )
            assert completions[None].token_ids == alone.token_ids
            for choice, completion in completions.items():
                assert_matches_peft(model, choice, completion)


@pytest.fixture(scope="module")
def forty(lora):
    return [
        lora(seed=i, r=1 + i % 9, target_modules=["v_proj", "lm_head" if i % 3 else "up_proj"])
        for i in range(40)
    ]


@pytest.mark.parametrize("backend", BACKENDS)
def test_forty_adapters_through_two_slots(model, forty, backend):
    with LocalLLM(model, kernel_backend=backend, max_loras=2) as llm:
        completions = llm.generate([PROMPT] * 40, greedy(3, prompt_logprobs=1), forty)
        assert llm.stats().counters.num_evictions == 38
    for adapter, completion in zip(forty, completions, strict=True):
        assert_matches_peft(model, adapter, completion)


@pytest.mark.parametrize(("shards", "backend"), [(1, "cpu"), (2, "cpu"), (2, "portable")])
def test_ragged_ranks_and_the_base_in_one_batch(model, lora, shards, backend):
    adapters = [
        *(lora(seed=rank, r=rank, lora_alpha=rank) for rank in (1, 5, 8, 48, 65, 256)),
        None,
    ]
    with LocalLLM(model, shards, kernel_backend=backend) as llm:
        completions = run_together(llm, [PROMPT] * 7, greedy(3), adapters)
        assert len(llm.executor.plans[-1].adapters) == 6
    for adapter, completion in zip(adapters, completions, strict=True):
        assert_matches_peft(model, adapter, completion)


@pytest.mark.parametrize("order", ["AAB", "ABA", "A-A", "ABBBBBBB"])
def test_row_orders(model, lora, order):
    named = {"A": lora(seed=1), "B": lora(seed=2, r=9), "-": None}
    adapters, prompts = [named[letter] for letter in order], [[5 + i] for i in range(len(order))]
    with LocalLLM(model) as llm:
        for adapter, completion in zip(
            adapters, run_together(llm, prompts, greedy(3), adapters), strict=True
        ):
            assert_matches_peft(model, adapter, completion)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("scored", [(None, None), (2, None), (None, 2), (2, 2)])
def test_logit_rows_get_their_own_head_adapters(model, lora, backend, scored):
    adapters = [lora("head", seed) for seed in (1, 2)]
    with LocalLLM(model, kernel_backend=backend) as llm:
        params = [greedy(2, prompt_logprobs=top) for top in scored]
        completions = run_together(llm, [PROMPT[:3], PROMPT], params, adapters)
    for adapter, top, completion in zip(adapters, scored, completions, strict=True):
        assert len(completion.prompt_logprobs) == (
            len(completion.prompt_token_ids) - 1 if top else 0
        )
        assert_matches_peft(model, adapter, completion)


def test_a_small_adapter_inherits_nothing_from_the_one_before_it(model, lora):
    small = lora(r=4, target_modules=["q_proj"], lora_alpha=32)
    with LocalLLM(model, max_loras=1) as llm:
        llm.generate([PROMPT], greedy(), lora(r=16))
        (completion,) = llm.generate([PROMPT], greedy(), small)
        assert (
            len({entry.descriptor_page for plan in llm.executor.plans for entry in plan.adapters})
            == 1
        )
    assert_matches_peft(model, small, completion)


def test_loads_wait_while_long_decodes_hold_the_only_slots(model, lora):
    adapters = [lora(seed=seed) for seed in range(4)]
    with LocalLLM(model, max_loras=2) as llm:
        completions = llm.generate(
            [PROMPT] * 4, [greedy(60), greedy(50), greedy(4), greedy(4)], adapters
        )
    for adapter, completion in zip(adapters, completions, strict=True):
        assert_matches_peft(model, adapter, completion)


def test_an_overwritten_folder_reuses_nothing(model, lora):
    folder = lora(seed=1)
    with LocalLLM(model) as llm:
        first, again = (llm.generate([LONG_PROMPT], greedy(), folder)[0] for _ in range(2))
        shutil.copytree(lora(seed=2), folder, dirs_exist_ok=True)
        replaced, base = (
            llm.generate([LONG_PROMPT], greedy(), choice)[0] for choice in (folder, None)
        )
    assert [c.cached_tokens for c in (first, again, replaced, base)] == [0, 96, 0, 0]
    assert_matches_peft(model, folder, replaced)


@pytest.mark.parametrize("shards", [2, 3, 4])
def test_one_kv_head_on_several_shards_with_a_v_only_adapter(tmp_path, shards):
    model = make_model(tmp_path / "model", num_key_value_heads=1)
    adapter = make_adapter(tmp_path / "adapter", model, target_modules=["v_proj"])
    with LocalLLM(model, shards) as llm:
        assert_matches_peft(model, adapter, llm.generate([PROMPT], greedy(), adapter)[0])


def test_adapters_add_no_collective(model, lora):
    calls = []
    for adapter in None, lora("dora"), lora("embedding_and_head"), lora("larger_vocabulary"):
        with LocalLLM(model, 2) as llm:
            llm.generate([PROMPT], greedy(), adapter)
            calls.append(llm.collectives[0].calls)
    assert len(set(calls)) == 1 and calls[0] > 0


def test_mixtral_on_two_shards_loads_each_adapter_once_in_either_order(tmp_path):
    model = make_model(tmp_path / "model", "mixtral")
    choices = [
        None,
        *(make_adapter(tmp_path / name, model, seed) for seed, name in enumerate("ab")),
    ] * 2
    results = []
    for phases in ("sequential", "parallel", "sequential"), ("parallel", "sequential"):
        with LocalLLM(model, 2) as llm:
            for phase in phases:
                batches = [choices] if phase == "parallel" else [[choice] for choice in choices]
                results.append(
                    [
                        c.tokens
                        for b in batches
                        for c in llm.generate([PROMPT] * len(b), greedy(), b)
                    ]
                )
            assert llm.stats().counters.num_loads == 2
    assert all(result == results[0] for result in results)
    assert results[0][0] != results[0][1] != results[0][2]


def test_medusa_three_loras_and_the_base_from_ten_workers(model, lora):
    rng = random.Random(0)
    choices = [lora("medusa_v2"), lora(seed=1), lora(seed=2, r=16), lora("head", 3), None]
    jobs = [(rng.choices(range(256), k=rng.randint(1, 20)), choices[i % 5]) for i in range(100)]
    rng.shuffle(jobs)
    with LocalLLM(model) as llm:
        alone = [llm.generate([prompt], greedy(), choice)[0].tokens for prompt, choice in jobs]
    with LocalLLM(model) as llm, ThreadPoolExecutor(10) as workers:
        mixed = list(
            workers.map(lambda job: llm.generate([job[0]], greedy(), job[1])[0].tokens, jobs)
        )
        assert any(plan.drafters and len(plan.adapters) > 2 for plan in llm.executor.plans)
    assert mixed == alone
