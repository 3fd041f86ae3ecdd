import random

import pytest

from lora_serve import SamplingParams
from lora_serve.engine.admission import ModelLimits, admit
from lora_serve.errors import RequestError
from tests.simulation import Simulation, adapter, expected_output

A, B, C = adapter("a"), adapter("b"), adapter("c")
PROMPT = [0, 1, 2] * 14


def steps(sim, num_steps, **options):
    for _ in range(num_steps):
        sim.step(**options)


def test_the_base_starts_at_once_while_an_adapter_waits_for_the_only_slot():
    sim = Simulation(max_loras=1)
    long = sim.submit([1], 100, A)
    steps(sim, 4)
    waiting, base = sim.submit([1], 4, B), sim.submit([1], 4)
    sim.step()
    assert len(sim.tokens(base)) == 1
    steps(sim, 20)
    assert long not in sim.ended and not sim.tokens(waiting)
    sim.run()
    assert sim.tokens(waiting) == expected_output(sim.requests[waiting])


@pytest.mark.parametrize("limits", [{"max_loras": 1}, {"pages": 16}], ids=["by count", "by size"])
def test_endless_overlapping_traffic_does_not_keep_another_adapter_out(limits):
    sim, busy, other = Simulation(**limits), adapter("busy", 9), adapter("other", 9)
    sim.submit([1], 10, busy)
    steps(sim, 4)
    waiting = sim.submit([1], 1, other)
    for _ in range(20):
        sim.submit([1], 10, busy)
        sim.step()
    assert sim.ended[waiting] == "length"


def test_a_half_prefilled_sequence_holds_its_slot():
    sim = Simulation(max_loras=1, max_num_batched_tokens=8)
    first, second = sim.submit(PROMPT, 1, A), sim.submit([1], 1, B)
    while first not in sim.ended:
        assert "b" not in sim.scheduler.adapter_cache.adapters
        sim.step()
    sim.run()
    assert sim.ended[second] == "length"


def test_running_sequences_go_on_while_a_load_is_stalled():
    sim = Simulation()
    running = sim.submit([1], 20, A)
    steps(sim, 3)
    stalled = sim.submit([1], 1, B)
    steps(sim, 25, finish_tasks=False)
    assert sim.ended == {running: "length"}
    sim.run()
    assert sim.ended[stalled] == "length"


def test_a_failed_load_evicts_nothing():
    sim = Simulation(max_loras=1)
    sim.executor.broken = {"b"}
    sim.submit([1], 1, A)
    sim.run()
    failed = sim.submit([1], 1, B)
    sim.run()
    assert sim.ended[failed] == "AdapterError"
    assert sim.stats.resident == {"a"}


@pytest.mark.parametrize(
    "steps_first", [0, 1, 2, 3, 12], ids=["queued", "read", "copying", "prefill", "decode"]
)
def test_aborting_at_any_stage_leaves_nothing_held(steps_first):
    sim = Simulation(max_num_batched_tokens=24)
    choices = [sim.submit(PROMPT, 30, A) for _ in range(4)]
    steps(sim, steps_first - 1)
    for choice in choices:
        sim.abort(choice)
    sim.run()
    sim.loader.retire("a")
    assert (sim.core.allocator.num_held, sim.core.allocator.prefix_cache.num_blocks) == (0, 0)


def test_an_unloaded_adapter_stays_until_its_requests_end():
    sim = Simulation()
    running = sim.submit([1], 10, A)
    steps(sim, 4)
    sim.loader.retire("a")
    sim.run()
    assert sim.tokens(running) == expected_output(sim.requests[running])


@pytest.mark.parametrize("all_at_once", [False, True])
def test_a_working_set_within_the_budget_loads_once_however_much_kv_wants_the_pool(all_at_once):
    sim, rng = Simulation(pages=24, max_num_batched_tokens=64), random.Random(0)
    for _ in range(40):
        sim.submit(rng.choices(range(3), k=40), 80, rng.choice([A, B, C, None]))
        if not all_at_once:
            sim.run()
    sim.run()
    counters = sim.core.counters
    assert (counters.num_loads, counters.num_evictions) == (3, 0)
    assert bool(counters.num_preemptions) == all_at_once


