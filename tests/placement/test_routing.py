import random
from collections import Counter

import pytest

from benchmarks.placement import Replica
from lora_serve.placement.policy import AdapterBudget
from lora_serve.placement.routing import ReplicaRouter
from lora_serve.placement.table import PlacementTable
from tests.placement.common import Controller, trace


@pytest.fixture
def table():
    return Controller("a", replicas=4).table


def test_there_is_no_choice_without_replicas(table):
    assert ReplicaRouter().choose(PlacementTable(), None, {}, {}) is None
    assert ReplicaRouter().choose(table, "a", {}, {}, exclude=table.replicas) is None


def test_the_base_goes_to_the_least_loaded_replica(table):
    assert ReplicaRouter().choose(table, None, {}, {"r0": 3, "r1": 2, "r2": 1, "r3": 2}) == "r2"


@pytest.mark.parametrize("digest", ["a", "a weighted sum"])
def test_every_ingress_sends_a_cold_adapter_home(table, digest):
    home = table.affinity.ranked(digest)[0]
    assert {ReplicaRouter(seed).choose(table, digest, {}, {home: 3}) for seed in range(20)} == {
        home
    }


def test_a_resident_copy_beats_home_until_its_replica_is_overloaded(table):
    home, *_, holder = table.affinity.ranked("a")
    load = dict.fromkeys(table.replicas, 20)
    assert ReplicaRouter().choose(table, "a", {holder: {"a"}}, load | {holder: 35}) == holder
    assert ReplicaRouter().choose(table, "a", {holder: {"a"}}, load | {holder: 60}) == home


def test_an_adapter_that_is_resident_nowhere_avoids_a_busy_home(table):
    home, second, *_ = table.affinity.ranked("a")
    assert (
        ReplicaRouter().choose(table, "a", {}, dict.fromkeys(table.replicas, 20) | {home: 35})
        == second
    )


def test_reports_of_a_replica_that_left_are_ignored(table):
    assert (
        ReplicaRouter().choose(table, "a", {"dead": {"a"}}, {"dead": 0})
        == table.affinity.ranked("a")[0]
    )


@pytest.mark.parametrize("digest", [None, "hot", "cold"])
def test_retries_try_each_replica_once(digest):
    table = Controller(["hot", "cold"], replicas=8).round(trace(hot=10) + [None] * 90)
    router, tried = ReplicaRouter(), []
    for _ in table.replicas:
        tried.append(
            router.choose(table, digest, {"r3": {"hot", "cold"}}, {"r1": 99}, exclude=tried)
        )
    assert sorted(tried) == sorted(table.replicas)


def test_a_burst_spreads_before_any_table_or_report_knows_of_it(table):
    router, load = ReplicaRouter(), Counter()
    for _ in range(200):
        load[router.choose(table, "a", {}, load)] += 1
    assert max(load.values()) <= 55


def router_that_saw(table, load):
    router = ReplicaRouter()
    for _ in range(1000):
        router.choose(table, None, {}, load)
    return router


def test_a_replica_that_is_usually_busier_is_passed_over_in_a_lull(table):
    even = dict.fromkeys(table.replicas, 20)
    lull = even | {"r0": 18}
    assert router_that_saw(table, even).choose(table, None, {}, lull) == "r0"
    assert router_that_saw(table, even | {"r0": 24}).choose(table, None, {}, lull) != "r0"


def test_past_load_has_no_say_in_an_idle_cluster(table):
    router = router_that_saw(table, {"r0": 100, "r1": 50})
    assert {router.choose(table, None, {}, {}) for _ in range(40)} == set(table.replicas)


def test_past_load_overloads_no_replica_in_a_burst(table):
    router, load = router_that_saw(table, {"r0": 100, "r1": 100, "r2": 100}), Counter()
    for _ in range(200):
        load[router.choose(table, None, {}, load)] += 1
    assert max(load.values()) <= 80


def serve(arrivals, *, at_once, slots, replicas=2):
    """Route a trace over replicas that evict, with a round and a report every five requests."""
    controller = Controller(set(arrivals), replicas, AdapterBudget(10 * slots))
    caches = {name: Replica(10 * slots) for name in controller.table.replicas}
    router, resident, served = ReplicaRouter(), {}, Counter()
    for start in range(0, len(arrivals), 5):
        batch = arrivals[start : start + 5]
        for digest in batch:
            chosen = router.choose(controller.table, digest, resident, served if at_once else {})
            caches[chosen].use(digest, 10)
            served[chosen] += 1
        table = controller.round(batch)
        for name, cache in caches.items():
            cache.follow(table.pins(name), table.prefetches(name))
            resident[name] = set(cache.resident)
    return served, caches.values()


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize("slots", [1, 8])
def test_one_hot_adapter_spreads_over_the_replicas(at_once, slots):
    served, caches = serve(trace(a=200), at_once=at_once, slots=slots)
    assert len(served) == 2 and min(served.values()) > 70
    assert [cache.loads for cache in caches] == [1, 1]


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize("replicas", [1, 2, 5])
def test_a_working_set_that_fits_is_loaded_at_most_once_per_replica(at_once, replicas):
    rng, weights = random.Random(0), [1 / rank for rank in range(1, 9)]
    arrivals = rng.choices("abcdefgh", weights, k=1500) + rng.choices("hgfedcba", weights, k=1500)
    _, caches = serve(arrivals, at_once=at_once, slots=8, replicas=replicas)
    assert all(cache.loads == len(cache.resident) > 0 for cache in caches)
