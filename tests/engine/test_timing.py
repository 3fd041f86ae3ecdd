"""What a request's first output says of its latency."""

import time

from lora_serve.engine.request import Timing
from tests.simulation import Simulation, adapter


def test_the_load_and_the_prefill_are_told_apart_from_the_queue(monkeypatch):
    now = 0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    sim = Simulation(max_num_seqs=1, max_num_batched_tokens=8)
    first = sim.submit([1] * 20, 2, adapter("new"))
    now = 3
    second = sim.submit([1], 2, adapter("new"))
    now = 5
    sim.step()  # The read ends, and the copy begins.
    now = 6
    while len(sim.ended) < 2:
        sim.step()
        now += 10

    assert [output.timing for output in sim.outputs[first]] == [Timing(6, 20), None]
    assert sim.outputs[second][0].timing == Timing(load_seconds=3, prefill_seconds=0)
    warm = sim.submit([1], 2, adapter("new"))
    sim.run()
    assert sim.outputs[warm][0].timing.load_seconds == 0
