"""Quicker imports, which are most of a start."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch


@contextmanager
def without_collection() -> Iterator[None]:
    """Imports make a great many objects that stay. The collector would visit them again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def import_transformers_without_torch() -> None:
    """If transformers finds torch, it spends several seconds on importing it and the models' helpers."""
    if "torch" in sys.modules:
        return
    sys.modules["torch"] = None  # type: ignore[assignment]  # Python's mark for a module that is absent
    try:
        with patch.dict(os.environ, TRANSFORMERS_NO_ADVISORY_WARNINGS="1"):
            import transformers  # noqa: F401
    finally:
        del sys.modules["torch"]
