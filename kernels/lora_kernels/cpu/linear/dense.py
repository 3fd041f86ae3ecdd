"""The product with floating-point weights, which are cut into panels of PANEL outputs."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lora_kernels.cpu.runtime.jit import Part, inlined, routine
from lora_kernels.cpu.runtime.parts import walk
from lora_kernels.cpu.simd.emit import REGISTER_LANES
from lora_kernels.cpu.simd.memory import (
    Pointer,
    cast,
    fetch_and_increment,
    is_null,
    skip_bytes,
    weight_bytes,
    widen,
)
from lora_kernels.cpu.simd.product import (
    BLOCK_COLUMNS,
    MAX_ROWS,
    Prefetch,
    Rows,
    listed_rows,
    multiply,
    shifted,
)
from lora_kernels.cpu.views import LINE_BYTES, Ranges, SegmentsView, read_segment
from lora_kernels.host import Arena
from lora_kernels.pool import ceil_div

PANEL = 32
_CACHED_INPUTS = 64 * 1024
"""How many floats of x a thread keeps in its cache while it streams the weights."""
_MAX_STREAMS = 3
_MIN_ITEMS_PER_PART = 3
"""On many cores, a small weight is read in fewer streams, so that each core has work."""
_INPUTS_PER_TURN = 8


class Outputs(NamedTuple):
    """The columns of y that one part of a linear gives."""

    y: Pointer
    width: int
    first_column: int
    num_columns: int
    bias: Pointer
    """For all of y's columns, or None."""


def pack_panels(weight: Tensor, arena: Arena) -> Tensor:
    """Lay [..., out_features, in_features] out as [..., panels, in_features, PANEL].

    The kernel then reads it straight through. bfloat16 comes back as the uint32 pairs that
    `emit_load_pairs` reads.
    """
    *stack_shape, out_features, in_features = weight.shape
    shape = torch.Size((*stack_shape, ceil_div(out_features, PANEL), in_features, PANEL))
    panels = arena.zeros(shape, weight.dtype)
    num_whole, num_left_over = divmod(out_features, PANEL)
    whole, left_over = weight.split([num_whole * PANEL, num_left_over], dim=-2)
    panels[..., :num_whole, :, :] = whole.unflatten(-2, (num_whole, PANEL)).mT
    panels[..., -1, :, :num_left_over] = left_over.mT
    if weight.dtype != torch.bfloat16:
        return panels
    pairs = panels.view(-1, 2, REGISTER_LANES).mT.contiguous()
    return panels.copy_(pairs.view_as(panels)).view(torch.uint32)


