"""What this machine can do, and so how fast any server could be on it."""

import os
import platform
import re
import timeit
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from ..inputs import PROJECTIONS, base_model, targeted_modules

WEIGHT_BYTES = 2
KV_BYTES = 2


@dataclass(frozen=True)
class Load:
    """Requests that start together, each with the same lengths and shape of adapter."""

    num_requests: int
    prompt_tokens: int
    output_tokens: int
    num_adapters: int = 0
    parameters_per_adapter: int = 0


def lora_parameters(rank: int, targets: tuple[str, ...] = PROJECTIONS) -> int:
    """Count the parameters of a LoRA of this rank on the base model."""
    modules = targeted_modules(targets).values()
    return rank * sum(module.in_features + module.out_features for module in modules)


@dataclass(frozen=True)
class Machine:
    """A CPU's two rates, from which a roofline model gives the least time for any load."""

    cpu: str
    num_cores: int
    flops: float
    bytes_per_second: float

    @classmethod
    def measure(cls) -> Self:
        """Take the best rates of BLAS in float32: in a matrix product, and in a pass over 1 GiB."""
        square = np.ones((2048, 2048), np.float32)
        tall = np.ones((2**16, 2**12), np.float32)
        product_seconds = min(timeit.repeat(lambda: square @ square, number=1, repeat=12))
        sweep_seconds = min(timeit.repeat(lambda: tall @ tall[0], number=1, repeat=12))
        return cls(
            cpu=_cpu_name(),
            num_cores=len(os.sched_getaffinity(0)),
            flops=2 * 2048**3 / product_seconds,
            bytes_per_second=tall.nbytes / sweep_seconds,
        )

    def at_its_best(self) -> Self:
        """Measure again, and keep the better of each rate. A shared host has slow minutes."""
        again = self.measure()
        return replace(
            self,
            flops=max(self.flops, again.flops),
            bytes_per_second=max(self.bytes_per_second, again.bytes_per_second),
        )

    def least_seconds(self, load: Load) -> float:
        """Add up the steps. Each takes its arithmetic or its memory traffic, if that is longer."""
        spec = base_model().spec
        linears = targeted_modules(PROJECTIONS).values()
        layer_parameters = sum(linear.in_features * linear.out_features for linear in linears)
        head_parameters = spec.vocab_size * spec.hidden_size
        adapter_parameters = load.num_adapters * load.parameters_per_adapter
        weight_bytes = WEIGHT_BYTES * (layer_parameters + head_parameters + adapter_parameters)
        mixers = [layer.mixer for layer in spec.layers]
        q_size = sum(mixer.num_heads * mixer.head_dim for mixer in mixers)
        kv_size = sum(mixer.num_kv_heads * mixer.head_dim for mixer in mixers)

        def step_seconds(query_len: int, mean_context_len: float) -> float:
            attention_products = 2 * q_size * mean_context_len
            token_products = layer_parameters + load.parameters_per_adapter + attention_products
            flops = 2 * load.num_requests * (query_len * token_products + head_parameters)
            kv_bytes = KV_BYTES * load.num_requests * 2 * kv_size * mean_context_len
            return max(flops / self.flops, (weight_bytes + kv_bytes) / self.bytes_per_second)

        prefill = step_seconds(load.prompt_tokens, load.prompt_tokens / 2)
        context_lens = range(load.prompt_tokens + 1, load.prompt_tokens + load.output_tokens)
        return prefill + sum(step_seconds(1, context_len) for context_len in context_lens)

    def ceiling(self, load: Load) -> float:
        """Return the most output tokens per second that any server could reach."""
        return load.num_requests * load.output_tokens / self.least_seconds(load)

    def __str__(self) -> str:
        rates = f"{self.flops / 1e9:.0f} GFLOP/s, {self.bytes_per_second / 1e9:.1f} GB/s"
        return f"{self.cpu}, {self.num_cores} cores: {rates}"


def _cpu_name() -> str:
    named = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return named[1] if named else platform.machine()
