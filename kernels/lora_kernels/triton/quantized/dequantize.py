"""Turns the codes of `layout.py` into weights, a plane at a time and in registers."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lora_kernels.pool import ceil_div
from lora_kernels.quantized import INPUT_ALIGNMENT
from lora_kernels.triton.jit import kernel
from lora_kernels.triton.quantized import layout, ptx
from lora_kernels.triton.quantized.layout import TiledWeight

PLANE_LEN = tl.constexpr(layout.PLANE_LEN)
EIGHT = tl.constexpr(8)
"""Widths are passed in eights, which tells the compiler how they are aligned."""
_FLOAT16_BIAS = tl.constexpr(ptx.BIASES[torch.float16])
_BFLOAT16_BIAS = tl.constexpr(ptx.BIASES[torch.bfloat16])
_OUTPUTS_PER_PROGRAM = 64

assert INPUT_ALIGNMENT == layout.OUTPUT_ALIGNMENT == EIGHT.value


class Outputs(NamedTuple):
    """Some outputs of one weight of a stack, as a kernel sees them."""

    codes: tl.tensor
    scales: tl.tensor
    zeros: tl.tensor
    """The weight's tensors. `zeros` may be None."""
    expert: tl.tensor
    num_blocks: tl.tensor
    num_padded: tl.tensor
    numbers: tl.tensor
    exist: tl.tensor


def weight_arguments(weight: TiledWeight) -> dict[str, Any]:
    """Return the arguments with which a kernel reads a weight."""
    _, num_blocks, num_padded, _ = weight.codes.shape
    return {
        "codes": weight.codes,
        "scales": weight.scales,
        "zeros": weight.zeros,
        "num_blocks": num_blocks,
        "padded_eights": num_padded // EIGHT.value,
        "in_eights": weight.in_features // EIGHT.value,
        "KIND": weight.kind,
    }


def dequantize(weight: TiledWeight, outputs: range, dtype: torch.dtype) -> Tensor:
    """Return some outputs as [stack, outputs, in_features]. Both ends are multiples of 8."""
    stack_len, num_blocks, _, _ = weight.codes.shape
    shape = stack_len, len(outputs), weight.in_features
    target = weight.codes.new_empty(shape, dtype=dtype)
    write_weights[ceil_div(len(outputs), _OUTPUTS_PER_PROGRAM), num_blocks, stack_len](
        target,
        outputs.start // EIGHT.value,
        len(outputs) // EIGHT.value,
        COLUMNS=_OUTPUTS_PER_PROGRAM,
        **weight_arguments(weight),
    )
    return target


