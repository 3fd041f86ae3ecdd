"""The product with quantised weights. At every batch size, each output is this in float32:

    y = sum over spans of scale * (-zero * sum(x[span]) + sum over the span of x[k] * code[k])

So a weight costs one conversion and one multiply-add, and activations are never rounded. A few rows
widen the codes in registers. More rows share a tile of widened codes, which holds the same numbers.
"""

from typing import NamedTuple

import numpy as np

from lora_kernels.cpu.linear.dense import Outputs
from lora_kernels.cpu.linear.quantized_inputs import Inputs, packed_segment
from lora_kernels.cpu.linear.quantized_panels import MAX_SPAN, QuantizedPanels
from lora_kernels.cpu.runtime.jit import Part, inlined, routine
from lora_kernels.cpu.runtime.parts import walk
from lora_kernels.cpu.simd.codes import LINE_CODES, Codes, line_bytes, widen_line
from lora_kernels.cpu.simd.line_product import add_line, add_scaled
from lora_kernels.cpu.simd.memory import (
    Pointer,
    fetch_and_increment,
    is_null,
    prefetch,
    skip_bytes,
    widen,
)
from lora_kernels.cpu.simd.product import BLOCK_COLUMNS, MAX_ROWS, Block, block
from lora_kernels.cpu.simd.vector import LANES, load, splat, store
from lora_kernels.cpu.views import Segment, SegmentsView, read_segment

_MAX_SEGMENTS = 10
"""In a chunk. Their totals stay in the first-level cache, beside the tile."""
_TILE_SIZE = MAX_SPAN * LINE_CODES
_SEGMENT_TOTALS = MAX_ROWS * LINE_CODES
WORKSPACE_SIZE = _TILE_SIZE + _MAX_SEGMENTS * _SEGMENT_TOTALS
"""The floats that each thread needs."""
_FETCH_DISTANCE = 2048
"""How many bytes ahead of the product the codes are fetched."""
_GROUPS_AHEAD = 4


class _Panel(NamedTuple):
    """One panel of one expert's weight."""

    weights: QuantizedPanels
    first_line: int
    first_group: int
    next_line: int
    """The first line of the panel that this thread takes next."""


class _Span(NamedTuple):
    """Some consecutive inputs, with what a panel has for them."""

    place: int
    """How many of each row's packed inputs and sums come before its own."""
    depth: int
    codes: Codes
    scales: Pointer
    offsets: Pointer
    later_lines: Pointer
    """The codes to fetch meanwhile, which may be the next panel's."""


