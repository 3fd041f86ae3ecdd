"""Runs Triton kernels on the CPU, with the checks that Triton's interpreter leaves out.

    with checked_interpreter() as launches:
        ...  # anything that uses the triton backend

Every load and store must stay inside one of its launch's tensors. Memory that torch hands out
uninitialised, the page pool included, is filled with NaN, so a kernel that reads a free page or
unwritten scratch shows it. Arithmetic in bfloat16 is mended, and inline PTX is run by `ptx.py`. On
a GPU, where nothing is interpreted, only the filling and the list of launches remain.
"""

import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterOptions

from tests.gpu import ptx

DEVICE = torch.device(
    "cpu" if triton.knobs.runtime.interpret or not torch.cuda.is_available() else "cuda"
)


class Launch(NamedTuple):
    """One launch of a kernel."""

    kernel: str
    grid: tuple[int, ...]


class OutOfBounds(AssertionError):
    """A kernel would touch memory outside its tensors."""


@contextmanager
def checked_interpreter():
    """Turn the checks on, and yield the list of the launches made so far."""
    launches = []
    bounds = _Bounds()
    turn = threading.Lock()  # The interpreter's state is global, so threads launch in turn.

    def recorded(run):
        def record(kernel, *args, grid, **kwargs):
            with turn:
                launches.append(Launch(kernel.fn.__name__, tuple(grid)))
                bounds.begin(kernel.fn.__name__, [*args, *kwargs.values()])
                try:
                    return run(kernel, *args, grid=grid, **kwargs)
                except interpreter.InterpreterError:
                    if bounds.fault:
                        raise OutOfBounds(bounds.fault) from None
                    raise

        return record

    def checked(access, verb, mask_place):
        def check(builder, pointers, *args, **kwargs):
            bounds.check(verb, pointers, args[mask_place])
            return access(builder, pointers, *args, **kwargs)

        return check

    builder = interpreter.InterpreterBuilder
    function = interpreter.InterpretedFunction
    with ExitStack() as stack:
        for owner, name, replacement in [
            (function, "run", recorded(function.run)),
            (triton.JITFunction, "run", recorded(triton.JITFunction.run)),
            (builder, "create_masked_load", checked(builder.create_masked_load, "load", 0)),
            (builder, "create_masked_store", checked(builder.create_masked_store, "store", 1)),
            (builder, "create_dot", _widening_bfloat16(builder.create_dot)),
            (builder, "binary_op", _computing_bfloat16(builder.binary_op)),
            (builder, "create_inline_asm", _run_ptx),
            (interpreter, "_convert_float", _rounding_bfloat16(interpreter._convert_float)),
            (function, "__call__", _call_without_patching_again(function.__call__)),
            # By default it spends half its time on checks for overflow, and drops their answers.
            (
                interpreter.interpreter_builder,
                "options",
                InterpreterOptions(sanitize_overflow=False),
            ),
        ]:
            stack.enter_context(patch.object(owner, name, replacement))
        stack.enter_context(_nan_in_empty_memory())
        yield launches


class _Bounds:
    """Checks addresses against the tensors of the launch that is running."""

    def begin(self, kernel, arguments):
        self.kernel = kernel
        self.fault = None
        self.extents = [_extent(tensor) for tensor in arguments if isinstance(tensor, torch.Tensor)]

    def check(self, verb, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if not addresses.size:
            return
        low = int(addresses.min())
        high = int(addresses.max()) + pointers.get_element_ty().primitive_bitwidth // 8
        if not any(start <= low and high <= end for start, end in self.extents):
            program = interpreter.interpreter_builder.grid_idx
            self.fault = f"program {program} of {self.kernel} would {verb} outside its tensors"
            raise OutOfBounds(self.fault)


def _extent(tensor):
    """Return the address of a tensor's first byte, and of the one after its last."""
    start = tensor.data_ptr()
    if not tensor.numel():
        return start, start
    dimensions = zip(tensor.shape, tensor.stride(), strict=True)
    last_element = sum((size - 1) * stride for size, stride in dimensions)
    return start, start + (last_element + 1) * tensor.element_size()


def _widening_bfloat16(dot):
    """Widen the operands of a dot, since the interpreter would multiply bfloat16 as integers."""

    def create_dot(builder, a, b, *rest):
        if a.dtype == tl.bfloat16:
            a, b = builder.cast_impl(a, tl.float32), builder.cast_impl(b, tl.float32)
        return dot(builder, a, b, *rest)

    return create_dot


def _computing_bfloat16(binary_op):
    """Compute in float32 and round, since the interpreter would take bfloat16 for integers."""

    def compute(builder, a, b, operation):
        if a.dtype != tl.bfloat16:
            return binary_op(builder, a, b, operation)
        a, b = builder.cast_impl(a, tl.float32), builder.cast_impl(b, tl.float32)
        return builder.cast_impl(binary_op(builder, a, b, operation), tl.bfloat16)

    return compute


def _run_ptx(builder, source, constraints, arguments, types, is_pure, pack):
    """Run a snippet on pairs of halfwords. A GPU may pair any two, so these are far apart."""
    assert (constraints, pack) == ("=r,r", 2)
    (halfwords,) = arguments
    low, high = halfwords.data.view(np.uint16).astype(np.uint32).reshape(2, -1)
    words = ptx.run(source, low | high << 16)
    result = np.stack([words, words >> 16]).astype(np.int16).reshape(halfwords.data.shape)
    return SimpleNamespace(get_result=lambda index: interpreter.TensorHandle(result, tl.int16))


def _rounding_bfloat16(convert):
    """Round to bfloat16 as a GPU does, where the interpreter would truncate."""

    def convert_float(values, source, target, rounding):
        if (source, target) == (tl.float32, tl.bfloat16):
            return torch.tensor(values).bfloat16().view(torch.uint16).numpy()
        if (source, target) == (tl.bfloat16, tl.float32):
            return values.astype(np.uint32) << 16
        return convert(values, source, target, rounding)

    return convert_float


def _call_without_patching_again(call):
    """Call helpers without patching `triton.language` anew, which takes most of the time."""
    patched = set()

    def call_helper(function, *args, **kwargs):
        module = function.fn.__module__
        if module in patched or not module.startswith("triton."):
            return function.rewrite()(*args, **kwargs)
        patched.add(module)
        return call(function, *args, **kwargs)

    return call_helper


@contextmanager
def _nan_in_empty_memory():
    """Have torch fill new floats with NaN and new bytes with 255, which is NaN in any float."""
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.set_deterministic_debug_mode("warn")
    try:
        with patch(
            "lora_kernels.pool.huge_bytes", lambda count: torch.empty(count, dtype=torch.uint8)
        ):
            yield
    finally:
        torch.set_deterministic_debug_mode((2 - warn_only) * enabled)
