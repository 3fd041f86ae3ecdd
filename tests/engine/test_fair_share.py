"""Fair shares, on the real scheduler. Time is counted in steps."""

import random
from collections import Counter

import pytest

from lora_serve.engine.plan import StepResult
from lora_serve.engine.sched.fair_share import FairSharePolicy
from tests.simulation import Simulation, adapter

A, B, C = adapter("a"), adapter("b"), adapter("c")


@pytest.fixture(params=[1, 2], ids=["serial", "overlapped"])
def simulation(request):
    def make(**limits):
        limits = {"max_num_seqs": 4} | limits
        return Simulation(policy=FairSharePolicy(), max_in_flight=request.param, **limits)

    return make


@pytest.fixture
def large_simulation(simulation):
    """Its steps compute and check nothing, so it can have prompts of a real length."""

    def make(**limits):
        defaults = {"pages": 20_000, "max_model_len": 8192, "max_num_batched_tokens": 512}
        sim = simulation(**defaults | limits)
        plans = sim.executor.in_flight
        sim.executor.submit = plans.append
        sim.executor.result = lambda: StepResult(
            [1] * len(plans.popleft().logits_indices), [], [], [], []
        )
        sim.check_accounts = lambda: None
        return sim

    return make


def unshared(sim, num_requests, prompt_len, max_tokens, **options):
    """Submit requests that share no prefix."""
    for _ in range(num_requests):
        sim.submit([1] * prompt_len, max_tokens, salt=str(len(sim.requests)), **options)


def steps(sim, num_steps):
    for _ in range(num_steps):
        sim.step()


def flood(sim, num_requests, prompt_len=2, max_tokens=4, **options):
    return [sim.submit([1] * prompt_len, max_tokens, **options) for _ in range(num_requests)]


def steps_to_first_token(sim, request_id, limit=300):
    for num_steps in range(limit):
        if sim.tokens(request_id):
            return num_steps
        sim.step()
    return limit


def served(sim):
    """Return each tenant's cost so far: 1 for a prompt token, and 2 for an output token."""
    costs = Counter()
    for request_id, request in sim.requests.items():
        if tokens := sim.tokens(request_id):
            costs[request.tenant] += len(request.prompt_token_ids) + 2 * len(tokens)
    return costs


def served_in(sim, num_steps):
    before = served(sim)
    steps(sim, num_steps)
    return served(sim) - before


@pytest.mark.parametrize("weight", [1, 3])
def test_backlogged_tenants_get_tokens_by_weight_whatever_their_requests(simulation, weight):
    sim = simulation()
    flood(sim, 150, prompt_len=20, max_tokens=1, tenant="reader", weight=weight)
    flood(sim, 150, prompt_len=1, max_tokens=8, tenant="writer")
    costs = served_in(sim, 100)
    assert costs["reader"] / costs["writer"] == pytest.approx(weight, rel=0.1)


