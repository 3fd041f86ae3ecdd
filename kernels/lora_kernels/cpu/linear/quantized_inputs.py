"""Lays x out for the quantised product, with the sum of each span."""

from typing import NamedTuple

from lora_kernels.cpu.runtime.jit import Part, inlined
from lora_kernels.cpu.runtime.parts import share
from lora_kernels.cpu.simd.memory import Pointer, widen
from lora_kernels.cpu.simd.product import MAX_ROWS
from lora_kernels.cpu.simd.vector import LANES, load, splat, total
from lora_kernels.cpu.views import SegmentsView, read_segment


class Inputs(NamedTuple):
    """x in the order in which the product reads it.

    Each segment has MAX_ROWS * (in_features + num_spans) floats. Span by span, they are the rows'
    sums, then the rows' first inputs, their second inputs and so on, for `_block_rows` rows.
    """

    packed: Pointer
    in_features: int
    num_spans: int


def pack_inputs(part: Part, inputs: Inputs, x: Pointer, span: int, segments: SegmentsView) -> None:
    """Fill `inputs` from x. A segment's last row is repeated to fill its block."""
    in_features = inputs.in_features
    for item in share(part, segments.num_segments * inputs.num_spans):
        number, span_number = divmod(item, inputs.num_spans)
        segment = read_segment(segments, number)
        if segment.num_rows == 0:
            continue
        num_rows = _block_rows(segment.num_rows)
        start = span_number * span
        depth = min(span, in_features - start)
        packed = packed_segment(inputs, number) + (start + span_number) * num_rows
        for i in range(num_rows):
            row = x + (widen(segment.rows[min(i, segment.num_rows - 1)]) * in_features + start)
            sums = splat(0.0)
            for k in range(0, depth, LANES):
                sums = sums + load(row, k, depth, 0.0)
            packed[i] = total(sums)
            for k in range(depth):
                packed[(k + 1) * num_rows + i] = row[k]


@inlined
def _block_rows(num_rows: int) -> int:
    """Return the rows of the smallest register block that holds so many."""
    if num_rows <= 2:
        return num_rows
    return 4 if num_rows <= 4 else MAX_ROWS


@inlined
def packed_segment(inputs: Inputs, number: int) -> Pointer:
    return inputs.packed + number * MAX_ROWS * (inputs.in_features + inputs.num_spans)
