"""What is particular to the cpu backend: threads, recordings, and blocks sized for the host."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lora_kernels import load_backend
from lora_kernels.interface import Norm


@pytest.fixture
def backend():
    torch.manual_seed(0)
    return load_backend("cpu", torch.device("cpu"), torch.bfloat16)


@pytest.mark.parametrize("threads", [2, 3, 5, 64])
def test_the_thread_count_changes_no_bit(backend, threads):
    x, linear = torch.randn(300, 700), backend.pack(torch.randn(333, 700))
    backend._launch.threads = 1
    alone = backend.linear(x, linear)
    backend._launch.threads = threads
    assert torch.equal(backend.linear(x, linear), alone)


def test_a_replay_reads_new_inputs_and_reuses_only_dead_activations(backend):
    x, norm = torch.randn(3, 40), Norm(torch.ones(40), None, 1e-5, centred=False)
    linears = [backend.pack(torch.randn(40, 40)) for _ in range(6)]

    def work():
        kept = y = backend.linear(x, linears[0])
        for linear in linears[1:]:
            y = backend.norm(backend.linear(y, linear), norm, add=kept)
        return y

    replay = backend.capture(work)
    for _ in range(2):
        x.normal_()
        assert torch.equal(replay(), work())
    assert len(backend._scratch._blocks) == 4


EVERY_FLOAT16 = """
import torch
from lora_kernels import load_backend

backend = load_backend("cpu", torch.device("cpu"), torch.float16)
values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
widened = backend.linear(torch.ones(1, 1), backend.pack(values[:, None]))
torch.testing.assert_close(widened[0], values.float(), rtol=0, atol=0, equal_nan=True)
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 processor")
def test_every_float16_is_read_exactly_without_f16c():
    variables = os.environ | {"NUMBA_CPU_NAME": "x86-64-v2", "NUMBA_CPU_FEATURES": ""}
    run = subprocess.run(
        [sys.executable, "-c", EVERY_FLOAT16], env=variables, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr[-3000:]


@pytest.mark.exhaustive
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
@pytest.mark.parametrize(("name", "features"), [("haswell", "+avx2,+fma,+f16c"), ("x86-64", "")])
def test_the_operations_on_narrower_processors(name, features):
    command = [
        sys.executable,
        "-m",
        "pytest",
        Path(__file__).with_name("test_operations.py"),
        "-k",
        "cpu-",
    ]
    variables = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    run = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-3000:]
