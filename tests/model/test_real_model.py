"""SmolLM2-135M, with its 9 heads and 3 KV heads and the example adapters, and Granite 4.0."""

from pathlib import Path

import pytest

from lora_serve import LLM
from lora_serve.checkpoint.locate import ModelLocation
from tests.local import LocalLLM, error_against, greedy
from tests.tiny import logprobs_of, make_adapter, reference_model

EXAMPLES = sorted(Path(__file__).parents[2].glob("examples/adapters/*"))
CHAT = [{"role": "user", "content": "Why is the sea salty?"}]
OPTIONS = {"pool_memory": "256MiB", "max_model_len": 256}


@pytest.fixture(scope="module")
def adapters(real_model, tmp_path_factory):
    settings = {
        "r": 21,
        "lora_alpha": 2,
        "use_rslora": True,
        "target_modules": ["k_proj", "down_proj", "lm_head"],
    }
    return [None, *EXAMPLES, make_adapter(tmp_path_factory.mktemp("head"), real_model, **settings)]


def test_a_mixed_batch_matches_peft_on_one_two_and_three_shards(real_model, adapters):
    batches = []
    for shards in 1, 2, 3:
        with LocalLLM(real_model, shards, **OPTIONS) as llm:
            batches.append(llm.chat([CHAT] * len(adapters), greedy(8, prompt_logprobs=1), adapters))
            assert llm.chat(CHAT, greedy(8), adapters[1])[0].tokens == batches[-1][1].tokens
    assert len({completion.tokens[0].logprob for completion in batches[0]}) == len(adapters) == 5
    for adapter, *completions in zip(adapters, *batches, strict=True):
        expected = logprobs_of(
            reference_model(real_model, adapter),
            [*completions[0].prompt_token_ids, *completions[0].token_ids],
        )
        assert max(error_against(expected, completion) for completion in completions) < 1e-3


def test_sixteen_bit_weights_give_the_same_bits_alone_and_batched(real_model):
    choices, params = [None, *EXAMPLES], greedy(16, temperature=0.7, top_p=0.9, seed=3)
    with LLM(real_model, max_num_batched_tokens=23, **OPTIONS) as llm:
        batched = llm.chat([CHAT] * len(choices), params, choices)
        alone = [llm.chat(CHAT, params, choice)[0] for choice in choices]
    assert all(completion.cached_tokens for completion in alone)
    assert [completion.tokens for completion in alone] == [
        completion.tokens for completion in batched
    ]
    assert len({completion.text for completion in alone}) == 4


@pytest.mark.exhaustive
def test_granite_matches_peft_on_one_and_two_shards(tmp_path):
    model = ModelLocation.find("ibm-granite/granite-4.0-350m").folder(weights=True)
    adapters = [make_adapter(tmp_path / name, model, seed) for seed, name in enumerate("ab")]
    adapters.append(None)
    batches = []
    for shards in 1, 2:
        with LocalLLM(model, shards, **OPTIONS) as llm:
            batches.append(llm.chat([CHAT] * len(adapters), greedy(8, prompt_logprobs=1), adapters))
    assert len({completion.tokens[0].logprob for completion in batches[0]}) == len(adapters)
    for adapter, *completions in zip(adapters, *batches, strict=True):
        tokens = [*completions[0].prompt_token_ids, *completions[0].token_ids]
        expected = logprobs_of(reference_model(model, adapter), tokens)
        assert max(error_against(expected, completion) for completion in completions) < 1e-3
