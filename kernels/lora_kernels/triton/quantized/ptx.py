"""The few machine instructions that turn 4-bit codes into 16-bit floats, two at a time.

An H100 can issue about five instructions for each 4-bit weight that its memory delivers. Triton's
own shifts and casts take one weight at a time, and need seven or more.

Each snippet reads a register of two halfwords, `$1`, and writes a register of two floats, `$0`. No
half of the result depends on the other halfword, so it does not matter which two Triton pairs.
"""

import torch

BIASES = {torch.float16: 1024.0, torch.bfloat16: 128.0}
"""The floats whose last bit is worth 1. A code in the low bits of one adds itself to it."""
_AND_THEN_OR = 0xEA
"""The truth table of (a & b) | c, for `lop3`."""


def unpackers(table: tuple[float, ...] | None, dtype: torch.dtype) -> tuple[str, ...]:
    """Return a snippet for each plane. It makes table[code], or without a table bias + code."""
    planes = [
        _add_to_bias(plane, dtype) if table is None else _look_up(plane, table, dtype)
        for plane in range(4)
    ]
    return tuple("{ " + "; ".join(instructions) + "; }" for instructions in planes)


def _add_to_bias(plane: int, dtype: torch.dtype) -> list[str]:
    two_biases = _bytes_of((BIASES[dtype],) * 2, dtype)
    return [
        ".reg .b32 shifted",
        f"shr.b32 shifted, $1, {4 * plane}",
        f"lop3.b32 $0, shifted, 0x000f000f, {_word(two_biases)}, {_AND_THEN_OR}",
    ]


def _look_up(plane: int, table: tuple[float, ...], dtype: torch.dtype) -> list[str]:
    """Look four codes up at once with `prmt`, in which each of four nibbles picks one of 8 bytes.

    A code's low three bits pick from both halves of the table, and its top bit picks between the
    two. That is done for the floats' low bytes, and again for their high bytes. The assembler
    merges what the planes have in common.
    """
    shift = 16 * (plane // 2)
    instructions = [
        ".reg .b32 codes, places, halves, first, second, low, high",
        "prmt.b32 codes, $1, 0, 0x3120",  # Both halfwords' planes 0 and 1, and then 2 and 3.
        "and.b32 places, codes, 0x77777777",
        "shr.b32 halves, codes, 1",
        f"lop3.b32 halves, halves, 0x44444444, 0x32103210, {_AND_THEN_OR}",
        f"shr.b32 places, places, {shift}",
        f"shr.b32 halves, halves, {shift}",
    ]
    floats = _bytes_of(table, dtype)
    for target, entries in ("low", floats[0::2]), ("high", floats[1::2]):
        instructions += [
            f"prmt.b32 first, {_word(entries[0:4])}, {_word(entries[4:8])}, places",
            f"prmt.b32 second, {_word(entries[8:12])}, {_word(entries[12:16])}, places",
            f"prmt.b32 {target}, first, second, halves",
        ]
    own_two = "0x7351" if plane % 2 else "0x6240"
    return [*instructions, f"prmt.b32 $0, low, high, {own_two}"]


def _bytes_of(values: tuple[float, ...], dtype: torch.dtype) -> bytes:
    return bytes(torch.tensor(values, dtype=dtype).view(torch.uint8).tolist())


def _word(four_bytes: bytes) -> str:
    return f"0x{int.from_bytes(four_bytes, 'little'):08x}"
