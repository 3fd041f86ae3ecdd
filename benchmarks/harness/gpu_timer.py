"""Timing work that takes microseconds: inside a CUDA graph, and with a cold L2 cache."""

import statistics
import time
from collections.abc import Callable

import torch
import triton
import triton.language as tl  # noqa: F401 (the interpreter looks for it)

from lora_serve.model.gpu.cuda import Cuda

_FLUSH_BYTES = 2**29
_REPLAYS = 9


@triton.jit
def _nothing(unused):
    pass


class Timer:
    """On the CPU it times one plain call, which only shows that the code runs."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._ballast = torch.ones(_FLUSH_BYTES // 4 if device.type == "cuda" else 1024, device=device)
        self.bytes_per_second = (
            self._ballast.nbytes / self.microseconds(lambda _: self._ballast.sum(), 4) * 1e6
        )
        self.two_empty_kernels_us = 2 * self.microseconds(lambda _: _nothing[1,](self._ballast), 32)

    def microseconds(self, call: Callable[[int], object], calls: int) -> float:
        """For one of `call(0)` to `call(calls - 1)`, run one after another."""

        def run() -> torch.Tensor:
            for number in range(calls):
                call(number)
            return self._ballast

        if self.device.type != "cuda":
            started = time.perf_counter()
            run()
            return (time.perf_counter() - started) * 1e6 / calls
        replay = Cuda(self.device).capture(run)
        return statistics.median(self._cold(replay) for _ in range(_REPLAYS)) / calls

    def _cold(self, replay: Callable[[], object]) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._ballast.sum()  # It also keeps the device busy while the host queues the rest.
        start.record()
        replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3
