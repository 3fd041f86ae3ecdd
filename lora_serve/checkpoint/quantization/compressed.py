"""compressed-tensors, as llm-compressor writes it: W4A16, W8A16, W8A8 and FP8."""

import torch
from torch import Tensor

from lora_kernels.pool import ceil_div
from lora_kernels.quantized import QuantizedWeight
from lora_serve.checkpoint.quantization.config import unsupported
from lora_serve.checkpoint.quantization.saved_linear import (
    SCALE_DTYPES,
    WORD_BITS,
    BlockScales,
    Reader,
    SavedLinear,
    bytes_of,
    unpack_rows,
)

_ZEROS = "weight_zero_point"


def find_reader(saved: SavedLinear) -> Reader | None:
    if "weight_scale" not in saved and "weight_packed" not in saved:
        return None
    if "weight_g_idx" in saved:
        raise unsupported(f"act-order ({saved.path}.weight_g_idx)")
    # Activations are never quantised here.
    saved.skip("input_scale", "input_zero_point", "output_scale", "output_zero_point")
    return PackedReader(saved) if "weight_packed" in saved else UnpackedReader(saved)


class PackedReader:
    """w = (code - zero) * scale, with codes and zeros packed into words, and offset to unsigned."""

    def __init__(self, saved: SavedLinear) -> None:
        shape = [saved.out_features, saved.in_features]
        saved_shape = saved.take("weight_shape", (torch.int64, torch.int32), 2).tolist()
        if saved_shape != shape:
            raise saved.mismatch("weight_shape", f"is {saved_shape}", str(shape))
        self._bits = saved.packed_bits("weight_packed")
        row_bits = saved.in_features * self._bits
        self._row_bytes = row_bits // 8
        self._words = saved.take(
            "weight_packed", (torch.int32,), saved.out_features, ceil_div(row_bits, WORD_BITS)
        )
        self._scales = BlockScales(saved, "weight_scale", SCALE_DTYPES)

        self._zeros: Tensor | None = None
        if _ZEROS in saved and saved.tensors[_ZEROS].dtype == torch.int32:
            num_rows, num_groups = self._scales.grid.shape
            num_packed_rows = ceil_div(num_rows * self._bits, WORD_BITS)
            self._zeros = saved.take(_ZEROS, (torch.int32,), num_packed_rows, num_groups)
        else:
            self._zeros = _signed_zeros(saved, self._scales)

    def read(self, rows: slice) -> QuantizedWeight:
        scales = self._scales
        offset = 1 << (self._bits - 1)
        zeros: Tensor | int = offset
        if self._zeros is not None and self._zeros.dtype == torch.int32:
            zeros = scales.spread(unpack_rows(self._zeros, self._bits), rows)
        elif self._zeros is not None:
            zeros = _unsigned(scales.spread(self._zeros, rows), offset)
        codes = bytes_of(self._words[rows], self._row_bytes)
        own_scales = scales.spread(scales.grid, rows)
        return QuantizedWeight(codes, self._bits, own_scales, scales.group_size, zeros)


class UnpackedReader:
    """w = (weight - zero) * scale, with a byte of int8 or FP8 for each weight."""

    def __init__(self, saved: SavedLinear) -> None:
        shape = (saved.out_features, saved.in_features)
        self._codes = saved.take("weight", (torch.int8, torch.float8_e4m3fn), *shape)
        self._scales = BlockScales(saved, "weight_scale", SCALE_DTYPES)
        self._zeros = _signed_zeros(saved, self._scales)
        if self._zeros is not None and self._codes.dtype != torch.int8:
            raise unsupported(f"FP8 and zero points ({saved.path}.{_ZEROS})")

    def read(self, rows: slice) -> QuantizedWeight:
        scales = self._scales
        codes = self._codes[rows]
        own_scales = scales.spread(scales.grid, rows)
        if self._zeros is None:
            return QuantizedWeight(codes, 8, own_scales, scales.group_size)
        zeros = _unsigned(scales.spread(self._zeros, rows), 128)
        return QuantizedWeight(_unsigned(codes, 128), 8, own_scales, scales.group_size, zeros)


def _signed_zeros(saved: SavedLinear, scales: BlockScales) -> Tensor | None:
    """Return the unpacked zero points, unless all are 0. Early releases saved those too."""
    if _ZEROS not in saved:
        return None
    zeros = saved.take(_ZEROS, (torch.int8, torch.float8_e4m3fn))
    if not zeros.float().any():
        return None
    if zeros.numel() != scales.grid.numel():
        raise saved.mismatch(_ZEROS, f"has shape {list(zeros.shape)}", "that of weight_scale")
    return zeros.view(scales.grid.shape)


def _unsigned(signed: Tensor, offset: int) -> Tensor:
    """Add `offset` to int8 numbers, none of which is below its negative. The result is uint8."""
    return signed.view(torch.uint8) + offset  # the sum wraps around
