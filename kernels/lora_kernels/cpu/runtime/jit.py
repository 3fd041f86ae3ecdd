"""How the kernels are compiled and cached."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numba
from numba import types
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc

from lora_kernels.cpu.simd.memory import Pointer


class Part(NamedTuple):
    """One of the parts into which a launch is cut, to run at the same time as the others."""

    number: int
    num_parts: int
    counters: Pointer
    """Shared by the launch's parts, and zero at its start."""


Kernel = Callable[..., None]
"""Takes a `Part`, and then what it was launched with, but with a pointer for each tensor."""

_INTERNAL: dict[str, Any] = {
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}
_CPU_FOLDER = Path(__file__).parents[1]
_SOURCES = sorted([*_CPU_FOLDER.rglob("*.py"), *_CPU_FOLDER.parent.glob("*.py")])
_VERSION = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()


class _PackageCache(FunctionCache):
    """Keys compiled code by the source of the whole package.

    numba watches only a function's own file, and would keep code inlined from a changed one.
    """

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        # As text, or an old index would fail to unpickle once a view that it names is renamed.
        return str(sig), codegen.magic_tuple(), _VERSION


def routine(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call."""
    return numba.njit(function, **_INTERNAL)


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a routine into each of its callers, for that caller's constants."""
    return numba.njit(function, forceinline=True, **_INTERNAL)


def parallel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile a function that Python calls, and that runs a `prange` without the GIL."""
    compiled: Any = numba.njit(function, nogil=True, parallel=True)
    compiled._cache = _PackageCache(function)
    return compiled


@cache
def entry_point(kernel: Kernel, argument_types: types.BaseTuple) -> CFunc:
    """Compile a kernel into a C function, which takes the kernel's arguments in a struct."""
    work = routine(kernel)

    def enter(number: int, num_parts: int, counters: Pointer, arguments: Pointer) -> None:
        work(Part(number, num_parts, counters), *arguments[0])

    enter.__qualname__ = f"enter_{kernel.__name__}"
    parameters = (
        types.int64,
        types.int64,
        types.CPointer(types.int64),
        types.CPointer(argument_types),
    )
    compiled: Any = CFunc(enter, (parameters, types.none), locals={}, options={})
    compiled._cache = _PackageCache(enter)
    compiled.compile()
    return compiled
