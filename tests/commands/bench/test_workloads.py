import itertools
import random
import statistics
from collections import Counter

import pytest

from lora_serve.commands.bench.workloads import FIRST_TOKEN, Traffic

ADAPTERS = [f"a{i}" for i in range(100)]


def seeded(**settings):
    return Traffic(rng=random.Random(0), **settings)


def popularity(calls):
    return Counter(call.model for call in calls)


@pytest.mark.parametrize(
    ("workload", "counts"), [("distinct", [1] * 64), ("uniform", [8] * 8), ("identical", [64])]
)
def test_punica_workloads_spread_requests_as_the_paper_says(workload, counts):
    assert list(popularity(seeded().punica(workload, ADAPTERS, 64)).values()) == counts


def test_distinct_reuses_adapters_evenly_when_there_are_too_few():
    assert popularity(seeded().punica("distinct", ["a", "b"], 6)) == {"a": 3, "b": 3}


def test_each_skewed_adapter_is_half_as_popular_again_as_the_next():
    counts = popularity(seeded(prompt_tokens=1).punica("skewed", ADAPTERS, 20_000))
    assert [counts[f"a{i}"] / counts[f"a{i + 1}"] for i in range(3)] == pytest.approx(
        [1.5] * 3, rel=0.07
    )


def test_the_trace_has_poisson_arrivals_zipf_adapters_and_mixed_lengths():
    calls = seeded(prompt_tokens=8, output_tokens=32).trace(ADAPTERS, 10_000, rate=5, zipf=1)
    gaps = [b.at - a.at for a, b in itertools.pairwise(calls)]
    # An exponential distribution's deviation equals its mean.
    assert (statistics.mean(gaps), statistics.stdev(gaps)) == pytest.approx((0.2, 0.2), rel=0.05)
    counts = popularity(calls)
    assert (counts["a0"] / counts["a1"], counts["a0"] / counts["a3"]) == pytest.approx(
        (2, 4), rel=0.12
    )
    assert {len(call.prompt) for call in calls} == set(range(2, 15))
    assert statistics.mean(call.max_tokens for call in calls) == pytest.approx(32, rel=0.03)


def test_prompts_are_fresh_and_inside_the_vocabulary():
    calls = [call for _ in range(2) for call in Traffic(vocab_size=1000).burst(ADAPTERS)]
    assert len({tuple(call.prompt[:8]) for call in calls}) == len(calls)
    assert all(FIRST_TOKEN <= token < 1000 for call in calls for token in call.prompt)
