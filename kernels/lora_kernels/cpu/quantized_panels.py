"""Lays a quantised weight out for the CPU's product, in panels of LINE_CODES outputs."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lora_kernels.cpu.simd.codes import (
    LINE_CODES,
    Codes,
    lay_out_lines,
    lay_out_table,
    widening_gains,
)
from lora_kernels.cpu.simd.memory import Pointer
from lora_kernels.host import Arena
from lora_kernels.pool import ceil_div
from lora_kernels.quantized import QuantizedWeight

MAX_SPAN = 64
"""The widened codes of so many inputs take half of a first-level cache."""
_PANELS_AT_ONCE = 16


class QuantizedPanels(NamedTuple):
    """A kernel's view of a `QuantizedWeight`, or of a stack of them."""

    codes: Codes
    """[..., panels, in_features] lines."""
    scales: Pointer
    """[..., panels, groups, LINE_CODES]"""
    offsets: Pointer
    """Each zero, negated and widened as a code is, in the shape of `scales`. None if all are 0."""
    offsets_stride: int
    """0 if one line of offsets serves every group, and otherwise LINE_CODES."""
    corrections: Pointer
    """LINE_CODES factors that undo `widening_gains`."""
    group_size: int
    span: int
    """How many inputs are summed before a scale is applied. They lie in one group."""


def pack_quantized_panels(weight: QuantizedWeight, arena: Arena) -> QuantizedPanels:
    """Copy a weight into the arena."""
    gains = widening_gains(weight)
    # The product widens bytes as signed, so unsigned codes and their zeros both lose 128.
    is_unsigned = weight.bits == 8 and weight.codes.dtype == torch.uint8
    midpoint = 128 if is_unsigned else 0

    def lines_of(part: QuantizedWeight) -> Tensor:
        codes = _by_panel(part.unpack().view(torch.uint8)) ^ midpoint
        dtype = torch.int8 if is_unsigned else weight.codes.dtype
        return lay_out_lines(codes.view(dtype), weight.bits)

    def offsets_of(zeros: Tensor) -> Tensor:
        return ((midpoint - zeros.float()) * gains).bfloat16()

    offsets = None
    if isinstance(weight.zeros, Tensor):
        offsets = _keep(offsets_of(_by_panel(weight.zeros)), arena)
    elif weight.zeros != midpoint:
        offsets = _keep(offsets_of(torch.tensor(weight.zeros)), arena)

    table = () if weight.table is None else (lay_out_table(weight.table),)
    is_one_group = weight.group_size >= weight.in_features
    return QuantizedPanels(
        codes=Codes(_keep_in_pieces(lines_of, weight, arena), table),
        scales=_keep(_by_panel(weight.scales), arena),
        offsets=offsets,
        offsets_stride=LINE_CODES if isinstance(weight.zeros, Tensor) else 0,
        corrections=1 / gains,
        group_size=weight.group_size,
        span=MAX_SPAN if is_one_group else math.gcd(weight.group_size, MAX_SPAN),
    )


def _by_panel(tensor: Tensor) -> Tensor:
    """View [..., outputs, columns] as [..., panels, columns, LINE_CODES], padded with zeros."""
    num_missing = -tensor.shape[-2] % LINE_CODES
    padded = pad(tensor, (0, 0, 0, num_missing)) if num_missing else tensor
    return padded.unflatten(-2, (-1, LINE_CODES)).mT


def _keep(tensor: Tensor, arena: Arena) -> Tensor:
    return arena.zeros(tensor.shape, tensor.dtype).copy_(tensor)


def _keep_in_pieces(
    lines_of: Callable[[QuantizedWeight], Tensor], weight: QuantizedWeight, arena: Arena
) -> Tensor:
    """Lay out a few panels at a time, so that the copies on the way stay small."""
    *stack_shape, out_features, _ = weight.shape
    num_panels = ceil_div(out_features, LINE_CODES)
    sample = lines_of(weight.rows(slice(1)))
    lines = arena.zeros(torch.Size((*stack_shape, num_panels, *sample.shape[-2:])), sample.dtype)
    for first in range(0, num_panels, _PANELS_AT_ONCE):
        end = first + _PANELS_AT_ONCE
        outputs = slice(first * LINE_CODES, end * LINE_CODES)
        lines[..., first:end, :, :] = lines_of(weight.rows(outputs))
    return lines
