"""Every kernel of a layer with head norms and experts compiles for real chips, and well."""

import json
import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest

from tests.kernels.compile_layer import MODELS

pytestmark = pytest.mark.slow

MAX_SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}
KERNELS = {
    "add_and_normalise",
    "apply_activation",
    "attend_to_pages",
    "choose_experts",
    "expand",
    "gain_and_bias",
    "grouped_product",
    "merge_splits",
    "normalise_heads",
    "rotate_and_store",
    "shrink",
    "sum_experts",
}
CASES = [
    pytest.param(*case, marks=pytest.mark.exhaustive if number else ())
    for number, case in enumerate(product(MODELS, ("bfloat16", "float16"), MAX_SHARED_BYTES))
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
        assert kernel["spilled_bytes"] == kernel["atomics"] == 0, kernel
        assert kernel["shared_bytes"] <= MAX_SHARED_BYTES[architecture], kernel
        assert kernel["wide_loads"] and not kernel["narrow_loads"], kernel
