"""The two register-blocked matrix products that the kernels are made of.

`multiply` sums outer products, and `add_dots` sums dot products. Both work on up to MAX_ROWS rows
that may lie anywhere. However the rows are blocked, each result is the same chain of fused
multiply-adds.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from lora_kernels.cpu.runtime.jit import inlined, routine
from lora_kernels.cpu.simd.emit import (
    REGISTER_LANES,
    emit_fma,
    emit_fold,
    emit_load,
    emit_load_pairs,
    emit_load_part,
    emit_splat,
    emit_store_part,
)
from lora_kernels.cpu.simd.memory import BFLOAT16_PAIR, Pointer, intrinsic, prefetch, widen
from lora_kernels.cpu.simd.vector import VectorType

MAX_ROWS = 8 if REGISTER_LANES == 16 else 6
BLOCK_COLUMNS = 2 * REGISTER_LANES
"""With AVX2, six rows of two sums, a row of weights and one input fill the registers."""

Rows = tuple[Pointer, ...]
"""MAX_ROWS pointers. When there are fewer rows, the last one is repeated."""
Block = Any
"""A tuple of vectors that stays in registers. Its type carries its shape."""


class Prefetch(NamedTuple):
    """What a product fetches as it goes, so that memory traffic overlaps the arithmetic."""

    start: Pointer
    pace: int
    """The bytes by which it moves on with each term of the sum."""


class _Right(NamedTuple):
    """The right-hand matrix of a product."""

    start: Pointer
    stride: int
    depth: int
    num_columns: int


@routine
def listed_rows(matrix: Pointer, stride: int, rows: Pointer, num_rows: int) -> Rows:
    """Point at the rows of `matrix` whose numbers are in `rows`."""

    def row(i: int) -> Pointer:
        return matrix + widen(rows[min(i, num_rows - 1)]) * stride

    return (row(0), row(1), row(2), row(3), row(4), row(5), row(6), row(7))[:MAX_ROWS]


@routine
def adjacent_rows(matrix: Pointer, stride: int, num_rows: int) -> Rows:
    """Point at the first rows of `matrix`."""

    def row(i: int) -> Pointer:
        return matrix + min(i, num_rows - 1) * stride

    return (row(0), row(1), row(2), row(3), row(4), row(5), row(6), row(7))[:MAX_ROWS]


@intrinsic
def shifted(_: Any, rows: Any, num_columns: Any) -> Any:
    """Move each of `rows` on by some columns."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        pointers, offset = args
        return cgutils.pack_array(builder, _emit_rows(builder, pointers, rows.count, offset))

    return rows(rows, types.intp), generate


@inlined
def multiply(
    out: Rows,
    left: Rows,
    num_rows: int,
    right: Pointer,
    stride: int,
    depth: int,
    num_columns: int,
    accumulate: bool,
    ahead: Prefetch,
    also: Prefetch | None = None,
) -> None:
    """out[i][:num_columns] = sum over k < depth of left[i][k] * right[k * stride :]

    With `accumulate`, the sum starts from what `out` holds. `right` is read in whole vectors, up to
    31 elements past `num_columns`. `also` is a second stream to fetch.
    """
    matrix = _Right(right, stride, depth, num_columns)
    if num_rows > 4:
        zeros = block(MAX_ROWS, BLOCK_COLUMNS)
        _multiply(zeros, BLOCK_COLUMNS, out, left, matrix, accumulate, ahead, also)
    elif num_rows > 2:
        _multiply(
            block(4, BLOCK_COLUMNS), BLOCK_COLUMNS, out, left, matrix, accumulate, ahead, also
        )
    elif num_rows == 2:
        _multiply(block(2, 32), 32, out, left, matrix, accumulate, ahead, also)
    else:
        _multiply(block(1, 32), 32, out, left, matrix, accumulate, ahead, also)


@inlined
def multiply_16(
    out: Rows, left: Rows, num_rows: int, right: Pointer, depth: int, next_right: Pointer
) -> None:
    """`multiply` by a dense float32 `right` of 16 columns, and meanwhile fetch the next one."""
    matrix = _Right(right, 16, depth, 16)
    ahead = Prefetch(next_right, 16 * 4)
    if num_rows > 4:
        _multiply(block(MAX_ROWS, 16), 16, out, left, matrix, False, ahead, None)
    else:
        _multiply(block(4, 16), 16, out, left, matrix, False, ahead, None)


@inlined
def _multiply(
    zeros: Block,
    width: int,
    out: Rows,
    left: Rows,
    right: _Right,
    accumulate: bool,
    ahead: Prefetch,
    also: Prefetch | None,
) -> None:
    """`multiply`, `width` columns at a time, in a block of the shape of `zeros`."""
    num_terms = 0
    for column in range(0, right.num_columns, width):
        sums = _load_block(zeros, out, column, right.num_columns) if accumulate else zeros
        for k in range(right.depth):
            sums = _add_outer(sums, left, k, right.start, k * right.stride + column)
            prefetch(ahead.start, num_terms * ahead.pace)
            if also is not None:
                prefetch(also.start, num_terms * also.pace)
            num_terms += 1
        _store_block(sums, out, column, right.num_columns)


