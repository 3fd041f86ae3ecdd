import json
import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from benchmarks.harness.gpu import accuracy, counts, speed
from benchmarks.harness.gpu.engine import start_replica
from benchmarks.harness.gpu.kernels import attention, sweep
from benchmarks.harness.gpu.kernels.operator import workloads
from benchmarks.harness.gpu.kernels.timer import Timer
from benchmarks.harness.gpu.model import LLAMA_3_8B, TOY, random_adapter, spec_of
from benchmarks.harness.gpu.reference import Formula, Peft
from lora_kernels.triton.chip import H100
from lora_serve import SamplingParams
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
    assert results["Accuracy in int4, tensor parallel 2, mixed steps"]["median"] > 5
    assert results["Speed with 2 layers, tensor parallel 2, decode with penalties"]["median"] > 0
    assert results["Delta net, worst error beside plain torch"]["median"] < 1e-5
    assert results["Attention, worst error beside the formula"]["median"] < 2e-3
    assert results["Quantised product, worst error beside cuBLAS"]["median"] < 1e-5
    assert sum("the target is" in result["unit"] for result in results.values()) == 3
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


def test_the_floor_of_a_decode_step():
    weights = 2 * (8_030_261_248 - 128256 * 4096 - 65 * 4096)  # Less the embedding and the norms.
    assert speed.decode_bytes(speed.FULL) == weights + 32 * 512 * 128 * 1024


def test_a_sweep_keeps_the_fastest_tiling_that_is_right():
    kernel = SimpleNamespace(tiling=sweep.linear.TILINGS[0])
    case = SimpleNamespace(num_calls=1, ours=None, error=lambda: kernel.tiling.num_stages == 6)
    timer = SimpleNamespace(
        microseconds=lambda *args: kernel.tiling.columns / kernel.tiling.num_stages
    )
    fields = {"num_stages": (2, 6, 5), "columns": (256, 64)}
    using = partial(patch.object, kernel, "tiling")
    (row,) = sweep.sweep(timer, [sweep.Target("", kernel.tiling, using, fields, lambda: [case])])
    assert row.best == repr(kernel.tiling._replace(num_stages=5, columns=64))
    assert row.gain == pytest.approx(2.5)
    assert list(row.refused.values()) == ["its results are off by 100.0%"]


@pytest.mark.slow
@cpu_only
def test_every_tiling_can_be_swept_at_toy_size(launches):
    rows = list(sweep.sweep(Timer(CPU), sweep.targets(CPU, is_smoke=True)))
    assert len(rows) == 7
    assert not any(row.refused for row in rows)


@cpu_only
def test_the_turns_of_attention_are_counted(launches):
    step = attention.decodes(1, 640) + attention.decodes(1, 70)
    assert counts.attention_turns(attention.SMOKE, step, H100) == [2] * 6


@pytest.mark.slow
def test_admitting_a_prompt_takes_at_most_twenty_launches_outside_the_graph():
    step = counts.MixedStep(LLAMA_3_8B | {"num_hidden_layers": 1}, num_decodes=32, prompt_len=100)
    greedy = SamplingParams(temperature=0)
    outside = step.launches(greedy, has_graphs=True)
    assert {"index_select", "mm", "argmax"} <= set(outside)
    assert len(outside) <= 20
    assert "attend_to_pages" in set(step.launches(greedy, has_graphs=False)) - set(outside)


def test_the_workloads():
    counts = {name: list(Counter(rows).values()) for name, rows in workloads(64).items()}
    assert (counts["Distinct"], counts["Uniform"], counts["Identical"]) == ([1] * 64, [8] * 8, [64])
    assert counts["Skewed"][:4] == [22, 14, 10, 6]
