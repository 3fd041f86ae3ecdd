"""SIMD vectors of float32 for numba, in LLVM's portable form: it picks the instructions for the host.

Nothing here lets the compiler reorder or fuse arithmetic, so the source fixes every bit of a result.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.registry import cpu_target
from numba.extending import models, overload, register_model

from lora_kernels.cpu.jit import routine
from lora_kernels.cpu.memory import call, intrinsic

_TRIPLE, _, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
_CONVERTS_HALVES = not _TRIPLE.startswith("x86") or {"+f16c", "+avx"} <= set(_FEATURES.split(","))
"""Without F16C, LLVM would call a conversion routine that numba does not link, and so jump to address 0."""

LANES = 16
REGISTER_LANES = 16 if "+avx512f" in _FEATURES else 8
"""What the register blocks are sized for: AVX-512's 32 registers, or AVX2's 16 narrower ones."""

Vector = Any

_FLOAT, _INT32 = ir.FloatType(), ir.IntType(32)


class VectorType(types.Type):
    def __init__(self, lanes: int) -> None:
        super().__init__(f"float32x{lanes}")
        self.lanes = lanes


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(_FLOAT, vector.lanes))


_VECTOR = VectorType(LANES)


def emit_splat(builder: Any, value: Any, lanes: int) -> Any:
    single = builder.insert_element(
        ir.Constant(ir.VectorType(value.type, 1), None), value, _INT32(0)
    )
    return builder.shuffle_vector(single, single, ir.Constant(ir.VectorType(_INT32, lanes), None))


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{a.type.count}f32", a.type, a, b, c)


def emit_load(builder: Any, source: Any, element: Any, lanes: int) -> Any:
    """Load whole lanes of `element`, widened to float32."""
    floats, integers = ir.VectorType(_FLOAT, lanes), ir.VectorType(_INT32, lanes)
    stored = ir.VectorType(_FLOAT if element == types.float32 else ir.IntType(16), lanes)
    if element == types.int16 and _CONVERTS_HALVES:
        stored = ir.VectorType(ir.HalfType(), lanes)
    value = builder.load(builder.bitcast(source, stored.as_pointer()), align=2)
    if element == types.float32:
        return value
    if element == types.uint16:
        return builder.bitcast(
            builder.shl(builder.zext(value, integers), integers([16] * lanes)), floats
        )
    if _CONVERTS_HALVES:
        return builder.fpext(value, floats)
    return _emit_widen_halves(builder, builder.zext(value, integers))


def _emit_widen_halves(builder: Any, bits: Any) -> Any:
    """Convert the bits of float16 values to float32, exactly, without an instruction for it."""
    lanes = bits.type.count
    floats = ir.VectorType(_FLOAT, lanes)

    def every(number: int) -> Any:
        return bits.type([number] * lanes)

    magnitude = builder.and_(bits, every(0x7FFF))
    sign = builder.shl(builder.xor(bits, magnitude), every(16))
    moved = builder.shl(magnitude, every(13))

    normal = builder.add(moved, every((127 - 15) << 23))
    subnormal = builder.fmul(builder.sitofp(magnitude, floats), floats([2.0**-24] * lanes))
    not_finite = builder.or_(moved, every(0xFF << 23))

    is_subnormal = builder.icmp_signed("<", magnitude, every(0x0400))
    is_finite = builder.icmp_signed("<", magnitude, every(0x7C00))
    finite = builder.select(is_subnormal, builder.bitcast(subnormal, bits.type), normal)
    return builder.bitcast(builder.or_(sign, builder.select(is_finite, finite, not_finite)), floats)


def emit_load_pairs(builder: Any, source: Any, lanes: int) -> Any:
    """Widen words that each hold two bfloat16, of lanes REGISTER_LANES apart. That takes no shuffle."""
    words = ir.VectorType(_INT32, lanes // 2)
    pairs = builder.load(builder.bitcast(source, words.as_pointer()), align=4)
    low = builder.shl(pairs, words([16] * words.count))
    high = builder.and_(pairs, words([-65536] * words.count))
    order = [
        half + start + lane
        for start in range(0, words.count, REGISTER_LANES)
        for half in (0, words.count)
        for lane in range(REGISTER_LANES)
    ]
    both = builder.shuffle_vector(low, high, ir.VectorType(_INT32, lanes)(order))
    return builder.bitcast(both, ir.VectorType(_FLOAT, lanes))


def emit_store(builder: Any, target: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(target, value.type.as_pointer()), align=4)


def emit_fold(builder: Any, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Combine the two halves until one lane is left."""
    while half := value.type.count // 2:
        picks = ir.VectorType(_INT32, half)
        low, high = (picks(list(range(start, start + half))) for start in (0, half))
        value = combine(
            builder.shuffle_vector(value, value, low), builder.shuffle_vector(value, value, high)
        )
    return builder.extract_element(value, _INT32(0))