@intrinsic(prefer_literal=True)
def block(_: Any, num_vectors: Any, num_lanes: Any) -> Any:
    """Return a `Block` of zeros. Both sizes must be constants."""
    result = types.UniTuple(VectorType(num_lanes.literal_value), num_vectors.literal_value)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return ir.Constant(context.get_value_type(result), None)

    return result(num_vectors, num_lanes), generate


@intrinsic
def add_dots(_: Any, sums: Any, rows: Any, k: Any, count: Any, right: Any, stride: Any) -> Any:
    """sums[j * len(rows) + i] += rows[i][k : k + count] * right[j * stride :], lane by lane."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        block, pointers, k, count, line, stride = args
        zeros = ir.Constant(context.get_value_type(sums.dtype), None)
        sources = _emit_rows(builder, pointers, rows.count, k)
        inputs = [emit_load_part(builder, source, count, zeros) for source in sources]
        old_sums = iter(cgutils.unpack_tuple(builder, block))
        new_sums = []
        for _ in range(sums.count // rows.count):
            weights = emit_load(builder, line, right.dtype, sums.dtype.num_lanes)
            new_sums += [emit_fma(builder, x, weights, next(old_sums)) for x in inputs]
            line = builder.gep(line, [stride])
        return cgutils.pack_array(builder, new_sums)

    return sums(sums, rows, types.intp, types.intp, right, types.intp), generate


@intrinsic
def store_dots(_: Any, sums: Any, rows: Any, start: Any, scale: Any) -> Any:
    """rows[i][start + j] = scale * the total of sums[j * len(rows) + i]"""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        block, pointers, start, scale = args
        targets = _emit_rows(builder, pointers, rows.count, start)
        for number, vector in enumerate(cgutils.unpack_tuple(builder, block)):
            j, i = divmod(number, rows.count)
            value = builder.fmul(emit_fold(builder, vector, builder.fadd), scale)
            builder.store(value, builder.gep(targets[i], [start.type(j)]))
        return context.get_dummy_value()

    return types.none(sums, rows, types.intp, types.float32), generate


@intrinsic
def _load_block(_: Any, zeros: Any, rows: Any, start: Any, end: Any) -> Any:
    """Load a block of rows[i][start:end], padded with zeros."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        block, pointers, start, end = args
        count = builder.sub(end, start)
        fill = builder.extract_value(block, 0)
        sources = _emit_rows(builder, pointers, zeros.count, start)
        vectors = [emit_load_part(builder, source, count, fill) for source in sources]
        return cgutils.pack_array(builder, vectors)

    return zeros(zeros, rows, types.intp, types.intp), generate


@intrinsic
def _store_block(_: Any, sums: Any, rows: Any, start: Any, end: Any) -> Any:
    """Store sums[i] from rows[i][start] on, but not past `end`."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        block, pointers, start, end = args
        count = builder.sub(end, start)
        for i, target in enumerate(_emit_rows(builder, pointers, sums.count, start)):
            emit_store_part(builder, target, builder.extract_value(block, i), count)
        return context.get_dummy_value()

    return types.none(sums, rows, types.intp, types.intp), generate


@intrinsic
def _add_outer(_: Any, sums: Any, rows: Any, k: Any, right: Any, start: Any) -> Any:
    """sums[i] += rows[i][k] * right[start : start + num_lanes]"""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        block, pointers, k, matrix, start = args
        num_lanes = sums.dtype.num_lanes
        if right.dtype == BFLOAT16_PAIR:
            halves = builder.bitcast(matrix, ir.IntType(16).as_pointer())
            weights = emit_load_pairs(builder, builder.gep(halves, [start]), num_lanes)
        else:
            weights = emit_load(builder, builder.gep(matrix, [start]), right.dtype, num_lanes)
        inputs = [builder.load(row) for row in _emit_rows(builder, pointers, sums.count, k)]
        new_sums = [
            emit_fma(builder, emit_splat(builder, x, num_lanes), weights, old_sum)
            for x, old_sum in zip(inputs, cgutils.unpack_tuple(builder, block), strict=True)
        ]
        return cgutils.pack_array(builder, new_sums)

    return sums(sums, rows, types.intp, right, types.intp), generate


def _emit_rows(builder: Any, pointers: Any, num_rows: int, offset: Any) -> list[Any]:
    return [builder.gep(builder.extract_value(pointers, i), [offset]) for i in range(num_rows)]
