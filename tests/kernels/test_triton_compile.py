"""Every kernel of a layer with head norms and experts compiles for real chips, and well."""

import json
import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest

from tests.gpu.compiler import SHARED_BYTES, assert_compiled_well
from tests.kernels.compile_layer import MODELS

pytestmark = pytest.mark.slow

KERNELS = {
    "add_and_normalise",
    "apply_activation",
    "attend_to_pages",
    "choose_experts",
    "convolve_inputs",
    "expand",
    "gain_and_bias",
    "grouped_product",
    "merge_splits",
    "normalise_heads",
    "plan_tasks",
    "rotate_and_store",
    "scan_tokens",
    "shrink",
    "sum_experts",
    "update_in_place",
}
CASES = [
    pytest.param(*case, marks=pytest.mark.exhaustive if number else ())
    for number, case in enumerate(product(MODELS, ("bfloat16", "float16"), SHARED_BYTES))
]


@pytest.mark.parametrize(("model", "dtype", "architecture"), CASES)
def test_a_layer_compiles_well(model, dtype, architecture):
    run = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_layer", model, dtype, str(architecture)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr[-5000:]
    kernels = json.loads(run.stdout)
    assert {kernel["name"] for kernel in kernels} == KERNELS
    for kernel in kernels:
        assert_compiled_well(kernel, architecture)
