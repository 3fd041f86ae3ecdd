"""The steps of a register-blocked product with lines of LINE_CODES weights."""

from typing import Any

from numba import types
from numba.core import cgutils

from lora_kernels.cpu.simd.codes import LINE_CODES, emit_widen
from lora_kernels.cpu.simd.emit import emit_fma, emit_load, emit_splat
from lora_kernels.cpu.simd.memory import intrinsic


@intrinsic
def add_line(_: Any, sums: Any, x: Any, lines: Any, k: Any, column: Any) -> Any:
    """sums[i] += x[k * len(sums) + i] * lines[k][column : column + num_lanes]

    `lines` is `Codes`, or points at lines of floating-point numbers.
    """
    num_lanes = sums.dtype.num_lanes

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        block, inputs, source, k, column = args
        weights = _emit_weights(builder, lines, source, k, column, num_lanes)
        inputs = builder.gep(inputs, [builder.mul(k, k.type(sums.count))])
        new_sums = []
        for i, old_sum in enumerate(cgutils.unpack_tuple(builder, block)):
            value = builder.load(builder.gep(inputs, [k.type(i)]))
            factor = emit_splat(builder, value, num_lanes)
            new_sums.append(emit_fma(builder, factor, weights, old_sum))
        return cgutils.pack_array(builder, new_sums)

    return sums(sums, x, lines, types.intp, types.intp), generate


@intrinsic
def add_scaled(_: Any, totals: Any, sums: Any, scales: Any) -> Any:
    """totals[i * LINE_CODES :][:num_lanes] += sums[i] * scales[:num_lanes]"""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        first_row, block, source = args
        num_lanes = sums.dtype.num_lanes
        factors = emit_load(builder, source, scales.dtype, num_lanes)
        for i, vector in enumerate(cgutils.unpack_tuple(builder, block)):
            row = builder.gep(first_row, [context.get_constant(types.intp, i * LINE_CODES)])
            old_total = emit_load(builder, row, types.float32, num_lanes)
            new_total = emit_fma(builder, vector, factors, old_total)
            builder.store(new_total, builder.bitcast(row, vector.type.as_pointer()), align=4)
        return context.get_dummy_value()

    return types.none(totals, sums, scales), generate


def _emit_weights(builder: Any, kind: Any, lines: Any, k: Any, column: Any, num_lanes: int) -> Any:
    if not isinstance(kind, types.CPointer):
        return emit_widen(builder, kind, lines, k, column, num_lanes)
    start = builder.add(builder.mul(k, k.type(LINE_CODES)), column)
    return emit_load(builder, builder.gep(lines, [start]), kind.dtype, num_lanes)
