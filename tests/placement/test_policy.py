import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lora_serve.placement.demand import GENERATION
from lora_serve.placement.policy import AdapterBudget, pins_fit
from tests.placement.common import ROOMY, Controller, trace


def test_hot_is_everywhere_warm_is_spread_by_load_and_cold_has_no_entry():
    table = Controller("abcd", replicas=16).round(trace(a=500, b=58, c=20, d=5) + [None] * 417)
    assert {d: len(placement.replicas) for d, placement in table.placements.items()} == {
        "a": 16,
        "b": 9,
        "c": 3,
    }
    assert all(placement.pinned for placement in table.placements.values())


def test_the_first_few_requests_do_not_fill_a_large_cluster():
    controller = Controller("a", replicas=64)
    assert not controller.round(trace(a=2)).placements
    assert len(controller.round(trace(a=1)).placements["a"].replicas) < 10


def test_one_slot_pins_nothing_yet_spreads_a_hot_adapter():
    controller = Controller("a", budget=AdapterBudget(10**9, max_loras=1))
    assert set(controller.round(trace(a=20)).placements["a"].replicas) == {"r0", "r1"}
    assert controller.pinned() == [set(), set()]


@pytest.mark.parametrize("adapters", ["ab", "cd", "ef", "gh"])
def test_two_equal_adapters_get_one_slot_each(adapters):
    table = Controller(adapters, budget=AdapterBudget(10**9, max_loras=1)).round(
        list(adapters) * 50
    )
    assert sorted(placement.replicas for placement in table.placements.values()) == [
        ("r0",),
        ("r1",),
    ]


def test_an_adapter_too_large_to_pin_leaves_the_room_to_smaller_ones():
    controller = Controller("abc", budget=AdapterBudget(100), sizes={"a": 51, "b": 30, "c": 20})
    controller.round(trace(a=50, b=30, c=20))
    assert controller.pinned() == [{"b", "c"}] * 2


@pytest.mark.parametrize(("budget_bytes", "expected"), [(10**9, False), (100, True)])
def test_a_steady_adapter_is_pinned_at_home_only_where_others_could_evict_it(
    budget_bytes, expected
):
    one_offs = [f"once {index}" for index in range(200)]
    controller = Controller(["steady", *one_offs], budget=AdapterBudget(budget_bytes))
    table = controller.round(one_offs + ["steady"] * 5)
    home = table.affinity.ranked("steady")[0]
    assert controller.pinned() == [
        {"steady"} if expected and r == home else set() for r in table.replicas
    ]


def test_an_operator_pin_needs_no_demand_and_outranks_it():
    controller = Controller("ab", budget=AdapterBudget(10**9, max_loras=2))
    controller.round(pins=["b", "unloaded"])
    assert controller.pinned() == [{"b"}] * 2
    controller.round(trace(a=100), pins=["b"])
    assert controller.pinned() == [{"b"}] * 2
    controller.round()
    assert controller.pinned() == [{"a"}] * 2


@pytest.mark.parametrize(
    ("sizes", "budget", "fits"),
    [
        ([20, 30], AdapterBudget(100), True),
        ([20, 31], AdapterBudget(100), False),
        ([1], AdapterBudget(100, max_loras=1), False),
        ([1], AdapterBudget(100, max_loras=2), True),
        ([1, 1], AdapterBudget(100, max_loras=3), False),
    ],
)
def test_operator_pins_that_are_said_to_fit_are_all_placed(sizes, budget, fits):
    assert pins_fit(sizes, budget) == fits
    pins = dict(zip("ab", sizes, strict=False))
    controller = Controller(pins, budget=budget, sizes=pins)
    controller.round(pins=pins)
    assert (controller.pinned() == [set(pins)] * 2) == fits


def test_a_new_replica_is_given_the_hot_set():
    controller = Controller("ab")
    controller.round(trace(a=60, b=40))
    controller.log.set_replicas(["r1", "new", "newer"])
    controller.round()
    assert controller.pinned() == [{"a", "b"}] * 3


