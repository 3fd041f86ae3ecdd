"""The chat template of a vision model's processor, which may not be that of its tokenizer."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from lora_serve.checkpoint.families import WRAPPERS
from lora_serve.checkpoint.files import CONFIG, read_json

PROCESSOR_FILES = ("processor_config.json", "chat_template.json")
"""Where a processor looks for its template, in order, before it reads chat_template.jinja."""


def has_processor(folder: Path) -> bool:
    """Tell whether the folder is a vision model's. Any other's processor files are left-overs."""
    return _read_if_present(folder / CONFIG).get("model_type") in WRAPPERS


def read_processor_template(folder: Path) -> str | None:
    """Return the template of a vision model, if it is in a file that no tokenizer reads."""
    if not has_processor(folder):
        return None
    return find_processor_template(lambda name: _read_if_present(folder / name))


def find_processor_template(read: Callable[[str], dict[str, Any]]) -> str | None:
    """Look through `PROCESSOR_FILES`. `read` gives a file's settings, and none if it is absent."""
    for name in PROCESSOR_FILES:
        template = read(name).get("chat_template")
        if template and isinstance(template, str):
            return template
    return None


def _read_if_present(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
