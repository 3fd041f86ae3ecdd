"""Lays a quantised weight out for the CPU's product, in panels of LINE_CODES outputs."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lora_kernels.cpu.simd.codes import LINE_CODES, SHUFFLES_BYTES, Codes, Widening
from lora_kernels.cpu.simd.memory import Pointer
from lora_kernels.host import Arena
from lora_kernels.pool import ceil_div
from lora_kernels.quantized import QuantizedWeight

MAX_SPAN = 64
"""The widened codes of so many inputs take half of a first-level cache."""
_MAX_DIRECT_ROWS = 12
_CODES_AT_ONCE = 2**24


class QuantizedPanels(NamedTuple):
    """A kernel's view of a `QuantizedWeight`, or of a stack of them."""

    codes: Codes
    """[..., panels, in_features] lines."""
    scales: Pointer
    """[..., panels, groups, LINE_CODES]"""
    offsets: Pointer
    """What turns a widened code into gain * (value - zero), shaped as `scales`. None if all 0."""
    offsets_stride: int
    """0 if one line of offsets serves every group, and otherwise LINE_CODES."""
    corrections: Pointer
    """LINE_CODES factors that undo the gains of the `Widening`."""
    group_size: int
    span: int
    """How many inputs are summed before a scale is applied. They lie in one group."""
    max_direct_rows: int
    """Up to so many rows, widening in registers is faster than storing a tile."""


def pack_quantized_panels(weight: QuantizedWeight, arena: Arena) -> QuantizedPanels:
    """Copy a weight into the arena."""
    widening = Widening.of(weight)

    has_own_zeros = isinstance(weight.zeros, Tensor)
    zeros = _by_panel(weight.zeros) if isinstance(weight.zeros, Tensor) else weight.zeros
    offsets = (widening.midpoints.float() - zeros) * widening.gains

    looks_up_whole_lines = weight.table is not None and SHUFFLES_BYTES
    is_one_group = weight.group_size >= weight.in_features
    return QuantizedPanels(
        codes=Codes(_keep_lines(weight, widening, arena), widening.constants),
        scales=_keep(_by_panel(weight.scales), arena),
        # Eight bits times a power of two, which bfloat16 holds exactly.
        offsets=_keep(offsets.bfloat16(), arena) if offsets.any() else None,
        offsets_stride=LINE_CODES if has_own_zeros else 0,
        corrections=1 / widening.gains,
        group_size=weight.group_size,
        span=MAX_SPAN if is_one_group else math.gcd(weight.group_size, MAX_SPAN),
        max_direct_rows=1 if looks_up_whole_lines else _MAX_DIRECT_ROWS,
    )


def _by_panel(tensor: Tensor) -> Tensor:
    """View [..., outputs, columns] as [..., panels, columns, LINE_CODES], padded with zeros."""
    num_missing = -tensor.shape[-2] % LINE_CODES
    padded = pad(tensor, (0, 0, 0, num_missing)) if num_missing else tensor
    return padded.unflatten(-2, (-1, LINE_CODES)).mT


def _keep(tensor: Tensor, arena: Arena) -> Tensor:
    return arena.zeros(tensor.shape, tensor.dtype).copy_(tensor)


def _keep_lines(weight: QuantizedWeight, widening: Widening, arena: Arena) -> Tensor:
    """Lay out a few panels at a time, so that the copies on the way stay small."""
    *stack_shape, out_features, in_features = weight.shape
    num_panels = ceil_div(out_features, LINE_CODES)
    line_size = LINE_CODES * weight.bits // 8 // widening.dtype.itemsize
    shape = torch.Size((*stack_shape, num_panels, in_features, line_size))
    lines = arena.zeros(shape, widening.dtype)
    panels_at_once = max(1, _CODES_AT_ONCE * num_panels // weight.shape.numel())
    for first in range(0, num_panels, panels_at_once):
        end = first + panels_at_once
        codes = weight.rows(slice(first * LINE_CODES, end * LINE_CODES)).unpack()
        lines[..., first:end, :, :] = widening.lay_out(_by_panel(codes.view(torch.uint8)))
    return lines