def test_nothing_is_placed_without_a_name_or_a_replica():
    assert not Controller("a").round(trace(weighted_sum=50)).placements
    assert not Controller("a", replicas=0).round(trace(a=50), pins=["a"]).placements


def test_rounds_without_arrivals_change_nothing():
    controller = Controller("ab")
    table = controller.round(trace(a=2000, b=700))
    assert table.placements and all(controller.round() is table for _ in range(50))


def test_two_rivals_for_one_pin_do_not_take_turns_but_a_clear_winner_takes_over():
    controller = Controller("ab", replicas=1, budget=AdapterBudget(10**9, max_loras=2))
    controller.round(trace(a=GENERATION // 2 + 4, b=GENERATION // 2 - 4))
    for leader, other in ["ba", "ab"] * 5:
        for _ in range(6):
            controller.round(trace(**{leader: 55, other: 45}))
            assert controller.pinned() == [{"a"}]
    controller.round(trace(a=100, b=900))
    assert controller.pinned() == [{"b"}]


ADAPTERS = "abcdefgh"
CLUSTERS = st.fixed_dictionaries(
    {
        "replicas": st.integers(1, 5),
        "budget": st.builds(AdapterBudget, st.integers(30, 200), st.none() | st.integers(1, 8)),
        "sizes": st.fixed_dictionaries(dict.fromkeys(ADAPTERS, st.integers(1, 40))),
    }
)
COUNTS = st.dictionaries(
    st.sampled_from(ADAPTERS), st.sampled_from([1, 2, 3, 5, 12, 13, 40]), min_size=1
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(CLUSTERS, COUNTS, st.randoms(use_true_random=True))
def test_one_at_a_time_and_all_at_once_settle_on_the_same_pins(cluster, counts, rng):
    arrivals = [digest for digest, count in counts.items() for _ in range(count)]
    sequential, parallel = (
        Controller(ADAPTERS, **cluster),
        Controller(ADAPTERS, prefix="other", **cluster),
    )
    for digest in arrivals:
        sequential.round([digest])
    parallel.round(rng.sample(arrivals, len(arrivals)))
    assert sequential.pinned() == parallel.pinned()


@pytest.mark.parametrize("budget", [ROOMY, AdapterBudget(10**9, max_loras=4)])
@pytest.mark.parametrize("seed", range(3))
def test_a_trace_of_many_generations_settles_alike_when_somewhat_shuffled(budget, seed):
    rng = random.Random(seed)
    arrivals = rng.choices(ADAPTERS, [40, 25, 20, 3, 3, 3, 3, 3], k=5000)
    sequential, parallel = (
        Controller(ADAPTERS, budget=budget),
        Controller(ADAPTERS, budget=budget),
    )
    for start in range(0, len(arrivals), 10):
        sequential.round(arrivals[start : start + 10])
    parallel.round(
        d for _, d in sorted((i + rng.uniform(0, 200), d) for i, d in enumerate(arrivals))
    )
    assert sequential.pinned() == parallel.pinned() == [set("abc" if budget is ROOMY else "ab")] * 2


@settings(derandomize=True, deadline=None, max_examples=100)
@given(CLUSTERS, COUNTS, st.sets(st.sampled_from(ADAPTERS), max_size=2))
def test_placements_fit_and_pins_leave_half_for_cold_adapters(cluster, counts, pins):
    budget = cluster["budget"]
    table = Controller(ADAPTERS, **cluster).round(trace(**counts), pins)
    for replica in table.replicas:
        for adapters, part in ((table.prefetches(replica), 1), (table.pins(replica), 0.5)):
            assert sum(adapter.num_parameters for adapter in adapters) <= budget.budget_bytes * part
            assert len(adapters) <= (budget.max_loras or 99) * part
