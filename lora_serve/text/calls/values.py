"""A call's arguments between text and values."""

import ast
import json
import math
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from lora_serve.text.grammar import json_text
from lora_serve.text.tokenizer import Json

_MAX_DEPTH = 100
"""Of arrays and objects. Writing a value out again recurses."""
_MAX_REPAIRED_LENGTH = 64 << 10
"""The parser of cut JSON holds the GIL."""
_MAX_PYTHON_LENGTH = 1 << 10
"""A long enough text can overflow the stack of Python's own parser."""
_PYTHON_STARTS = ("True", "False", "None", "[", "{")


def _finite(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{text} is no number that JSON can hold")
    return number


# The hooks are Python functions, so that other threads get the GIL amid millions of numbers.
_decoder = json.JSONDecoder(
    parse_float=_finite, parse_constant=_finite, parse_int=lambda text: int(text)
)


def _decode_json(text: str) -> Any:
    """Parse JSON. Raises a `ValueError` if it is broken, or nested too deeply."""
    try:
        value = _decoder.decode(text)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    return _require_shallow(value)


def _require_shallow(value: Any) -> Any:
    level = [value]
    for _ in range(_MAX_DEPTH):
        level = [
            item
            for container in level
            if isinstance(container, dict | list)
            for item in (container.values() if isinstance(container, dict) else container)
        ]
        if not level:
            return value
    raise ValueError("nested too deeply")


def as_json(value: object) -> str:
    """Return JSON in which only half a surrogate pair is escaped, since UTF-8 has no such thing."""
    return json_text(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


def as_json_piece(text: str) -> str:
    """Return a text as it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def parse_object(text: str) -> dict[str, Any] | None:
    """Return the object that a JSON text spells, or None if it spells anything else."""
    with suppress(ValueError):
        value = _decode_json(text)
        return value if isinstance(value, dict) else None
    return None


def parse_bare_value(text: str) -> Any:
    """Return the value that a text spells in JSON or in Python, or else the text itself.

    Templates print `True` and `None` as Jinja does, and so their models write those too.
    """
    with suppress(ValueError):
        return _decode_json(text)
    # Python would warn of a bad escape.
    if text.startswith(_PYTHON_STARTS) and len(text) <= _MAX_PYTHON_LENGTH and "\\" not in text:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return _decode_json(json.dumps(ast.literal_eval(text)))
    return text


def arguments_object(arguments: str | Json) -> Json:
    """Return an earlier call's arguments as an object, whatever the client has sent back.

    Of a call that was cut off, that is as much as was written. Any other text becomes one argument.
    """
    if not isinstance(arguments, str):
        return arguments
    parsed = parse_object(arguments.strip() or "{}")
    if parsed is not None:
        return parsed
    if arguments.lstrip().startswith("{") and len(arguments) <= _MAX_REPAIRED_LENGTH:
        with suppress(ValueError):
            return _require_shallow(from_json(arguments, allow_partial="trailing-strings"))
    return {"arguments": arguments}
