import itertools

import numpy as np
import pytest

from benchmarks import placement as simulation


def test_placement_beats_both_simpler_routers_at_a_toy_size():
    scenario = simulation.Scenario(
        replicas=8, adapters=3000, room=30, seconds=240, shift_seconds=120
    )
    workload = simulation.Workload(scenario)
    kinds = (simulation.RandomCluster, simulation.AffinityCluster, simulation.PlacedCluster)
    at_random, by_affinity, placed = (simulation.simulate(kind(workload)) for kind in kinds)
    assert at_random.requests == by_affinity.requests == placed.requests
    assert placed.loads <= by_affinity.loads < at_random.loads
    assert placed.loaded_bytes <= by_affinity.loaded_bytes
    assert placed.busiest <= 1.25 < by_affinity.busiest


def test_the_simulated_cache_agrees_with_theory():
    """Che's approximation gives the miss rate of an LRU cache under independent requests."""
    workload = simulation.Workload(
        simulation.Scenario(replicas=1, adapters=1000, seconds=2000, shift=0)
    )
    workload.sizes, workload.budget = dict.fromkeys(workload.sizes, 1), 50
    outcome = simulation.simulate(simulation.RandomCluster(workload))
    assert outcome.loads / outcome.requests == pytest.approx(che_miss_rate(1000, 50), abs=0.01)


def che_miss_rate(items, room):
    rates = 1 / np.arange(1, items + 1)
    rates /= rates.sum()
    lifetime = next(t for t in itertools.count(room) if (1 - np.exp(-rates * t)).sum() >= room)
    return rates @ np.exp(-rates * lifetime)


def test_the_command_reports_every_router(capsys):
    simulation.main(["--replicas", "2", "--shift", "1", "--adapters", "200", "--seconds", "20"])
    rows = {line.split()[0] for line in capsys.readouterr().out.splitlines() if line}
    assert rows >= {"random", "affinity", "lora-serve", "round:", "update:"}
