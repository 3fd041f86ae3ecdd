"""Norms and activations."""

import numpy as np

from lora_kernels.cpu.jit import Part, share
from lora_kernels.cpu.memory import pointer
from lora_kernels.cpu.vector import LANES, exp, fma, load, splat, store, total


def norm(
    part: Part,
    y_address: int,
    x_address: int,
    add_address: int,
    rows: int,
    width: int,
    weight_address: int,
    bias_address: int,
    epsilon: float,
    centred: int,
) -> None:
    weight, bias = pointer(weight_address, np.float32), pointer(bias_address, np.float32)
    for row in share(part, rows):
        y, x = (
            pointer(y_address, np.float32) + row * width,
            pointer(x_address, np.float32) + row * width,
        )
        if add_address:
            add = pointer(add_address, np.float32) + row * width
            for i in range(0, width, LANES):
                store(x, i, width, load(x, i, width, 0) + load(add, i, width, 0))
        sums = squares = splat(0.0)
        if centred:
            for i in range(0, width, LANES):
                sums = sums + load(x, i, width, 0)
        mean = total(sums) / width
        for i in range(0, width, LANES):
            deviations = load(x, i, width, mean) - mean
            squares = fma(deviations, deviations, squares)
        scale = 1 / np.sqrt(total(squares) / width + epsilon)
        for i in range(0, width, LANES):
            scaled = (load(x, i, width, 0) - mean) * scale * load(weight, i, width, 0)
            store(y, i, width, scaled + load(bias, i, width, 0) if bias_address else scaled)


def activate(part: Part, y_address: int, x_address: int, rows: int, width: int, gated: int) -> None:
    for row in share(part, rows):
        y = pointer(y_address, np.float32) + row * width
        x = pointer(x_address, np.float32) + row * width * (2 if gated else 1)
        for i in range(0, width, LANES):
            value = load(x, i, width, 0)
            if gated:
                store(y, i, width, value / (1.0 + exp(0.0 - value)) * load(x + width, i, width, 0))
            else:  # (1 + tanh(u)) / 2 is the sigmoid of 2u
                inner = value * fma(value * value, 0.044715, 1.0)
                store(y, i, width, value / (1.0 + exp(inner * -np.sqrt(8 / np.pi))))
