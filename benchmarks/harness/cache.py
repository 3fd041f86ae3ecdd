"""Things that are slow to make are made once, under ~/.cache/lora-serve."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

ROOT = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lora-serve"


def cached(name: str, make: Callable[[Path], object]) -> Path:
    """Return the folder `name`, which `make` fills on first use. If cut short, it starts anew."""
    folder = ROOT / name
    if not folder.exists():
        print(f"Preparing {folder}", flush=True)
        partial = folder.with_name(f"{folder.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        make(partial)
        partial.rename(folder)
    return folder
