"""Raw pointers and atomics for numba.

Each intrinsic takes the types of its arguments, and returns its signature with a function that
emits its LLVM IR.
"""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

Pointer = Any
"""Indexed like an array, and moved with +."""

intrinsic: Any = extending.intrinsic
"""numba's decorator, untyped: its annotations keep a first parameter that callers do not pass."""

widen: Any = np.int64
"""Converts an integer to the type of all the others, so that a routine is compiled only once."""

# numba has no floats narrower than 32 bits, so integer types stand for them.
FLOAT16 = types.int16
BFLOAT16 = types.uint16
BFLOAT16_PAIR = types.uint32
FLOAT8 = types.uint8
NIBBLES = types.int32
"""Eight 4-bit codes."""

_INT32 = ir.IntType(32)


@intrinsic
def pointer(_: Any, address: Any, element: Any) -> Any:
    """Turn an address into a pointer to the NumPy type `element`."""
    result = types.CPointer(element.instance_type)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.intp, element), generate


@intrinsic
def cast(_: Any, source: Any, element: Any) -> Any:
    """Point at the same place, but at elements of the NumPy type `element`."""
    result = types.CPointer(element.instance_type)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(result))

    return result(source, element), generate


@intrinsic
def skip_bytes(_: Any, start: Any, num_bytes: Any) -> Any:
    """Move a pointer by bytes, where + moves it by elements."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        start, num_bytes = args
        moved = builder.gep(builder.bitcast(start, cgutils.voidptr_t), [num_bytes])
        return builder.bitcast(moved, start.type)

    return start(start, types.intp), generate


@intrinsic
def is_null(_: Any, source: Any) -> Any:
    """Say whether a pointer was launched as None."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return cgutils.is_null(builder, args[0])

    return types.boolean(source), generate


@intrinsic
def weight_bytes(_: Any, weights: Any) -> Any:
    """Return the size of one of the weights that a pointer points at, as a constant."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return context.get_constant(types.intp, 4 if weights.dtype == types.float32 else 2)

    return types.intp(weights), generate


@intrinsic(prefer_literal=True)
def stack(_: Any, count: Any, element: Any) -> Any:
    """Allocate zeros for a constant number of elements, until the calling function returns."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        kind = context.get_value_type(element.instance_type)
        zeros = ir.Constant(ir.ArrayType(kind, count.literal_value), None)
        room = cgutils.alloca_once_value(builder, zeros)
        return builder.bitcast(room, kind.as_pointer())

    return types.CPointer(element.instance_type)(count, element), generate


@intrinsic
def prefetch(_: Any, start: Any, offset: Any) -> Any:
    """Ask for the cache line `offset` bytes past `start`. Any address is harmless."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        start, offset = args
        line = builder.gep(builder.bitcast(start, cgutils.voidptr_t), [offset])
        for_reading = _INT32(0)
        to_second_level = _INT32(2)
        as_data = _INT32(1)
        call(
            builder, "llvm.prefetch.p0", ir.VoidType(), line, for_reading, to_second_level, as_data
        )
        return context.get_dummy_value()

    return types.none(start, types.intp), generate


@intrinsic
def fetch_and_increment(_: Any, counter: Any) -> Any:
    """Add one to a counter atomically, and return what it was."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", args[0], ir.IntType(64)(1), "acq_rel")

    return types.int64(counter), generate


@intrinsic
def read_counter(_: Any, counter: Any) -> Any:
    """Read a counter. Whatever a thread wrote before it raised it is then visible too."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load_atomic(args[0], "acquire", align=8, typ=ir.IntType(64))

    return types.int64(counter), generate


@intrinsic
def sleep(_: Any, microseconds: Any) -> Any:
    """Give up the core for a while."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return call(builder, "usleep", _INT32, args[0])

    return types.int32(types.int32), generate


@intrinsic
def call_kernel(
    _: Any, address: Any, number: Any, num_parts: Any, counters: Any, arguments: Any
) -> Any:
    """Run one part of the kernel whose entry point is at `address`."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        address, *operands = args
        kind = ir.FunctionType(cgutils.voidptr_t, [operand.type for operand in operands])
        return builder.call(builder.inttoptr(address, kind.as_pointer()), operands)

    return types.voidptr(types.intp, types.int64, types.int64, counters, arguments), generate


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Emit a call to one of LLVM's intrinsics, or to the C library."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


@intrinsic
def _advance(_: Any, start: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        start, count = args
        return builder.gep(start, [count])

    return start(start, types.intp), generate


# It has no annotations, since numba requires the lambda to have the very same signature.
@extending.overload(operator.add)
def _add_to_pointer(start, count):  # type: ignore[no-untyped-def]
    if isinstance(start, types.CPointer) and isinstance(count, types.Integer):
        return lambda start, count: _advance(start, count)
    return None
