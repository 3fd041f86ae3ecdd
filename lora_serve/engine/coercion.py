"""Turns a caller's numbers into Python's own, the only kind that the step loop may meet."""

import operator
from contextlib import suppress
from typing import Any

from lora_serve.errors import RequestError

_MAX_INTEGER_BITS = 2048
"""Python refuses to print much longer integers."""


def as_integer(value: Any, name: str) -> int:
    """Convert an integer, also numpy's or torch's, or a whole float such as 40.0."""
    try:
        number = int(operator.index(value))
    except TypeError:
        real = _as_float_or_none(value)
        if real is None or not real.is_integer():
            raise RequestError(f"{name} must be an integer, got {describe(value)}", name) from None
        number = int(real)
    if number.bit_length() > _MAX_INTEGER_BITS:
        raise RequestError(f"{name} must have at most {_MAX_INTEGER_BITS} bits", name)
    return number


def as_float(value: Any, name: str) -> float:
    real = _as_float_or_none(value)
    if real is None:
        raise RequestError(f"{name} must be a number, got {describe(value)}", name)
    return real


def describe(value: object) -> str:
    """Describe a value of any size in a few words, for an error message."""
    if value is None or isinstance(value, str | float):
        return f"{value!r:.40}"
    return f"a value of type {type(value).__name__}"


def _as_float_or_none(value: Any) -> float | None:
    if not isinstance(value, str | bytes) and hasattr(value, "__float__"):
        with suppress(TypeError, ValueError, OverflowError, RuntimeError):
            return float(value)
    return None
