"""Compiles launches for a GPU that is not there, and reads what the compiler made of them."""

import os
import re
import subprocess
import tempfile
from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget

from lora_kernels.triton.chip import A100, H100, L4, Chip

CHIPS = {80: A100, 89: L4, 90: H100}
SHARED_BYTES = {architecture: chip.shared_bytes for architecture, chip in CHIPS.items()}
ON_TENSOR_CORES = {
    "shrink",
    "expand",
    "attend_to_pages",
    "paged_product",
    "grouped_product",
    "quantized_product",
}
FOR_SAMPLING = {"tally_tokens", "penalise_tallied", "add_biases", "drop_unlikely"}
"""They take logits of any width, whose rows need not be aligned."""
_INSTRUCTION = r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(\w+)(.*?);"
"""Its address, its name and its operands."""
_BUFFER = r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x"


class _AbsentGpu:
    """All that Triton asks of a driver before it launches."""

    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)


def on_chip(architecture):
    """Have the backends that are made meanwhile size their launches for this GPU."""
    return patch.object(Chip, "of", lambda device: CHIPS[architecture])


@contextmanager
def compiling(architecture):
    """Compile launches instead of running them, and yield the kernels and constants by hash."""
    kernels = {}
    run = triton.JITFunction.run

    def compile_only(function, *args, warmup, **kwargs):
        kernel = run(function, *args, warmup=True, **kwargs)
        constants = {name: value for name, value in kwargs.items() if name.isupper()}
        kernels.setdefault(kernel.hash, (kernel, constants))

    triton.runtime.driver.set_active(_AbsentGpu(architecture))
    with patch.object(triton.JITFunction, "run", compile_only):
        yield kernels


def describe(kernel, constants):
    """Count the resources and the kinds of instructions that a compiled kernel uses."""
    usage = dict(re.findall(r"(\w+):(\d+)", _dump(kernel, "--dump-resource-usage")))
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "constants": constants,
        "registers": int(usage["REG"]),
        "spilled_bytes": int(usage["STACK"]) + int(usage["LOCAL"]),
        "shared_bytes": kernel.metadata.shared,
        "wide_loads": len(re.findall(r"ld\.global\S*\.(v4\.b32|v2\.b64)|cp\.async\.cg.*0x10", ptx)),
        "narrow_loads": len(re.findall(r"ld\.global\S*\.b16", ptx)),
        "buffers": [int(count) for count in re.findall(_BUFFER, kernel.asm["ttgir"])],
        "matrix_instructions": len(re.findall(r"mma\.sync|wgmma\.mma_async", ptx)),
        "hopper_shapes": sorted(set(re.findall(r"wgmma\.mma_async\S*\.(m\d+n\d+)k", ptx))),
        "atomics": len(re.findall(r"\b(atom|red)\.", ptx)),
    }


def longest_loop(kernel):
    """Count each kind of machine instruction in a kernel's longest loop."""
    lines = re.findall(_INSTRUCTION, _dump(kernel, "--dump-sass"))
    places = {int(address, 16): place for place, (address, _, _) in enumerate(lines)}
    loops = [
        lines[places[int(operands.split()[-1], 16)] : place + 1]
        for place, (_, name, operands) in enumerate(lines)
        if name == "BRA"
    ]
    return Counter(name for _, name, _ in max(loops, key=len))


def _dump(kernel, option):
    cuobjdump = triton.knobs.nvidia.cuobjdump.path
    finds_nvdisasm = {"PATH": os.path.dirname(cuobjdump)}
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [cuobjdump, option, cubin.name]
        return subprocess.check_output(command, text=True, env=finds_nvdisasm)


def assert_compiled_well(kernel, architecture):
    """Check the description of a kernel for 16-bit activations."""
    assert kernel["spilled_bytes"] == 0, kernel
    # Its atomics are on integers, so their order changes nothing.
    assert not kernel["atomics"] or kernel["name"] == "tally_tokens", kernel
    assert kernel["shared_bytes"] <= SHARED_BYTES[architecture], kernel
    assert bool(kernel["matrix_instructions"]) == (kernel["name"] in ON_TENSOR_CORES), kernel
    is_aligned = all(width % 8 == 0 for width in kernel["constants"].get("WIDTHS", ()))
    if is_aligned and kernel["name"] not in {"plan_tasks", *FOR_SAMPLING}:
        assert kernel["wide_loads"], kernel
        assert kernel["narrow_loads"] <= _num_needed_narrow_loads(kernel), kernel
    if kernel["name"] == "attend_to_pages" and kernel["constants"]["LANES"] == 16:
        assert min(kernel["buffers"]) >= 2, kernel  # The next keys load while these are used.
    # Triton has miscompiled this shape more than once.
    assert "m64n8" not in kernel["hopper_shapes"], kernel


def _num_needed_narrow_loads(kernel):
    if kernel["name"] == "convolve_inputs":
        return 2  # A head's a and b.
    if kernel["name"] == "quantized_product":
        return 4  # A thread's biases.
    if kernel["name"] == "update_in_place":
        return 16  # Only the last program runs them.
    return int(kernel["constants"].get("HAS_ONE_COLUMN", False))  # A row's one gate.
