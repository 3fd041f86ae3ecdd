"""Every call that needs a real GPU. With a fake for these, the rest also runs on the CPU."""

import gc
import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lora_kernels.packed_adapter import PackedAdapter
from lora_kernels.pool import Pool
from lora_serve.worker.cuda.staging import StagingRing
from lora_serve.worker.graphs import Replay

_HEADROOM = 0.1
"""The share of memory kept for fragmentation, and for steps that no warm-up foresees."""


class Cuda:
    """One worker's GPU. Steps run on the device's default stream."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.select()
        self._copy_stream = torch.cuda.Stream(device)
        self._staging = StagingRing()
        self._staging_lock = threading.Lock()
        self._capture_stream = torch.cuda.Stream(device)
        self._graph_memory = torch.cuda.graph_pool_handle()

    def select(self) -> None:
        """Make this the calling thread's device. Triton launches there, wherever tensors are."""
        torch.cuda.set_device(self._device)

    def copy(self, adapter: PackedAdapter, pool: Pool, pages: Sequence[int]) -> None:
        """Copy an adapter into the pool on a side stream, and wait. Steps go on meanwhile."""
        # Leaving the side stream would otherwise open a context on the thread's default device.
        self.select()
        # No step uses these pages any more, but the pool's own zeroing may still be queued.
        self._copy_stream.wait_stream(torch.cuda.default_stream(self._device))
        with self._staging_lock, torch.cuda.stream(self._copy_stream):
            adapter.write(pool, pages, self._staging.copy)
        self._copy_stream.synchronize()

    def download(self, tensor: Tensor | None) -> Callable[[], Tensor | None]:
        """Queue a copy to the host, and return a call that waits for all the work up to it.

        A plain `cpu()` at that later time would wait for the next step too, which is on the stream.
        """
        on_host = None if tensor is None else tensor.to("cpu", non_blocking=True)
        has_arrived = torch.cuda.Event()
        has_arrived.record()

        def wait() -> Tensor | None:
            self.select()
            has_arrived.synchronize()
            return on_host

        return wait

    def capture(self, work: Replay) -> Replay:
        """Run `work`, then capture it. A result lasts until the next replay of any graph."""
        # The first run compiles kernels and gives cuBLAS its workspace. Neither can be captured.
        self._capture_stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._capture_stream):
            work()
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread queries events, which the default mode would take for an error.
        with torch.cuda.graph(graph, self._graph_memory, self._capture_stream, "thread_local"):
            result = work()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    def spare_bytes(self) -> int:
        """Return what is free beside all that torch has cached, less the headroom."""
        torch.cuda.synchronize(self._device)
        free, total = torch.cuda.mem_get_info(self._device)
        return free - int(total * _HEADROOM)

    def release(self) -> None:
        """Give back the memory of tensors and graphs that were dropped."""
        torch.cuda.synchronize(self._device)
        gc.collect()  # A graph that was collected during a later capture would break it.
        torch.cuda.empty_cache()
        # A memory pool whose graphs are gone cannot be reused.
        self._graph_memory = torch.cuda.graph_pool_handle()


def cuda_of(device: torch.device) -> Cuda | None:
    return Cuda(device) if device.type == "cuda" else None
