"""Phi-3's change of rotary table, against transformers."""

import random

import pytest
import torch

from tests.local import LocalLLM, greedy
from tests.tiny import make_adapter, make_model, reference_model
from tests.tiny_configs import LONG_ROPE_LEN

TEXT = random.Random(0).choices(range(256), k=2 * LONG_ROPE_LEN)


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("phi3"), "phi3_longrope")


def test_generation_across_the_limit_matches_transformers(phi, tmp_path):
    adapter = make_adapter(tmp_path, phi)
    prompts = [TEXT[: LONG_ROPE_LEN + extra] for extra in (-5, -1, 0, 1)]
    with LocalLLM(phi, max_num_batched_tokens=24) as llm:
        completions = llm.generate(prompts, greedy(10), adapter)

    reference = reference_model(phi, adapter)
    for prompt, completion in zip(prompts, completions, strict=True):
        generated = reference.generate(
            input_ids=torch.tensor([prompt]),
            max_new_tokens=10,
            do_sample=False,
            eos_token_id=None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        assert completion.token_ids == generated.sequences[0, len(prompt) :].tolist()
        for token, logits in zip(completion.tokens, generated.logits, strict=True):
            expected = logits[0].log_softmax(-1)[token.id].item()
            assert token.logprob == pytest.approx(expected, abs=1e-3)


def test_drafts_up_to_the_limit_and_beyond_change_no_bit(phi, tmp_path, make_zero_drafter):
    heads = make_zero_drafter(tmp_path, phi, heads=3)
    params = greedy(16, logit_bias={0: 100})
    prompts = [TEXT[: LONG_ROPE_LEN - gap] for gap in range(9)]
    with LocalLLM(phi) as llm:
        expected = llm.generate(prompts, params)
        drafted = llm.generate(prompts, params, heads)
    assert [each.tokens for each in drafted] == [each.tokens for each in expected]
    assert all(each.accepted_tokens for each in drafted)
