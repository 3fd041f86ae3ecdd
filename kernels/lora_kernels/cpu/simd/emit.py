"""Functions that emit vector code, in LLVM's portable form. LLVM picks the host's instructions.

They run while a kernel is compiled, and take and return values of LLVM's IR.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.registry import cpu_target

from lora_kernels.cpu.simd.memory import BFLOAT16, FLOAT16, call

_TRIPLE, _, _FEATURE_LIST = cpu_target.target_context.codegen().magic_tuple()
FEATURES = frozenset(_FEATURE_LIST.split(","))
_CONVERTS_HALVES = not _TRIPLE.startswith("x86") or FEATURES.issuperset({"+f16c", "+avx"})
"""Without F16C, LLVM would call a routine that numba does not link, and so jump to address 0."""

REGISTER_LANES = 16 if "+avx512f" in FEATURES else 8
"""What the register blocks are sized for: AVX-512's 32 registers, or AVX2's 16 narrower ones."""

_FLOAT = ir.FloatType()
_INT32 = ir.IntType(32)
_FLOAT_ALIGNMENT = _INT32(4)


def emit_splat(builder: Any, value: Any, num_lanes: int) -> Any:
    """Fill a vector with one value."""
    empty = ir.Constant(ir.VectorType(value.type, 1), None)
    single = builder.insert_element(empty, value, _INT32(0))
    always_the_first = ir.Constant(ir.VectorType(_INT32, num_lanes), None)
    return builder.shuffle_vector(single, single, always_the_first)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """Compute a * b + c, with one rounding if the host can."""
    return call(builder, f"llvm.fmuladd.v{a.type.count}f32", a.type, a, b, c)


def emit_larger(builder: Any, a: Any, b: Any) -> Any:
    """Take the larger of two values. A NaN in `a` is kept."""
    return builder.select(builder.fcmp_ordered("<", a, b), b, a)


def emit_smaller(builder: Any, a: Any, b: Any) -> Any:
    """Take the smaller of two values. A NaN in `a` is kept."""
    return builder.select(builder.fcmp_ordered(">", a, b), b, a)


def emit_power_of_two(builder: Any, exponents: Any) -> Any:
    """Raise 2 to floats that are whole numbers, by moving them into the exponent's bits."""
    num_lanes = exponents.type.count
    integers = ir.VectorType(_INT32, num_lanes)
    biased = builder.fadd(exponents, exponents.type([2.0**23 + 127] * num_lanes))
    bits = builder.shl(builder.bitcast(biased, integers), integers([23] * num_lanes))
    return builder.bitcast(bits, exponents.type)


