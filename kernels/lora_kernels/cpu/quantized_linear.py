"""The product with quantised weights. At every batch size, each output is this in float32:

    y = sum over spans of scale * (-zero * sum(x[span]) + sum over the span of x[k] * code[k])

So a weight costs one conversion and one multiply-add, and activations are never rounded. A few rows
widen the codes in registers. More rows share a tile of widened codes, which holds the same numbers.
"""

from typing import NamedTuple

import numpy as np

from lora_kernels.cpu.linear import Outputs, count_chunks
from lora_kernels.cpu.quantized_panels import MAX_SPAN, QuantizedPanels
from lora_kernels.cpu.runtime.jit import Part, inlined, routine
from lora_kernels.cpu.runtime.parts import share, walk
from lora_kernels.cpu.simd.codes import LINE_CODES, Codes, line_bytes, widen_line
from lora_kernels.cpu.simd.memory import (
    Pointer,
    cast,
    fetch_and_increment,
    is_null,
    prefetch,
    skip_bytes,
    widen,
)
from lora_kernels.cpu.simd.product import (
    BLOCK_COLUMNS,
    MAX_ROWS,
    Block,
    Rows,
    add_outer,
    add_scaled,
    block,
    listed_rows,
)
from lora_kernels.cpu.simd.vector import LANES, load, splat, store, total
from lora_kernels.cpu.views import Segment, SegmentsView, read_segment

_MAX_SEGMENTS = 12
"""In a chunk. Their totals stay in the first-level cache, beside the tile."""
_MAX_DIRECT_ROWS = 3
"""Up to so many rows, widening the codes again for each is faster than storing a tile."""
_TILE_SIZE = MAX_SPAN * LINE_CODES
_SEGMENT_TOTALS = MAX_ROWS * LINE_CODES
WORKSPACE_SIZE = _TILE_SIZE + _MAX_SEGMENTS * _SEGMENT_TOTALS
"""The floats that each thread needs."""
_FETCH_DISTANCE = 2048


class Inputs(NamedTuple):
    """The rows to multiply."""

    x: Pointer
    in_features: int
    span_sums: Pointer
    """What `sum_spans` wrote, if the weight has offsets."""
    num_spans: int


class _Panel(NamedTuple):
    """One panel of one expert's weight."""

    weights: QuantizedPanels
    first_line: int
    first_group: int
    next_line: int
    """The first line of the panel that this thread takes next."""


class _Span(NamedTuple):
    """Some consecutive inputs, with what a panel has for them."""

    number: int
    start: int
    depth: int
    codes: Codes
    scales: Pointer
    offsets: Pointer