def test_adapters_beyond_the_budget_use_free_pages_and_give_them_back_to_kv():
    sim = Simulation(pages=16, max_model_len=192)
    for name in "abcdefg":
        sim.submit([1], 1, adapter(name))
        sim.run()
    assert len(sim.stats.resident) == 7
    sim.submit([1], 190)
    sim.run()
    assert sim.stats.resident == {"f", "g"}


def test_a_pin_outlasts_cold_traffic_and_unpinning_evicts_nothing():
    sim = Simulation(max_loras=2)
    sim.loader.place(["a"], [A])
    steps(sim, 3)
    assert sim.stats.pinned == {"a"}
    for info in B, C, B:
        sim.submit([1], 1, info)
        sim.run()
    sim.loader.place([], [C])
    steps(sim, 3)
    assert sim.stats.resident == {"a", "b"}


def test_a_prefix_is_shared_only_within_one_adapter_and_one_salt():
    sim, cached = Simulation(), []
    for info, salt in (A, ""), (B, ""), (None, ""), (A, "tenant"), (A, ""), (None, ""):
        request = sim.submit(PROMPT, 1, info, salt)
        sim.run()
        cached.append(sim.outputs[request][0].num_cached_tokens)
    assert cached == [0, 0, 0, 0, 32, 32]


def beside_a_pin_and_a_long_stream(operator_pins):
    sim = Simulation(pages=32)
    sim.loader.place(["a"], [A], operator_pins)
    stream = sim.submit([1], 100)
    steps(sim, 20)
    return sim, stream


@pytest.mark.parametrize("pages", [30, 32, 99])
def test_an_adapter_that_can_never_fit_fails_at_once_and_alone(pages):
    sim, stream = beside_a_pin_and_a_long_stream({"a"})
    huge = sim.submit([1], 1, adapter("huge", pages))
    fine = sim.submit([1], 1)
    sim.step()
    assert sim.ended == {huge: "RequestError", fine: "length"}
    assert sim.stats.pinned == {"a"} and stream in sim.scheduler.seqs


def test_an_adapter_that_needs_the_whole_pool_holds_nobody_up_and_is_not_starved():
    sim, stream = beside_a_pin_and_a_long_stream(set())
    huge = sim.submit([1], 5, adapter("huge", 31))
    while stream not in sim.ended:
        passer = sim.submit([1], 3, random.Random(len(sim.requests)).choice([None, A]))
        sim.step()
        assert sim.tokens(passer) and not sim.tokens(huge)
    for _ in range(7):
        sim.submit([1], 3, B)
        sim.step()
    assert sim.tokens(huge) == expected_output(sim.requests[huge])
    sim.run()
    assert set(sim.ended.values()) == {"length"}


def test_a_request_admitted_to_a_longer_context_is_cut_or_refused():
    scheduler = Simulation(max_model_len=50).scheduler
    limits = ModelLimits(100, 3, frozenset())
    open_ended = scheduler.add(admit(PROMPT, SamplingParams(max_tokens=None), None, limits))
    assert open_ended.request.max_tokens == 50 - len(PROMPT)
    with pytest.raises(RequestError, match="holds 50 tokens"):
        scheduler.add(admit(PROMPT, SamplingParams(max_tokens=9), None, limits))


def test_a_pin_takes_an_idle_adapters_room_and_a_mere_prefetch_does_not():
    sim = Simulation(max_loras=2)
    for name in "ab":
        sim.submit([1], info=adapter(name))
    sim.run()
    sim.loader.place(["pin"], [adapter("pin"), adapter("warm")])
    for _ in range(5):
        sim.step()
    assert sim.stats.resident == {"b", "pin"}


def test_reads_that_finish_out_of_order_waste_no_load():
    sim = Simulation(max_loras=1)
    for name in "ab":
        sim.submit([1], info=adapter(name))
    sim.pending.pop()()
    sim.step(finish_tasks=False)
    sim.run()
    assert sim.core.counters.num_loads == 2
