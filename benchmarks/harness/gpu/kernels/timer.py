"""Timing work that takes microseconds: inside a CUDA graph, and with a cold L2 cache."""

import statistics
import time
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from lora_serve.worker.cuda.device import Cuda

_FLUSH_BYTES = 2**29
_REPLAYS = 9
_DEPENDENT_LOADS = 6
"""A LoRA kernel reads a span, a descriptor, a site, a row and a page, and only then a weight."""
_LINK_WORDS = 1024


@triton.jit
def _chase(links, first, NUM_LOADS: tl.constexpr):
    """Make loads that each need the one before, and a store."""
    place = first
    for _ in tl.static_range(NUM_LOADS):
        place = tl.load(links + place)
    tl.store(links + first + 1, place)


class Timer:
    """Times calls, and measures what the device allows. On the CPU it makes one plain call."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        on_gpu = device.type == "cuda"
        self._cuda = Cuda(device) if on_gpu else None
        self._ballast = torch.ones(_FLUSH_BYTES // 4 if on_gpu else 1024, device=device)

        sweep_us = self.microseconds(lambda _: self._ballast.sum(), 4)
        self.bytes_per_second = self._ballast.nbytes / sweep_us * 1e6

        width = 4096 if on_gpu else 16
        square = torch.randn(width, width, device=device).bfloat16()
        self.flops = 2 * width**3 / self.microseconds(lambda _: square @ square, 4) * 1e6

        num_calls = 32 if on_gpu else 1
        chain = _DEPENDENT_LOADS * _LINK_WORDS
        links = torch.arange(num_calls * chain, dtype=torch.int32, device=device) + _LINK_WORDS
        self.kernel_latency_us = self.microseconds(
            lambda call: _chase[1,](links, call * chain, _DEPENDENT_LOADS), num_calls
        )
        """The least for a kernel that must find its weights through tables before it reads them."""

    def microseconds(self, call: Callable[[int], object], calls: int) -> float:
        """For one of `call(0)` to `call(calls - 1)`, run one after another."""

        def run() -> torch.Tensor:
            for number in range(calls):
                call(number)
            return self._ballast

        if not self._cuda:
            started = time.perf_counter()
            run()
            return (time.perf_counter() - started) * 1e6 / calls
        self._cuda.release()  # The last graph is gone, and its memory pool cannot be used again.
        replay = self._cuda.capture(run)
        return statistics.median(self._cold(replay) for _ in range(_REPLAYS)) / calls

    def _cold(self, replay: Callable[[], object]) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._ballast.sum()  # It also keeps the device busy while the host queues the rest.
        start.record()
        replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3
