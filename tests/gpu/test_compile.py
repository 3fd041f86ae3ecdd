"""Every launch of real models compiles for real chips, and well. No GPU is needed."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import pytest
import triton

from tests.gpu.compiler import ON_TENSOR_CORES, SHARED_BYTES, assert_compiled_well

pytestmark = pytest.mark.slow

OTHERS = {
    "merge_splits",
    "rotate_and_store",
    "add_and_normalise",
    "apply_activation",
    "gain_and_bias",
    "choose_experts",
    "sum_experts",
}
FOR_EXPERTS = {"choose_experts", "grouped_product", "sum_experts"}
LLAMA, MIXTRAL = "llama-3-8b", "mixtral-8x7b"
SAMPLE = [(LLAMA, 1, "bfloat16", 90), (MIXTRAL, 2, "bfloat16", 89), (LLAMA, 2, "float16", 80)]
"""Every value once. Each case takes about a minute."""
CASES = [
    pytest.param(case, marks=() if case in SAMPLE else pytest.mark.exhaustive)
    for case in product((LLAMA, MIXTRAL), (1, 2), ("float16", "bfloat16"), SHARED_BYTES)
]


def run_uninterpreted(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )


def compile_model(case):
    run = run_uninterpreted("-m", "tests.gpu.compile_model", *case)
    assert run.returncode == 0, run.stderr[-5000:]
    return json.loads(run.stdout)


@pytest.fixture(scope="module")
def reports(request):
    """Of the selected cases, which compile two at a time."""
    selected = [
        item.callspec.params["case"]
        for item in request.session.items
        if "reports" in item.fixturenames and item.module is request.module
    ]
    with ThreadPoolExecutor(2) as threads:
        yield {case: threads.submit(compile_model, case) for case in selected}
        threads.shutdown(cancel_futures=True)


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))
def test_every_launch_compiles_well(reports, case):
    (model, _, _, architecture), report = case, reports[case].result()
    absent = FOR_EXPERTS if model == LLAMA else set()
    assert {kernel["name"] for kernel in report["kernels"]} == (ON_TENSOR_CORES | OTHERS) - absent
    assert report["compiled_later"] == 0
    for kernel in report["kernels"]:
        assert_compiled_well(kernel, architecture)
    assert any(kernel["hopper_shapes"] for kernel in report["kernels"]) == (architecture == 90)


@pytest.mark.exhaustive
def test_the_documented_ways_around_a_hopper_miscompile(monkeypatch):
    monkeypatch.setenv("DISABLE_MMA_V3", "1")
    monkeypatch.setenv("TRITON_PTXAS_PATH", triton.knobs.nvidia.ptxas_blackwell.path)
    for kernel in compile_model((LLAMA, 1, "bfloat16", 90))["kernels"]:
        assert not kernel["hopper_shapes"], kernel
        assert bool(kernel["matrix_instructions"]) == (kernel["name"] in ON_TENSOR_CORES), kernel
        assert kernel["shared_bytes"] <= SHARED_BYTES[90], kernel


@pytest.mark.exhaustive
def test_float32_fits_the_smallest_chip_and_stays_off_tensor_cores():
    for kernel in compile_model((MIXTRAL, 1, "float32", 89))["kernels"]:
        assert kernel["shared_bytes"] <= SHARED_BYTES[89], kernel
        assert not kernel["matrix_instructions"], kernel


def test_the_cpu_needs_the_interpreter():
    run = run_uninterpreted(
        "-c",
        "import torch, lora_kernels; "
        "lora_kernels.load_backend('triton', torch.device('cpu'), torch.half)",
    )
    assert "TRITON_INTERPRET=1" in run.stderr.splitlines()[-1]


def test_a_missing_c_compiler_is_named_before_any_weights_load(monkeypatch, tmp_path):
    """Triton's own driver does the building. Only the GPU and the place of libcuda are made up."""
    monkeypatch.setenv("CC", "/bin/false")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", str(tmp_path))
    script = """
import torch
from lora_kernels import load_backend
torch.cuda.is_available = lambda: True
torch.cuda.get_device_capability = lambda device: (9, 0)
load_backend("triton", torch.device("cuda", 0), torch.bfloat16)
"""
    message = run_uninterpreted("-c", script).stderr.splitlines()[-1]
    assert "/bin/false" in message
    assert "gcc and python3-dev" in message
