"""The linears of all of a layer's experts in one launch."""

import triton.language as tl
from torch import Tensor

from lora_kernels.interface import Linear
from lora_kernels.metadata import Segments
from lora_kernels.pool import ceil_div
from lora_kernels.triton.jit import kernel
from lora_kernels.triton.lora import SEGMENT_ROWS
from lora_kernels.triton.paging import read_span

_NEIGHBOURS = tl.constexpr(8)
"""Segments that go through the weights together, so that both their rows and the weights stay in L2."""
_FEW_ROWS = 16


def grouped_linear(x: Tensor, linear: Linear, experts: Segments) -> Tensor:
    y = x.new_empty(len(x), linear.outputs)
    # A few rows reach only a few experts, whose weights must then be cut finely to occupy the chip.
    rows, columns, step_bytes = (
        (_FEW_ROWS, 32, 512) if len(x) <= _FEW_ROWS else (SEGMENT_ROWS, 128, 128)
    )
    grouped_product[len(experts.spans) * ceil_div(linear.outputs, columns),](
        *(y, x, linear.weight, experts.rows, experts.spans, len(experts.spans)),
        INPUTS=x.shape[1],
        OUTPUTS=linear.outputs,
        ROWS=rows,
        COLUMNS=columns,
        STEP=step_bytes // x.element_size(),
        num_stages=4,
    )
    return y


@kernel("y", "x", "weights")
def grouped_product(
    y: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    segment_rows: tl.tensor,
    spans: tl.tensor,
    segments: tl.int32,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """y[row] = x[row] @ weights[the key of the row's segment].T"""
    group_programs = _NEIGHBOURS * ((OUTPUTS + COLUMNS - 1) // COLUMNS)
    first, within = (
        tl.program_id(0) // group_programs * _NEIGHBOURS,
        tl.program_id(0) % group_programs,
    )
    neighbours = tl.minimum(segments - first, _NEIGHBOURS)
    expert, start, count = read_span(spans, first + within % neighbours)
    if count == 0:
        return
    places = tl.arange(0, ROWS)[:, None]
    rows = tl.load(segment_rows + start + places, mask=places < count, other=0).to(tl.int64)
    columns = within // neighbours * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    weight_rows = weights + (expert.to(tl.int64) * OUTPUTS + columns) * INPUTS
    product = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range((INPUTS + STEP - 1) // STEP):
        inputs = step * STEP + tl.arange(0, STEP)
        across, down = inputs[None, :], inputs[:, None]
        values = tl.load(
            x + rows * INPUTS + across, mask=(places < count) & (across < INPUTS), other=0.0
        )
        weight = tl.load(weight_rows + down, mask=(columns < OUTPUTS) & (down < INPUTS), other=0.0)
        product = tl.dot(values, weight.to(values.dtype), product, input_precision="ieee")
    tl.store(y + rows * OUTPUTS + columns, product, mask=(places < count) & (columns < OUTPUTS))
