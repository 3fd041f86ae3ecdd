"""Running kernels on all cores: singly, or a recorded series without returning to Python.

A launch is a run of bytes: the address of the kernel's entry point, and then a 64-bit word for each
number or tensor among its arguments.
"""

import struct
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numba
import numpy as np
import torch
from numba import types
from torch import Tensor

from lora_kernels.cpu.runtime.jit import Kernel, entry_point, parallel, routine
from lora_kernels.cpu.runtime.parts import LINE_WORDS
from lora_kernels.cpu.simd.memory import (
    BFLOAT16,
    BFLOAT16_PAIR,
    FLOAT8,
    FLOAT16,
    Pointer,
    call_kernel,
    fetch_and_increment,
    pointer,
    read_counter,
    sleep,
)

T = TypeVar("T")

_LAUNCH_BYTES = 256
_NUM_CLAIMED, _NUM_FINISHED, _KERNEL_COUNTERS = range(3)
"""A launch's counters: of the parts that are claimed and finished, and then the kernel's own."""
_MAX_SPINS = 500_000
"""Some tenths of a millisecond. A slower part may have lost its core, and can have ours."""
_ELEMENT_TYPES = {
    torch.float32: types.float32,
    torch.float64: types.float64,
    torch.int32: types.int32,
    torch.int8: types.int8,
    torch.float8_e4m3fn: FLOAT8,
    torch.float16: FLOAT16,
    torch.bfloat16: BFLOAT16,
    torch.uint32: BFLOAT16_PAIR,
}


class Flattened:
    """A tuple of arguments whose words are worked out once, for the many launches that take it."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self.arguments: Any = arguments
        self.words: list[float] = []
        self.dtypes: list[torch.dtype] = []
        _flatten(arguments, self.words, self.dtypes)


class Launcher:
    """Runs or records kernels, for one thread at a time.

    An argument is an int, a float, a contiguous tensor, None, or a tuple of those, which may be
    named and may be `Flattened`. The kernel gets a typed pointer for a tensor, and a null pointer
    to float32 for None. It is compiled for each combination of dtypes that it meets.
    """

    def __init__(self) -> None:
        self.num_threads = numba.get_num_threads()
        self._encoders: dict[tuple[object, ...], Callable[..., bytes]] = {}
        self._recording: bytearray | None = None

    def __call__(self, kernel: Kernel, *arguments: Any) -> None:
        """Run `kernel` with `arguments`, or add it to the recording if one is being made."""
        words: list[float] = []
        dtypes: list[torch.dtype] = []
        _flatten(arguments, words, dtypes)
        variant = kernel, *dtypes
        encode = self._encoders.get(variant)
        if encode is None:
            encode = _compile(kernel, arguments, words)
            self._encoders[variant] = encode
        launch = encode(*words)
        if self._recording is None:
            self.run(launch)
        else:
            self._recording += launch

    def record(self, work: Callable[[], T]) -> tuple[bytes, T]:
        """Call `work` without running its kernels, and return their launches and its result."""
        self._recording = bytearray()
        try:
            result = work()
            return bytes(self._recording), result
        finally:
            self._recording = None

    def run(self, launches: bytes) -> None:
        """Run some launches, one after another."""
        _run(self.num_threads, np.frombuffer(launches, np.uint8))


def _flatten(arguments: tuple[Any, ...], words: list[float], dtypes: list[torch.dtype]) -> None:
    """Append each argument's word to `words`, and each pointer's dtype to `dtypes`."""
    for argument in arguments:
        if type(argument) is int:  # The commonest kind gets the cheapest test.
            words.append(argument)
        elif type(argument) is Flattened:
            words += argument.words
            dtypes += argument.dtypes
        elif isinstance(argument, Tensor):
            assert argument.is_contiguous(), "the kernels take no strides"
            words.append(argument.data_ptr())
            dtypes.append(argument.dtype)
        elif argument is None:
            words.append(0)
            dtypes.append(torch.float32)
        elif isinstance(argument, tuple):
            _flatten(argument, words, dtypes)
        else:
            words.append(argument)


def _compile(
    kernel: Kernel, arguments: tuple[Any, ...], words: list[float]
) -> Callable[..., bytes]:
    """Compile a kernel for arguments like these, and return what turns words into its launch."""
    address = entry_point(kernel, _numba_type(arguments)).address
    codes = "P" + "".join("d" if isinstance(word, float) else "q" for word in words)
    padding = _LAUNCH_BYTES - struct.calcsize(codes)
    assert padding >= 0, f"{kernel.__name__} has too many arguments"
    return partial(struct.Struct(f"{codes}{padding}x").pack, address)


def _numba_type(argument: Any) -> Any:
    if isinstance(argument, Flattened):
        return _numba_type(argument.arguments)
    if isinstance(argument, tuple):
        return types.BaseTuple.from_types([_numba_type(item) for item in argument], type(argument))
    if isinstance(argument, Tensor):
        return types.CPointer(_ELEMENT_TYPES[argument.dtype])
    if argument is None:
        return types.CPointer(types.float32)
    return types.float64 if isinstance(argument, float) else types.int64


@parallel
def _run(num_threads: int, launches: np.ndarray) -> None:
    """Have every thread go through the launches in order. Each is cut into `num_threads` parts."""
    num_launches = len(launches) // _LAUNCH_BYTES
    words_per_launch = (num_threads + 1) // 2 * LINE_WORDS
    counters = np.empty(num_launches * words_per_launch, np.int64)
    for i in range(len(counters)):
        counters[i] = 0
    for _ in numba.prange(num_threads):
        for i in range(num_launches):
            launch = pointer(launches.ctypes.data + i * _LAUNCH_BYTES, np.int64)
            own_counters = pointer(counters.ctypes.data, np.int64) + i * words_per_launch
            _run_parts(num_threads, launch, own_counters)


@routine
def _run_parts(num_parts: int, launch: Pointer, counters: Pointer) -> None:
    """Run parts of one launch until none is left, and wait until all have finished.

    The wait is for parts and not for threads, so a thread that is late holds nobody up.
    """
    while True:
        number = fetch_and_increment(counters + _NUM_CLAIMED)
        if number >= num_parts:
            break
        call_kernel(launch[0], number, num_parts, counters + _KERNEL_COUNTERS, launch + 1)
        fetch_and_increment(counters + _NUM_FINISHED)
    num_spins = 0
    while read_counter(counters + _NUM_FINISHED) < num_parts:
        num_spins += 1
        if num_spins > _MAX_SPINS:
            sleep(1)
