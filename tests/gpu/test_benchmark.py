import json
import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks.harness.gpu import accuracy, speed
from benchmarks.harness.gpu.engine import start_replica
from benchmarks.harness.gpu.model import TOY, random_adapter, spec_of
from benchmarks.harness.gpu.operator import workloads
from benchmarks.harness.gpu.reference import Formula, Peft
from lora_serve.engine.executor import ExecutorLostError

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu.py"
CPU = torch.device("cpu")
cpu_only = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU draws other random weights")


@pytest.mark.slow
@cpu_only
def test_the_gpu_benchmark_at_toy_size(tmp_path):
    command = [sys.executable, "-X", "importtime", SCRIPT, "--smoke"]
    run = subprocess.run(
        command,
        cwd=tmp_path,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout[-3000:]
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert not imported & {"ray", "fastapi", "llguidance", "numba"}

    report = json.loads((tmp_path / "gpu-report.json").read_text())
    assert (report["collective"], report["reference"]) == ("gloo", Peft.name)
    results = {result["title"]: result for result in report["results"]}
    assert all(result["met"] for result in results.values())
    assert results["Accuracy in bfloat16, tensor parallel 2, mixed steps"]["median"] > 5
    assert results["Speed with 2 layers, tensor parallel 2, decode with penalties"]["median"] > 0
    assert results["Delta net, worst error beside plain torch"]["median"] < 1e-5
    assert results["GPU tests"]["median"] == 0
    assert [row["workload"] for row in report["operator"]] == [
        "Distinct",
        "Uniform",
        "Skewed",
        "Identical",
    ]


@pytest.fixture(scope="module")
def replica():
    options = {
        "kernel_backend": "portable",
        "max_model_len": 256,
        "max_num_seqs": 16,
        "pool_memory": "8MiB",
    }
    with start_replica(TOY, 1, **options) as replica:
        yield replica


def dropping(**settings):
    return lambda job: job._replace(params=replace(job.params, **settings))


@pytest.mark.slow
@cpu_only
@pytest.mark.parametrize(
    ("fault", "noticed_by"),
    [
        (lambda job: job, None),
        (lambda job: job._replace(adapter=None), "error over the reference's own"),
        (dropping(top_p=1), "tokens that the sampling rules forbid"),
        (dropping(top_k=0), "tokens that the sampling rules forbid"),
        (dropping(frequency_penalty=0), "tokens that the sampling rules forbid"),
        (dropping(repetition_penalty=1), "tokens that the sampling rules forbid"),
        (dropping(temperature=0), "bias of the random draws"),
    ],
    ids=["none", "adapter", "top-p", "top-k", "frequency", "repetition", "temperature"],
)
def test_the_accuracy_check_notices_an_engine_that_ignores_a_setting(replica, fault, noticed_by):
    jobs = accuracy.make_jobs(accuracy.SMOKE)
    replies = replica.run([fault(job) for job in jobs]).replies
    for reply, job in zip(replies, jobs, strict=True):
        reply.job = job
    results = accuracy.judge(replies, accuracy.SMOKE, "bfloat16", Formula, CPU)
    missed = [result.title for result in results if not result.met]
    assert noticed_by in missed if noticed_by else not missed


@pytest.mark.slow
def test_the_formula_agrees_with_peft():
    adapters = [random_adapter(spec_of(TOY), number, rank) for number, rank in enumerate((3, 8))]
    formula, peft = (kind(TOY, adapters, torch.float32, CPU) for kind in (Formula, Peft))
    for adapter in None, *adapters:
        torch.testing.assert_close(
            formula.logits(range(40), adapter), peft.logits(range(40), adapter)
        )


@pytest.mark.exhaustive
def test_a_shard_that_cannot_start_gives_its_reason():
    options = {"kernel_backend": "portable", "max_model_len": 4096, "pool_memory": "64KiB"}
    with pytest.raises(ExecutorLostError, match="--pool-memory"), start_replica(TOY, 2, **options):
        pass


@pytest.mark.parametrize(
    ("gibibytes", "tp_size", "num_layers"), [(78, 1, 32), (21.5, 1, 22), (21.5, 2, 32)]
)
def test_the_model_is_sized_to_the_card(gibibytes, tp_size, num_layers):
    size = speed.sized_to(speed.FULL, gibibytes * 2**30, tp_size)
    assert size.model["num_hidden_layers"] == num_layers


def test_the_workloads():
    counts = {name: list(Counter(rows).values()) for name, rows in workloads(64).items()}
    assert (counts["Distinct"], counts["Uniform"], counts["Identical"]) == ([1] * 64, [8] * 8, [64])
    assert counts["Skewed"][:4] == [22, 14, 10, 6]
