"""FP8 in blocks, as Qwen and Mistral publish it."""

import torch

from lora_kernels.quantized import QuantizedWeight
from lora_serve.checkpoint.quantization.saved_linear import (
    SCALE_DTYPES,
    BlockScales,
    Reader,
    SavedLinear,
)

# AutoFP8 has one scale for the whole weight, under the second name.
_SCALE_NAMES = ("weight_scale_inv", "weight_scale")
_EXPONENT_DTYPES = (torch.uint8, torch.float8_e8m0fnu)


def find_reader(saved: SavedLinear) -> Reader | None:
    for name in _SCALE_NAMES:
        if name in saved:
            return Fp8Reader(saved, name)
    return None


class Fp8Reader:
    """w = weight * its block's `weight_scale_inv`, which multiplies in spite of its name."""

    def __init__(self, saved: SavedLinear, scale_name: str) -> None:
        shape = (saved.out_features, saved.in_features)
        self._codes = saved.take("weight", (torch.float8_e4m3fn,), *shape)
        self._scales = BlockScales(saved, scale_name, (*SCALE_DTYPES, *_EXPONENT_DTYPES))
        saved.skip("activation_scale", "input_scale")

    def read(self, rows: slice) -> QuantizedWeight:
        grid = self._scales.grid
        if grid.dtype in _EXPONENT_DTYPES:
            grid = grid.view(torch.float8_e8m0fnu).float()
        scales = self._scales.spread(grid, rows)
        return QuantizedWeight(self._codes[rows], 8, scales, self._scales.group_size)
