"""Drafts change no bit of a reply."""

from dataclasses import replace

import pytest

from lora_serve import SamplingParams
from lora_serve.errors import ConfigError, RequestError
from lora_serve.worker.startup.settings import OVERLAP_VARIABLE
from tests.local import LocalLLM, greedy
from tests.tiny import VARIANTS, make_model

PROMPT = [5, 6, 7, 8, 9] * 4
FEW_TOKENS = dict.fromkeys([40, 41], 30.0)
"""A bias under which even a random model repeats itself."""
PARAMS = [
    greedy(40, prompt_logprobs=1),
    greedy(40, temperature=0.9, top_k=20, top_p=0.9, seed=1),
    greedy(40, temperature=1, seed=2, repetition_penalty=1.3, frequency_penalty=0.2),
    greedy(40, temperature=0.3, seed=3, presence_penalty=0.5, logit_bias=FEW_TOKENS),
    greedy(40, temperature=1, seed=4, ignore_eos=False, grammar="start: /(ab[0-9]){30}/"),
]


def bits(completion):
    return completion.tokens, completion.prompt_logprobs, completion.text, completion.finish_reason


def with_mistakes(token_ids):
    return [*token_ids[:10], 3, *token_ids[11:25], *token_ids[27:]]


@pytest.mark.parametrize(
    ("family", "variant", "overlaps"),
    [
        ("llama", "medusa_with_lora", "0"),
        ("gemma3_text", "plain", "1"),
        ("qwen3_5_text", "dora", "1"),
        ("qwen3_moe", "larger_vocabulary_lora", "0"),
    ],
)
def test_drafts_change_nothing(tmp_path, monkeypatch, family, variant, overlaps):
    model = make_model(tmp_path / "model", family)
    adapter = VARIANTS[variant](tmp_path / "adapter", model)
    prompts = [PROMPT] * len(PARAMS)
    with LocalLLM(model) as llm:
        plain = llm.generate(prompts, PARAMS, adapter)
        for params, expected in zip(PARAMS, plain, strict=True):
            (right,) = llm.generate([PROMPT], params, adapter, prediction=[expected.token_ids])
            assert bits(right) == bits(expected)
            assert right.accepted_tokens > 0.7 * len(expected.tokens)

    monkeypatch.setenv(OVERLAP_VARIABLE, overlaps)
    predictions = [with_mistakes(completion.token_ids) for completion in plain]
    with LocalLLM(model, speculative="ngram", max_num_seqs=2, max_num_batched_tokens=16) as llm:
        together = llm.generate(prompts, PARAMS, adapter, prediction=predictions)
        alone = [llm.generate([PROMPT], params, adapter)[0] for params in PARAMS]
    for drafted in (together, alone):
        assert list(map(bits, drafted)) == list(map(bits, plain))
        assert 0 < sum(c.accepted_tokens for c in drafted) < sum(c.drafted_tokens for c in drafted)


def test_a_stop_string_or_a_length_ends_a_reply_amid_accepted_drafts(model):
    letters = greedy(30, temperature=1, seed=0, ignore_eos=False, grammar="start: /[a-z]{99}/")
    with LocalLLM(model) as llm:
        (whole,) = llm.generate([PROMPT], letters)
        for params in [replace(letters, stop=whole.text[9:12]), replace(letters, max_tokens=11)]:
            (plain,) = llm.generate([PROMPT], params)
            (drafted,) = llm.generate([PROMPT], params, prediction=[whole.token_ids])
            assert bits(drafted) == bits(plain)
            assert 0 < drafted.accepted_tokens <= len(drafted.tokens) < 30


def test_any_prediction_is_only_a_hint_but_must_be_text_or_tokens(model):
    params = SamplingParams(max_tokens=6, seed=0)
    predictions = [None, "", "a text", [10**9, -1, 5], [5] * 10**5]
    with LocalLLM(model) as llm:
        completions = llm.generate([PROMPT] * 5, params, prediction=predictions)
        assert len({tuple(completion.token_ids) for completion in completions}) == 1
        for wrong in (5, ["one", "too many"], [{"content": "text"}]):
            with pytest.raises(RequestError, match="prediction"):
                llm.generate([PROMPT], params, prediction=wrong)
    with pytest.raises(ConfigError, match="speculative"):
        LocalLLM(model, speculative="eagle")
