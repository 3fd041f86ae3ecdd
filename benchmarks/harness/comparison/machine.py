"""What this machine can do, and so how fast any server could be on it."""

import os
import platform
import re
import timeit
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from ..inputs import PROJECTIONS, base_model, linear_shapes

WEIGHT_BYTES = 2
KV_BYTES = 2


@dataclass(frozen=True)
class Load:
    """Requests that start together, each with the same lengths and shape of adapter."""

    requests: int
    prompt_tokens: int
    output_tokens: int
    adapters: int = 0
    adapter_parameters: int = 0


def lora_parameters(rank: int, targets: tuple[str, ...] = PROJECTIONS) -> int:
    return rank * sum(inputs + outputs for inputs, outputs in linear_shapes(targets).values())


@dataclass(frozen=True)
class Machine:
    cpu: str
    cores: int
    flops: float
    bytes_per_second: float

    @classmethod
    def measure(cls) -> Self:
        """The best rates that BLAS reaches in float32: a matrix product, and a pass over 1 GiB."""
        square = np.ones((2048, 2048), np.float32)
        tall = np.ones((2**16, 2**12), np.float32)
        product = min(timeit.repeat(lambda: square @ square, number=1, repeat=12))
        sweep = min(timeit.repeat(lambda: tall @ tall[0], number=1, repeat=12))
        return cls(
            _cpu_name(), len(os.sched_getaffinity(0)), 2 * 2048**3 / product, tall.nbytes / sweep
        )

    def least_seconds(self, load: Load) -> float:
        """Each step takes its arithmetic or its memory traffic, whichever is longer."""
        spec = base_model().spec
        layers = sum(inputs * outputs for inputs, outputs in linear_shapes(PROJECTIONS).values())
        head = spec.vocab_size * spec.hidden_size
        weights = WEIGHT_BYTES * (layers + head + load.adapters * load.adapter_parameters)

        def step(rows: int, mean_context: float) -> float:
            attention = 2 * spec.num_layers * spec.num_heads * spec.head_dim * mean_context
            flops = (
                2 * load.requests * (rows * (layers + load.adapter_parameters + attention) + head)
            )
            kv = (
                KV_BYTES
                * load.requests
                * 2
                * spec.num_layers
                * spec.num_kv_heads
                * spec.head_dim
                * mean_context
            )
            return max(flops / self.flops, (weights + kv) / self.bytes_per_second)

        decode = (step(1, load.prompt_tokens + made) for made in range(1, load.output_tokens))
        return step(load.prompt_tokens, load.prompt_tokens / 2) + sum(decode)

    def ceiling(self, load: Load) -> float:
        """Output tokens per second."""
        return load.requests * load.output_tokens / self.least_seconds(load)

    def __str__(self) -> str:
        rates = f"{self.flops / 1e9:.0f} GFLOP/s, {self.bytes_per_second / 1e9:.1f} GB/s"
        return f"{self.cpu}, {self.cores} cores: {rates}"


def _cpu_name() -> str:
    named = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return named[1] if named else platform.machine()