def linear(
    part: Part,
    outputs: Outputs,
    x: Pointer,
    in_features: int,
    panels: Pointer,
    segments: SegmentsView,
    upcoming: Ranges,
) -> None:
    """y[row] = x[row] @ weight[the key of the row's segment].T + bias

    An item of work is one panel, for a chunk of as many segments as stay in the cache. Meanwhile
    the `upcoming` ranges are fetched, a piece with each product.
    """
    line_bytes = PANEL * weight_bytes(panels)
    panel_bytes = in_features * line_bytes
    num_panels = -(-outputs.num_columns // PANEL)
    segments_per_chunk = max(8, _CACHED_INPUTS // (in_features * MAX_ROWS))
    num_chunks = -(-segments.num_segments // segments_per_chunk)
    num_products = num_panels * segments.num_segments

    items, num_taken = walk(part, num_chunks * num_panels)
    for item in items:
        if fetch_and_increment(num_taken) >= len(items):
            return
        chunk, panel = divmod(item, num_panels)
        first_segment = segments.num_segments * chunk // num_chunks
        chunk_len = segments.num_segments * (chunk + 1) // num_chunks - first_segment
        first_column = outputs.first_column + panel * PANEL
        num_columns = min(PANEL, outputs.num_columns - panel * PANEL)
        # While one panel is multiplied, the next is fetched, a portion of it by each segment.
        portion_bytes = -(-panel_bytes // chunk_len)

        for number in range(chunk_len):
            segment = read_segment(segments, first_segment + number)
            if segment.num_rows == 0:
                continue
            y = listed_rows(outputs.y + first_column, outputs.width, segment.rows, segment.num_rows)
            weights = skip_bytes(panels, (segment.key * num_panels + panel) * panel_bytes)
            portion = cast(weights, np.uint8) + (items.step * panel_bytes + number * portion_bytes)
            num_rows = segment.num_rows
            num_passes = _num_passes(num_rows)
            ahead = Prefetch(portion, pace=-(-line_bytes // (chunk_len * num_passes)))
            inputs = listed_rows(x, in_features, segment.rows, num_rows)
            if upcoming.num_ranges:
                product = panel * segments.num_segments + first_segment + number
                also = _piece(upcoming, product, num_products, num_terms=in_features * num_passes)
                multiply(
                    out=y,
                    left=inputs,
                    num_rows=num_rows,
                    right=weights,
                    stride=PANEL,
                    depth=in_features,
                    num_columns=num_columns,
                    accumulate=False,
                    ahead=ahead,
                    also=also,
                )
            else:  # An idle stream would still cost the inner loop an instruction.
                multiply(
                    out=y,
                    left=inputs,
                    num_rows=num_rows,
                    right=weights,
                    stride=PANEL,
                    depth=in_features,
                    num_columns=num_columns,
                    accumulate=False,
                    ahead=ahead,
                )
            _add_bias(y, segment.num_rows, outputs.bias, first_column, num_columns)


def streamed_linear(
    part: Part,
    outputs: Outputs,
    x: Pointer,
    in_features: int,
    panels: Pointer,
    segments: SegmentsView,
) -> None:
    """Compute what `linear` does, to the bit, for one or two rows.

    So few rows wait for memory, and a core reads several streams of it faster than one. So an item
    of work is a few panels, which take turns at a few inputs each.
    """
    line_bytes = PANEL * weight_bytes(panels)
    num_panels = -(-outputs.num_columns // PANEL)
    num_streams = max(1, min(_MAX_STREAMS, num_panels // (_MIN_ITEMS_PER_PART * part.num_parts)))

    items, num_taken = walk(part, -(-num_panels // num_streams))
    for item in items:
        if fetch_and_increment(num_taken) >= len(items):
            return
        own_panels = range(item * num_streams, min((item + 1) * num_streams, num_panels))
        first_column = outputs.first_column + own_panels.start * PANEL
        num_columns = min(len(own_panels) * PANEL, outputs.num_columns - own_panels.start * PANEL)

        for number in range(segments.num_segments):
            segment = read_segment(segments, number)
            if segment.num_rows == 0:
                continue
            y = listed_rows(outputs.y + first_column, outputs.width, segment.rows, segment.num_rows)
            inputs = listed_rows(x, in_features, segment.rows, segment.num_rows)
            first_line = (segment.key * num_panels + own_panels.start) * in_features
            for k in range(0, in_features, _INPUTS_PER_TURN):
                for stream in range(len(own_panels)):
                    lines = skip_bytes(panels, (first_line + stream * in_features + k) * line_bytes)
                    multiply(
                        out=shifted(y, stream * PANEL),
                        left=shifted(inputs, k),
                        num_rows=segment.num_rows,
                        right=lines,
                        stride=PANEL,
                        depth=min(_INPUTS_PER_TURN, in_features - k),
                        num_columns=min(PANEL, num_columns - stream * PANEL),
                        accumulate=k > 0,
                        ahead=Prefetch(
                            skip_bytes(lines, _INPUTS_PER_TURN * line_bytes),
                            pace=line_bytes // _num_passes(segment.num_rows),
                        ),
                    )
            _add_bias(y, segment.num_rows, outputs.bias, first_column, num_columns)


@inlined
def _num_passes(num_rows: int) -> int:
    """Return how often `multiply` goes through a panel, for a part of its columns each time."""
    return PANEL // BLOCK_COLUMNS if num_rows > 2 else 1


@routine
def _add_bias(y: Rows, num_rows: int, bias: Pointer, first_column: int, num_columns: int) -> None:
    if not is_null(bias):
        for i in range(num_rows):
            for j in range(num_columns):
                y[i][j] += bias[first_column + j]


@routine
def _piece(ranges: Ranges, product: int, num_products: int, num_terms: int) -> Prefetch:
    """Return what one product fetches of the ranges, at no more than a line for each term."""
    num_pieces = max(1, num_products // max(1, ranges.num_ranges))
    number, piece = divmod(product, num_pieces)
    origin = cast(ranges.origin, np.uint8)
    if number >= ranges.num_ranges:
        return Prefetch(origin, 0)
    start = widen(ranges.spans[2 * number]) * LINE_BYTES
    piece_bytes = widen(ranges.spans[2 * number + 1]) * LINE_BYTES // num_pieces
    pace = min(LINE_BYTES, -(-piece_bytes // num_terms))
    return Prefetch(origin + (start + piece * piece_bytes), pace)
