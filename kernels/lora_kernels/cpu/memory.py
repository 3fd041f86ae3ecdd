"""Raw pointers and atomics for numba.

numba has no 16-bit floats, so uint16 stands for bfloat16, int16 for float16, and uint32 for two bfloat16.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

Pointer = Any
"""Indexed like an array, and moved with +."""

intrinsic: Any = extending.intrinsic
"""Its own annotations keep the first parameter, which callers do not pass."""

_INT32 = ir.IntType(32)


@intrinsic
def pointer(_: Any, address: Any, element: Any) -> Any:
    """`element` is a NumPy type, or a value of one."""
    result = types.CPointer(getattr(element, "instance_type", element))

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.intp, element), generate


@intrinsic(prefer_literal=True)
def stack(_: Any, count: Any, element: Any) -> Any:
    """Zeroed room for a constant number of elements, until the calling function returns."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        kind = context.get_value_type(element.instance_type)
        room = cgutils.alloca_once_value(
            builder, ir.Constant(ir.ArrayType(kind, count.literal_value), None)
        )
        return builder.bitcast(room, kind.as_pointer())

    return types.CPointer(element.instance_type)(count, element), generate


@intrinsic
def prefetch(_: Any, start: Any, offset: Any) -> Any:
    """Ask for the cache line `offset` bytes past `start`. Any address is harmless."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        line = builder.gep(builder.bitcast(args[0], cgutils.voidptr_t), [args[1]])
        read, second_level, data = _INT32(0), _INT32(2), _INT32(1)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), line, read, second_level, data)
        return context.get_dummy_value()

    return types.none(start, types.intp), generate


@intrinsic
def fetch_and_increment(_: Any, counter: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", args[0], ir.IntType(64)(1), "acq_rel")

    return types.int64(counter), generate


@intrinsic
def read_counter(_: Any, counter: Any) -> Any:
    """Whatever a thread wrote before it raised the counter is then visible too."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load_atomic(args[0], "acquire", align=8, typ=ir.IntType(64))

    return types.int64(counter), generate


@intrinsic
def sleep(_: Any, microseconds: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return call(builder, "usleep", _INT32, args[0])

    return types.int32(types.int32), generate


@intrinsic
def call_kernel(_: Any, address: Any, part: Any, parts: Any, counter: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        kind = ir.FunctionType(cgutils.voidptr_t, [arg.type for arg in args[1:]])
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])

    return types.voidptr(types.intp, types.int64, types.int64, counter, arguments), generate


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Emit a call to one of LLVM's intrinsics, or to the C library."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


@intrinsic
def _advance(_: Any, start: Any, count: Any) -> Any:
    return start(start, types.intp), lambda context, builder, _, args: builder.gep(
        args[0], [args[1]]
    )


@extending.overload(operator.add)
def _add_to_pointer(start, count):  # type: ignore[no-untyped-def]  # numba compares the two signatures
    if isinstance(start, types.CPointer) and isinstance(count, types.Integer):
        return lambda start, count: _advance(start, count)
    return None
