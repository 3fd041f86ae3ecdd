"""Running kernels on all cores: one at a time, or a recorded series of them without returning to Python."""

import struct
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numba
import numpy as np

from lora_kernels.cpu.jit import LINE_WORDS, Kernel, entry_point, parallel, routine
from lora_kernels.cpu.memory import (
    Pointer,
    call_kernel,
    fetch_and_increment,
    pointer,
    read_counter,
    sleep,
)

T = TypeVar("T")

_LAUNCH_BYTES = 256
"""A launch is the address of a kernel's entry point, and then its arguments."""
_CLAIMED, _FINISHED, _ITEMS = range(3)
_SPINS = 500_000
"""Some tenths of a millisecond. A part that takes longer may have lost its core, and can have ours."""


class Launcher:
    """For one thread at a time. A kernel's arguments must keep the types of its first launch."""

    def __init__(self) -> None:
        self.threads = numba.get_num_threads()
        self._encoders: dict[Kernel, Callable[..., bytes]] = {}
        self._recording: bytearray | None = None

    def __call__(self, kernel: Kernel, *arguments: Any) -> None:
        numbers = _flatten(arguments)
        if kernel not in self._encoders:
            address = entry_point(kernel, numba.typeof(arguments)).address
            layout = struct.Struct(
                "P" + "".join(np.asarray(number).dtype.char for number in numbers)
            )
            assert layout.size <= _LAUNCH_BYTES
            self._encoders[kernel] = partial(layout.pack, address)
        launch = self._encoders[kernel](*numbers).ljust(_LAUNCH_BYTES)
        if self._recording is None:
            self.run(launch)
        else:
            self._recording += launch

    def record(self, work: Callable[[], T]) -> tuple[bytes, T]:
        """The launches of `work`, collected for `run` instead of being run, and its result."""
        self._recording = bytearray()
        try:
            result = work()
            return bytes(self._recording), result
        finally:
            self._recording = None

    def run(self, launches: bytes) -> None:
        _run(self.threads, np.frombuffer(launches, np.uint8))


def _flatten(arguments: tuple[Any, ...]) -> list[Any]:
    return [number for item in arguments for number in (item if type(item) is tuple else (item,))]


@parallel
def _run(threads: int, launches: np.ndarray) -> None:
    count = len(launches) // _LAUNCH_BYTES
    words = (threads + 1) // 2 * LINE_WORDS
    counters = np.empty(count * words, np.int64)
    for i in range(len(counters)):
        counters[i] = 0
    for _ in numba.prange(threads):
        for i in range(count):
            own_counters = pointer(counters.ctypes.data, np.int64) + i * words
            _take_part(
                threads, pointer(launches.ctypes.data + i * _LAUNCH_BYTES, np.int64), own_counters
            )


@routine
def _take_part(parts: int, launch: Pointer, counters: Pointer) -> None:
    """It waits for parts and not for threads, so a thread that is late holds nobody up."""
    while True:
        part = fetch_and_increment(counters + _CLAIMED)
        if part >= parts:
            break
        call_kernel(launch[0], part, parts, counters + _ITEMS, launch + 1)
        fetch_and_increment(counters + _FINISHED)
    spins = 0
    while read_counter(counters + _FINISHED) < parts:
        spins += 1
        if spins > _SPINS:
            sleep(1)
