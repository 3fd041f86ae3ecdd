"""The product with a quantised weight, for one linear or for all of a layer's experts.

Up to `MAX_FUSED_ROWS` rows, and for experts always, a program dequantises its outputs' weights in
registers and hands them to the tensor cores, so only the codes cross the memory bus. If that makes
too few programs to keep the bus busy, the inputs are split among more, and a second launch sums
their results in a fixed order.

With more rows the product is bound by arithmetic, and each block of rows would dequantise again.
So a slice of the weight at a time is written out in floating point, for cuBLAS.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from lora_kernels.metadata import Segments
from lora_kernels.pool import ceil_div
from lora_kernels.triton import experts
from lora_kernels.triton.adapters.lora import MAX_SEGMENT_LEN
from lora_kernels.triton.chip import Chip
from lora_kernels.triton.experts import find_neighbours
from lora_kernels.triton.jit import kernel
from lora_kernels.triton.paging import read_span
from lora_kernels.triton.quantized.dequantize import (
    EIGHT,
    PLANE_LEN,
    Outputs,
    dequantize,
    dequantize_plane,
    load_block,
    weight_arguments,
)
from lora_kernels.triton.quantized.layout import TiledWeight

MAX_FUSED_ROWS = 512
SCRATCH_BYTES = 2**27
"""The most that a linear's weights take while they are in floating point."""
_REGISTERS = 2**16
"""Of a multiprocessor."""
_MAX_ROWS_IN_REGISTERS = 32
"""Before Hopper the activations pass through registers too, and more rows would spill."""
_MIN_SPLIT_BLOCKS = 2
_SPLITS_AT_ONCE = tl.constexpr(16)
_SUMMED_COLUMNS = 256


