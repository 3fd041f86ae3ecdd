from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from lora_kernels import load_backend
from lora_serve import SamplingParams
from lora_serve.engine.capacity import Capacity
from lora_serve.engine.dummy_batch import DummySeq, dummy_plan
from lora_serve.engine.plan import GrammarMask, InvalidPlanError
from lora_serve.worker.cuda.sampler_check import check_sampler
from lora_serve.worker.sample.sampler import Sampler, SamplingMetadata, uniform
from lora_serve.worker.sample.seq_slots import SeqSlots
from tests.interpreter import checked_interpreter
from tests.local import LocalLLM, greedy

CPU = torch.device("cpu")
CAPACITY = Capacity(1, 1, max_model_len=8, max_num_seqs=4, max_num_batched_tokens=8)
DRAWS = 20_000
HISTORY, PROMPT_LENGTH = [0, 1, 2, 2, 3, 2], 2
LOGITS = 2 * torch.randn(12, generator=torch.Generator().manual_seed(0))


def advance(slots, plan):
    return slots.advance(plan, torch.tensor(plan.input_ids))


def frequencies(params, backend="cpu", mask=None):
    """Return how often each token is drawn over many seeds."""
    backend = load_backend(backend, CPU, torch.float32)
    sampler = Sampler(backend, CAPACITY)
    plan = dummy_plan([DummySeq(1, params=params)], range(1))
    # A row sees the history up to its position, so these rows differ in their seeds.
    sampling = np.repeat(plan.sampling, DRAWS)
    sampling["seed"] = np.random.default_rng(0).integers(2**63, size=DRAWS)
    history = np.array(HISTORY, np.int32)
    new_seqs = [
        seq._replace(token_ids=history, num_prompt_tokens=PROMPT_LENGTH) for seq in plan.new_seqs
    ]
    slots = advance(sampler.slots, replace(plan, new_seqs=tuple(new_seqs)))
    metadata = SamplingMetadata(
        sampling=sampling,
        positions=np.full(DRAWS, len(HISTORY) - 1, np.int32),
        target_token_ids=np.full(DRAWS, -1, np.int32),
        slots=slots.repeat(DRAWS),
        grammar_masks=[GrammarMask(row, mask) for row in range(DRAWS) if mask],
        token_bans=(),
        max_num_logprobs=-1,
    )
    samples = sampler(LOGITS.repeat(DRAWS, 1), np.full(DRAWS, len(LOGITS)), metadata)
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
    mask = (1 << 1 | 1 << 9).to_bytes(4, "little")
    found = frequencies(SamplingParams(temperature=5), "portable", mask)
    assert found.nonzero().flatten().tolist() == [1, 9]


def test_one_seed_gives_uniform_numbers_over_the_positions():
    numbers = uniform(np.full(DRAWS, 7, np.uint64), np.arange(DRAWS, dtype=np.int32))
    assert np.abs(np.sort(numbers) - np.linspace(0, 1, DRAWS)).max() < 0.012


def plan_for(slots, params=None):
    """A step in which these slots feed a token, and get new owners if there are `params`."""
    dummies = [DummySeq(1, 2, params=own) for own in params or [SamplingParams()] * len(slots)]
    plan = dummy_plan(dummies, range(1))
    new_seqs = [seq._replace(slot=slot) for seq, slot in zip(plan.new_seqs, slots, strict=False)]
    return replace(plan, slots=np.array(slots, np.int32), new_seqs=tuple(new_seqs))


def test_slots_keep_their_own_biases_while_their_neighbours_change_owners():
    slots = SeqSlots(CAPACITY, CPU)
    random = np.random.default_rng(0)
    expected = {}
    for _ in range(30):
        changed = random.choice(4, random.integers(1, 3), replace=False).tolist()
        for slot in changed:
            token_ids = random.choice(12, random.integers(4), replace=False).tolist()
            expected[slot] = {token: float(random.integers(1, 99)) for token in token_ids}
        params = [SamplingParams(logit_bias=expected[slot], presence_penalty=1) for slot in changed]
        advance(slots, plan_for(changed, params))

        row_slots = advance(slots, plan_for(list(expected)))
        found = slots.penalties_of(row_slots, np.zeros_like(row_slots))
        biases = list(zip(found.biased_token_ids.tolist(), found.biases.tolist(), strict=True))
        spans = zip(found.bias_starts, found.bias_counts, strict=True)
        assert [dict(biases[start:][:count]) for start, count in spans] == list(expected.values())
    assert len(biases) <= 4 * 3


def test_a_history_takes_the_tokens_that_only_the_device_knows():
    slots = SeqSlots(CAPACITY, CPU)
    plan = plan_for([3], [SamplingParams(repetition_penalty=2)])
    slots.advance(plan, input_ids=torch.tensor([11]))
    assert slots.histories[3, :3].tolist() == [0, 1, 11]
    with pytest.raises(InvalidPlanError, match="holds no sequence"):
        advance(slots, plan_for([2]))


@pytest.mark.parametrize("fault", [None, "apply_penalties", "truncate", "raises"])
def test_the_self_check_falls_back_from_a_faulty_kernel(monkeypatch, caplog, fault):
    with checked_interpreter():
        backend = load_backend("triton", CPU, torch.float32)
        if fault == "raises":
            monkeypatch.setattr(backend, "apply_penalties", None)
        elif fault:
            monkeypatch.setattr(backend, fault, lambda *_: None)
        sampler = Sampler(backend, CAPACITY)
        check_sampler(sampler, vocab_size=300)
    assert type(sampler.backend).__name__ == ("PortableBackend" if fault else "TritonBackend")
    assert ("Sampling without kernels" in caplog.text) == bool(fault)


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
