"""What trainers ask of the sampler: processed log-probabilities, `min_tokens` and stop ids."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
import transformers

from lora_serve import SamplingParams
from lora_serve.errors import RequestError
from lora_serve.worker.startup.settings import OVERLAP_VARIABLE
from tests.local import LocalLLM, greedy
from tests.tiny import reference_model

PROMPT = [5, 6, 7, 8, 9] * 4
STOP = 40
EAGER_TO_STOP = {"stop_token_ids": [STOP, 10**9], "logit_bias": {STOP: 30}}
SETTINGS = [
    {"temperature": 0.6},
    {"temperature": 1.4, "top_k": 7},
    {"temperature": 0.3, "top_p": 0.5},
    {"temperature": 0.2, "min_p": 0.3},
    {"temperature": 0, "repetition_penalty": 1.5, "top_k": 2},
    {"temperature": 1, "presence_penalty": 0.5, "frequency_penalty": 0.7, "logit_bias": {41: 6}},
    {"temperature": 0.5, "top_k": 30, "top_p": 0.8, "repetition_penalty": 1.3, "min_tokens": 9}
    | EAGER_TO_STOP,
]
PARAMS = [greedy(14, seed=1, logprobs=20, prompt_logprobs=1, **settings) for settings in SETTINGS]


@pytest.fixture(scope="module")
def llm(model):
    with LocalLLM(model, logprobs_mode="processed_logprobs") as llm:
        yield llm


def processed_by_transformers(logits, params, reply, eos_token_ids):
    """Return the log-probabilities after `reply`. transformers lacks only OpenAI's penalties."""
    history = torch.tensor([PROMPT + reply])
    scores = transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty)(
        history, logits[None].clone()
    )
    for token_id, count in Counter(reply).items():
        scores[0, token_id] -= params.presence_penalty + count * params.frequency_penalty
    for token_id, bias in params.logit_bias.items():
        scores[0, token_id] += bias

    processors = []
    if params.min_tokens:
        end_ids = [*eos_token_ids, STOP]
        processors.append(
            transformers.MinNewTokensLengthLogitsProcessor(len(PROMPT), params.min_tokens, end_ids)
        )
    if params.temperature:
        processors += [
            transformers.TemperatureLogitsWarper(params.temperature),
            transformers.TopKLogitsWarper(params.top_k or len(logits)),
            transformers.TopPLogitsWarper(params.top_p),
            transformers.MinPLogitsWarper(params.min_p),
        ]
    return transformers.LogitsProcessorList(processors)(history, scores)[0].log_softmax(-1)


@torch.no_grad()
def test_processed_log_probabilities_are_those_of_transformers(llm, model, lora):
    adapter = lora()
    reference = reference_model(model, adapter)
    completions = llm.generate([PROMPT] * len(PARAMS), PARAMS, adapter)
    for params, completion in zip(PARAMS, completions, strict=True):
        logits = reference(input_ids=torch.tensor([PROMPT + completion.token_ids])).logits[0]
        for position, token in enumerate(completion.prompt_logprobs):
            raw = logits[position].log_softmax(-1)
            assert token.logprob == pytest.approx(raw[token.id].item(), abs=1e-3)

        for index, token in enumerate(completion.tokens):
            expected = processed_by_transformers(
                logits[len(PROMPT) - 1 + index],
                params,
                completion.token_ids[:index],
                llm._limits.eos_token_ids,
            )
            token_ids, found = zip((token.id, token.logprob), *token.top, strict=True)
            assert list(found) == pytest.approx(expected[list(token_ids)].tolist(), abs=1e-3)
            assert list(found[1:]) == pytest.approx(expected.topk(20).values.tolist(), abs=1e-3)


def bits(completions):
    return [(c.tokens, c.prompt_logprobs, c.text, c.finish_reason) for c in completions]


