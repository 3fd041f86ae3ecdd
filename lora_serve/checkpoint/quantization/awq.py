"""AWQ, in the layout of its `gemm` kernels."""

import torch

from lora_kernels.pool import ceil_div
from lora_kernels.quantized import QuantizedWeight, pack_nibbles
from lora_serve.checkpoint.quantization.saved_linear import (
    SCALE_DTYPES,
    Reader,
    SavedLinear,
    unpack_rows,
)

_OUTPUTS_PER_WORD = 8
_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)
"""The nibble of each of a word's outputs. From the lowest up, they hold 0, 2, 4, 6, 1, 3, 5, 7."""


def find_reader(saved: SavedLinear) -> Reader | None:
    return AwqReader(saved) if "qweight" in saved else None


class AwqReader:
    """w = (code - zero) * scale. The tensors have inputs first, and are packed along outputs."""

    def __init__(self, saved: SavedLinear) -> None:
        num_words = ceil_div(saved.out_features, _OUTPUTS_PER_WORD)
        num_groups = saved.take("scales", SCALE_DTYPES).numel() // saved.out_features
        self._words = saved.take("qweight", (torch.int32,), saved.in_features, num_words)
        self._scales = saved.take("scales", SCALE_DTYPES, num_groups, saved.out_features)
        self._zeros = saved.take("qzeros", (torch.int32,), num_groups, num_words)
        self._group_size = saved.group_size("scales", num_groups)

    def read(self, rows: slice) -> QuantizedWeight:
        first_word, first_row = divmod(rows.start, _OUTPUTS_PER_WORD)
        words = slice(first_word, ceil_div(rows.stop, _OUTPUTS_PER_WORD))
        own = slice(first_row, first_row + rows.stop - rows.start)
        codes = unpack_rows(self._words[:, words].t().contiguous(), 4, _PLACES)[own]
        zeros = unpack_rows(self._zeros[:, words].t().contiguous(), 4, _PLACES)[own]
        scales = self._scales[:, rows].t().contiguous()
        return QuantizedWeight(pack_nibbles(codes), 4, scales, self._group_size, zeros)
