"""The context is fitted to the pool, and a lack of memory is explained."""

import pytest

from lora_serve.errors import ConfigError
from tests.local import LocalLLM, greedy

EIGHT_PAGES = "64KiB"
"""Two of them are the adapter budget, and the other six hold 96 tokens."""


@pytest.mark.parametrize("tp_size", [1, 2])
def test_the_models_own_limit_is_lowered_to_what_fits(model, caplog, tp_size):
    with LocalLLM(model, tp_size) as llm:
        page_bytes = llm.executor.shards[0].capacity.page_bytes
        (expected,) = llm.generate([[5] * 90], greedy(6))
    assert not caplog.records

    with LocalLLM(model, tp_size, pool_memory=8 * page_bytes) as llm:
        assert [shard.capacity.max_model_len for shard in llm.executor.shards] == [96] * tp_size
        (longest,) = llm.generate([[5] * 90], greedy(6))
    assert longest.tokens == expected.tokens
    assert "lowered from the model's 512 to 96" in caplog.text


def test_a_chosen_length_is_refused_with_the_one_that_fits(model):
    with pytest.raises(ConfigError, match=r"raise --pool-memory or lower --max-model-len to 96$"):
        LocalLLM(model, pool_memory=EIGHT_PAGES, max_model_len=97)
    LocalLLM(model, pool_memory=EIGHT_PAGES, max_model_len=96).close()


def test_a_pool_without_a_page_is_refused(model):
    with pytest.raises(ConfigError, match="no memory for KV; raise --pool-memory"):
        LocalLLM(model, pool_memory=100)


def test_a_pool_beyond_the_address_space_is_refused(model):
    with pytest.raises(ConfigError, match=r"not enough memory for a pool .*; lower --pool-memory"):
        LocalLLM(model, pool_memory="900PiB")
