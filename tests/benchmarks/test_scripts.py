"""The benchmarks of the scheduler run from end to end. What they measure is not judged here."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.harness.simulated_device import STEP_SECONDS, SimulatedDevice

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def test_the_simulated_device_is_idle_only_between_steps_that_do_not_overlap(monkeypatch):
    now = 100.0
    monkeypatch.setattr("benchmarks.harness.simulated_device.time.monotonic", lambda: now)
    device = SimulatedDevice()
    replay = device.capture(lambda: None)

    def launch():
        replay()
        device.download(None)
        return device.read_clock()

    first = launch()
    now += STEP_SECONDS / 2
    second = launch()
    assert second.idle_share_since(first) == pytest.approx(0, abs=1e-6)
    now = second.busy_until + STEP_SECONDS / 3
    assert launch().idle_share_since(second) == pytest.approx(1 / 4)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("command", "num_results"),
    [("overlap.py --batches 2 --steps 5 --pairs 1", 2), ("fairness.py --smoke", 7)],
)
def test_a_script_at_toy_size(tmp_path, command, num_results):
    script, *flags = command.split()
    report = tmp_path / "report.json"
    subprocess.run([sys.executable, BENCHMARKS / script, *flags, "--json", report], check=True)
    assert len(json.loads(report.read_text())["results"]) == num_results
