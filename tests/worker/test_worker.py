"""The engine's loop with a real worker: start-up, loads, failures and `LLM` itself."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import patch

import pytest
from safetensors.torch import load_file, save_file

from lora_serve import LLM, LoraServeError, SamplingParams
from lora_serve.engine.plan import InvalidPlanError
from lora_serve.engine.structured_output.matcher import GrammarMatcher
from lora_serve.errors import AdapterError, ConfigError, GenerationError
from lora_serve.text.grammar import json_grammar
from lora_serve.worker.model_runner import ModelRunner
from tests.local import LocalLLM, assert_matches_peft, greedy
from tests.tiny import END_TOKEN, make_medusa

PROMPT = list(range(10, 50))


def test_no_request_waits_for_a_kernel_to_compile(model, lora):
    adapter = lora()
    with LLM(model) as llm:
        launcher = llm._engine._core._executor.worker.runner.backend._launch
        compiled = set(launcher._encoders)
        for num_seqs in (1, 3, 12, 70):
            llm.generate([[1, 2]] * num_seqs, SamplingParams(max_tokens=3), adapter)
        assert set(launcher._encoders) == compiled


def test_an_adapter_in_the_pages_of_the_last_steps_adapter_gets_tables_of_its_own(model, lora):
    on_queries = lora(target_modules=["q_proj"], r=2)
    on_the_mlp = lora(seed=1, target_modules=["down_proj"], r=4)
    with LLM(model, dtype="float32", max_loras=1) as llm:
        for adapter in (on_queries, on_the_mlp, on_queries):
            (completion,) = llm.generate([[5]], greedy(2), adapter)
            assert_matches_peft(model, adapter, completion)


def test_warm_up_runs_the_real_step_at_the_largest_shapes_and_leaves_no_trace(
    model, lora, monkeypatch
):
    plans = []
    step = ModelRunner.step

    def note_and_step(runner, plan):
        plans.append(plan)
        return step(runner, plan)

    monkeypatch.setattr(ModelRunner, "step", note_and_step)
    with LLM(
        model, dtype="float32", max_num_seqs=9, max_num_batched_tokens=300, max_model_len=128
    ) as llm:
        shapes = [(len(plan.query_lens), len(plan.input_ids)) for plan in plans]
        assert shapes == [(9, 9), (3, 300), (1, 1), (1, 16)]
        assert all(plan.adapters for plan in plans)
        core = llm._engine._core
        assert (core.allocator.num_held, core.allocator.prefix_cache.num_blocks) == (0, 0)
        assert core.counters == type(core.counters)()
        with pytest.raises(InvalidPlanError, match="holds no adapter"):
            core._executor.submit(plans[0])
        adapter = lora()
        assert_matches_peft(model, adapter, llm.generate([PROMPT], greedy(), adapter)[0])


def test_the_last_mlp_of_a_long_prompt_runs_only_for_the_token_that_is_sampled(model, lora):
    prompt = [10 + position % 50 for position in range(180)]
    adapter = lora()
    with LLM(model, dtype="float32", max_num_batched_tokens=100) as llm:
        last_layer = llm._engine._core._executor.worker.runner.model.decoder.layers[-1]
        with patch.object(last_layer, "mlp", wraps=last_layer.mlp) as mlp:
            (completion,) = llm.generate([prompt], greedy(1), adapter)
    assert [len(call.args[0]) for call in mlp.call_args_list] == [1]
    assert_matches_peft(model, adapter, completion)


def test_a_worker_refuses_an_adapter_that_has_been_replaced(model, lora):
    with LocalLLM(model, max_loras=1) as llm:
        for seed in 1, 2:
            llm.generate([PROMPT], greedy(1), lora(seed=seed))
        with pytest.raises(InvalidPlanError, match="that page holds generation"):
            llm.executor.step(replace(llm.executor.plans[0], step_id=None))


@pytest.mark.parametrize("step_id", [0, 3])
def test_a_worker_refuses_a_step_out_of_turn(model, step_id):
    with LocalLLM(model) as llm:
        llm.generate([PROMPT], greedy(2))
        with pytest.raises(InvalidPlanError, match=f"step {step_id} came in place of 2"):
            llm.executor.step(replace(llm.executor.plans[0], step_id=step_id))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"pool_memory": "64KiB", "max_model_len": 512}, "--pool-memory"),
        ({"max_model_len": 513}, "the model's limit is 512"),
        ({"dtype": "int8"}, "dtype"),
        ({"max_lora_rank": 8}, "max_lora_rank"),
    ],
)
def test_bad_settings_are_refused_at_the_start(model, options, cause):
    with pytest.raises(ConfigError, match=cause):
        LLM(model, **options)


def test_a_stalled_load_stalls_nobody_else_and_a_failed_one_evicts_nothing(
    model, lora, monkeypatch
):
    resident, doomed = lora(seed=1), lora(seed=2)
    entered, release = threading.Event(), threading.Event()

    def stall(info):
        entered.set()
        release.wait(60)
        raise AdapterError("the disk is on fire")

    with LocalLLM(model, max_loras=1) as llm, ThreadPoolExecutor(1) as thread:
        (before,) = llm.generate([PROMPT], greedy(), resident)
        monkeypatch.setattr(llm.executor, "read_adapter", stall)
        stalled = thread.submit(llm.generate, [PROMPT], greedy(), doomed)
        assert entered.wait(60)
        assert llm.generate([PROMPT], greedy(), resident)[0].tokens == before.tokens
        release.set()
        with pytest.raises(AdapterError, match="on fire"):
            stalled.result(60)
        stats = llm.stats()
        assert (len(stats.resident), stats.counters.num_evictions, stats.num_waiting) == (1, 0, 0)


def test_a_stalled_store_read_holds_up_no_other_adapters_read(model, lora, monkeypatch):
    slow, quick = lora(seed=1), lora(seed=2)
    entered, release = threading.Event(), threading.Event()

    def stall_once(*args):
        if not entered.is_set():
            entered.set()
            release.wait(60)
        return load(*args)

    with LocalLLM(model) as llm, ThreadPoolExecutor(1) as thread:
        load = llm._store.load
        monkeypatch.setattr(llm._store, "load", stall_once)
        stalled = thread.submit(llm.generate, [PROMPT], greedy(), slow)
        assert entered.wait(60)
        assert llm.generate([PROMPT], greedy(), quick)[0].tokens and not stalled.done()
        release.set()
        assert stalled.result(60)[0].tokens


def test_two_hundred_load_use_unload_cycles_return_all_memory(model, lora):
    folders = [lora(seed=seed) for seed in range(3)]
    with LocalLLM(model) as llm:
        for cycle in range(200):
            llm.generate([PROMPT], greedy(1), folders[cycle % 3])
            llm._engine.retire(llm._read(folders[cycle % 3]).digest)
        assert llm.stats().counters.num_loads == 200
        llm._engine._background._copiers.shutdown()
        allocator = llm._engine._core.scheduler.allocator
        assert allocator.num_held == allocator.prefix_cache.num_blocks == 0
        lora_manager = llm.executor.shards[0].runner.lora_manager
        assert not lora_manager.host_cache
        assert not lora_manager.residents


def test_an_adapter_larger_than_the_host_cache_is_read_once(model, lora, monkeypatch):
    monkeypatch.setattr("lora_serve.worker.lora_manager._CPU_HOST_CACHE_BYTES", 100)
    with LocalLLM(model) as llm, patch.object(llm._store, "load", wraps=llm._store.load) as load:
        for seed in 1, 2:
            llm.generate([PROMPT], greedy(1), lora(seed=seed))
        assert load.call_count == 2
        assert len(llm.executor.shards[0].runner.lora_manager.host_cache) == 1


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_logits_that_overflow_fail_only_their_own_request(model, lora, backend):
    good, wild = lora(seed=1), lora(seed=2, target_modules=["v_proj", "lm_head"])
    file = wild / "adapter_model.safetensors"
    save_file({key: t * 1e30 if "lora_" in key else t for key, t in load_file(file).items()}, file)
    with LocalLLM(model, kernel_backend=backend) as llm, ThreadPoolExecutor(1) as thread:
        running = thread.submit(llm.generate, [PROMPT], greedy(300), good)
        with pytest.raises(GenerationError, match="not finite"):
            llm.generate([PROMPT], SamplingParams(top_p=0.5, logprobs=2), wild)
        assert_matches_peft(model, good, running.result(60)[0])


def test_how_replies_end(model):
    with LocalLLM(model) as llm:
        letters = SamplingParams(
            temperature=0, max_tokens=12, logit_bias=dict.fromkeys(range(97, 123), 30)
        )
        (whole,) = llm.generate("hello", letters)
        stop = whole.text[5:8]
        stopped, ended, scored = llm.generate(
            ["hello"] * 3,
            [
                replace(letters, stop=stop),
                SamplingParams(logit_bias={END_TOKEN: 100}),
                greedy(0, prompt_logprobs=0),
            ],
        )
        assert llm.stats().num_running == 0
    assert (len(whole.text), whole.finish_reason) == (12, "length")
    assert (stopped.text, stopped.finish_reason) == (whole.text[: whole.text.index(stop)], "stop")
    assert (ended.text, ended.token_ids, ended.finish_reason) == ("", [END_TOKEN], "stop")
    assert (scored.tokens, len(scored.prompt_logprobs)) == ([], 4)


@pytest.mark.parametrize(
    ("prompts", "options", "cause"),
    [
        ([[]], {}, "at least one token"),
        ([[999]], {}, "outside the vocabulary"),
        ([[1] * 510], {}, "context length is 512 tokens"),
        ([1, 2], {}, "a list for each prompt"),
        (["a"], {"adapter": [None, None]}, "2 items for 1 prompts"),
        (["a"], {"adapter": "/no/such/folder"}, "not a folder"),
    ],
)
def test_bad_calls_are_refused(model, prompts, options, cause):
    with LocalLLM(model) as llm, pytest.raises(LoraServeError, match=cause):
        llm.generate(prompts, **options)


def test_a_closed_llm_says_so(model):
    llm = LocalLLM(model)
    llm.close()
    with pytest.raises(LoraServeError, match="closed"):
        llm.generate("a")


SCHEMA = {
    "type": "array",
    "items": {"enum": ["aaaaaaaa", "bbbbbbbb", 7]},
    "minItems": 2,
    "maxItems": 4,
}


def test_a_grammar_holds_with_and_without_drafts(model, tmp_path):
    params = [
        SamplingParams(max_tokens=99, seed=seed, logprobs=1, grammar=json_grammar(SCHEMA))
        for seed in range(6)
    ]
    with LocalLLM(model) as llm:
        plain, drafted = (
            llm.generate(["x"] * 6, params, choice)
            for choice in (None, make_medusa(tmp_path, model))
        )
    assert all(2 <= len(json.loads(c.text)) <= 4 and c.finish_reason == "stop" for c in plain)
    assert [c.tokens for c in drafted] == [c.tokens for c in plain]


def test_a_slow_grammar_stalls_no_other_request(model, monkeypatch):
    entered, release, masks = threading.Event(), threading.Event(), GrammarMatcher.masks
    monkeypatch.setattr(
        GrammarMatcher, "masks", lambda *args: (entered.set(), release.wait(60), masks(*args))[-1]
    )
    with LocalLLM(model) as llm, ThreadPoolExecutor(1) as thread:
        slow = thread.submit(
            llm.generate, "x", SamplingParams(max_tokens=99, grammar=json_grammar(SCHEMA))
        )
        assert entered.wait(60)
        assert len(llm.generate("y", greedy(20))[0].tokens) == 20 and not slow.done()
        release.set()
        assert json.loads(slow.result(60)[0].text)
