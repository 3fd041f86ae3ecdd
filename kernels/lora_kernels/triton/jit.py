"""How the kernels are declared, and a check that Triton can build them."""

import inspect
from collections.abc import Callable
from functools import partial

import triton
import triton.language as tl

INTERPRETED = not isinstance(tl.sum, triton.JITFunction)
"""Triton reads TRITON_INTERPRET as each function is defined, its own first of all."""
ELEMENTS_PER_PROGRAM = 1024
"""That is one 128-bit load by each thread of four warps."""


class Kernel:
    """A `triton.jit` that is specialised only on constants, and on the `aligned` pointers.

    By default Triton compiles again whenever a count becomes 1 or a multiple of 16, or a table
    moves to an address of another alignment. All of those change from step to step.
    """

    def __init__(self, function: Callable[..., None], aligned: tuple[str, ...]) -> None:
        self.name = function.__name__
        varying = [
            name
            for name, parameter in inspect.signature(function).parameters.items()
            if name not in aligned and parameter.annotation is not tl.constexpr
        ]
        self._jit = triton.jit(
            function, do_not_specialize=varying, do_not_specialize_on_alignment=varying
        )

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        # Whether multiplies and adds are fused by default depends on Triton's version.
        return partial(self._jit[grid], enable_fp_fusion=True)


def kernel(*aligned: str) -> Callable[[Callable[..., None]], Kernel]:
    """Declare a `Kernel`, naming the pointers that are aligned for 128-bit loads."""
    return partial(Kernel, aligned=aligned)


@triton.jit
def _nothing(unused: tl.int32) -> None:
    pass


def require_toolchain() -> None:
    """Launch an empty kernel, so that a missing compiler shows before any weights are loaded."""
    try:
        _nothing[1,](0)
    except Exception as error:
        raise RuntimeError(
            f"Triton cannot build and launch a kernel ({type(error).__name__}: {error}). "
            "It needs a C compiler, Python's headers (on Debian: gcc and python3-dev), "
            "the driver's libcuda.so.1, and a TRITON_CACHE_DIR that it can write to"
        ) from error


def power_of_two(count: int) -> int:
    """Return the least power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()