def quantized_linear(
    part: Part,
    outputs: Outputs,
    inputs: Inputs,
    weights: QuantizedPanels,
    segments: SegmentsView,
    workspaces: Pointer,
) -> None:
    """y[row] = x[row] @ weight[the key of the row's segment].T + bias

    An item of work is one panel, for a chunk of as many segments as stay in the cache.
    """
    in_features = inputs.in_features
    num_panels = -(-outputs.num_columns // LINE_CODES)
    num_groups = -(-in_features // weights.group_size)
    num_segments = segments.num_segments
    num_chunks = -(-num_segments // _MAX_SEGMENTS)
    tile = workspaces + part.number * WORKSPACE_SIZE
    totals = tile + _TILE_SIZE

    items, num_taken = walk(part, num_chunks * num_panels)
    for item in items:
        if fetch_and_increment(num_taken) >= len(items):
            return
        chunk, panel_number = divmod(item, num_panels)
        start = num_segments * chunk // num_chunks
        chunk_end = num_segments * (chunk + 1) // num_chunks
        while start < chunk_end:
            first = read_segment(segments, start)
            if first.num_rows == 0:
                start += 1
                continue
            end = _end_of_run(segments, start, chunk_end)
            index = first.key * num_panels + panel_number
            next_line = (index + items.step) * in_features
            panel = _Panel(weights, index * in_features, index * num_groups, next_line)

            # Of the segments of one key, only the last may be short.
            num_rows = (end - start - 1) * MAX_ROWS + read_segment(segments, end - 1).num_rows
            for i in range(0, num_rows * LINE_CODES, LANES):
                store(totals + i, 0, LANES, splat(0.0))
            if num_rows == 1:
                _multiply_row(totals, inputs, panel, start)
            elif num_rows <= weights.max_direct_rows:
                _multiply_directly(totals, inputs, panel, segments, range(start, end))
            else:
                _multiply_by_tiles(totals, inputs, panel, segments, range(start, end), tile)
            for number in range(start, end):
                own_totals = totals + (number - start) * _SEGMENT_TOTALS
                segment = read_segment(segments, number)
                _write(outputs, panel_number * LINE_CODES, segment, own_totals, weights.corrections)
            start = end


@routine
def _end_of_run(segments: SegmentsView, start: int, limit: int) -> int:
    """Return the first segment after `start` that is empty or has another key, or `limit`."""
    key = read_segment(segments, start).key
    for number in range(start + 1, limit):
        segment = read_segment(segments, number)
        if segment.num_rows == 0 or segment.key != key:
            return number
    return limit


@inlined
def _read_span(panel: _Panel, number: int, in_features: int) -> _Span:
    """Look a span up, and fetch the scales of one that comes later."""
    weights = panel.weights
    codes = weights.codes
    start = number * weights.span
    group = panel.first_group + widen(np.uint32(start) // np.uint32(weights.group_size))
    scales = weights.scales + group * LINE_CODES
    prefetch(scales + _GROUPS_AHEAD * LINE_CODES, 0)
    prefetch(scales + _GROUPS_AHEAD * LINE_CODES, 64)
    later_line = start + _FETCH_DISTANCE // line_bytes(codes)
    later_line += panel.first_line if later_line < in_features else panel.next_line - in_features
    lines = skip_bytes(codes.lines, (panel.first_line + start) * line_bytes(codes))
    return _Span(
        place=start + number,
        depth=min(weights.span, in_features - start),
        codes=Codes(lines, codes.constants),
        scales=scales,
        offsets=weights.offsets + group * weights.offsets_stride,
        later_lines=skip_bytes(codes.lines, later_line * line_bytes(codes)),
    )


@routine
def _multiply_row(totals: Pointer, inputs: Inputs, panel: _Panel, segment_number: int) -> None:
    """Add the product of a segment of one row to `totals`."""
    x = packed_segment(inputs, segment_number)
    for number in range(inputs.num_spans):
        span = _read_span(panel, number, inputs.in_features)
        pace = line_bytes(span.codes)
        _add_blocks(block(1, LINE_CODES), LINE_CODES, totals, x, span, span.codes, pace)


@routine
def _multiply_directly(
    totals: Pointer, inputs: Inputs, panel: _Panel, segments: SegmentsView, run: range
) -> None:
    """Add the products of some segments to `totals`, each of which widens the codes for itself."""
    for number in range(inputs.num_spans):
        span = _read_span(panel, number, inputs.in_features)
        _add_segments(totals, inputs, segments, run, span, span.codes, line_bytes(span.codes))


@routine
def _multiply_by_tiles(
    totals: Pointer,
    inputs: Inputs,
    panel: _Panel,
    segments: SegmentsView,
    run: range,
    tile: Pointer,
) -> None:
    """Add the products of some segments to `totals`, widening each span once for all of them."""
    for number in range(inputs.num_spans):
        span = _read_span(panel, number, inputs.in_features)
        for k in range(span.depth):
            widen_line(tile + k * LINE_CODES, span.codes, k)
            prefetch(span.later_lines, k * line_bytes(span.codes))
        _add_segments(totals, inputs, segments, run, span, tile, 0)


@inlined
def _add_segments(
    totals: Pointer,
    inputs: Inputs,
    segments: SegmentsView,
    run: range,
    span: _Span,
    lines: Codes | Pointer,
    pace: int,
) -> None:
    """Add one span's products for each segment, in the block that suits its number of rows."""
    for number in run:
        num_rows = read_segment(segments, number).num_rows
        own = totals + (number - run.start) * _SEGMENT_TOTALS
        x = packed_segment(inputs, number)
        if num_rows > 4:
            _add_blocks(block(MAX_ROWS, BLOCK_COLUMNS), BLOCK_COLUMNS, own, x, span, lines, pace)
        elif num_rows > 2:
            _add_blocks(block(4, BLOCK_COLUMNS), BLOCK_COLUMNS, own, x, span, lines, pace)
        elif num_rows == 2:
            _add_blocks(block(2, 32), 32, own, x, span, lines, pace)
        else:
            _add_blocks(block(1, 32), 32, own, x, span, lines, pace)


@inlined
def _add_blocks(
    zeros: Block,
    width: int,
    totals: Pointer,
    packed: Pointer,
    span: _Span,
    lines: Codes | Pointer,
    pace: int,
) -> None:
    """Add one span's products, `width` columns at a time, in a block of the shape of `zeros`.

    Meanwhile it fetches `pace` bytes of later lines for each input.
    """
    span_sums = packed + span.place * len(zeros)
    x = span_sums + len(zeros)
    step_bytes = pace * width // LINE_CODES
    fetched_bytes = 0
    for column in range(0, LINE_CODES, width):
        sums = zeros
        if not is_null(span.offsets):
            sums = add_line(sums, span_sums, span.offsets, 0, column)
        for k in range(span.depth):
            sums = add_line(sums, x, lines, k, column)
            if pace:
                prefetch(span.later_lines, fetched_bytes)
            fetched_bytes += step_bytes
        add_scaled(totals + column, sums, span.scales + column)


@routine
def _write(
    outputs: Outputs, first_column: int, segment: Segment, totals: Pointer, corrections: Pointer
) -> None:
    """Store the totals of a segment's rows, with the bias."""
    num_columns = min(LINE_CODES, outputs.num_columns - first_column)
    column = outputs.first_column + first_column
    for i in range(segment.num_rows):
        y = outputs.y + (widen(segment.rows[i]) * outputs.width + column)
        for j in range(0, num_columns, LANES):
            values = load(totals + i * LINE_CODES, j, LINE_CODES, 0.0)
            values = values * load(corrections, j, LINE_CODES, 0.0)
            if not is_null(outputs.bias):
                values = values + load(outputs.bias + column, j, num_columns, 0.0)
            store(y, j, num_columns, values)
