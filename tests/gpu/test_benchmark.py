import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

from benchmarks.harness.gpu_operator import workloads

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu.py"


def test_the_gpu_benchmark_at_toy_size(tmp_path):
    command = [sys.executable, "-X", "importtime", SCRIPT, "--smoke"]
    run = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr[-3000:]
    assert "ray" not in {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}

    report = json.loads((tmp_path / "gpu-report.json").read_text())
    tests, error, *others = report["results"]
    assert tests["met"] and error["met"]
    assert len(others) == 6 and all(result["median"] > 0 for result in others)
    assert [row["workload"] for row in report["operator"]] == ["Distinct", "Uniform", "Skewed", "Identical"]


def test_the_workloads():
    counts = {name: list(Counter(rows).values()) for name, rows in workloads(64).items()}
    assert (counts["Distinct"], counts["Uniform"], counts["Identical"]) == ([1] * 64, [8] * 8, [64])
    assert counts["Skewed"][:4] == [22, 14, 10, 6]
