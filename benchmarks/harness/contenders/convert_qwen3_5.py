"""Runs llama.cpp's converter on a Qwen3.5, but leaves the delta nets' projections apart.

It would merge them, and llama-server then refuses any LoRA on them. The first argument is the
converter's path, and the rest are its own.
"""

import runpy
import sys
from importlib import import_module
from pathlib import Path

if __name__ == "__main__":
    converter = Path(sys.argv.pop(1))
    sys.path[:0] = [str(converter.parent), str(converter.parent / "gguf-py")]
    import_module("conversion.qwen").Qwen3_5TextModel._SHARED_INPUT_MERGES = ()
    sys.argv.append("--no-mtp")  # The draft head is not in the weights.
    runpy.run_path(str(converter), run_name="__main__")