@pytest.mark.parametrize(("weight", "other_len"), [(2, 1000), (4, 1000), (4, 100)])
def test_weights_count_when_prompts_are_longer_than_a_step(large_simulation, weight, other_len):
    sim = large_simulation(max_num_seqs=32)
    unshared(sim, 100, 1000, 4, tenant="heavy", weight=weight)
    unshared(sim, 60_000 // other_len, other_len, 4, tenant="light")
    costs = served_in(sim, 200)
    assert costs["heavy"] / costs["light"] == pytest.approx(weight, rel=0.1)


@pytest.mark.parametrize("info", [None, A], ids=["base", "adapter"])
@pytest.mark.parametrize("max_loras", [None, 8, 4])
@pytest.mark.parametrize("num_streams", [0, 7, 8])
def test_a_flood_over_many_adapters_shuts_nobody_out(
    large_simulation, num_streams, max_loras, info
):
    sim = large_simulation(max_num_seqs=8, max_loras=max_loras)
    for number in range(60):
        if number == num_streams:
            steps(sim, 10)
        sim.submit([1] * 8, 500, adapter(str(number)), tenant="hog")
    steps(sim, 10)
    for _ in range(3):
        assert steps_to_first_token(sim, sim.submit([2] * 8, 4, info, tenant="newcomer")) <= 10
        steps(sim, 10)


def test_requests_for_cold_adapters_take_no_more_turns_than_there_are_slots(simulation):
    sim = simulation(pages=200)
    for number in range(30):
        sim.submit([1], 8, adapter(str(number)), tenant="hog")
    steps(sim, 3)
    assert sim.core.counters.num_loads <= 5


def test_a_request_that_waits_for_a_slow_read_shuts_nobody_out(simulation):
    sim = simulation()
    flood(sim, 4, max_tokens=100, tenant="hog")
    steps(sim, 3)
    sim.submit([1], 4, A, tenant="slow")
    newcomer = sim.submit([1], 4, tenant="newcomer")
    for _ in range(8):
        sim.step(finish_tasks=False)
    assert sim.tokens(newcomer)


@pytest.mark.parametrize("by", [("tenant", "acme", "globex"), ("info", A, B), ("info", None, B)])
def test_a_newcomer_passes_a_flood_of_another_tenant_or_model(simulation, by):
    option, first, second = by
    sim = simulation()
    flood(sim, 100, **{option: first})
    steps(sim, 10)
    assert steps_to_first_token(sim, sim.submit([1], **{option: second})) <= 8


def test_a_tenants_adapters_are_one_share(simulation):
    sim = simulation()
    flood(sim, 20, info=A, tenant="acme")
    steps(sim, 5)
    last = sim.submit([1], 4, B, tenant="acme")
    sim.run()
    assert last in list(sim.ended)[-4:]


def test_priority_orders_ones_own_requests_and_gains_nothing_over_others(simulation):
    sim = simulation(max_num_seqs=1)
    pushy = [sim.submit([1], 2, tenant="pushy", priority=-number) for number in (1, 2, 3)]
    modest = flood(sim, 3, prompt_len=1, max_tokens=2, tenant="modest", priority=9)
    sim.run()
    order = list(sim.ended)
    assert [each for each in order if each in pushy] == pushy[::-1]
    assert all(len(set(order[i : i + 2]) & set(modest)) == 1 for i in (0, 2, 4))


@pytest.mark.parametrize("trickles", [False, True])
def test_idleness_earns_no_credit(simulation, trickles):
    sim = simulation()
    flood(sim, 150, tenant="busy")
    if trickles:
        sim.submit([1], 100, tenant="idle")
    steps(sim, 80)
    flood(sim, 100, tenant="idle")
    costs = served_in(sim, 60)
    assert costs["idle"] / costs["busy"] == pytest.approx(1, rel=0.2)


def test_using_a_replica_that_nobody_else_wants_is_no_debt(simulation):
    sim = simulation()
    flood(sim, 3, max_tokens=100, tenant="early")
    sim.submit([1], 100, tenant="late")
    steps(sim, 98)
    flood(sim, 100, tenant="late")
    flood(sim, 100, tenant="early")
    costs = served_in(sim, 40)
    assert costs["late"] / costs["early"] == pytest.approx(1, rel=0.2)


def test_leaving_between_long_prompts_gains_nothing(simulation):
    sim = simulation(max_num_seqs=1, max_num_batched_tokens=128)
    flood(sim, 100, tenant="steady")
    latest = {}
    for _ in range(300):
        for tenant, prompt_len in ("heavy", 48), ("light", 8):
            if tenant not in latest or latest[tenant] in sim.ended:
                latest[tenant] = sim.submit([2] * prompt_len, 1, tenant=tenant)
        sim.step()
    costs = served(sim)
    assert costs["heavy"] / costs["steady"] == pytest.approx(1, rel=0.2)


def test_a_tenant_alone_gets_every_slot(simulation):
    sim = simulation()
    sim.submit([1], 1, tenant="large", weight=100)
    flood(sim, 8, max_tokens=30, tenant="small", weight=0.01)
    steps(sim, 5)
    assert sim.stats.num_running == 4


def test_an_endless_backlog_of_new_models_does_not_starve_a_known_one(simulation):
    sim = simulation(max_num_seqs=1)
    known = flood(sim, 3, info=A)
    for number in range(400):
        if sim.stats.num_waiting < 8:
            sim.submit([1], 1, adapter(f"new {number}", pages=1))
        sim.step()
    assert all(each in sim.ended for each in known)
    assert len(sim.scheduler.policy.ledger.leads) < 30


@pytest.mark.parametrize("limits", [{}, {"pages": 12, "max_num_seqs": 8}], ids=["slots", "pages"])
def test_long_streams_give_way_to_a_newcomer_and_go_on_unchanged(simulation, limits):
    sim = simulation(**limits)
    streams = [
        sim.submit(
            [number % 2, number // 2] * 17, 14 if limits else 90, tenant="hog", priority=number == 1
        )
        for number in range(4)
    ]
    steps(sim, 6)
    newcomer = sim.submit([1], 4, tenant="newcomer")
    assert steps_to_first_token(sim, newcomer) <= 5
    assert [seq.request.id for seq in sim.scheduler.waiting] == [streams[1]]
    sim.run()
    assert all(map(sim.is_right, sim.requests))


@pytest.mark.parametrize("prompt_len", [2, 40])
def test_a_long_prompt_lets_another_tenant_pass_but_not_its_own(simulation, prompt_len):
    sim = simulation(max_model_len=512, max_num_batched_tokens=16)
    long = sim.submit([0] * 300, 1, tenant="hog")
    own = sim.submit([1], 1, tenant="hog")
    steps(sim, 2)
    newcomer = sim.submit([2] * prompt_len, 4, tenant="newcomer")
    steps(sim, 9)
    assert sim.ended == {newcomer: "length"}
    assert all(len(plan.input_ids) == 16 for plan in sim.executor.plans)
    sim.run()
    assert list(sim.ended) == [newcomer, long, own]


def test_a_long_prompt_goes_on_while_others_keep_passing_it(simulation):
    sim = simulation(max_model_len=512, max_num_batched_tokens=32)
    long = sim.submit([0] * 300, 1, tenant="long")
    for number in range(60):
        sim.submit([1] * 60, 1, salt=str(number), tenant="xyz"[number % 3])
    assert steps_to_first_token(sim, long) < 50


def test_nobody_gives_way_to_a_share_that_runs_its_part_already(simulation):
    sim = simulation()
    flood(sim, 2, prompt_len=30, max_tokens=40, tenant="acme")
    steps(sim, 3)
    flood(sim, 6, max_tokens=40, tenant="globex")
    sim.run()
    assert not sim.core.counters.num_preemptions


def test_giving_way_costs_nothing_while_the_prefix_cache_keeps_the_victim(large_simulation):
    sim = large_simulation(max_num_seqs=8, max_num_batched_tokens=4096)
    unshared(sim, 30, 2000, 1500, tenant="hog")
    steps(sim, 20)
    for _ in range(5):
        assert steps_to_first_token(sim, sim.submit([2] * 8, 4, tenant="newcomer")) <= 5
        steps(sim, 10)


def test_a_newcomer_takes_victims_until_it_fits_after_a_flood_preempted_itself(large_simulation):
    sim = large_simulation(pages=1000, max_num_seqs=64, max_num_batched_tokens=4096)
    unshared(sim, 60, 1500, 1500, tenant="hog")
    while not sim.core.counters.num_preemptions:
        sim.step()
    steps(sim, 5)
    assert steps_to_first_token(sim, sim.submit([2] * 6000, 4, A, tenant="newcomer")) <= 20


def test_a_tenant_whose_victims_computed_much_again_makes_no_claim_but_others_do(large_simulation):
    sim = large_simulation(pages=1000, max_num_seqs=8, max_num_batched_tokens=4096)
    unshared(sim, 30, 1500, 1500, tenant="hog")
    steps(sim, 20)
    assert steps_to_first_token(sim, sim.submit([2] * 6000, 1, tenant="costly")) <= 12
    steps(sim, 300)  # The flood is ahead again.
    assert sim.stats.num_running == 8

    assert steps_to_first_token(sim, sim.submit([2], 1, tenant="costly"), limit=40) == 40
    assert steps_to_first_token(sim, sim.submit([2], 1, tenant="other")) <= 5


def test_a_tenants_streams_give_up_an_adapters_place_and_go_on_unchanged(simulation):
    sim = simulation(max_loras=2, max_num_seqs=8)
    flood(sim, 3, max_tokens=40, info=A, tenant="hog")
    fewer = flood(sim, 2, max_tokens=40, info=B, tenant="hog")
    steps(sim, 6)
    assert steps_to_first_token(sim, sim.submit([1], 4, C, tenant="newcomer")) <= 6
    assert {seq.request.id for seq in sim.scheduler.waiting} == set(fewer)
    sim.run()
    assert all(map(sim.is_right, sim.requests))
    assert sim.core.counters.num_loads == 4


def test_an_adapters_place_is_not_taken_from_a_tenant_that_runs_little(large_simulation):
    sim = large_simulation(max_loras=2, max_num_seqs=8)
    sim.submit([1], 500, A, tenant="modest")
    hogs = flood(sim, 4, max_tokens=500, info=B, tenant="hog")
    steps(sim, 70)
    assert steps_to_first_token(sim, sim.submit([1], 4, C, tenant="newcomer")) <= 6
    assert {seq.request.id for seq in sim.scheduler.waiting} == set(hogs)


def test_tenants_take_long_turns_at_the_only_place_for_an_adapter(large_simulation):
    sim = large_simulation(max_loras=1, max_num_seqs=16)
    flood(sim, 8, max_tokens=500, info=A, tenant="acme")
    flood(sim, 8, max_tokens=500, info=B, tenant="globex")
    costs = served_in(sim, 400)
    assert costs["acme"] / costs["globex"] == pytest.approx(1, rel=0.35)
    assert sim.core.counters.num_loads <= 7


def test_models_without_tenants_never_preempt_for_an_adapters_place(large_simulation):
    sim = large_simulation(max_loras=2, max_num_seqs=16)
    for info in A, B, C:
        flood(sim, 4, max_tokens=200, info=info)
    sim.run()
    assert (sim.core.counters.num_loads, sim.core.counters.num_preemptions) == (3, 0)


def test_a_full_pool_preempts_the_tenant_that_runs_the_most(simulation):
    sim = simulation(pages=8)
    flood(sim, 3, max_tokens=50, tenant="hog")
    steps(sim, 2)
    small = sim.submit([2], 50, tenant="small")
    while small not in sim.ended:
        sim.step()
        assert sim.tokens(small) == [] or small not in [s.request.id for s in sim.scheduler.waiting]
    assert sim.core.counters.num_preemptions


@pytest.mark.parametrize("all_at_once", [False, True])
def test_a_working_set_within_the_budget_loads_once(simulation, all_at_once):
    sim, rng = simulation(pages=24, max_num_seqs=8), random.Random(0)
    for _ in range(24):
        prompt = rng.choices(range(3), k=30)
        sim.submit(prompt, 24, rng.choice([A, B, C]), tenant=rng.choice("xyz"))
        if not all_at_once:
            sim.run()
    sim.run()
    assert (sim.core.counters.num_loads, sim.core.counters.num_evictions) == (3, 0)


def test_no_other_tenant_evicts_an_adapter_before_its_first_use(simulation):
    sim = simulation(max_loras=1)
    for number in range(12):
        sim.submit([1] * (1 + number), 2, adapter(str(number)), tenant="xyz"[number % 3])
    sim.run()
    assert sim.core.counters.num_loads == 12


def test_steady_traffic_of_both_tenants_does_not_keep_an_adapter_out(simulation):
    sim = simulation(max_loras=1, max_num_seqs=16)
    sim.submit([1], 6, A, tenant="other")
    steps(sim, 4)
    waiting = sim.submit([1], 1, B, tenant="own")
    for _ in range(30):
        sim.submit([1], 6, A, tenant="other")
        sim.submit([1] * 9, 6, tenant="own")
        sim.step()
    assert waiting in sim.ended


def test_an_adapter_that_needs_the_whole_pool_takes_no_room_from_a_higher_priority(simulation):
    sim = simulation(pages=32, max_num_batched_tokens=8)
    sim.submit([1], 1, adapter("huge", 31), tenant="acme", priority=1)
    sim.submit([1] * 40, 4, tenant="acme")
    sim.run(100)
    assert list(sim.ended) == ["1", "0"]
    assert not sim.core.counters.num_preemptions


def test_a_flood_for_an_adapter_that_needs_the_whole_pool_takes_turns(simulation):
    sim = simulation(pages=32)
    huge = flood(sim, 30, info=adapter("huge", 31), tenant="huge")
    steps(sim, 10)
    small = sim.submit([1], 8, tenant="small")
    steps(sim, 40)
    assert small in sim.ended and huge[-1] not in sim.ended
    sim.run()
    assert all(map(sim.is_right, sim.requests))


def test_the_victim_of_a_claim_does_not_take_its_slot_back_for_being_oversized(simulation):
    sim = simulation(max_num_seqs=2)
    flood(sim, 2, max_tokens=60, info=adapter("huge", 40), tenant="huge")
    steps(sim, 10)
    claimant = sim.submit([1], 4, A, tenant="small")
    assert steps_to_first_token(sim, claimant) <= 8
    sim.run()
    assert sim.core.counters.num_preemptions == 1
    assert all(map(sim.is_right, sim.requests))
