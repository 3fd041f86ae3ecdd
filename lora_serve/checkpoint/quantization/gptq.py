"""GPTQ in 4 and 8 bits, as AutoGPTQ, gptqmodel and AutoRound write it."""

import torch
from torch import Tensor

from lora_kernels.pool import ceil_div
from lora_kernels.quantized import QuantizedWeight
from lora_serve.checkpoint.quantization.config import unsupported
from lora_serve.checkpoint.quantization.saved_linear import (
    SCALE_DTYPES,
    WORD_BITS,
    Reader,
    SavedLinear,
    bytes_of,
    unpack_rows,
)
from lora_serve.errors import ConfigError

_ONE_IN_EACH_CODE = {4: 0x11111111, 8: 0x01010101}
_SYMMETRIC_ZEROS = {"gptq": {4: 0x77, 8: 0x7F}, "gptq_v2": {4: 0x88, 8: 0x80}}
"""Every byte of a symmetric weight's `qzeros`, by `checkpoint_format` and by bits."""


def find_reader(saved: SavedLinear) -> Reader | None:
    return GptqReader(saved) if "qweight" in saved else None


class GptqReader:
    """w = (code - zero) * scale. The tensors have inputs first.

    Codes are packed along the inputs, and zeros along the outputs.
    """

    def __init__(self, saved: SavedLinear) -> None:
        out_features = saved.out_features
        self._bits = saved.packed_bits("qweight")
        codes_per_word = WORD_BITS // self._bits
        self._row_bytes = saved.in_features * self._bits // 8
        self._words = saved.take(
            "qweight", (torch.int32,), ceil_div(saved.in_features, codes_per_word), out_features
        )

        num_groups = saved.take("scales", SCALE_DTYPES).numel() // out_features
        self._scales = saved.take("scales", SCALE_DTYPES, num_groups, out_features)
        self._zeros = saved.take(
            "qzeros", (torch.int32,), num_groups, ceil_div(out_features, codes_per_word)
        )
        self._zeros_are_one_less = saved.quantization.zeros_are_one_less
        self._check_format(saved.path)
        self._group_size = saved.group_size("scales", num_groups)
        if "g_idx" in saved:
            groups = saved.take("g_idx", (torch.int32, torch.int64), saved.in_features)
            if (groups != torch.arange(saved.in_features) // self._group_size).any():
                raise unsupported(f"GPTQ in act-order ({saved.path}.g_idx is not sorted)")

    def read(self, rows: slice) -> QuantizedWeight:
        codes = bytes_of(self._words[:, rows].t(), self._row_bytes)
        scales = self._scales[:, rows].t().contiguous()
        return QuantizedWeight(codes, self._bits, scales, self._group_size, self._read_zeros(rows))

    def _check_format(self, path: str) -> None:
        """Refuse a symmetric weight of the other format, whose values would all be a step off."""
        other = "gptq_v2" if self._zeros_are_one_less else "gptq"
        if (self._zeros.view(torch.uint8) == _SYMMETRIC_ZEROS[other][self._bits]).all():
            raise ConfigError(
                f"{path}.qzeros is not saved as the config says; set "
                f'"checkpoint_format": "{other}" in its quantization_config'
            )

    def _read_zeros(self, rows: slice) -> Tensor | int:
        """Return the zero points, or the one that all groups of a symmetric weight share."""
        words = self._zeros
        if self._zeros_are_one_less:
            # The writer subtracted from the whole word, so a zero of 0 borrowed from the next.
            words = words + _ONE_IN_EACH_CODE[self._bits]
        zeros = unpack_rows(words.t(), self._bits)[: self._scales.shape[1]]
        middle = 1 << (self._bits - 1)
        return middle if (zeros == middle).all() else zeros[rows]
