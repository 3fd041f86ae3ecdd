"""Widens quantised codes to float32, a line at a time. A line is one input of LINE_CODES outputs.

Each kind of code is widened in the way that takes the fewest instructions. That may leave a value
multiplied by a power of two, which changes no rounding, and which the product divides out last.
"""

from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from torch import Tensor

from lora_kernels.cpu.simd.emit import FEATURES, REGISTER_LANES, emit_splat, emit_widen_halves
from lora_kernels.cpu.simd.memory import FLOAT8, NIBBLES, Pointer, call, intrinsic
from lora_kernels.quantized import QuantizedWeight, pack_nibbles

LINE_CODES = 64

_WORDS_PER_LINE = 8
"""With 4 bits, nibble j of word i is the code of output 8 * j + i."""
_NIBBLES_PER_WORD = 8
SHUFFLES_BYTES = "+avx2" in FEATURES and REGISTER_LANES == 8
"""Whether a whole line is looked up byte by byte, which AVX2 does far faster than floats."""

_INT8, _INT16, _INT32 = map(ir.IntType, (8, 16, 32))
_FLOAT = ir.FloatType()
_NIBBLES = torch.arange(LINE_CODES) // _WORDS_PER_LINE
"""Which nibble of its word each output has."""


class Codes(NamedTuple):
    """Lines of codes. The types of the two pointers say of which kind they are."""

    lines: Pointer
    constants: Pointer
    """What `Widening.constants` holds."""


class Widening(NamedTuple):
    """How one kind of code is widened. Each output's comes out as gain * (value - midpoint)."""

    dtype: torch.dtype
    """Of the lines."""
    constants: Tensor | None
    midpoints: Tensor
    """Integers are converted as signed ones, so a code whose top bit is a sign has it flipped."""
    gains: Tensor

    @classmethod
    def of(cls, weight: QuantizedWeight) -> "Widening":
        zeros = torch.zeros(LINE_CODES, dtype=torch.uint8)
        ones = torch.ones(LINE_CODES)
        if weight.table is not None:
            # The table is followed by its first bytes, then its second bytes, and so on.
            planes = weight.table.view(torch.uint8).view(16, 4).T.flatten().view(torch.float32)
            return cls(torch.int32, torch.cat([weight.table, planes]), zeros, ones)
        if weight.bits == 4:
            # Each nibble is masked where it lies, and the last one ends in the word's sign.
            masks = (15 << 4 * _NIBBLES).int()
            midpoints = torch.where(masks < 0, 8, zeros)
            return cls(torch.int32, masks, midpoints, 16.0**_NIBBLES)
        if weight.codes.dtype == torch.float8_e4m3fn:
            return cls(torch.float8_e4m3fn, None, zeros, ones / 256)
        is_unsigned = weight.codes.dtype == torch.uint8
        return cls(torch.int8, None, zeros + 128 * is_unsigned, ones)

    def lay_out(self, codes: Tensor) -> Tensor:
        """Turn uint8 [..., LINE_CODES] codes, which have an element each, into lines."""
        codes = codes ^ self.midpoints
        if self.dtype == torch.int32:
            by_word = codes.unflatten(-1, (_NIBBLES_PER_WORD, _WORDS_PER_LINE)).mT
            codes = pack_nibbles(by_word).flatten(-2).contiguous()
        return codes.view(self.dtype)


@intrinsic
def line_bytes(_: Any, codes: Any) -> Any:
    """Return the size of a line of `Codes`, as a constant."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        has_nibbles = codes[0].dtype == NIBBLES
        return context.get_constant(types.intp, LINE_CODES // 2 if has_nibbles else LINE_CODES)

    return types.intp(codes), generate


@intrinsic
def widen_line(_: Any, target: Any, codes: Any, line: Any) -> Any:
    """target[:LINE_CODES] = the widened line of that number"""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        target, source, line = args
        values = emit_widen(builder, codes, source, line, line.type(0), LINE_CODES)
        builder.store(values, builder.bitcast(target, values.type.as_pointer()), align=4)
        return context.get_dummy_value()

    return types.none(target, codes, types.intp), generate


def emit_widen(builder: Any, kind: Any, codes: Any, line: Any, column: Any, num_lanes: int) -> Any:
    """Load and widen some of a line's codes, from `column` on. `kind` is the type of `codes`."""
    lines_type, constants_type = kind
    lines, constants = cgutils.unpack_tuple(builder, codes)
    if lines_type.dtype != NIBBLES:
        start = builder.add(builder.mul(line, line.type(LINE_CODES)), column)
        # A load for each register widens as it reads. A wider one would need shuffles.
        width = 16 if lines_type.dtype == FLOAT8 else REGISTER_LANES
        starts = [builder.add(start, start.type(lane)) for lane in range(0, num_lanes, width)]
        pieces = [_emit_load(builder, lines, first, _INT8, width) for first in starts]
        widen = _emit_widen_float8 if lines_type.dtype == FLOAT8 else _emit_widen_integers
        return _emit_concatenate(builder, [widen(builder, piece) for piece in pieces])

    first_word = builder.mul(line, line.type(_WORDS_PER_LINE))
    words = _emit_load(builder, lines, first_word, _INT32, _WORDS_PER_LINE)
    own_words = [lane % _WORDS_PER_LINE for lane in range(num_lanes)]
    if constants_type.dtype == types.int32:
        masks = _emit_load(builder, constants, column, _INT32, num_lanes)
        masked = builder.and_(_emit_shuffle(builder, words, words, own_words), masks)
        return _emit_widen_integers(builder, masked)
    if SHUFFLES_BYTES and num_lanes == LINE_CODES:
        return _emit_look_up_bytes(builder, words, constants)
    copies = _emit_shuffle(builder, words, words, own_words)
    return _emit_look_up_floats(builder, copies, constants, column)


