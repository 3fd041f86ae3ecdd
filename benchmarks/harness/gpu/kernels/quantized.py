"""The quantised product alone, on the four linears of a layer of Llama-3-8B, beside cuBLAS.

The cache is flushed between rounds, and a round reads each weight once, so none comes from L2.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lora_kernels import load_backend
from lora_kernels.pool import ceil_div
from lora_kernels.quantized import QuantizedWeight
from lora_serve.checkpoint.quantization.rounding import NF4_TABLE

from .timer import Timer


class Kind(NamedTuple):
    bits: int
    codes_dtype: torch.dtype
    scales_dtype: torch.dtype
    group_size: int
    zero: int | None = 0
    """None stands for a zero of its own in each group."""
    table: Tensor | None = None


KINDS = {
    "int4": Kind(4, torch.uint8, torch.float16, 32, zero=8),
    "awq": Kind(4, torch.uint8, torch.float16, 128, zero=None),
    "nf4": Kind(4, torch.uint8, torch.float32, 64, table=NF4_TABLE),
    "int8": Kind(8, torch.int8, torch.float16, 32),
    "fp8": Kind(8, torch.float8_e4m3fn, torch.float32, 128),
}


class Size(NamedTuple):
    shapes: tuple[tuple[int, int], ...]
    """The outputs and inputs of each linear."""
    batches: tuple[int, ...]


FULL = Size(((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)), (1, 32, 128, 512, 4096))
SMOKE = Size(((8, 128),), (1,))


class Row(NamedTuple):
    kind: str
    rows: int
    ours_us: float
    dense_us: float
    """Of the same weights in 16 bits."""
    floor_us: float
    """The longer of the times to move its weights and to multiply."""
    error: float


def measure(timer: Timer, size: Size) -> Iterator[Row]:
    for kind in KINDS:
        layer = Layer(timer.device, size, kind)
        for num_rows in size.batches:
            case = Case(layer, num_rows)
            times = [timer.microseconds(way, case.num_calls) for way in (case.ours, case.dense)]
            seconds = max(layer.num_bytes / timer.bytes_per_second, case.flop / timer.flops)
            of_layer = [time * case.num_calls for time in times]
            yield Row(kind, num_rows, *of_layer, seconds * 1e6, case.error())


class Layer:
    """The same random linears twice: quantised, and in floating point."""

    def __init__(self, device: torch.device, size: Size, kind: str) -> None:
        dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
        self.backend = load_backend("triton", device, dtype)
        weights = [_random_weight(KINDS[kind], *shape, device) for shape in size.shapes]
        self.quantized = [self.backend.pack([weight]) for weight in weights]
        self.dense = [weight.dequantize().to(dtype) for weight in weights]
        self.num_bytes = sum(weight.nbytes for weight in weights)


class Case:
    """A layer's products with some rows."""

    def __init__(self, layer: Layer, num_rows: int) -> None:
        self.num_calls = len(layer.dense)
        self.flop = 2 * num_rows * sum(weight.numel() for weight in layer.dense)
        self._layer = layer
        self._inputs = [
            weight.new_empty(num_rows, weight.shape[1]).normal_() for weight in layer.dense
        ]

    def ours(self, linear: int) -> Tensor:
        return self._layer.backend.linear(self._inputs[linear], self._layer.quantized[linear])

    def dense(self, linear: int) -> Tensor:
        return self._inputs[linear] @ self._layer.dense[linear].T

    def error(self) -> float:
        """Return the largest relative distance from the dense product, in any linear."""
        distances = []
        for linear in range(self.num_calls):
            expected = self.dense(linear).float()
            distances.append((self.ours(linear) - expected).norm() / expected.norm())
        return float(torch.stack(distances).nan_to_num(1).max())


def _random_weight(
    kind: Kind, out_features: int, in_features: int, device: torch.device
) -> QuantizedWeight:
    def random_bytes(limit: int, num_columns: int) -> Tensor:
        return torch.randint(limit, (out_features, num_columns), dtype=torch.uint8, device=device)

    codes = random_bytes(256, in_features * kind.bits // 8)
    if kind.codes_dtype == torch.float8_e4m3fn:
        codes &= 0xFE  # Both of its NaNs are odd.
    num_groups = ceil_div(in_features, kind.group_size)
    scales = (torch.randn(out_features, num_groups, device=device) / 100).to(kind.scales_dtype)
    zeros = random_bytes(2**kind.bits, num_groups) if kind.zero is None else kind.zero
    table = None if kind.table is None else kind.table.to(device)
    return QuantizedWeight(
        codes.view(kind.codes_dtype), kind.bits, scales, kind.group_size, zeros, table
    )
