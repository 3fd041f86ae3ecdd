"""The real worker with two steps in flight. On the CPU it must give the very bits of one."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from lora_serve import LLM, SamplingParams
from lora_serve.engine.cache import snapshots
from lora_serve.engine.dummy_batch import DummySeq, dummy_plan
from lora_serve.engine.plan import PENDING, InvalidPlanError
from lora_serve.errors import ConfigError, GenerationError
from lora_serve.worker.input_ids import InputIdsBuilder
from lora_serve.worker.startup.settings import OVERLAP_VARIABLE
from tests.local import LocalLLM, greedy
from tests.model.test_isolation import SAMPLINGS, bits
from tests.tiny import VARIANTS, make_model

PROMPT = [5, 6, 7]


@pytest.fixture
def overlap(monkeypatch):
    monkeypatch.setenv(OVERLAP_VARIABLE, "1")


def num_pending(llm):
    return sum(len(plan.pending_rows) for plan in llm.executor.plans)


@pytest.mark.parametrize(
    ("family", "shards"),
    [("llama", 2), ("gpt2", 1), ("gemma4_text", 1), ("qwen3_5_text", 1), ("phi3_longrope", 1)],
)
def test_overlap_changes_no_bit(tmp_path, monkeypatch, family, shards):
    monkeypatch.setattr(snapshots, "END_MARGIN", 1)
    monkeypatch.setattr(snapshots, "MIN_END_GAIN", 16)
    model = make_model(tmp_path / "model", family)
    names = ["plain", "dora", "larger_vocabulary", "medusa_with_lora"]
    plain, dora, *serial = (VARIANTS[name](tmp_path / name, model) for name in names)
    adapters = [*serial, *[None, plain, dora] * 3]
    rng = random.Random(0)
    prompts = [rng.choices(range(256), k=rng.randint(1, 50)) for _ in adapters]
    params = [
        SamplingParams(max_tokens=4 + 2 * i, seed=i, logprobs=2, **SAMPLINGS[i % 5])
        for i in range(len(adapters))
    ]

    results = []
    for setting in "01":
        monkeypatch.setenv(OVERLAP_VARIABLE, setting)
        with LocalLLM(model, shards, max_num_batched_tokens=24, max_num_seqs=6) as llm:
            llm.generate([[1]] * 4, greedy(1), [plain, dora, *serial])  # so that none comes late
            results.append(bits(llm.generate(prompts, params, adapters)))
            assert (num_pending(llm) > 0) == (setting == "1")
    assert results[0] == results[1]


@pytest.mark.usefixtures("overlap")
def test_every_shard_feeds_the_first_shards_token(model):
    with LocalLLM(model, shards=2) as llm:
        first = dummy_plan([DummySeq(3, params=greedy())], range(1))
        second = pending_plan(DummySeq(1, 3, params=greedy()))
        llm.executor.step(first)
        expected = llm.executor.step(second)

        llm.executor.step(first)
        other_shard = llm.executor.shards[1].runner._input_ids
        other_shard.last_sampled = (other_shard.last_sampled + 1) % 256
        assert llm.executor.step(second) == expected


def pending_plan(dummy, row=0):
    plan = dummy_plan([dummy], range(1))
    return replace(plan, input_ids=np.int32([PENDING]), pending_rows=np.int32([row]))


@pytest.mark.parametrize("row", [-1, 1])
def test_a_pending_token_that_was_not_sampled_is_refused(model, row):
    with LocalLLM(model) as llm:
        llm.generate([PROMPT], greedy(1))
        with pytest.raises(InvalidPlanError, match="no step has sampled"):
            llm.executor.step(pending_plan(DummySeq(1, 3), row))


def test_a_pending_token_for_an_adapted_embedding_is_refused(model, lora):
    with LocalLLM(model) as llm:
        llm.generate([PROMPT], greedy(1), lora("embedding"))
        (adapter,) = llm._engine._core.adapter_loader.cache.adapters.values()
        with pytest.raises(InvalidPlanError, match="adapted embedding"):
            llm.executor.step(pending_plan(DummySeq(1, 3, adapter)))


@pytest.mark.usefixtures("overlap")
def test_logits_that_overflow_reach_no_embedding(model, lora):
    wild = lora(seed=2, target_modules=["v_proj", "lm_head"])
    file = wild / "adapter_model.safetensors"
    save_file({key: t * 1e30 if "lora_" in key else t for key, t in load_file(file).items()}, file)
    with LocalLLM(model) as llm, ThreadPoolExecutor(1) as thread:
        running = thread.submit(llm.generate, [PROMPT], greedy(100))
        with pytest.raises(GenerationError, match="not finite"):
            llm.generate([PROMPT], greedy(), wild)
        assert bits(running.result()) == bits(llm.generate([PROMPT], greedy(100)))


def start_and_generate(model):
    """Return the depth that start-up has settled on, and some tokens."""
    with LLM(model, dtype="float32", max_num_seqs=4, max_model_len=32) as llm:
        (completion,) = llm.generate([PROMPT], greedy())
        return llm._engine._core.scheduler.capacity.max_in_flight, completion.tokens


def test_start_up_checks_overlap_and_falls_back_if_it_is_wrong(model, monkeypatch, caplog):
    depth, expected = start_and_generate(model)
    assert depth == 1

    monkeypatch.setenv(OVERLAP_VARIABLE, "1")
    assert start_and_generate(model) == (2, expected)
    assert not caplog.records

    right = InputIdsBuilder._agreed_tokens
    monkeypatch.setattr(InputIdsBuilder, "_agreed_tokens", lambda *args: right(*args).roll(1))
    assert start_and_generate(model) == (1, expected)
    assert "Serving without overlapped steps: overlap changed a log-probability" in caplog.text


def test_a_setting_that_is_neither_on_nor_off_is_refused(model, monkeypatch):
    monkeypatch.setenv(OVERLAP_VARIABLE, "yes")
    with pytest.raises(ConfigError, match="LORA_SERVE_OVERLAP must be 0 or 1, but it is 'yes'"):
        LocalLLM(model)