def _emit_widen_integers(builder: Any, integers: Any) -> Any:
    return builder.sitofp(integers, ir.VectorType(_FLOAT, integers.type.count))


def _emit_widen_float8(builder: Any, octets: Any) -> Any:
    """Move the bits of e4m3 into a float16, whose exponent has one bit more."""
    num_lanes = octets.type.count
    shorts = ir.VectorType(_INT16, num_lanes)
    moved = builder.shl(builder.sext(octets, shorts), shorts([7] * num_lanes))
    without_second_sign = builder.and_(moved, shorts([~0x4000] * num_lanes))
    return emit_widen_halves(builder, without_second_sign)


def _emit_look_up_floats(builder: Any, words: Any, table: Any, column: Any) -> Any:
    """Look each lane up by itself, which LLVM turns into a permutation where the host has one."""
    num_lanes = words.type.count
    entries = _emit_load(builder, table, _INT32(0), _FLOAT, 16)
    first_bit = builder.mul(builder.udiv(column, column.type(_WORDS_PER_LINE)), column.type(4))
    first_bits = builder.add(
        emit_splat(builder, builder.trunc(first_bit, _INT32), num_lanes),
        # No torch here: this may be compiled in the warm-up, which refuses its calls.
        words.type([4 * (lane // _WORDS_PER_LINE) for lane in range(num_lanes)]),
    )
    codes = builder.and_(builder.lshr(words, first_bits), words.type([15] * num_lanes))
    values = ir.Constant(ir.VectorType(_FLOAT, num_lanes), None)
    for lane in map(_INT32, range(num_lanes)):
        value = builder.extract_element(entries, builder.extract_element(codes, lane))
        values = builder.insert_element(values, value, lane)
    return values


def _emit_look_up_bytes(builder: Any, words: Any, table: Any) -> Any:
    """Look up each of the four bytes of 32 floats at once, and then weave the bytes together.

    AVX2's shuffles work within each half of a register, and so does every step here.
    """
    octets = ir.VectorType(_INT8, 32)
    planes = [_emit_load(builder, table, _INT32(start), _INT8, 16) for start in range(64, 128, 16)]
    planes = [_emit_shuffle(builder, plane, plane, [*range(16)] * 2) for plane in planes]
    # Transposing each half's 4 x 4 bytes undoes in advance what the weaving does to their order.
    transposed = [half + 4 * (i % 4) + i // 4 for half in (0, 16) for i in range(16)]
    pairs = builder.bitcast(words, octets)
    pairs = _emit_shuffle(builder, pairs, pairs, transposed)

    by_nibble = []
    for codes in (builder.and_(pairs, octets([15] * 32)), builder.lshr(pairs, octets([4] * 32))):
        found = [call(builder, "llvm.x86.avx2.pshuf.b", octets, plane, codes) for plane in planes]
        low_halves = _emit_weave(builder, found[0], found[1])
        high_halves = _emit_weave(builder, found[2], found[3])
        first = _emit_weave(builder, low_halves[0], high_halves[0])
        second = _emit_weave(builder, low_halves[1], high_halves[1])
        by_nibble.append([*first, *second])

    registers = [register for pair in zip(*by_nibble, strict=True) for register in pair]
    return builder.bitcast(_emit_concatenate(builder, registers), ir.VectorType(_FLOAT, LINE_CODES))


def _emit_weave(builder: Any, low: Any, high: Any) -> list[Any]:
    """Pair two registers' elements into two registers of wider ones, as x86's unpacks do."""
    count = low.type.count
    wider = ir.VectorType(ir.IntType(2 * low.type.element.width), count // 2)
    woven = []
    for first in (0, count // 4):
        taken = [half + first + i for half in (0, count // 2) for i in range(count // 4)]
        order = [index for lane in taken for index in (lane, count + lane)]
        woven.append(builder.bitcast(_emit_shuffle(builder, low, high, order), wider))
    return woven


def _emit_concatenate(builder: Any, vectors: list[Any]) -> Any:
    while len(vectors) > 1:
        both = list(range(2 * vectors[0].type.count))
        neighbours = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [_emit_shuffle(builder, left, right, both) for left, right in neighbours]
    return vectors[0]


def _emit_shuffle(builder: Any, left: Any, right: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.VectorType(_INT32, len(order))(order))


def _emit_load(builder: Any, array: Any, start: Any, element: Any, count: int) -> Any:
    """Load array[start : start + count], taking `array` for one of `element`."""
    first = builder.gep(builder.bitcast(array, element.as_pointer()), [start])
    return builder.load(builder.bitcast(first, ir.VectorType(element, count).as_pointer()), align=1)
