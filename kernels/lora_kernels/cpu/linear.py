"""Base linears and experts: y[row] = x[row] @ weight[the segment's key].T + bias."""

import numpy as np
import torch
from torch import Tensor

from lora_kernels.cpu.jit import Part, walk
from lora_kernels.cpu.memory import fetch_and_increment, pointer
from lora_kernels.cpu.product import BLOCK_COLUMNS, MAX_ROWS, listed_rows, multiply
from lora_kernels.cpu.vector import REGISTER_LANES
from lora_kernels.host import Arena
from lora_kernels.metadata import COUNT, KEY, START
from lora_kernels.pool import ceil_div

PANEL = 32
_CACHED_INPUTS = 64 * 1024
"""How many floats of x a thread keeps in its cache while it streams the weights."""


def pack_panels(weight: Tensor, dtype: torch.dtype, arena: Arena) -> Tensor:
    """[..., outputs, inputs] to [..., panels, inputs, PANEL], so that the kernel reads straight through."""
    *experts, outputs, inputs = weight.shape
    whole, rest = divmod(outputs, PANEL)
    panels = arena.zeros(torch.Size((*experts, ceil_div(outputs, PANEL), inputs, PANEL)), dtype)
    panels[..., :whole, :, :] = weight[..., : whole * PANEL, :].unflatten(-2, (whole, PANEL)).mT
    panels[..., -1, :, :rest] = weight[..., whole * PANEL :, :].mT
    if dtype == torch.bfloat16:  # into the pairs that `emit_load_pairs` reads
        pairs = panels.view(-1, 2, REGISTER_LANES).mT.contiguous()
        panels.copy_(pairs.view_as(panels))
    return panels


def linear(
    part: Part,
    y_address: int,
    x_address: int,
    inputs: int,
    outputs: int,
    weight_address: int,
    element: np.generic,
    bias_address: int,
    rows_address: int,
    spans_address: int,
    segments: int,
) -> None:
    y, x = pointer(y_address, np.float32), pointer(x_address, np.float32)
    bias = pointer(bias_address, np.float32)
    rows, spans = pointer(rows_address, np.int32), pointer(spans_address, np.int32)
    line_bytes = PANEL * (4 if isinstance(element, np.float32) else 2)
    panels, panel_bytes = -(-outputs // PANEL), inputs * line_bytes
    batches = -(-segments // max(8, _CACHED_INPUTS // (inputs * MAX_ROWS)))

    items, taken = walk(part, batches * panels)
    for item in items:
        if fetch_and_increment(taken) >= len(items):
            return
        batch, panel = divmod(item, panels)
        first, last = segments * batch // batches, segments * (batch + 1) // batches
        # While one panel is multiplied, the next is fetched, a portion of it by each segment.
        portion = -(-panel_bytes // (last - first))
        column = panel * PANEL
        columns = min(PANEL, outputs - column)
        for segment in range(first, last):
            span = spans + 3 * segment
            listed, count = rows + span[START], np.int64(span[COUNT])
            if count == 0:
                continue
            out = listed_rows(y + column, outputs, listed, count)
            left = listed_rows(x, inputs, listed, count)
            address = weight_address + (span[KEY] * panels + panel) * panel_bytes
            ahead = pointer(
                address + items.step * panel_bytes + portion * (segment - first), np.uint8
            )
            pace = -(-line_bytes // ((last - first) * (PANEL // BLOCK_COLUMNS if count > 2 else 1)))
            multiply(
                out,
                left,
                count,
                pointer(address, element),
                PANEL,
                inputs,
                columns,
                False,
                ahead,
                pace,
            )
            if bias_address:
                for i in range(count):
                    for j in range(columns):
                        out[i][j] += bias[column + j]
