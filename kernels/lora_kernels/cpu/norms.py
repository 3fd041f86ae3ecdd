"""Norms."""

import numpy as np

from lora_kernels.cpu.runtime.jit import Part, routine
from lora_kernels.cpu.runtime.parts import share
from lora_kernels.cpu.simd.memory import Pointer, is_null, pointer
from lora_kernels.cpu.simd.vector import LANES, copy, fma, load, splat, store, total


def norm(
    part: Part,
    y: Pointer,
    x: Pointer,
    add: Pointer,
    num_rows: int,
    width: int,
    weight: Pointer,
    bias: Pointer,
    eps: float,
    subtracts_mean: bool,
) -> None:
    """x += add, and then y = the norm of x. `add` and `bias` may be null."""
    for row in share(part, num_rows):
        start = row * width
        if not is_null(add):
            for i in range(0, width, LANES):
                summed = load(x + start, i, width, 0) + load(add + start, i, width, 0)
                store(x + start, i, width, summed)
        _normalise(y + start, x + start, width, weight, bias, eps, subtracts_mean)


def norm_heads(
    part: Part,
    y: Pointer,
    x: Pointer,
    num_rows: int,
    width: int,
    weight: Pointer,
    num_heads: int,
    head_dim: int,
    eps: float,
) -> None:
    """y = x, with an RMSNorm on each of the first `num_heads` heads of a row."""
    no_bias = pointer(0, np.float32)
    normed_width = num_heads * head_dim
    for row in share(part, num_rows):
        inputs = x + row * width
        outputs = y + row * width
        for start in range(0, normed_width, head_dim):
            _normalise(outputs + start, inputs + start, head_dim, weight + start, no_bias, eps, 0)
        copy(outputs + normed_width, inputs + normed_width, width - normed_width)


@routine
def _normalise(
    y: Pointer,
    x: Pointer,
    width: int,
    weight: Pointer,
    bias: Pointer,
    eps: float,
    subtracts_mean: int,
) -> None:
    """y = c / sqrt(mean(c * c) + eps) * weight + bias, where c is x or x - mean(x)."""
    sums = splat(0.0)
    if subtracts_mean:
        for i in range(0, width, LANES):
            sums = sums + load(x, i, width, 0)
    mean = total(sums) / width

    squares = splat(0.0)
    for i in range(0, width, LANES):
        deviations = load(x, i, width, mean) - mean
        squares = fma(deviations, deviations, squares)
    scale = 1 / np.sqrt(total(squares) / width + eps)

    for i in range(0, width, LANES):
        result = (load(x, i, width, 0) - mean) * scale * load(weight, i, width, 0)
        if not is_null(bias):
            result = result + load(bias, i, width, 0)
        store(y, i, width, result)
