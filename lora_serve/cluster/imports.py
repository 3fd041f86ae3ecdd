"""A quicker start for processes that handle text and configs, and no tensors."""

import os
import sys
from unittest.mock import patch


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
