"""Tinker's exports, against the same adapters in the form that PEFT loads."""

import pytest

from tests.adapters.zoo import as_tinker_saves_it, prompt
from tests.local import LocalLLM, error_against, greedy


@pytest.mark.parametrize("settings", [{}, {"tie_word_embeddings": True}], ids=["untied", "tied"])
def test_separate_q_k_and_v_and_the_head(zoo, settings):
    qwen = zoo("qwen3_5_text", **settings)
    tinkers, pefts = as_tinker_saves_it(qwen)
    qwen.assert_matches_peft(tinkers, reference=pefts)


def test_a_sum_of_separate_and_fused_factors(zoo):
    qwen = zoo("qwen3_5_text")
    tinkers, pefts = as_tinker_saves_it(qwen)
    plain = qwen.adapter("plain")
    with LocalLLM(qwen.folder, 2, kernel_backend="portable") as llm:
        (summed,) = llm.generate([prompt()], greedy(prompt_logprobs=3), {tinkers: 0.5, plain: 1.5})
    tokens = [*summed.prompt_token_ids, *summed.token_ids]
    assert error_against(qwen.peft_sum({pefts: 0.5, plain: 1.5}, tokens), summed) < 1e-3


def test_both_forms_at_once_are_refused(zoo):
    qwen = zoo("qwen3_5_text")
    tinkers, _ = as_tinker_saves_it(qwen)
    parts = {key: tensor for key, tensor in qwen.tensors(tinkers).items() if "in_proj_k" in key}
    qwen.assert_refuses(qwen.edited(tensors=parts), "both fused and in parts")


def test_a_part_must_have_its_own_width(zoo):
    qwen = zoo("qwen3_5_text")
    tinkers, _ = as_tinker_saves_it(qwen)
    swapped = {"in_proj_k.": "in_proj_v.", "in_proj_v.": "in_proj_k."}

    def swap(key):
        return next((key.replace(old, new) for old, new in swapped.items() if old in key), key)

    qwen.assert_refuses(qwen.edited(tinkers, rename=swap), "in_proj_k.lora_B has shape")
