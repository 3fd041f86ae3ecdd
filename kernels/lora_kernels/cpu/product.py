"""The two register-blocked matrix products that every kernel is made of.

Both work on up to MAX_ROWS rows that may lie anywhere. However the rows are blocked, each result is the same
chain of fused multiply-adds.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from lora_kernels.cpu.jit import inlined, routine
from lora_kernels.cpu.memory import Pointer, intrinsic, prefetch
from lora_kernels.cpu.vector import (
    REGISTER_LANES,
    VectorType,
    emit_fma,
    emit_fold,
    emit_load,
    emit_load_pairs,
    emit_load_part,
    emit_splat,
    emit_store_part,
)

MAX_ROWS = 8 if REGISTER_LANES == 16 else 6
BLOCK_COLUMNS = 2 * REGISTER_LANES
"""With AVX2, six rows of two sums, a row of weights and one input fill the registers."""

Rows = tuple[Pointer, ...]
"""MAX_ROWS pointers. When there are fewer rows, the last one is repeated."""
Block = Any
"""A tuple of vectors that stays in registers. Its type carries its shape."""


@routine
def listed_rows(matrix: Pointer, stride: int, rows: Pointer, count: int) -> Rows:
    def row(i: int) -> Pointer:
        return matrix + np.int64(rows[min(i, count - 1)]) * stride

    return (row(0), row(1), row(2), row(3), row(4), row(5), row(6), row(7))[:MAX_ROWS]


@routine
def adjacent_rows(matrix: Pointer, stride: int, count: int) -> Rows:
    def row(i: int) -> Pointer:
        return matrix + min(i, count - 1) * stride

    return (row(0), row(1), row(2), row(3), row(4), row(5), row(6), row(7))[:MAX_ROWS]


@intrinsic
def shifted(_: Any, rows: Any, by: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return cgutils.pack_array(builder, _emit_rows(builder, args[0], rows.count, args[1]))

    return rows(rows, types.intp), generate


@inlined
def multiply(
    out: Rows,
    left: Rows,
    count: int,
    right: Pointer,
    stride: int,
    depth: int,
    columns: int,
    add: bool,
    ahead: Pointer,
    pace: int,
) -> None:
    """out[i][:columns] = (out[i] if add else 0) + sum over k < depth of left[i][k] * right[k * stride :].

    `right` is read in whole vectors, up to 31 elements past `columns`. Each step of k prefetches from `ahead`
    and moves on by `pace` bytes, so that memory traffic overlaps the arithmetic.
    """
    task = right, stride, depth, columns, add, ahead, pace
    if count > 4:
        _multiply(block(MAX_ROWS, BLOCK_COLUMNS), BLOCK_COLUMNS, out, left, *task)
    elif count > 2:
        _multiply(block(4, BLOCK_COLUMNS), BLOCK_COLUMNS, out, left, *task)
    elif count == 2:
        _multiply(block(2, 32), 32, out, left, *task)
    else:
        _multiply(block(1, 32), 32, out, left, *task)


@inlined
def multiply_16(
    out: Rows, left: Rows, count: int, right: Pointer, depth: int, ahead: Pointer
) -> None:
    """`multiply` for a dense `right` of 16 columns."""
    task = right, 16, depth, 16, False, ahead, 64
    if count > 4:
        _multiply(block(MAX_ROWS, 16), 16, out, left, *task)
    else:
        _multiply(block(4, 16), 16, out, left, *task)


@inlined
def _multiply(
    zeros: Block,
    width: int,
    out: Rows,
    left: Rows,
    right: Pointer,
    stride: int,
    depth: int,
    columns: int,
    add: bool,
    ahead: Pointer,
    pace: int,
) -> None:
    fetched = 0
    for column in range(0, columns, width):
        sums = _load_block(zeros, out, column, columns) if add else zeros
        for k in range(depth):
            sums = _add_outer(sums, left, k, right, k * stride + column)
            prefetch(ahead, fetched)
            fetched += pace
        _store_block(sums, out, column, columns)


@intrinsic(prefer_literal=True)
def block(_: Any, vectors: Any, lanes: Any) -> Any:
    """Zeros."""
    result = types.UniTuple(VectorType(lanes.literal_value), vectors.literal_value)
    return result(vectors, lanes), lambda context, *_: ir.Constant(
        context.get_value_type(result), None
    )


def _emit_rows(builder: Any, rows: Any, count: int, offset: Any) -> list[Any]:
    return [builder.gep(builder.extract_value(rows, i), [offset]) for i in range(count)]


@intrinsic
def _load_block(_: Any, zeros: Any, rows: Any, start: Any, end: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        count, fill = builder.sub(args[3], args[2]), builder.extract_value(args[0], 0)
        sources = _emit_rows(builder, args[1], zeros.count, args[2])
        return cgutils.pack_array(
            builder, [emit_load_part(builder, row, count, fill) for row in sources]
        )

    return zeros(zeros, rows, types.intp, types.intp), generate


@intrinsic
def _store_block(_: Any, sums: Any, rows: Any, start: Any, end: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        count = builder.sub(args[3], args[2])
        for i, row in enumerate(_emit_rows(builder, args[1], sums.count, args[2])):
            emit_store_part(builder, row, builder.extract_value(args[0], i), count)
        return context.get_dummy_value()

    return types.none(sums, rows, types.intp, types.intp), generate


@intrinsic
def _add_outer(_: Any, sums: Any, rows: Any, k: Any, right: Any, start: Any) -> Any:
    """sums[i] += rows[i][k] * right[start : start + lanes]"""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        lanes = sums.dtype.lanes
        if right.dtype == types.uint32:
            halves = builder.bitcast(args[3], ir.IntType(16).as_pointer())
            weights = emit_load_pairs(builder, builder.gep(halves, [args[4]]), lanes)
        else:
            weights = emit_load(builder, builder.gep(args[3], [args[4]]), right.dtype, lanes)
        inputs = [builder.load(row) for row in _emit_rows(builder, args[1], sums.count, args[2])]
        pairs = zip(inputs, cgutils.unpack_tuple(builder, args[0]), strict=True)
        return cgutils.pack_array(
            builder,
            [emit_fma(builder, emit_splat(builder, x, lanes), weights, old) for x, old in pairs],
        )

    return sums(sums, rows, types.intp, right, types.intp), generate


@intrinsic
def add_dots(_: Any, sums: Any, rows: Any, k: Any, count: Any, right: Any, stride: Any) -> Any:
    """sums[j * len(rows) + i] += rows[i][k : k + count] * right[j * stride :], lane by lane."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        sources = _emit_rows(builder, args[1], rows.count, args[2])
        zeros = ir.Constant(context.get_value_type(sums.dtype), None)
        inputs = [emit_load_part(builder, source, args[3], zeros) for source in sources]
        old, new, line = iter(cgutils.unpack_tuple(builder, args[0])), [], args[4]
        for _ in range(sums.count // rows.count):
            weights = emit_load(builder, line, right.dtype, sums.dtype.lanes)
            new += [emit_fma(builder, x, weights, next(old)) for x in inputs]
            line = builder.gep(line, [args[5]])
        return cgutils.pack_array(builder, new)

    return sums(sums, rows, types.intp, types.intp, right, types.intp), generate


@intrinsic
def store_dots(_: Any, sums: Any, rows: Any, start: Any, scale: Any) -> Any:
    """rows[i][start + j] = scale * the total of sums[j * len(rows) + i]"""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        targets = _emit_rows(builder, args[1], rows.count, args[2])
        for n, lanes in enumerate(cgutils.unpack_tuple(builder, args[0])):
            j, i = divmod(n, rows.count)
            value = builder.fmul(emit_fold(builder, lanes, builder.fadd), args[3])
            builder.store(value, builder.gep(targets[i], [args[2].type(j)]))
        return context.get_dummy_value()

    return types.none(sums, rows, types.intp, types.float32), generate
