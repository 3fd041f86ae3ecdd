"""Widens quantised codes to float32, a line at a time. A line is one input of LINE_CODES outputs.

Each kind of code is widened in the way that takes the fewest instructions. That may leave a value
multiplied by a power of two, which changes no rounding, and which the product divides out last.
"""

from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from lora_kernels.cpu.simd.emit import FEATURES, REGISTER_LANES, emit_widen_halves
from lora_kernels.cpu.simd.memory import FLOAT8, NIBBLES, Pointer, call, intrinsic
from lora_kernels.quantized import QuantizedWeight, pack_nibbles

LINE_CODES = 64

_WORDS_PER_LINE = 8
"""With 4 bits, nibble j of word i is the code of output 8 * j + i."""
_NIBBLES_PER_WORD = 8
_SHUFFLES_BYTES = "+avx2" in FEATURES and REGISTER_LANES == 8
"""AVX2 looks bytes up three times as fast as floats. AVX-512 has the table in one register."""

_INT8, _INT16, _INT32 = map(ir.IntType, (8, 16, 32))
_FLOATS = ir.VectorType(ir.FloatType(), LINE_CODES)


class Codes(NamedTuple):
    """Lines of codes. The types of the two fields say of which kind they are."""

    lines: Pointer
    table: tuple[Pointer, ...]
    """The table as `lay_out_table` returns it, or nothing."""


def lay_out_lines(codes: Tensor, bits: int) -> Tensor:
    """Turn [..., LINE_CODES] codes, which have an element each, into lines."""
    if bits == 8:
        return codes
    by_word = codes.unflatten(-1, (_NIBBLES_PER_WORD, _WORDS_PER_LINE)).mT
    return pack_nibbles(by_word).flatten(-2).contiguous().view(torch.int32)


def lay_out_table(table: Tensor) -> Tensor:
    """Return the sixteen floats, or else their first bytes, then their second bytes, and so on."""
    if _SHUFFLES_BYTES:
        return table.view(torch.uint8).view(16, 4).T.flatten().view(torch.float32)
    return table.clone()


def widening_gains(weight: QuantizedWeight) -> Tensor:
    """Return the power of two by which each of a line's widened codes exceeds its value."""
    if weight.codes.dtype == torch.float8_e4m3fn:
        return torch.full((LINE_CODES,), 2.0**-8)
    if weight.bits == 8 or weight.table is not None:
        return torch.ones(LINE_CODES)
    return torch.tensor([2.0 ** _nibble_place(output).kept for output in range(LINE_CODES)])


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
        values = emit_widen_line(builder, codes, source, line)
        builder.store(values, builder.bitcast(target, _FLOATS.as_pointer()), align=4)
        return context.get_dummy_value()

    return types.none(target, codes, types.intp), generate


def emit_widen_line(builder: Any, kind: Any, codes: Any, line: Any) -> Any:
    """Load and widen one line of `codes`, whose numba type is `kind`."""
    lines_type, table_type = kind
    lines = builder.extract_value(codes, 0)
    if lines_type.dtype != NIBBLES:
        octets = _emit_load(builder, lines, line, _INT8, LINE_CODES)
        if lines_type.dtype == FLOAT8:
            return _emit_widen_float8(builder, octets)
        return builder.sitofp(octets, _FLOATS)

    words = _emit_load(builder, lines, line, _INT32, _WORDS_PER_LINE)
    if not table_type:
        return _emit_widen_nibbles(builder, words)
    table = builder.extract_value(codes, [1, 0])
    look_up = _emit_look_up_bytes if _SHUFFLES_BYTES else _emit_look_up_floats
    return look_up(builder, words, table)


class _NibblePlace(NamedTuple):
    """A nibble's first bit in its word, as the part that is shifted away and the part kept."""

    shifted: int
    kept: int


def _nibble_place(output: int) -> _NibblePlace:
    """Leave each nibble where it lies, but for the last, whose top bit would be read as a sign."""
    first_bit = 4 * (output // _WORDS_PER_LINE)
    return _NibblePlace(first_bit, 0) if first_bit == 28 else _NibblePlace(0, first_bit)


def _emit_widen_nibbles(builder: Any, words: Any) -> Any:
    places = [_nibble_place(output) for output in range(LINE_CODES)]
    copies = _emit_copies(builder, words)
    shifted = builder.lshr(copies, copies.type([place.shifted for place in places]))
    masked = builder.and_(shifted, copies.type([15 << place.kept for place in places]))
    return builder.sitofp(masked, _FLOATS)


def _emit_widen_float8(builder: Any, octets: Any) -> Any:
    """Move the bits of e4m3 into a float16, whose exponent has one bit more."""
    shorts = ir.VectorType(_INT16, LINE_CODES)
    moved = builder.shl(builder.sext(octets, shorts), shorts([7] * LINE_CODES))
    without_second_sign = builder.and_(moved, shorts([~0x4000] * LINE_CODES))
    return emit_widen_halves(builder, without_second_sign)


def _emit_look_up_floats(builder: Any, words: Any, table: Any) -> Any:
    """Look each lane up by itself, which LLVM turns into a permutation where the host has one."""
    entries = _emit_load(builder, table, _INT32(0), ir.FloatType(), 16)
    copies = _emit_copies(builder, words)
    first_bits = [4 * (output // _WORDS_PER_LINE) for output in range(LINE_CODES)]
    shifted = builder.lshr(copies, copies.type(first_bits))
    codes = builder.and_(shifted, copies.type([15] * LINE_CODES))
    values = ir.Constant(_FLOATS, None)
    for lane in map(_INT32, range(LINE_CODES)):
        value = builder.extract_element(entries, builder.extract_element(codes, lane))
        values = builder.insert_element(values, value, lane)
    return values


def _emit_look_up_bytes(builder: Any, words: Any, table: Any) -> Any:
    """Look up each of the four bytes of 32 floats at once, and then weave the bytes together.

    AVX2's shuffles work within each half of a register, and so does every step here.
    """
    octets = ir.VectorType(_INT8, 32)
    planes = [_emit_load(builder, table, _INT32(i), _INT8, 16) for i in range(4)]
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
    while len(registers) > 1:
        both = list(range(2 * registers[0].type.count))
        neighbours = zip(registers[::2], registers[1::2], strict=True)
        registers = [_emit_shuffle(builder, left, right, both) for left, right in neighbours]
    return builder.bitcast(registers[0], _FLOATS)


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


def _emit_copies(builder: Any, words: Any) -> Any:
    """Give each output the word that holds its nibble."""
    return _emit_shuffle(builder, words, words, [*range(_WORDS_PER_LINE)] * _NIBBLES_PER_WORD)


def _emit_shuffle(builder: Any, left: Any, right: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.VectorType(_INT32, len(order))(order))


def _emit_load(builder: Any, start: Any, index: Any, element: Any, count: int) -> Any:
    """Load the vector of that index, in an array of vectors."""
    vectors = builder.bitcast(start, ir.VectorType(element, count).as_pointer())
    return builder.load(builder.gep(vectors, [index]), align=1)
