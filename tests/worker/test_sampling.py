from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from lora_kernels import load_backend
from lora_serve import SamplingParams
from lora_serve.engine.dummy_batch import DummySeq, dummy_plan
from lora_serve.engine.plan import GrammarMask
from lora_serve.worker.sample.logits_processors import PenaltyInput
from lora_serve.worker.sample.sampler import SamplingMetadata, sample
from tests.local import LocalLLM, greedy

DRAWS = 20_000
HISTORY, PROMPT_LENGTH = [0, 1, 2, 2, 3, 2], 2
LOGITS = 2 * torch.randn(12, generator=torch.Generator().manual_seed(0))


def frequencies(params, backend="cpu", mask=None):
    """Return how often each token is drawn with one seed, over many positions."""
    plan = dummy_plan([DummySeq(1, params=params)], range(1))
    history = np.array(HISTORY)
    rows = range(DRAWS)
    metadata = SamplingMetadata(
        sampling=np.repeat(plan.sampling, DRAWS),
        positions=np.arange(DRAWS, dtype=np.int32),
        target_token_ids=np.full(DRAWS, -1, np.int32),
        penalty_inputs=[
            PenaltyInput(row, seq.penalties, history, PROMPT_LENGTH)
            for seq in plan.new_seqs
            for row in rows
        ],
        grammar_masks=[GrammarMask(row, mask) for row in rows if mask],
        max_num_logprobs=-1,
    )
    backend = load_backend(backend, torch.device("cpu"), torch.float32)
    samples = sample(LOGITS.repeat(DRAWS, 1), metadata, backend)
    return samples[:, 0].long().bincount(minlength=len(LOGITS)) / DRAWS


@pytest.mark.parametrize("backend", ["cpu", "portable"])
@pytest.mark.parametrize(
    ("settings", "processors"),
    [
        ({}, {}),
        ({"temperature": 0.5}, {"TemperatureLogitsWarper": 0.5}),
        ({"top_k": 3}, {"TopKLogitsWarper": 3}),
        ({"top_k": 99}, {}),
        ({"top_p": 0.8}, {"TopPLogitsWarper": 0.8}),
        ({"top_p": 0}, {"TopKLogitsWarper": 1}),
        ({"min_p": 0.1}, {"MinPLogitsWarper": 0.1}),
        ({"repetition_penalty": 1.7}, {"RepetitionPenaltyLogitsProcessor": 1.7}),
        (
            {"temperature": 3, "top_k": 7, "top_p": 0.7, "min_p": 0.05},
            {
                "TemperatureLogitsWarper": 3.0,
                "TopKLogitsWarper": 7,
                "TopPLogitsWarper": 0.7,
                "MinPLogitsWarper": 0.05,
            },
        ),
    ],
)
def test_draws_follow_the_distribution_that_transformers_gives(backend, settings, processors):
    scores = LOGITS[None].clone()
    for name, value in processors.items():
        scores = getattr(transformers, name)(value)(torch.tensor([HISTORY]), scores)
    expected, found = scores[0].softmax(-1), frequencies(SamplingParams(**settings), backend)
    assert (found - expected).abs().max() < 0.012
    assert not found[expected == 0].any()


def test_openai_penalties_count_only_the_reply():
    params = SamplingParams(presence_penalty=0.5, frequency_penalty=0.7, logit_bias={0: 1.5, 3: 2})
    shifts = torch.zeros(12).index_put_(
        (torch.tensor([0, 2, 3]),), torch.tensor([1.5, -0.5 - 3 * 0.7, 2 - 0.5 - 0.7])
    )
    assert (frequencies(params) - (LOGITS + shifts).softmax(-1)).abs().max() < 0.012


def test_a_mask_forbids_tokens():
    found = frequencies(SamplingParams(temperature=5), mask=(1 << 1 | 1 << 9).to_bytes(4, "little"))
    assert found.nonzero().flatten().tolist() == [1, 9]


def test_a_scan_that_drifts_over_forbidden_tokens_draws_none_of_them(monkeypatch):
    """A GPU's running sum need not stay flat over zeros. This one drifts far more."""
    cumsum = torch.Tensor.cumsum
    monkeypatch.setattr(torch.Tensor, "cumsum", lambda weights, dim: cumsum(weights + 1e-3, dim))
    found = frequencies(SamplingParams(temperature=5), mask=(1 << 1 | 1 << 9).to_bytes(4, "little"))
    assert found.nonzero().flatten().tolist() == [1, 9]


def test_a_tiny_temperature_is_greedy():
    assert frequencies(SamplingParams(temperature=1e-300))[LOGITS.argmax()] == 1


def test_a_seed_fixes_the_reply_and_no_seed_does_not(model):
    seeded = SamplingParams(seed=1, ignore_eos=True)
    params = [
        seeded,
        seeded,
        replace(seeded, seed=2),
        replace(seeded, seed=None),
        replace(seeded, seed=None),
    ]
    with LocalLLM(model) as llm:
        replies = [tuple(completion.token_ids) for completion in llm.generate([[1, 2]] * 5, params)]
    assert replies[0] == replies[1] and len(set(replies)) == 4


def test_log_probabilities_are_the_models_own(model):
    with LocalLLM(model) as llm:
        plain, warped = llm.generate(
            [[1, 2]] * 2, [greedy(1), greedy(1, temperature=3, logit_bias={9: 100})]
        )
    assert warped.token_ids == [9] and warped.tokens[0].logprob < -2
    assert warped.tokens[0].top == plain.tokens[0].top
