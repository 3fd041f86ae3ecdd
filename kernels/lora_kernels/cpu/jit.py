"""How the kernels are compiled, cached and spread over threads."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core.caching import FunctionCache

from lora_kernels.cpu.memory import Pointer, fetch_and_increment, park

Thread = tuple[int, int, Pointer]
"""Its number, how many there are, and a counter that they share."""

_HERE = Path(__file__).parent
_SOURCES = sorted([*_HERE.glob("*.py"), *_HERE.parent.glob("*.py")])
_VERSION = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()


class _PackageCache(FunctionCache):
    """numba watches only a function's own file, and would keep code inlined from files that have changed."""

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        return sig, codegen.magic_tuple(), _VERSION


def routine(function: Callable[..., Any]) -> Any:
    """Code that only kernels call."""
    return numba.njit(function, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Callers pass a thread count in place of the first parameter. Each thread then runs `function`."""
    work = routine(function)

    def launch(threads: int, *arguments: Any) -> None:
        task, counter = park(arguments), park(np.int64(0))
        for thread in numba.prange(threads):
            work((np.int64(thread), threads, counter), *task[0])

    launch.__qualname__ = f"launch_{function.__name__}"
    compiled: Any = numba.njit(launch, nogil=True, parallel=True)
    compiled._cache = _PackageCache(launch)
    return compiled


@routine
def share(thread: Thread, items: int) -> range:
    """This thread's part of items that all cost the same."""
    return range(items * thread[0] // thread[1], items * (thread[0] + 1) // thread[1])


@routine
def claim(thread: Thread) -> int:
    """The next item that no thread has taken, for items whose costs differ."""
    return fetch_and_increment(thread[2])