def _emit_larger(builder: Any, a: Any, b: Any) -> Any:
    """Keeps a NaN in `a`."""
    return builder.select(builder.fcmp_ordered("<", a, b), b, a)


def _emit_smaller(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), b, a)


def _emit_power_of_two(builder: Any, whole: Any) -> Any:
    integers = ir.VectorType(_INT32, LANES)
    biased = builder.bitcast(builder.fadd(whole, whole.type([2.0**23 + 127] * LANES)), integers)
    return builder.bitcast(builder.shl(biased, integers([23] * LANES)), whole.type)


def _lanewise(emit: Callable[..., Any], result: Any = _VECTOR) -> Any:
    """An intrinsic over vectors, in which a number stands for a vector full of it."""

    def typer(_: Any, *operands: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
            vectors = [
                value
                if kind == _VECTOR
                else emit_splat(builder, context.cast(builder, value, kind, types.float32), LANES)
                for kind, value in zip(operands, args, strict=True)
            ]
            return emit(builder, *vectors)

        return result(*operands), generate

    by_arity = (
        lambda _, a: typer(_, a),
        lambda _, a, b: typer(_, a, b),
        lambda _, a, b, c: typer(_, a, b, c),
    )
    return intrinsic(by_arity[emit.__code__.co_argcount - 2])


splat = _lanewise(lambda builder, value: value)
fma = _lanewise(emit_fma)
larger = _lanewise(_emit_larger)
total = _lanewise(lambda builder, value: emit_fold(builder, value, builder.fadd), types.float32)
largest = _lanewise(
    lambda builder, value: emit_fold(builder, value, lambda a, b: _emit_larger(builder, a, b)),
    types.float32,
)
_smaller = _lanewise(_emit_smaller)
_power_of_two = _lanewise(_emit_power_of_two)


def _define_operator(symbol: Any, instruction: str) -> None:
    apply = _lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b))
    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if _VECTOR in (a, b) else None)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def emit_load_part(builder: Any, source: Any, count: Any, fill: Any) -> Any:
    """Load `count` lanes, or all if there are as many. The rest come from `fill`."""
    lanes = fill.type.count
    with builder.if_else(builder.icmp_signed(">=", count, count.type(lanes)), likely=True) as (
        whole,
        part,
    ):
        with whole:
            loaded = [(emit_load(builder, source, types.float32, lanes), builder.block)]
        with part:
            arguments = source, _INT32(4), _emit_mask(builder, count, lanes), fill
            masked = call(builder, f"llvm.masked.load.v{lanes}f32.p0", fill.type, *arguments)
            loaded.append((masked, builder.block))
    value = builder.phi(fill.type)
    for incoming in loaded:
        value.add_incoming(*incoming)
    return value


def emit_store_part(builder: Any, target: Any, value: Any, count: Any) -> None:
    lanes = value.type.count
    # Masked stores are slow on some processors, so only tails use them.
    with builder.if_else(builder.icmp_signed(">=", count, count.type(lanes)), likely=True) as (
        whole,
        part,
    ):
        with whole:
            emit_store(builder, target, value)
        with part:
            arguments = value, target, _INT32(4), _emit_mask(builder, count, lanes)
            call(builder, f"llvm.masked.store.v{lanes}f32.p0", ir.VoidType(), *arguments)


def _emit_mask(builder: Any, count: Any, lanes: int) -> Any:
    limit = emit_splat(builder, builder.trunc(count, _INT32), lanes)
    return builder.icmp_signed("<", limit.type(list(range(lanes))), limit)


@intrinsic
def load(_: Any, source: Any, start: Any, end: Any, fill: Any) -> Any:
    """source[start : start + LANES], with `fill` in place of what lies at or past `end`."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        source, start, end, fill = args
        count = builder.sub(end, start)
        return emit_load_part(
            builder, builder.gep(source, [start]), count, emit_splat(builder, fill, LANES)
        )

    return _VECTOR(source, types.intp, types.intp, types.float32), generate


@intrinsic
def store(_: Any, target: Any, start: Any, end: Any, value: Any) -> Any:
    """target[start : start + LANES] = value, up to `end`."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        target, start, end, value = args
        emit_store_part(builder, builder.gep(target, [start]), value, builder.sub(end, start))
        return context.get_dummy_value()

    return types.none(target, types.intp, types.intp, _VECTOR), generate


@routine
def exp(x: Vector) -> Vector:
    """e^x within two ulps, as 2^n * e^r with |r| <= ln(2) / 2. Saturates at e^-80 and e^80."""
    x = _smaller(larger(x, -80.0), 80.0)
    rounder = 1.5 * 2.0**23
    n = fma(x, 1.4426950408889634, rounder) - rounder
    r = fma(
        n, 2.12194440e-4, fma(n, -0.693359375, x)
    )  # ln 2 in two parts, the first exact in few bits
    series = splat(1 / 5040)
    for coefficient in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = fma(series, r, coefficient)
    return series * _power_of_two(n)
