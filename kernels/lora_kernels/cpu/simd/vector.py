"""Vectors of LANES float32 for numba, with the four arithmetic operators.

Nothing here lets the compiler reorder or fuse arithmetic, so the source fixes every bit.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, overload, register_model

from lora_kernels.cpu.runtime.jit import routine
from lora_kernels.cpu.simd.emit import (
    emit_fma,
    emit_fold,
    emit_larger,
    emit_load_part,
    emit_power_of_two,
    emit_smaller,
    emit_splat,
    emit_store_part,
)
from lora_kernels.cpu.simd.memory import Pointer, intrinsic

LANES = 16

Vector = Any


class VectorType(types.Type):
    """numba's type for a vector of float32."""

    def __init__(self, num_lanes: int) -> None:
        super().__init__(f"float32x{num_lanes}")
        self.num_lanes = num_lanes


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    """Has numba keep a `VectorType` as one of LLVM's vectors."""

    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(ir.FloatType(), vector.num_lanes))


_VECTOR = VectorType(LANES)


def _lanewise(emit: Callable[..., Any], result: Any = _VECTOR) -> Any:
    """Make an intrinsic over vectors, in which a number stands for a vector full of it."""

    def typer(*operands: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
            vectors = []
            for kind, value in zip(operands, args, strict=True):
                if kind != _VECTOR:
                    number = context.cast(builder, value, kind, types.float32)
                    value = emit_splat(builder, number, LANES)
                vectors.append(value)
            return emit(builder, *vectors)

        return result(*operands), generate

    # numba reads the number of operands from the signature.
    typers = {
        1: lambda _, a: typer(a),
        2: lambda _, a, b: typer(a, b),
        3: lambda _, a, b, c: typer(a, b, c),
    }
    num_operands = emit.__code__.co_argcount - 1
    return intrinsic(typers[num_operands])


def _emit_total(builder: Any, value: Any) -> Any:
    return emit_fold(builder, value, builder.fadd)


def _emit_largest(builder: Any, value: Any) -> Any:
    return emit_fold(builder, value, lambda a, b: emit_larger(builder, a, b))


def _define_operator(symbol: Any, instruction: str) -> None:
    apply = _lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b))
    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if _VECTOR in (a, b) else None)


splat = _lanewise(lambda builder, value: value)
fma = _lanewise(emit_fma)
larger = _lanewise(emit_larger)
total = _lanewise(_emit_total, types.float32)
largest = _lanewise(_emit_largest, types.float32)
_smaller = _lanewise(emit_smaller)
_power_of_two = _lanewise(emit_power_of_two)

_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@intrinsic
def load(_: Any, source: Any, start: Any, end: Any, fill: Any) -> Any:
    """Load source[start : start + LANES], with `fill` in place of what lies at or past `end`."""
    assert source.dtype == types.float32

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        source, start, end, fill = args
        count = builder.sub(end, start)
        fills = emit_splat(builder, fill, LANES)
        return emit_load_part(builder, builder.gep(source, [start]), count, fills)

    return _VECTOR(source, types.intp, types.intp, types.float32), generate


@intrinsic
def store(_: Any, target: Any, start: Any, end: Any, value: Any) -> Any:
    """Store `value` in target[start : start + LANES], but not at or past `end`."""
    assert target.dtype == types.float32

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        target, start, end, value = args
        emit_store_part(builder, builder.gep(target, [start]), value, builder.sub(end, start))
        return context.get_dummy_value()

    return types.none(target, types.intp, types.intp, _VECTOR), generate


@routine
def copy(target: Pointer, source: Pointer, count: int) -> None:
    """target[:count] = source[:count]"""
    for i in range(0, count, LANES):
        store(target, i, count, load(source, i, count, 0))


@routine
def exp(x: Vector) -> Vector:
    """Return e^x within two ulps. It saturates at |x| = 80."""
    power, r, series = _expand_exp(x)
    return fma(series, r, 1.0) * power


@routine
def tanh(x: Vector) -> Vector:
    """Return tanh(x) within a few ulps. It starts from e^2x - 1, so that nothing cancels near 0."""
    power, r, series = _expand_exp(x + x)
    less_one = fma(series * r, power, power - 1.0)
    return less_one / (less_one + 2.0)


@routine
def _expand_exp(x: Vector) -> tuple[Vector, Vector, Vector]:
    """Return 2^n, r and a series, such that e^x = 2^n * (1 + r * series) and |r| <= ln(2) / 2."""
    x = _smaller(larger(x, -80.0), 80.0)
    rounder = 1.5 * 2.0**23
    n = fma(x, 1.4426950408889634, rounder) - rounder
    # ln(2) is in two parts, the first of which is exact in few bits.
    r = fma(n, 2.12194440e-4, fma(n, -0.693359375, x))
    series = splat(1 / 5040)
    for coefficient in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0):
        series = fma(series, r, coefficient)
    return _power_of_two(n), r, series
