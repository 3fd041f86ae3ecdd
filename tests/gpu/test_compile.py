"""Every launch of real models compiles for real chips, and well. No GPU is needed."""

import json
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import pytest
import triton

from tests.gpu.compiler import FOR_SAMPLING, ON_TENSOR_CORES, SHARED_BYTES, assert_compiled_well
from tests.kernels.quantized_weights import KINDS

pytestmark = pytest.mark.slow

IN_EVERY_MODEL = {
    "add_and_normalise",
    "apply_activation",
    "attend_to_pages",
    "expand",
    "gain_and_bias",
    "merge_splits",
    "paged_product",
    "plan_tasks",
    "rotate_and_store",
    "shrink",
}
FOR_EXPERTS = {"choose_experts", "grouped_product", "sum_experts"}
FOR_GEMMA_4 = {"normalise_heads", "update_in_place"}
FOR_QWEN3_5 = {"normalise_heads", "convolve_inputs", "scan_tokens"}
LLAMA, MIXTRAL = "llama-3-8b", "mixtral-8x7b"
FURTHER_KERNELS = {
    LLAMA: set(),
    MIXTRAL: FOR_EXPERTS,
    "granite-3.3-8b": {"update_in_place"},
    "phi-3-mini": set(),
    "gemma-2-9b": {"update_in_place"},
    "gemma-4-e2b": FOR_GEMMA_4,
    "gemma-4-26b-a4b": FOR_GEMMA_4 | FOR_EXPERTS,
    "qwen3.5-9b": FOR_QWEN3_5,
    "qwen3.5-35b-a3b": FOR_QWEN3_5 | FOR_EXPERTS | {"update_in_place"},
}

SAMPLE = [
    ("gemma-4-e2b", 1, "bfloat16", 90),
    ("qwen3.5-35b-a3b", 2, "float16", 80),
    (LLAMA, 2, "bfloat16", 89),
]
"""Every kernel, chip and type once. A case takes a minute or two."""
OTHERS = [
    *product((LLAMA, MIXTRAL), (1, 2), ("float16", "bfloat16"), SHARED_BYTES),
    ("granite-3.3-8b", 1, "bfloat16", 89),
    ("phi-3-mini", 1, "float16", 90),
    ("gemma-2-9b", 2, "bfloat16", 80),
    ("gemma-4-26b-a4b", 2, "bfloat16", 89),
    ("qwen3.5-9b", 1, "bfloat16", 90),
]
CASES = SAMPLE + [
    pytest.param(case, marks=pytest.mark.exhaustive) for case in OTHERS if case not in SAMPLE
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
    names = {kernel["name"] for kernel in report["kernels"]}
    assert names == IN_EVERY_MODEL | FOR_SAMPLING | FURTHER_KERNELS[model]
    assert report["compiled_later"] == 0
    for kernel in report["kernels"]:
        assert_compiled_well(kernel, architecture)
    assert any(kernel["hopper_shapes"] for kernel in report["kernels"]) == (architecture == 90)


MOST_INSTRUCTIONS = {"int4": 4.0, "int4 with zeros": 4.8, "table": 6.5}
"""For each weight, in decode. An H100 has time for 4.8, and with 8 bits for twice as many."""


def check_quantized_products(architecture, cases):
    run = run_uninterpreted("-m", "tests.gpu.compile_quantized", architecture, *cases)
    assert run.returncode == 0, run.stderr[-5000:]
    for case, kernels in json.loads(run.stdout).items():
        kind, group_size, _, num_rows, *_ = case.split(",")
        for kernel in kernels:
            assert_compiled_well(kernel, architecture)
        product = kernels[0]
        if product["name"] == "quantized_product" and int(group_size) % 32 == 0:
            # Weights stay in registers, and all that they are made of is fetched ahead.
            assert product["waiting_loads_and_stores"] == 0, product
            assert min(product["buffers"]) >= 2, product
            if num_rows == "1":
                assert product["instructions_per_weight"] < MOST_INSTRUCTIONS.get(kind, 9.6), (
                    product
                )


def test_quantized_products_compile_well():
    check_quantized_products(
        90, ["int4,32,bfloat16,1", "table,64,float16,100,4", "float8,128,bfloat16,600"]
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("architecture", SHARED_BYTES)
@pytest.mark.parametrize("kind", KINDS)
def test_every_quantized_product_compiles_well(architecture, kind):
    cases = ["32,bfloat16,1", "128,float16,1", "64,float16,32", "32,bfloat16,512"]
    cases += ["2048,bfloat16,64,2", "16,float16,2,8", "24,bfloat16,64", "96,float16,513"]
    check_quantized_products(architecture, [f"{kind},{case}" for case in cases])


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", [LLAMA, MIXTRAL])
def test_a_quantized_model_compiles_nothing_while_it_serves(model):
    report = compile_model((model, 2, "bfloat16", 90, "int4"))
    assert report["compiled_later"] == 0
    names = Counter(kernel["name"] for kernel in report["kernels"])
    assert 0 < names["quantized_product"] <= 9
    for kernel in report["kernels"]:
        assert_compiled_well(kernel, 90)


@pytest.mark.exhaustive
def test_the_documented_ways_around_a_hopper_miscompile(monkeypatch):
    monkeypatch.setenv("DISABLE_MMA_V3", "1")
    monkeypatch.setenv("TRITON_PTXAS_PATH", triton.knobs.nvidia.ptxas_blackwell.path)
    for kernel in compile_model((LLAMA, 1, "bfloat16", 90))["kernels"]:
        assert not kernel["hopper_shapes"], kernel
        assert bool(kernel["matrix_instructions"]) == (kernel["name"] in ON_TENSOR_CORES), kernel
        assert kernel["shared_bytes"] <= SHARED_BYTES[90], kernel


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", [MIXTRAL, "gemma-4-26b-a4b"])
def test_float32_fits_the_smallest_chip_and_stays_off_tensor_cores(model):
    for kernel in compile_model((model, 1, "float32", 89))["kernels"]:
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
