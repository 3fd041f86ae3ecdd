"""Activations, gates and updates in place, each in one pass over memory and in float32."""

from typing import Literal

import triton
import triton.language as tl
from torch import Tensor

from lora_kernels.interface import Activation, Gate
from lora_kernels.pool import ceil_div
from lora_kernels.triton.jit import ELEMENTS_PER_PROGRAM, kernel, power_of_two

Update = Literal["add", "scale", "softcap"]


def activate(x: Tensor, activation: Activation) -> Tensor:
    """Launch `apply_activation`, with the right half of x as the factors if it is gated."""
    if activation == "gelu_tanh":
        return _launch_activation(x, None, "gelu_tanh")
    gates, up = x.chunk(2, dim=1)
    return _launch_activation(gates, up, "silu" if activation == "swiglu" else "gelu_tanh")


def gate(x: Tensor, gates: Tensor, function: Gate) -> Tensor:
    """Launch `apply_activation`, with x as the factors."""
    return _launch_activation(gates, x, function)


def update(x: Tensor, how: Update, other: Tensor | None = None, number: float = 0.0) -> None:
    """Launch `update_in_place`.

    It is compiled for no width, since the logits have as many columns as an adapter has tokens. Nor
    for the number, since each layer of Gemma 4 has its own.
    """
    update_in_place[ceil_div(x.numel(), ELEMENTS_PER_PROGRAM),](
        x, other, float(number), x.numel(), HOW=how, ELEMENTS=ELEMENTS_PER_PROGRAM
    )


def _launch_activation(x: Tensor, factors: Tensor | None, function: Gate) -> Tensor:
    """Return function(x) * factors. The rows of both may lie apart."""
    num_rows, width = x.shape if factors is None else factors.shape
    y = x.new_empty(num_rows, width)
    columns = min(power_of_two(width), ELEMENTS_PER_PROGRAM)
    rows = ELEMENTS_PER_PROGRAM // columns
    apply_activation[ceil_div(num_rows, rows), ceil_div(width, columns)](
        y,
        x,
        factors,
        num_rows,
        FUNCTION=function,
        HAS_ONE_COLUMN=x.shape[1] == 1,
        X_STRIDE=x.stride(0),
        FACTORS_STRIDE=None if factors is None else factors.stride(0),
        WIDTH=width,
        ROWS=rows,
        COLUMNS=columns,
    )
    return y


@kernel("y", "x", "factors")
def apply_activation(
    y: tl.tensor,
    x: tl.tensor,
    factors: tl.tensor,
    num_rows: tl.int32,
    FUNCTION: tl.constexpr,
    HAS_ONE_COLUMN: tl.constexpr,
    X_STRIDE: tl.constexpr,
    FACTORS_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """y = FUNCTION(x) * factors. `factors` may be None, and x may have one column for all."""
    flat_rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    rows = flat_rows[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_inside = (rows < num_rows) & (columns < WIDTH)
    if HAS_ONE_COLUMN:
        values = tl.load(x + flat_rows * X_STRIDE, mask=flat_rows < num_rows, other=0.0)[:, None]
    else:
        values = tl.load(x + rows * X_STRIDE + columns, mask=is_inside, other=0.0)
    values = values.to(tl.float32)

    if FUNCTION == "sigmoid":
        values = tl.sigmoid(values)
    elif FUNCTION == "silu":
        values *= tl.sigmoid(values)
    else:
        # (1 + tanh(u)) / 2 is sigmoid(2 u), and the constant is 2 sqrt(2 / pi).
        values *= tl.sigmoid(1.5957691216057308 * (values + 0.044715 * values * values * values))

    if factors is not None:
        sources = factors + rows * FACTORS_STRIDE + columns
        values = values * tl.load(sources, mask=is_inside, other=0.0).to(tl.float32)
    tl.store(y + rows * WIDTH + columns, values, mask=is_inside)


@kernel("x", "other")
def update_in_place(
    x: tl.tensor,
    other: tl.tensor,
    number: tl.float32,
    num_elements: tl.int64,
    HOW: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    """x += other, or x *= number, or x = number * tanh(x / number). Both tensors are read flat."""
    start = tl.program_id(0).to(tl.int64) * ELEMENTS
    elements = start + tl.arange(0, ELEMENTS)
    # A mask that may end anywhere rules out 128-bit loads, so only the last program has one.
    if start + ELEMENTS <= num_elements:
        _update(x, other, number, elements, None, HOW)
    else:
        _update(x, other, number, elements, elements < num_elements, HOW)


@triton.jit
def _update(
    x: tl.tensor,
    other: tl.tensor,
    number: tl.tensor,
    elements: tl.tensor,
    is_inside: tl.tensor,
    HOW: tl.constexpr,
) -> None:
    values = tl.load(x + elements, mask=is_inside).to(tl.float32)
    if HOW == "add":
        values += tl.load(other + elements, mask=is_inside).to(tl.float32)
    elif HOW == "scale":
        values *= number
    else:
        values = number * tanh(values / number)
    tl.store(x + elements, values, mask=is_inside)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Return tanh(x) to about 1e-7. The chip's own has 11 bits, and a cap multiplies the error."""
    power = tl.exp(-2.0 * tl.abs(x))
    size = (1.0 - power) / (1.0 + power)
    return tl.where(x < 0, -size, size)
