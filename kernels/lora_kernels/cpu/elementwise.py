"""Activations, gates, and the arithmetic that works in place."""

import numpy as np

from lora_kernels.cpu.runtime.jit import Part, inlined
from lora_kernels.cpu.runtime.parts import share
from lora_kernels.cpu.simd.memory import Pointer
from lora_kernels.cpu.simd.vector import LANES, Vector, exp, fma, load, splat, store, tanh
from lora_kernels.interface import Gate

_SIGMOID, _SILU, _GELU_TANH = range(3)
FUNCTIONS: dict[Gate, int] = {"sigmoid": _SIGMOID, "silu": _SILU, "gelu_tanh": _GELU_TANH}
"""The numbers by which the kernels know each function."""


def gate_halves(
    part: Part, y: Pointer, x: Pointer, num_rows: int, width: int, function: int
) -> None:
    """y = function(left half of x) * right half of x, where a half has `width` columns."""
    for row in share(part, num_rows):
        gates = x + row * 2 * width
        _gate_row(y + row * width, gates + width, gates, width, function)


def gate(
    part: Part,
    y: Pointer,
    x: Pointer,
    num_rows: int,
    width: int,
    gates: Pointer,
    gates_width: int,
    function: int,
) -> None:
    """y = x * function(gates), with one gate for each row if `gates_width` is 1."""
    for row in share(part, num_rows):
        inputs = x + row * width
        outputs = y + row * width
        if gates_width == 1:
            factor = _apply(function, splat(gates[row]))
            for i in range(0, width, LANES):
                store(outputs, i, width, factor * load(inputs, i, width, 0))
        else:
            _gate_row(outputs, inputs, gates + row * gates_width, width, function)


def gelu_tanh(part: Part, y: Pointer, x: Pointer, size: int) -> None:
    """y = GELU(x), in its tanh approximation."""
    for i in _share_vectors(part, size):
        store(y, i, size, _gelu_tanh(load(x, i, size, 0)))


def scale(part: Part, x: Pointer, size: int, factor: float) -> None:
    """x *= factor"""
    for i in _share_vectors(part, size):
        store(x, i, size, load(x, i, size, 0) * factor)


def softcap(part: Part, x: Pointer, size: int, cap: float) -> None:
    """x = cap * tanh(x / cap)"""
    for i in _share_vectors(part, size):
        store(x, i, size, tanh(load(x, i, size, 0) * (1 / cap)) * cap)


def add(part: Part, x: Pointer, other: Pointer, size: int) -> None:
    """x += other"""
    for i in _share_vectors(part, size):
        store(x, i, size, load(x, i, size, 0) + load(other, i, size, 0))


@inlined
def silu(x: Vector) -> Vector:
    return x / (1.0 + exp(0.0 - x))


@inlined
def _gelu_tanh(x: Vector) -> Vector:
    """Return x * (1 + tanh(u)) / 2, which is x times the sigmoid of 2u."""
    inner = x * fma(x * x, 0.044715, 1.0)
    return x / (1.0 + exp(inner * -np.sqrt(8 / np.pi)))


@inlined
def _apply(function: int, x: Vector) -> Vector:
    if function == _SILU:
        return silu(x)
    if function == _GELU_TANH:
        return _gelu_tanh(x)
    return 1.0 / (1.0 + exp(0.0 - x))


@inlined
def _gate_row(y: Pointer, x: Pointer, gates: Pointer, width: int, function: int) -> None:
    for i in range(0, width, LANES):
        store(y, i, width, _apply(function, load(gates, i, width, 0)) * load(x, i, width, 0))


@inlined
def _share_vectors(part: Part, size: int) -> range:
    """Return where this part's vectors start, among `size` elements."""
    vectors = share(part, -(-size // LANES))
    return range(vectors.start * LANES, vectors.stop * LANES, LANES)