class Tiling(NamedTuple):
    """The block of the result that a program computes, and how programs fill the chip."""

    rows: int
    columns: int
    num_warps: int
    num_stages: int
    programs_per_multiprocessor: int
    """The inputs are split until there are about so many."""

    @property
    def max_registers(self) -> int:
        """Return what each thread may have, if all those programs are to be resident at once."""
        num_threads = self.programs_per_multiprocessor * self.num_warps * 32
        return min(_REGISTERS // num_threads // 8 * 8, 255)


TILINGS = (
    Tiling(rows=16, columns=128, num_warps=4, num_stages=4, programs_per_multiprocessor=3),
    Tiling(rows=32, columns=128, num_warps=4, num_stages=3, programs_per_multiprocessor=3),
    Tiling(rows=64, columns=128, num_warps=4, num_stages=3, programs_per_multiprocessor=2),
)
"""A product takes the first that has room for its rows, or else the last."""


class QuantizedProduct:
    """Launches the products of `TiledWeight`s."""

    def __init__(self, chip: Chip) -> None:
        self._chip = chip
        self.is_simple = False
        """If set, weights are always written out first, without any PTX of ours."""

    def linear(self, x: Tensor, weight: TiledWeight, bias: Tensor | None) -> Tensor:
        """Return x @ weight.T + bias."""
        y = _empty_result(x, weight)
        if self.is_simple or len(x) > MAX_FUSED_ROWS:
            _multiply_written_out(y, x, weight.without_ptx() if self.is_simple else weight)
            y = _without_padding(y, weight)
            return y if bias is None else y.add_(bias)
        tiling = self._choose_tiling(len(x), x.dtype)
        num_row_blocks = ceil_div(len(x), tiling.rows)
        self._launch(y, x, weight, bias, None, tiling, num_row_blocks, num_row_blocks)
        return _without_padding(y, weight)

    def grouped_linear(self, x: Tensor, weight: TiledWeight, segments: Segments) -> Tensor:
        """Return y, with y[row] = x[row] @ weight[row's key].T."""
        y = _empty_result(x, weight)
        if self.is_simple:
            stack = dequantize(weight.without_ptx(), range(y.shape[1]), x.dtype)
            return _without_padding(experts.grouped_linear(x, stack, segments), weight)
        # Most segments fit in twice the mean. A longer one takes several blocks of rows.
        longest = min(len(x), MAX_SEGMENT_LEN)
        num_experts = len(weight.codes)
        tiling = self._choose_tiling(min(ceil_div(2 * len(x), num_experts), longest), x.dtype)
        num_row_blocks = len(segments.spans) * ceil_div(longest, tiling.rows)
        self._launch(y, x, weight, None, segments, tiling, num_row_blocks, len(segments.spans))
        return _without_padding(y, weight)

    def _choose_tiling(self, num_rows: int, dtype: torch.dtype) -> Tiling:
        """Take the smallest that holds the rows, among those that fit in the registers."""
        if dtype == torch.float32:
            num_rows = 1
        elif not self._chip.has_wgmma:
            num_rows = min(num_rows, _MAX_ROWS_IN_REGISTERS)
        return next((tiling for tiling in TILINGS if tiling.rows >= num_rows), TILINGS[-1])

    def _launch(
        self,
        y: Tensor,
        x: Tensor,
        weight: TiledWeight,
        bias: Tensor | None,
        segments: Segments | None,
        tiling: Tiling,
        num_row_blocks: int,
        num_busy_row_blocks: int,
    ) -> None:
        num_column_blocks = ceil_div(y.shape[1], tiling.columns)
        num_wanted = tiling.programs_per_multiprocessor * self._chip.num_multiprocessors
        num_splits = _count_splits(num_wanted // (num_busy_row_blocks * num_column_blocks), weight)
        partials = x.new_empty((num_splits, *y.shape) if num_splits > 1 else 1, dtype=torch.float32)
        out_eights = y.shape[1] // EIGHT.value
        if not weight.kind.has_whole_planes:
            # A scale for each weight fills the registers, and several blocks of them shared memory.
            tiling = tiling._replace(num_stages=1, programs_per_multiprocessor=1)
        quantized_product[num_row_blocks * num_column_blocks, num_splits](
            y,
            partials,
            x,
            bias,
            segments.rows if segments else None,
            segments.spans if segments else None,
            len(segments.spans) if segments else 0,
            len(x),
            num_row_blocks,
            weight.out_features,
            out_eights,
            ROWS=tiling.rows,
            COLUMNS=tiling.columns,
            num_warps=tiling.num_warps,
            num_stages=tiling.num_stages,
            maxnreg=tiling.max_registers,
            **weight_arguments(weight),
        )
        if num_splits > 1:
            sum_splits[len(y), ceil_div(y.shape[1], _SUMMED_COLUMNS)](
                y, partials, num_splits, out_eights, COLUMNS=_SUMMED_COLUMNS
            )


def _count_splits(num_wanted: int, weight: TiledWeight) -> int:
    """Return at most `num_wanted`, and few enough that all but the last split are equally long."""
    num_blocks = weight.codes.shape[1]
    blocks_per_split = max(ceil_div(num_blocks, max(num_wanted, 1)), _MIN_SPLIT_BLOCKS)
    return ceil_div(num_blocks, blocks_per_split)


def _empty_result(x: Tensor, weight: TiledWeight) -> Tensor:
    return x.new_empty(len(x), ceil_div(weight.out_features, EIGHT.value) * EIGHT.value)


def _without_padding(y: Tensor, weight: TiledWeight) -> Tensor:
    return y if y.shape[1] == weight.out_features else y[:, : weight.out_features].contiguous()


def _multiply_written_out(y: Tensor, x: Tensor, weight: TiledWeight) -> None:
    """y = x @ weight.T, by equal slices of the outputs that each fit in `SCRATCH_BYTES`."""
    num_eights = y.shape[1] // EIGHT.value
    max_eights = max(SCRATCH_BYTES // (EIGHT.value * weight.in_features * x.element_size()), 1)
    slice_len = ceil_div(num_eights, ceil_div(num_eights, max_eights)) * EIGHT.value
    for first in range(0, y.shape[1], slice_len):
        outputs = range(first, min(first + slice_len, y.shape[1]))
        torch.mm(x, dequantize(weight, outputs, x.dtype)[0].T, out=y[:, first : outputs.stop])


@kernel("y", "partials", "x", "codes", "scales", "zeros")
def quantized_product(
    y: tl.tensor,
    partials: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    segment_rows: tl.tensor,
    spans: tl.tensor,
    num_segments: tl.int32,
    num_rows: tl.int32,
    num_row_blocks: tl.int32,
    out_features: tl.int32,
    out_eights: tl.int32,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    num_blocks: tl.int32,
    padded_eights: tl.int32,
    in_eights: tl.int32,
    KIND: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write x @ weight.T + bias to `y`, or to `partials[split]` for a split of the inputs.

    With `spans`, each segment's rows take the weight of its expert. `bias` may be None.
    """
    width = out_eights * EIGHT
    row_block, column_block = find_neighbours(num_row_blocks, (width + COLUMNS - 1) // COLUMNS)
    if spans is None:
        expert = 0
        rows = row_block * ROWS + tl.arange(0, ROWS)
        is_live = rows < num_rows
    else:
        expert, start, count = read_span(spans, row_block % num_segments)
        first_place = row_block // num_segments * ROWS
        if first_place >= count:
            return
        places = first_place + tl.arange(0, ROWS)
        is_live = places < count
        rows = tl.load(segment_rows + start + places, mask=is_live, other=0)
    rows = rows.to(tl.int64)[None, :]
    is_live = is_live[None, :]
    columns = column_block * COLUMNS + tl.arange(0, COLUMNS)
    outputs = Outputs(
        codes,
        scales,
        zeros,
        tl.cast(expert, tl.int64),
        num_blocks,
        padded_eights * EIGHT,
        columns,
        columns < width,
    )

    split = tl.program_id(1)
    num_splits = tl.num_programs(1)
    blocks_per_split = (num_blocks + num_splits - 1) // num_splits
    first_block = split * blocks_per_split
    in_features = in_eights * EIGHT
    x_rows = x + rows * in_features
    # The weights are the left operand, since that is the one which Hopper takes from registers.
    product = tl.zeros((COLUMNS, ROWS), tl.float32)
    for block in range(first_block, tl.minimum(first_block + blocks_per_split, num_blocks)):
        halfwords = load_block(outputs, block)
        for plane in tl.static_range(tl.constexpr(KIND.num_planes)):
            first_input = (block * KIND.num_planes + plane) * PLANE_LEN
            inputs = first_input + tl.arange(0, PLANE_LEN)[:, None]
            is_input = is_live & (inputs < in_features) if KIND.is_padded else is_live
            values = tl.load(x_rows + inputs, mask=is_input, other=0.0)
            weights = dequantize_plane(outputs, halfwords, block, plane, KIND, values.dtype)
            product = tl.dot(weights, values, product, input_precision="ieee")

    if bias is not None:
        has_bias = (columns < out_features) & (split == 0)
        product += tl.load(bias + columns, mask=has_bias, other=0.0).to(tl.float32)[:, None]
    is_inside = is_live & outputs.exist[:, None]
    results = rows * width + columns[:, None]
    if num_splits == 1:
        tl.store(y + results, product, mask=is_inside)
    else:
        tl.store(partials + split * num_rows * width + results, product, mask=is_inside)


@kernel("y", "partials")
def sum_splits(
    y: tl.tensor,
    partials: tl.tensor,
    num_splits: tl.int32,
    out_eights: tl.int32,
    COLUMNS: tl.constexpr,
) -> None:
    """y[row] = sum over the splits of partials[split, row]"""
    row = tl.program_id(0).to(tl.int64)
    num_rows = tl.num_programs(0)
    width = out_eights * EIGHT
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    terms = tl.zeros((_SPLITS_AT_ONCE, COLUMNS), tl.float32)
    for first in range(0, num_splits, _SPLITS_AT_ONCE):
        splits = first + tl.arange(0, _SPLITS_AT_ONCE)[:, None]
        sources = partials + (splits * num_rows + row) * width + columns[None, :]
        is_inside = (splits < num_splits) & (columns < width)[None, :]
        terms += tl.load(sources, mask=is_inside, other=0.0)
    tl.store(y + row * width + columns, tl.sum(terms, axis=0), mask=columns < width)
