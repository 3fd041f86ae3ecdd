"""The norms, each in one pass over memory and computed in float32."""

import torch
import triton.language as tl
from torch import Tensor

from lora_kernels.interface import NormWeights
from lora_kernels.pool import ceil_div
from lora_kernels.triton.jit import ELEMENTS_PER_PROGRAM, kernel, power_of_two


def norm(x: Tensor, norm: NormWeights, add: Tensor | None) -> Tensor:
    """Launch `add_and_normalise`, with whole rows in each program."""
    num_rows, width = x.shape
    y = torch.empty_like(x)
    columns = power_of_two(width)
    rows = ceil_div(ELEMENTS_PER_PROGRAM, columns)
    add_and_normalise[ceil_div(num_rows, rows),](
        y,
        x,
        add,
        norm.weight,
        norm.bias,
        num_rows,
        EPS=norm.eps,
        SUBTRACTS_MEAN=norm.subtracts_mean,
        WIDTH=width,
        ROWS=rows,
        COLUMNS=columns,
        num_warps=min(16, 4 * rows * columns // ELEMENTS_PER_PROGRAM),
    )
    return y


def norm_heads(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Launch `normalise_heads`, with a few heads of one row in each program."""
    num_normed_heads, head_dim = weight.shape
    num_heads = x.shape[1] // head_dim
    y = torch.empty_like(x)
    columns = power_of_two(head_dim)
    heads = ceil_div(ELEMENTS_PER_PROGRAM, columns)
    normalise_heads[len(x), ceil_div(num_heads, heads)](
        y,
        x,
        weight,
        EPS=eps,
        NUM_HEADS=num_heads,
        NUM_NORMED_HEADS=num_normed_heads,
        HEAD_DIM=head_dim,
        HEADS=heads,
        COLUMNS=columns,
    )
    return y


@kernel("y", "x", "add", "weight", "bias")
def add_and_normalise(
    y: tl.tensor,
    x: tl.tensor,
    add: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    num_rows: tl.int32,
    EPS: tl.constexpr,
    SUBTRACTS_MEAN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """x += add, and then y = the norm of x. `add` and `bias` may be None."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    elements = rows * WIDTH + columns
    is_inside = (rows < num_rows) & (columns < WIDTH)
    values = tl.load(x + elements, mask=is_inside, other=0.0).to(tl.float32)
    if add is not None:
        values += tl.load(add + elements, mask=is_inside, other=0.0).to(tl.float32)
        rounded = values.to(x.dtype.element_ty)
        tl.store(x + elements, rounded, mask=is_inside)
        values = rounded.to(tl.float32)
    if SUBTRACTS_MEAN:
        values = tl.where(is_inside, values - tl.sum(values, axis=1)[:, None] / WIDTH, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, axis=1)[:, None] / WIDTH + EPS)
    values *= tl.load(weight + columns, mask=columns < WIDTH, other=0.0)
    if bias is not None:
        values += tl.load(bias + columns, mask=columns < WIDTH, other=0.0)
    tl.store(y + elements, values, mask=is_inside)


@kernel("y", "x", "weight")
def normalise_heads(
    y: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    EPS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_NORMED_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """y = x, with an RMSNorm on each of the first NUM_NORMED_HEADS heads of a row."""
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    elements = (tl.program_id(0).to(tl.int64) * NUM_HEADS + heads) * HEAD_DIM + columns
    is_inside = (heads < NUM_HEADS) & (columns < HEAD_DIM)
    is_normed = (heads < NUM_NORMED_HEADS) & (columns < HEAD_DIM)
    values = tl.load(x + elements, mask=is_inside, other=0.0).to(tl.float32)
    normed = values * tl.rsqrt(tl.sum(values * values, axis=1)[:, None] / HEAD_DIM + EPS)
    normed *= tl.load(weight + heads * HEAD_DIM + columns, mask=is_normed, other=0.0)
    tl.store(y + elements, tl.where(is_normed, normed, values), mask=is_inside)
