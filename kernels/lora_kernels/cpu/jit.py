"""How the kernels are compiled and cached, and how each divides its work."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc

from lora_kernels.cpu.memory import Pointer, fetch_and_increment

Part = tuple[int, int, Pointer]
"""A launch is cut into parts that run at once. This is one's number, their count, and shared counters."""
LINE_WORDS = 8
"""Counters lie a cache line apart. There is one for each two parts."""
Kernel = Callable[..., None]
"""Takes a `Part`, and then numbers and tuples of numbers."""

_INTERNAL: dict[str, Any] = {
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}
_HERE = Path(__file__).parent
_SOURCES = sorted([*_HERE.glob("*.py"), *_HERE.parent.glob("*.py")])
_VERSION = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()


class _PackageCache(FunctionCache):
    """numba watches only a function's own file, and would keep code inlined from files that have changed."""

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        return sig, codegen.magic_tuple(), _VERSION


def routine(function: Callable[..., Any]) -> Any:
    """Code that only kernels call."""
    return numba.njit(function, **_INTERNAL)


def inlined(function: Callable[..., Any]) -> Any:
    """A routine that is compiled into each caller, for that caller's constants."""
    return numba.njit(function, forceinline=True, **_INTERNAL)


def parallel(function: Callable[..., None]) -> Callable[..., None]:
    compiled: Any = numba.njit(function, nogil=True, parallel=True)
    compiled._cache = _PackageCache(function)
    return compiled


@cache
def entry_point(kernel: Kernel, arguments: types.BaseTuple) -> CFunc:
    """The kernel as a C function, which takes its arguments in a struct."""
    work = routine(kernel)

    def enter(part: int, parts: int, counter: Pointer, struct: Pointer) -> None:
        work((part, parts, counter), *struct[0])

    enter.__qualname__ = f"enter_{kernel.__name__}"
    parameters = types.int64, types.int64, types.CPointer(types.int64), types.CPointer(arguments)
    compiled: Any = CFunc(enter, (parameters, types.none), locals={}, options={})
    compiled._cache = _PackageCache(enter)
    compiled.compile()
    return compiled


@routine
def share(part: Part, items: int) -> range:
    """This part's share of items that all cost the same."""
    return range(items * part[0] // part[1], items * (part[0] + 1) // part[1])


@routine
def claim(part: Part) -> int:
    """The next item that no part has taken, for items whose costs differ."""
    return fetch_and_increment(part[2])


@routine
def walk(part: Part, items: int) -> tuple[range, Pointer]:
    """Two parts walk towards each other, so each knows its next item and a slow one does less.

    Take an item of the range only while `fetch_and_increment` of the counter is below the range's length.
    """
    pair, is_second = divmod(part[0], 2)
    low, high = items * 2 * pair // part[1], items * min(2 * pair + 2, part[1]) // part[1]
    return range(high - 1, low - 1, -1) if is_second else range(low, high), part[
        2
    ] + pair * LINE_WORDS
