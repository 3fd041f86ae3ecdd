"""A GPU that only keeps time, under the real worker.

The host's side of a step is all there: the checks, the tables, the graph's buffers, the head and
the sampler, through the Triton backend. Three things stand in for the device's side:

    a graph's replay      occupies the device for a fixed time, behind any earlier step
    a Triton launch       costs the host a fixed time, and computes nothing
    a torch operation     really runs, on a model so narrow that it takes about a launch's time
"""

import multiprocessing
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from lora_kernels.packed_adapter import PackedAdapter
from lora_kernels.pool import Pool
from lora_serve.config import EngineConfig
from lora_serve.model.distributed import TPGroup
from lora_serve.worker.cuda.checking import runner_like
from lora_serve.worker.graphs import GPU_SIZES, GraphConfig, Replay
from lora_serve.worker.worker import Worker

from .gpu.model import LLAMA_3_8B
from .gpu.shards import Sources

STEP_SECONDS = 0.007
LAUNCH_SECONDS = 0.00004
"""What Triton's Python takes to launch one kernel."""
NARROW_LLAMA = LLAMA_3_8B | {
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
}
"""It has all the layers and sites of Llama-3-8B. No work on the host depends on a width."""


class Reading(NamedTuple):
    """The device's clock at one moment."""

    num_steps: float
    busy_until: float

    def idle_share_since(self, earlier: "Reading") -> float:
        busy_seconds = (self.num_steps - earlier.num_steps) * STEP_SECONDS
        return max(0.0, 1 - busy_seconds / (self.busy_until - earlier.busy_until))


class SimulatedDevice:
    """Stands in for a worker's `Cuda`. Its clock can be read from another process."""

    def __init__(self) -> None:
        self._clock = multiprocessing.get_context("spawn").Array("d", len(Reading._fields))
        self._replayed_at: float | None = None

    def read_clock(self) -> Reading:
        return Reading(*self._clock[:])

    def start_worker(
        self, config: EngineConfig, sources: Sources, tp_group: TPGroup, device: torch.device
    ) -> Worker:
        """Build a worker on this device. From now on, this process launches no real kernel."""
        from lora_kernels.triton.jit import Kernel

        torch.set_num_threads(1)
        patch.object(Kernel, "__getitem__", lambda kernel, grid: _launch_nothing).start()
        with patch("lora_serve.worker.worker.cuda_of", return_value=self):
            worker = Worker(config, *sources(device), tp_group, device)
        worker.runner = runner_like(worker.runner, GraphConfig(self.capture, GPU_SIZES))
        # The layers' output is memory that no kernel has written, and the logits must be finite.
        layers = worker.runner.layers
        hidden_states = torch.randn(config.max_num_batched_tokens, NARROW_LLAMA["hidden_size"])
        worker.runner.layers = lambda *step: hidden_states[: len(layers(*step))]
        worker.runner.layers.graph_config = layers.graph_config
        return worker

    def select(self) -> None:
        pass

    def copy(self, adapter: PackedAdapter, pool: Pool, pages: Sequence[int]) -> None:
        adapter.write(pool, pages)

    def capture(self, work: Replay) -> Replay:
        result = work()

        def replay() -> Tensor:
            self._replayed_at = time.monotonic()
            return result

        return replay

    def download(self, tensor: Tensor | None) -> Callable[[], Tensor | None]:
        """End a step. It began with its replay, and lasts at least until its last launch."""
        now = time.monotonic()
        clock = self.read_clock()
        began_at = max(self._replayed_at or now, clock.busy_until)
        ends_at = max(began_at + STEP_SECONDS, now)
        self._clock[:] = Reading(clock.num_steps + 1, ends_at)
        self._replayed_at = None

        def wait() -> Tensor | None:
            time.sleep(max(0, ends_at - time.monotonic()))
            return tensor

        return wait


def _launch_nothing(*arguments: Any, **constants: Any) -> None:
    until = time.perf_counter() + LAUNCH_SECONDS
    while time.perf_counter() < until:
        pass
