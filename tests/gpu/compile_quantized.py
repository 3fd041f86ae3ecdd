"""Compiles the quantised products for a GPU that is not there, and prints the results as JSON.

python -m tests.gpu.compile_quantized ARCHITECTURE KIND,GROUP_SIZE,DTYPE,ROWS[,EXPERTS] ...
"""

import json
import sys

import torch

from lora_kernels.triton import TritonBackend
from tests.gpu.compiler import CHIPS, compiling, describe, longest_loop
from tests.kernels.quantized_weights import random_quantized

META = torch.device("meta")


def compile_case(architecture, kind, group_size, dtype, num_rows, num_experts=None):
    """Launch one product. Its inputs fill no last block, and it has a bias, which both cost."""
    backend = TritonBackend(META, getattr(torch, dtype), CHIPS[architecture])
    x = torch.empty(int(num_rows), 1056, dtype=backend.activation_dtype, device=META)
    stack = [int(num_experts)] if num_experts else []
    weight, _ = random_quantized(kind, (*stack, 8, x.shape[1]), int(group_size))
    with compiling(architecture) as kernels:
        if stack:
            segments = backend.group_rows(x[:, 0].int(), *stack)
            backend.grouped_linear(x, backend.pack([weight]), segments)
        else:
            backend.linear(x, backend.pack([weight], torch.zeros(8)))
    return [describe_product(*kernel) for kernel in kernels.values()]


def describe_product(kernel, constants):
    description = describe(kernel, constants)
    if kernel.name == "quantized_product":
        loop = longest_loop(kernel)
        num_weights = constants["COLUMNS"] * constants["KIND"].num_planes * 32
        num_threads = kernel.metadata.num_warps * 32
        description["instructions_per_weight"] = loop.total() * num_threads / num_weights
        description["waiting_loads_and_stores"] = loop["LDG"] + loop["STS"]
    return description


if __name__ == "__main__":
    architecture, *cases = sys.argv[1:]
    results = {case: compile_case(int(architecture), *case.split(",")) for case in cases}
    print(json.dumps(results, default=str))
