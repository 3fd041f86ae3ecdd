"""Norms and activations, each in one pass over memory and computed in float32."""

import torch
import triton.language as tl
from torch import Tensor

from lora_kernels.interface import Activation, Norm
from lora_kernels.pool import ceil_div
from lora_kernels.triton.jit import kernel, power_of_two

_ELEMENTS = 1024
"""For one program: a 128-bit load by each thread of four warps."""


def norm(x: Tensor, norm: Norm, add: Tensor | None) -> Tensor:
    y = torch.empty_like(x)
    columns = power_of_two(x.shape[1])
    rows = ceil_div(_ELEMENTS, columns)
    add_and_normalise[ceil_div(len(x), rows),](
        *(y, x, add, norm.weight, norm.bias, len(x)),
        EPSILON=norm.epsilon,
        CENTRED=norm.centred,
        WIDTH=x.shape[1],
        ROWS=rows,
        COLUMNS=columns,
        num_warps=min(16, 4 * rows * columns // _ELEMENTS),
    )
    return y


def activate(x: Tensor, activation: Activation) -> Tensor:
    gated = activation == "swiglu"
    y = x.new_empty(len(x), x.shape[1] // 2 if gated else x.shape[1])
    columns = min(power_of_two(y.shape[1]), _ELEMENTS)
    rows = _ELEMENTS // columns
    apply_activation[ceil_div(len(x), rows), ceil_div(y.shape[1], columns)](
        y, x, len(x), GATED=gated, WIDTH=y.shape[1], ROWS=rows, COLUMNS=columns
    )
    return y


@kernel("y", "x", "add", "weight", "bias")
def add_and_normalise(
    y: tl.tensor,
    x: tl.tensor,
    add: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    count: tl.int32,
    EPSILON: tl.constexpr,
    CENTRED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """x += add; y = c / sqrt(mean(c * c) + epsilon) * weight + bias. `add` and `bias` may be None."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    elements, inside = rows * WIDTH + columns, (rows < count) & (columns < WIDTH)
    values = tl.load(x + elements, mask=inside, other=0.0).to(tl.float32)
    if add is not None:
        values += tl.load(add + elements, mask=inside, other=0.0).to(tl.float32)
        total = values.to(x.dtype.element_ty)
        tl.store(x + elements, total, mask=inside)
        values = total.to(tl.float32)
    if CENTRED:
        values = tl.where(inside, values - tl.sum(values, axis=1)[:, None] / WIDTH, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, axis=1)[:, None] / WIDTH + EPSILON)
    values *= tl.load(weight + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
    tl.store(y + elements, values, mask=inside)


@kernel("y", "x")
def apply_activation(
    y: tl.tensor,
    x: tl.tensor,
    count: tl.int32,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """y = silu(left half) * right half if GATED, and otherwise GELU in its tanh approximation."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < count) & (columns < WIDTH)
    sources = x + rows * (WIDTH + GATED * WIDTH) + columns
    values = tl.load(sources, mask=inside, other=0.0).to(tl.float32)
    if GATED:
        values *= tl.sigmoid(values) * tl.load(sources + WIDTH, mask=inside, other=0.0).to(
            tl.float32
        )
    else:
        # (1 + tanh(u)) / 2 is sigmoid(2 u), and the constant is 2 sqrt(2 / pi).
        values *= tl.sigmoid(1.5957691216057308 * (values + 0.044715 * values * values * values))
    tl.store(y + rows * WIDTH + columns, values, mask=inside)
