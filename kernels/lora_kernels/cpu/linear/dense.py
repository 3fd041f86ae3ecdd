"""The product with floating-point weights, which are cut into panels of PANEL outputs."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lora_kernels.cpu.runtime.jit import Part
from lora_kernels.cpu.runtime.parts import walk
from lora_kernels.cpu.simd.emit import REGISTER_LANES
from lora_kernels.cpu.simd.memory import (
    Pointer,
    cast,
    fetch_and_increment,
    is_null,
    skip_bytes,
    weight_bytes,
)
from lora_kernels.cpu.simd.product import BLOCK_COLUMNS, MAX_ROWS, Prefetch, listed_rows, multiply
from lora_kernels.cpu.views import SegmentsView, read_segment
from lora_kernels.host import Arena
from lora_kernels.pool import ceil_div

PANEL = 32
_CACHED_INPUTS = 64 * 1024
"""How many floats of x a thread keeps in its cache while it streams the weights."""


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
) -> None:
    """y[row] = x[row] @ weight[the key of the row's segment].T + bias

    An item of work is one panel, for a chunk of as many segments as stay in the cache.
    """
    line_bytes = PANEL * weight_bytes(panels)
    panel_bytes = in_features * line_bytes
    num_panels = -(-outputs.num_columns // PANEL)
    segments_per_chunk = max(8, _CACHED_INPUTS // (in_features * MAX_ROWS))
    num_chunks = -(-segments.num_segments // segments_per_chunk)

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
            num_passes = PANEL // BLOCK_COLUMNS if segment.num_rows > 2 else 1
            multiply(
                out=y,
                left=listed_rows(x, in_features, segment.rows, segment.num_rows),
                num_rows=segment.num_rows,
                right=weights,
                stride=PANEL,
                depth=in_features,
                num_columns=num_columns,
                accumulate=False,
                ahead=Prefetch(portion, pace=-(-line_bytes // (chunk_len * num_passes))),
            )
            if not is_null(outputs.bias):
                for i in range(segment.num_rows):
                    for j in range(num_columns):
                        y[i][j] += outputs.bias[first_column + j]