@kernel("target", "codes", "scales", "zeros")
def write_weights(
    target: tl.tensor,
    first_eight: tl.int32,
    out_eights: tl.int32,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    num_blocks: tl.int32,
    padded_eights: tl.int32,
    in_eights: tl.int32,
    KIND: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """target[expert, output] = the weights of the output so far after the first"""
    places = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    block = tl.program_id(1)
    expert = tl.program_id(2).to(tl.int64)
    exist = places < out_eights * EIGHT
    numbers = first_eight * EIGHT + places
    num_padded = padded_eights * EIGHT
    outputs = Outputs(codes, scales, zeros, expert, num_blocks, num_padded, numbers, exist)

    in_features = in_eights * EIGHT
    rows = target + (expert * out_eights * EIGHT + places[:, None]) * in_features
    halfwords = load_block(outputs, block)
    for plane in tl.static_range(tl.constexpr(KIND.num_planes)):
        weights = dequantize_plane(outputs, halfwords, block, plane, KIND, target.dtype.element_ty)
        inputs = (block * KIND.num_planes + plane) * PLANE_LEN + tl.arange(0, PLANE_LEN)[None, :]
        tl.store(rows + inputs, weights, mask=exist[:, None] & (inputs < in_features))


@triton.jit
def load_block(outputs: Outputs, block: tl.tensor) -> tl.tensor:
    """Return one block's halfwords, [outputs, PLANE_LEN]."""
    first = (outputs.expert * outputs.num_blocks + block) * outputs.num_padded * PLANE_LEN
    places = outputs.numbers[:, None] * PLANE_LEN + tl.arange(0, PLANE_LEN)[None, :]
    return tl.load(outputs.codes + first + places, mask=outputs.exist[:, None], other=0)


@triton.jit
def dequantize_plane(
    outputs: Outputs,
    halfwords: tl.tensor,
    block: tl.tensor,
    PLANE: tl.constexpr,
    KIND: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Return (value of the code - zero) * scale for one plane, as [outputs, PLANE_LEN]."""
    scales = _load_per_group(outputs.scales, outputs, block, PLANE, KIND)
    if outputs.zeros is None:
        zeros = tl.full((), KIND.zero, tl.float32)
    else:
        zeros = _load_per_group(outputs.zeros, outputs, block, PLANE, KIND)

    if KIND.unpackers is None:
        weights = _in_float32(halfwords, zeros, scales, PLANE, KIND)
    else:
        bits = tl.inline_asm_elementwise(
            KIND.unpackers[PLANE], "=r,r", [halfwords], tl.int16, is_pure=True, pack=2
        )
        values = bits.to(DTYPE, bitcast=True)
        if KIND.table is None:
            BIAS: tl.constexpr = _FLOAT16_BIAS if DTYPE.is_fp16() else _BFLOAT16_BIAS
            values -= (zeros + BIAS).to(DTYPE)
        weights = values * scales.to(DTYPE)
    return weights.to(DTYPE)


@triton.jit
def _in_float32(
    halfwords: tl.tensor,
    zeros: tl.tensor,
    scales: tl.tensor,
    PLANE: tl.constexpr,
    KIND: tl.constexpr,
) -> tl.tensor:
    """Return one plane's weights, for any kind and without PTX.

    Codes are put in place as bits. A GPU converts integers slowly, and older ones have no FP8.
    """
    codes = (halfwords.to(tl.int32) >> (KIND.bits * PLANE)) & (2**KIND.bits - 1)
    if KIND.is_float8:
        # A signed shift leaves the sign on top. The exponent then lacks 120 of float32's bias.
        bits = ((codes << 24) >> 4) & ~0x780FFFFF
        values = bits.to(tl.float32, bitcast=True)
        scales *= 2.0**120
    elif KIND.table is None:
        # These are the bits of 2^23, whose last one is worth 1.
        values = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + zeros)
    else:
        values = tl.zeros(codes.shape, tl.float32)
        for code in tl.static_range(16):
            values = tl.where(codes == code, KIND.table[code], values)
    return values * scales


@triton.jit
def _load_per_group(
    numbers: tl.tensor, outputs: Outputs, block: tl.tensor, PLANE: tl.constexpr, KIND: tl.constexpr
) -> tl.tensor:
    """Return a plane's scales or zeros: as [outputs, 1] if it lies in one group."""
    TYPE: tl.constexpr = numbers.dtype.element_ty
    PER_WORD: tl.constexpr = 32 // TYPE.primitive_bitwidth
    BLOCK_LEN: tl.constexpr = KIND.num_planes * PLANE_LEN
    WORD_LEN: tl.constexpr = KIND.group_size * PER_WORD
    num_words = (outputs.num_blocks * BLOCK_LEN + WORD_LEN - 1) // WORD_LEN
    words = numbers.to(tl.pointer_type(tl.int32)) + outputs.expert * num_words * outputs.num_padded
    words += outputs.numbers

    block_start = tl.cast(block, tl.uint32) * BLOCK_LEN  # Unsigned, it is divided by shifting.
    first_input = block_start + PLANE * PLANE_LEN
    if KIND.has_whole_planes:
        # Planes that always share a word get the same address for it, and so one load.
        SHARED_LEN: tl.constexpr = _gcd(WORD_LEN, BLOCK_LEN)
        word = (block_start + PLANE * PLANE_LEN // SHARED_LEN * SHARED_LEN) // WORD_LEN
        loaded = tl.load(words + word * outputs.num_padded, mask=outputs.exist, other=0)
        values = _field(loaded, first_input // KIND.group_size, TYPE)[:, None]
    else:
        inputs = first_input + tl.arange(0, PLANE_LEN)[None, :].to(tl.uint32)
        sources = words[:, None] + inputs // WORD_LEN * outputs.num_padded
        loaded = tl.load(sources, mask=outputs.exist[:, None], other=0)
        values = _field(loaded, inputs // KIND.group_size, TYPE)
    return values


@triton.jit
def _field(words: tl.tensor, group: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Return a group's number in float32, from the words that hold it."""
    BITS: tl.constexpr = TYPE.primitive_bitwidth
    fields = words >> (group * BITS % 32).to(tl.int32)
    if BITS == 32:
        values = fields.to(TYPE, bitcast=True)
    elif BITS == 16:
        values = fields.to(tl.int16).to(TYPE, bitcast=True)
    else:
        values = fields & 0xFF
    return values.to(tl.float32)


@triton.constexpr_function
def _gcd(first: int, second: int) -> int:
    return math.gcd(first, second)
