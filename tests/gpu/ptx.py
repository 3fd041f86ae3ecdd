"""Runs the few PTX instructions that the kernels have inline, as NVIDIA's manual defines them."""

import numpy as np


def run(source, argument):
    """Return `$0` of a snippet, for each uint32 of `argument` as its `$1`."""
    registers = {"$1": argument}
    for statement in source.strip("{ ;}").split("; "):
        name, _, operands = statement.partition(" ")
        if name != ".reg":
            target, *sources = operands.split(", ")
            values = [
                registers[text] if text in registers else np.uint32(int(text, 0))
                for text in sources
            ]
            registers[target] = _INSTRUCTIONS[name](*values)
    return registers["$0"]


def _lop3(a, b, c, truth_table):
    """Bit 4a + 2b + c of the table is the result for those three bits."""
    result = np.zeros_like(a)
    for row in range(8):
        if truth_table >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def _prmt(a, b, selectors):
    """Each of four nibbles picks a byte of b:a. With its top bit set, it spreads that byte's."""
    result = np.uint32(0)
    for place in range(4):
        selector = selectors >> 4 * place & 15
        byte = np.where(selector & 4, b, a) >> 8 * (selector & 3) & 255
        byte = np.where(selector & 8, (byte >> 7) * 255, byte)
        result = result | byte.astype(np.uint32) << 8 * place
    return result


_INSTRUCTIONS = {
    "and.b32": np.bitwise_and,
    "shr.b32": np.right_shift,
    "lop3.b32": _lop3,
    "prmt.b32": _prmt,
}