def sum_spans(part: Part, inputs: Inputs, num_rows: int, span: int) -> None:
    """span_sums[row, i] = sum(x[row, i * span : (i + 1) * span])"""
    for row in share(part, num_rows):
        x = inputs.x + row * inputs.in_features
        for number in range(inputs.num_spans):
            end = min((number + 1) * span, inputs.in_features)
            sums = splat(0.0)
            for k in range(number * span, end, LANES):
                sums = sums + load(x, k, end, 0.0)
            inputs.span_sums[row * inputs.num_spans + number] = total(sums)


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
    num_chunks = max(count_chunks(num_segments, in_features), -(-num_segments // _MAX_SEGMENTS))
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

            is_direct = end == start + 1 and first.num_rows <= _MAX_DIRECT_ROWS
            num_totals = (
                first.num_rows * LINE_CODES if is_direct else (end - start) * _SEGMENT_TOTALS
            )
            for i in range(0, num_totals, LANES):
                store(totals, i, num_totals, splat(0.0))
            if is_direct:
                _multiply_directly(totals, inputs, panel, first)
            else:
                _multiply_by_tiles(totals, inputs, panel, segments, start, end, tile)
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
    weights = panel.weights
    start = number * weights.span
    depth = min(weights.span, in_features - start)
    lines = skip_bytes(weights.codes.lines, (panel.first_line + start) * line_bytes(weights.codes))
    group = panel.first_group + widen(np.uint32(start) // np.uint32(weights.group_size))
    scales = weights.scales + group * LINE_CODES
    offsets = weights.offsets + group * weights.offsets_stride
    return _Span(number, start, depth, Codes(lines, weights.codes.table), scales, offsets)


@inlined
def _place_to_fetch(panel: _Panel, span: _Span, in_features: int) -> Pointer:
    """Return the codes that lie `_FETCH_DISTANCE` bytes ahead, in this panel or in the next."""
    codes = panel.weights.codes
    line = span.start + _FETCH_DISTANCE // line_bytes(codes)
    line += panel.first_line if line < in_features else panel.next_line - in_features
    return cast(codes.lines, np.uint8) + line * line_bytes(codes)


@routine
def _multiply_directly(totals: Pointer, inputs: Inputs, panel: _Panel, segment: Segment) -> None:
    """Add the products of a segment's rows to `totals`, one row at a time."""
    for number in range(inputs.num_spans):
        span = _read_span(panel, number, inputs.in_features)
        ahead = _place_to_fetch(panel, span, inputs.in_features)
        prefetch(span.scales + 4 * LINE_CODES, 0)
        prefetch(span.scales + 4 * LINE_CODES, 64)
        for i in range(segment.num_rows):
            row = widen(segment.rows[i])
            x = (inputs.x + (row * inputs.in_features + span.start),)
            sums = block(1, LINE_CODES)
            if not is_null(span.offsets):
                span_sums = (inputs.span_sums + row * inputs.num_spans,)
                sums = add_outer(sums, span_sums, number, span.offsets, 0)
            for k in range(0, span.depth, 2):
                sums = add_outer(sums, x, k, span.codes, k)
                sums = add_outer(sums, x, k + 1, span.codes, k + 1)
                for offset in range(0, 2 * line_bytes(span.codes), 64):
                    prefetch(ahead, k * line_bytes(span.codes) + offset)
            add_scaled(totals + i * LINE_CODES, LINE_CODES, sums, span.scales)


@routine
def _multiply_by_tiles(
    totals: Pointer,
    inputs: Inputs,
    panel: _Panel,
    segments: SegmentsView,
    start: int,
    end: int,
    tile: Pointer,
) -> None:
    """Add the products of some segments to `totals`, widening each span once for all of them."""
    for number in range(inputs.num_spans):
        span = _read_span(panel, number, inputs.in_features)
        ahead = _place_to_fetch(panel, span, inputs.in_features)
        prefetch(span.scales + 4 * LINE_CODES, 0)
        prefetch(span.scales + 4 * LINE_CODES, 64)
        for k in range(span.depth):
            widen_line(tile + k * LINE_CODES, span.codes, k)
            prefetch(ahead, k * line_bytes(span.codes))
        for i in range(start, end):
            segment = read_segment(segments, i)
            num_rows = segment.num_rows
            x = listed_rows(inputs.x + span.start, inputs.in_features, segment.rows, num_rows)
            span_sums = listed_rows(inputs.span_sums, inputs.num_spans, segment.rows, num_rows)
            own = totals + (i - start) * _SEGMENT_TOTALS
            if num_rows > 4:
                _add_tile(
                    block(MAX_ROWS, BLOCK_COLUMNS), BLOCK_COLUMNS, own, x, span_sums, span, tile
                )
            elif num_rows > 2:
                _add_tile(block(4, BLOCK_COLUMNS), BLOCK_COLUMNS, own, x, span_sums, span, tile)
            elif num_rows == 2:
                _add_tile(block(2, 32), 32, own, x, span_sums, span, tile)
            else:
                _add_tile(block(1, LINE_CODES), LINE_CODES, own, x, span_sums, span, tile)


@inlined
def _add_tile(
    zeros: Block, width: int, totals: Pointer, x: Rows, span_sums: Rows, span: _Span, tile: Pointer
) -> None:
    """Add one span's products, `width` columns at a time, in a block of the shape of `zeros`."""
    for column in range(0, LINE_CODES, width):
        sums = zeros
        if not is_null(span.offsets):
            sums = add_outer(sums, span_sums, span.number, span.offsets, column)
        for k in range(span.depth):
            sums = add_outer(sums, x, k, tile, k * LINE_CODES + column)
        add_scaled(totals + column, LINE_CODES, sums, span.scales + column)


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