def emit_fold(builder: Any, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Combine a vector's two halves until one lane is left."""
    while value.type.count > 1:
        half = value.type.count // 2
        indices = ir.VectorType(_INT32, half)
        low = builder.shuffle_vector(value, value, indices(list(range(half))))
        high = builder.shuffle_vector(value, value, indices(list(range(half, 2 * half))))
        value = combine(low, high)
    return builder.extract_element(value, _INT32(0))


def emit_load(builder: Any, source: Any, element: Any, num_lanes: int) -> Any:
    """Load a whole vector of the numba type `element`, widened to float32."""
    floats = ir.VectorType(_FLOAT, num_lanes)
    integers = ir.VectorType(_INT32, num_lanes)

    def load_as(kind: Any) -> Any:
        vector_pointer = ir.VectorType(kind, num_lanes).as_pointer()
        return builder.load(builder.bitcast(source, vector_pointer), align=2)

    if element == types.float32:
        return load_as(_FLOAT)
    shorts = load_as(ir.IntType(16))
    if element == FLOAT16:
        return emit_widen_halves(builder, shorts)
    assert element == BFLOAT16
    bits = builder.zext(shorts, integers)
    return builder.bitcast(builder.shl(bits, integers([16] * num_lanes)), floats)


def emit_widen_halves(builder: Any, shorts: Any) -> Any:
    """Convert 16-bit integers that hold the bits of float16 values to float32."""
    num_lanes = shorts.type.count
    if not _CONVERTS_HALVES:
        bits = builder.zext(shorts, ir.VectorType(_INT32, num_lanes))
        return _emit_widen_halves_by_hand(builder, bits)
    halves = builder.bitcast(shorts, ir.VectorType(ir.HalfType(), num_lanes))
    return builder.fpext(halves, ir.VectorType(_FLOAT, num_lanes))


def emit_load_pairs(builder: Any, source: Any, num_lanes: int) -> Any:
    """Load and widen words that each hold two bfloat16, of lanes REGISTER_LANES apart.

    That takes a shift and a mask, and the shuffle below only names whole registers.
    """
    words = ir.VectorType(_INT32, num_lanes // 2)
    pairs = builder.load(builder.bitcast(source, words.as_pointer()), align=4)
    low = builder.shl(pairs, words([16] * words.count))
    high = builder.and_(pairs, words([-65536] * words.count))
    order = [
        half + start + lane
        for start in range(0, words.count, REGISTER_LANES)
        for half in (0, words.count)
        for lane in range(REGISTER_LANES)
    ]
    both = builder.shuffle_vector(low, high, ir.VectorType(_INT32, num_lanes)(order))
    return builder.bitcast(both, ir.VectorType(_FLOAT, num_lanes))


def emit_load_part(builder: Any, source: Any, count: Any, fill: Any) -> Any:
    """Load `count` floats, or a whole vector if there are as many. The rest come from `fill`."""
    num_lanes = fill.type.count
    is_whole = builder.icmp_signed(">=", count, count.type(num_lanes))
    with builder.if_else(is_whole, likely=True) as (if_whole, otherwise):
        with if_whole:
            whole = emit_load(builder, source, types.float32, num_lanes)
            whole_branch = builder.block
        with otherwise:
            mask = _emit_mask(builder, count, num_lanes)
            name = f"llvm.masked.load.v{num_lanes}f32.p0"
            masked = call(builder, name, fill.type, source, _FLOAT_ALIGNMENT, mask, fill)
            masked_branch = builder.block
    value = builder.phi(fill.type)
    value.add_incoming(whole, whole_branch)
    value.add_incoming(masked, masked_branch)
    return value


def emit_store_part(builder: Any, target: Any, value: Any, count: Any) -> None:
    """Store the first `count` lanes. Only tails are masked, which is slow on some processors."""
    num_lanes = value.type.count
    is_whole = builder.icmp_signed(">=", count, count.type(num_lanes))
    with builder.if_else(is_whole, likely=True) as (if_whole, otherwise):
        with if_whole:
            builder.store(value, builder.bitcast(target, value.type.as_pointer()), align=4)
        with otherwise:
            mask = _emit_mask(builder, count, num_lanes)
            name = f"llvm.masked.store.v{num_lanes}f32.p0"
            call(builder, name, ir.VoidType(), value, target, _FLOAT_ALIGNMENT, mask)


def _emit_mask(builder: Any, count: Any, num_lanes: int) -> Any:
    limit = emit_splat(builder, builder.trunc(count, _INT32), num_lanes)
    return builder.icmp_signed("<", limit.type(list(range(num_lanes))), limit)


def _emit_widen_halves_by_hand(builder: Any, bits: Any) -> Any:
    """Convert the bits of float16 values to float32, exactly, without an instruction for it."""
    num_lanes = bits.type.count
    floats = ir.VectorType(_FLOAT, num_lanes)

    def every(number: int) -> Any:
        return bits.type([number] * num_lanes)

    magnitude = builder.and_(bits, every(0x7FFF))
    sign = builder.shl(builder.xor(bits, magnitude), every(16))
    moved = builder.shl(magnitude, every(13))

    normal = builder.add(moved, every((127 - 15) << 23))
    subnormal = builder.fmul(builder.sitofp(magnitude, floats), floats([2.0**-24] * num_lanes))
    not_finite = builder.or_(moved, every(0xFF << 23))

    is_subnormal = builder.icmp_signed("<", magnitude, every(0x0400))
    is_finite = builder.icmp_signed("<", magnitude, every(0x7C00))
    finite = builder.select(is_subnormal, builder.bitcast(subnormal, bits.type), normal)
    return builder.bitcast(builder.or_(sign, builder.select(is_finite, finite, not_finite)), floats)
