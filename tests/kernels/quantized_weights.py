"""Random quantised weights of every kind, each with the values that it stands for."""

from typing import NamedTuple

import torch

from lora_kernels.quantized import QuantizedWeight, pack_nibbles


class Kind(NamedTuple):
    bits: int
    codes_dtype: torch.dtype
    scales_dtype: torch.dtype
    zeros: int | None = 0
    """None stands for a zero of its own in each group."""
    has_table: bool = False


KINDS = {
    "int8": Kind(8, torch.int8, torch.float16),
    "uint8": Kind(8, torch.uint8, torch.float16, zeros=128),
    "uint8 with zeros": Kind(8, torch.uint8, torch.float16, zeros=None),
    "float8": Kind(8, torch.float8_e4m3fn, torch.float32),
    "int4": Kind(4, torch.uint8, torch.float16, zeros=8),
    "int4 with zeros": Kind(4, torch.uint8, torch.float16, zeros=None),
    "table": Kind(4, torch.uint8, torch.bfloat16, has_table=True),
}


def random_quantized(name, shape, group_size):
    """Return a weight, and its float64 values by the formula. They are about 1 / sqrt(inputs)."""
    kind = KINDS[name]
    *outputs, in_features = shape
    groups = torch.arange(in_features) // group_size
    per_group = (*outputs, int(groups[-1]) + 1)

    codes = torch.randint(2**kind.bits, shape, dtype=torch.uint8)
    if kind.codes_dtype == torch.float8_e4m3fn:
        codes[codes & 127 == 127] = 1  # Not a NaN, but the least subnormal.
    codes = codes.view(kind.codes_dtype)
    table = torch.randn(16, generator=torch.Generator().manual_seed(0)) if kind.has_table else None
    values = codes.double() if table is None else table.double()[codes.long()]

    zeros = kind.zeros
    if zeros is None:
        zeros = torch.randint(2**kind.bits, per_group, dtype=torch.uint8)
    values -= zeros[..., groups] if kind.zeros is None else zeros
    scales = torch.randn(per_group) / (values.std() * in_features**0.5)
    scales = scales.to(kind.scales_dtype)

    packed = codes if kind.bits == 8 else pack_nibbles(codes)
    weight = QuantizedWeight(packed, kind.bits, scales, group_size, zeros, table)
    return weight, values * scales.double()[..., groups]
