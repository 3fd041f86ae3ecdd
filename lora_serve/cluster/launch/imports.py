"""Speeds up imports, which are most of the time that a process takes to start."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_QUIET_VARIABLE = "TRANSFORMERS_NO_ADVISORY_WARNINGS"


@contextmanager
def without_collection() -> Iterator[None]:
    """Pause the garbage collector within the block, and exempt the block's objects from it.

    Imports make a great many objects that stay, which the collector would visit again and again.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def import_transformers_without_torch() -> None:
    """Import transformers as if torch were not installed, for a process that only needs text.

    If transformers finds torch, it spends several seconds on importing it and the models' helpers.
    """
    if "torch" in sys.modules:
        return
    was_quiet = _QUIET_VARIABLE in os.environ
    os.environ.setdefault(_QUIET_VARIABLE, "1")  # or it warns that torch is missing
    sys.modules["torch"] = None  # type: ignore[assignment]  # Python's mark for an absent module
    try:
        import transformers  # noqa: F401
    finally:
        del sys.modules["torch"]
        if not was_quiet:
            del os.environ[_QUIET_VARIABLE]