def test_neighbours_drafts_overlap_and_preemption_change_no_bit(llm, model, lora, monkeypatch):
    letters = {"grammar": "start: /[a-c]{2,}/", "ignore_eos": False}
    params = [
        *PARAMS,
        greedy(14, temperature=0.001, logit_bias={41: 5}, seed=2),  # Most probabilities underflow.
        greedy(14, temperature=1, seed=3, min_tokens=7, logit_bias={eos_of(llm): 30}, **letters),
        *(greedy(14, min_tokens=num, **EAGER_TO_STOP) for num in range(5)),
    ] * 2
    adapters = [lora()] * (len(params) // 2) + [lora("larger_vocabulary")] * (len(params) // 2)
    alone = [
        llm.generate([PROMPT], own, adapter)[0]
        for own, adapter in zip(params, adapters, strict=True)
    ]
    capacity = llm.executor.shards[0].capacity
    largest = max(len(a.pages) for a in llm._engine._core.scheduler.adapter_cache.adapters.values())
    # A draft that is right up to an end token that comes too early, which must be rejected.
    predictions = [[*completion.token_ids[:2], STOP] for completion in alone]
    predictions[::2] = [completion.token_ids for completion in alone[::2]]

    monkeypatch.setenv(OVERLAP_VARIABLE, "1")
    tight = {"pool_memory": (largest + 8) * capacity.page_bytes, "max_model_len": 40}
    with LocalLLM(
        model, logprobs_mode="processed_logprobs", max_num_batched_tokens=13, **tight
    ) as crowded:
        prompts = [PROMPT] * len(params)
        assert bits(crowded.generate(prompts, params, adapters)) == bits(alone)
        assert any(plan.token_bans and len(plan.pending_rows) for plan in crowded.executor.plans)
        drafted = crowded.generate(prompts, params, adapters, prediction=predictions)
        assert bits(drafted) == bits(alone)
        assert any(completion.accepted_tokens for completion in drafted)
        assert crowded.stats().counters.num_preemptions


def eos_of(llm):
    return min(llm._limits.eos_token_ids)


@pytest.mark.parametrize("min_tokens", [0, 1, 5])
def test_a_reply_ends_at_the_first_token_after_min_tokens(llm, min_tokens):
    eager_to_end = {"ignore_eos": False, "logit_bias": {eos_of(llm): 30}}
    for settings, end_id in [(EAGER_TO_STOP, STOP), (eager_to_end, eos_of(llm))]:
        params = greedy(9, min_tokens=min_tokens, **settings)
        (completion,) = llm.generate([PROMPT], params)
        assert completion.token_ids[min_tokens:] == [end_id]
        assert completion.finish_reason == "stop"
        (drafted,) = llm.generate([PROMPT], params, prediction=[[*completion.token_ids, 7, 7]])
        assert bits([drafted]) == bits([completion])


def test_a_stop_string_counts_only_after_min_tokens(llm):
    params = greedy(20, ignore_eos=False, grammar="start: /a{30}/", stop="a")
    (whole,) = llm.generate([PROMPT], replace(params, stop=(), max_tokens=4))
    (completion,) = llm.generate([PROMPT], replace(params, min_tokens=4))
    assert (completion.text, len(completion.tokens)) == (whole.text, 5)


def test_a_complete_grammar_ends_a_reply_before_min_tokens(llm):
    params = greedy(20, temperature=1, ignore_eos=False, grammar='start: "ab"', min_tokens=10)
    (completion,) = llm.generate([PROMPT], params)
    assert (completion.text, completion.finish_reason) == ("ab", "stop")
    assert completion.tokens[-1].logprob == 0


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"min_tokens": 17}, "min_tokens"),
        ({"min_tokens": 10**6, "max_tokens": None}, "min_tokens"),
        ({"min_tokens": -1}, "min_tokens"),
        ({"min_tokens": 1, "stop_token_ids": range(257)}, "stop_token_ids"),
        *(({"stop_token_ids": wrong}, "stop_token_ids") for wrong in (7, "7", [0.5], [None])),
    ],
)
def test_what_cannot_be_met_is_refused_by_name(llm, settings, name):
    with pytest.raises(RequestError, match=name):
        llm.generate([PROMPT], SamplingParams(**settings))
