"""How kernels are declared."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl


def kernel(*aligned: str) -> Callable[[Callable[..., None]], Any]:
    """`triton.jit`, specialised only on constants and on the alignment of the named pointers.

    By default Triton compiles again whenever a count becomes 1 or a multiple of 16, or a table moves to an
    address of another alignment. All of those change from step to step.
    """

    def declare(function: Callable[..., None]) -> Any:
        varying = [
            name
            for name, parameter in inspect.signature(function).parameters.items()
            if name not in aligned and parameter.annotation is not tl.constexpr
        ]
        return triton.jit(function, do_not_specialize=varying, do_not_specialize_on_alignment=varying)

    return declare


def power_of_two(count: int) -> int:
    """The least one that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()
