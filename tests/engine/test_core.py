"""What ends one request, and what ends the engine."""

from dataclasses import replace
from queue import SimpleQueue

import pytest

from lora_serve.engine.engine import Engine
from lora_serve.engine.executor import ExecutorLostError
from lora_serve.engine.sched.policy import FCFSPolicy
from tests.simulation import AnythingMatcher, Simulation, adapter, expected_output


def raise_(error):
    raise error


def test_a_request_that_breaks_at_admission_fails_alone():
    sim = Simulation()
    good = sim.submit([1], 6)
    sim.step()
    sim.core.add_request(replace(sim.requests[good], id="bad", prompt_token_ids=(1.5,)))
    sim.run()
    assert sim.ended == {"bad": "RequestError", good: "length"}
    assert sim.tokens(good) == expected_output(sim.requests[good])


def test_a_grammar_that_fails_ends_only_its_own_request():
    sim = Simulation()
    bad = sim.submit([1], 6, grammar="broken")
    good = sim.submit([1], 6, grammar="any")
    sim.run()
    assert sim.ended == {bad: "GenerationError", good: "length"}
    assert sim.core.allocator.num_held == 0


def test_a_late_mask_holds_up_only_its_own_sequence():
    sim = Simulation()
    constrained = sim.submit([1, 2], 3, grammar="any")
    free = sim.submit([1, 2], 3)
    for _ in range(3):
        sim.step(finish_tasks=False)
    assert sim.ended == {free: "length"} and not sim.tokens(constrained)
    sim.run()
    assert sim.tokens(constrained) == sim.tokens(free)


def test_a_worker_lost_during_a_load_is_not_blamed_on_the_adapter():
    sim = Simulation()
    sim.executor.read_adapter = lambda info: raise_(ExecutorLostError())
    sim.submit([1], 1, adapter("a"))
    with pytest.raises(ExecutorLostError):
        sim.step()


def test_a_crashed_step_names_the_requests_that_were_in_it():
    sim = Simulation(max_num_seqs=1)
    running = sim.submit([1])
    sim.submit([1])
    sim.step()
    assert sim.core.request_ids_in_flight() == []

    sim.executor.result = lambda: raise_(MemoryError())
    news = SimpleQueue()
    engine = Engine(sim.executor, sim.capacity, AnythingMatcher, news.put, news.put)
    sim.executor.plans.clear()
    engine.add_requests(*sim.requests.values())
    assert isinstance(news.get(timeout=60), MemoryError)
    assert engine.request_ids_in_flight() == [running]


def test_the_policy_orders_the_queue_and_picks_the_victims():
    class NewestFirst(FCFSPolicy):
        def in_order(self, passing=()):
            return iter(self.waiting[::-1])

        def pick_victim(self, running):
            return min(running, key=lambda each: each.arrival)

    sim = Simulation(pages=8, policy=NewestFirst())
    request_ids = []
    for token in range(3):
        request_ids.append(sim.submit([token], 120))
        sim.step()
    sim.run()
    assert list(sim.ended) == request_ids[::-1]
    assert all(sim.tokens(each) == expected_output(sim.requests[each]) for each in request_ids)
