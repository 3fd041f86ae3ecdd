import random

import pytest

from lora_serve.placement.demand import GENERATION, Demand
from tests.placement.common import trace


def after(*batches, replicas=1):
    demand = Demand()
    for batch in batches:
        demand.record(batch, replicas)
        demand.estimate()
    return demand.estimate()


def test_shares_are_of_all_arrivals_the_base_included():
    assert after(["a", None, "a", "b"]).shares == {"a": 0.5, "b": 0.25}
    assert after().shares == {}


def test_batching_never_matters():
    arrivals = random.Random(0).choices(["a", "b", "c", None], [8, 4, 1, 2], k=5 * GENERATION + 200)
    assert after(*([digest] for digest in arrivals)) == after(arrivals)


def test_order_within_a_generation_never_matters():
    history, arrivals = trace(a=2 * GENERATION), trace(a=100, b=200, c=3)
    assert after(history, arrivals) == after(history, sorted(arrivals, reverse=True))


def test_a_small_change_leaves_the_estimate_where_it_was():
    before, since = trace(a=GENERATION // 2, b=GENERATION // 2), trace(a=110, b=90) * 20
    assert after(before, since).shares == {"a": 0.5, "b": 0.5}


def test_a_shift_shows_within_a_quarter_of_a_generation_but_a_burst_does_not():
    history = trace(old=10 * GENERATION)
    assert after(history, trace(new=30)).shares["old"] == pytest.approx(1)
    shares = after(history, trace(new=GENERATION // 4)).shares
    assert shares["new"] > 0.8 and shares["old"] < 0.02


def test_memory_is_bounded_however_many_adapters_pass_by():
    assert len(after(map(str, range(50 * GENERATION))).shares) <= 4 * GENERATION


def test_arrivals_count_while_no_replica_is_up():
    assert after(["a"], replicas=0).shares == {"a": 1}
