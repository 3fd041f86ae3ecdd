"""Sliding-window layers give their pages back, and no result changes."""

import random

import pytest

from lora_serve.engine.cache.spec import CacheGroup, num_blocks_for
from tests.local import LocalLLM, assert_matches_peft, greedy
from tests.tiny import make_adapter, make_model

SLIDING = "sliding_attention"
MIXED_LAYERS = {
    "use_sliding_window": True,
    "sliding_window": 21,
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, SLIDING, "full_attention", SLIDING, SLIDING],
    "head_dim": 32,
}


def random_prompt(length):
    return random.Random(length).choices(range(256), k=length)


def poison_the_spare_page(llm):
    for worker in llm.executor.shards:
        worker.pool.kv[worker.pool.spare_page] = float("nan")


def most_pages_named(llm):
    spare_page = llm.executor.shards[0].capacity.spare_page
    return max(len(set(plan.block_tables.tolist()) - {spare_page}) for plan in llm.executor.plans)


@pytest.mark.parametrize(("backend", "tp_size"), [("cpu", 1), ("cpu", 2), ("portable", 1)])
def test_full_and_sliding_layers_share_the_pool(tmp_path, backend, tp_size):
    model = make_model(tmp_path / "model", "qwen2", **MIXED_LAYERS)
    adapters = [make_adapter(tmp_path / "adapter", model), None]
    prompts = [random_prompt(150), random_prompt(37)]
    with LocalLLM(model, tp_size, kernel_backend=backend, max_num_batched_tokens=24) as llm:
        poison_the_spare_page(llm)
        groups = llm.executor.shards[0].capacity.cache_groups
        first = llm.generate(prompts, greedy(20), adapters)
        again = llm.generate(prompts, greedy(20), adapters)

    assert groups == (CacheGroup(window=21, pages_per_block=4), CacheGroup(None, 1))
    assert [completion.cached_tokens for completion in again] == [144, 32]
    for adapter, completion in zip(adapters * 2, first + again, strict=True):
        assert_matches_peft(model, adapter, completion)


def test_a_window_of_512_at_8000_tokens_needs_under_a_quarter_of_the_pages(tmp_path):
    settings = {"sliding_window": 512, "max_position_embeddings": 8192, "num_hidden_layers": 1}
    model = make_model(tmp_path / "model", "mistral", **settings)
    prompt = random_prompt(8000)
    quarter = num_blocks_for(len(prompt)) // 4

    with LocalLLM(model) as llm:
        page_bytes = llm.executor.shards[0].capacity.page_bytes
    with LocalLLM(model, pool_memory=quarter * page_bytes, max_model_len=8192) as llm:
        poison_the_spare_page(llm)
        (completion,) = llm.generate([prompt], greedy(4))
        assert most_pages_named(llm) <= num_blocks_for(512 + 512) + 1  # a window and a chunk
    assert_matches_peft(model, None, completion)
