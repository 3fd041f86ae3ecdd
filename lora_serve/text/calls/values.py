"""A call's arguments between text and values."""

import ast
import json
from contextlib import suppress
from typing import Any, NoReturn

from pydantic_core import from_json

from lora_serve.text.grammar import json_text
from lora_serve.text.tokenizer import Json

_MAX_REPAIRED_LENGTH = 64 << 10
"""The parsers of anything but whole JSON hold the GIL."""


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


# The hooks are Python functions, so that other threads get the GIL amid millions of numbers.
_decode_json = json.JSONDecoder(
    parse_float=lambda text: float(text),
    parse_int=lambda text: int(text),
    parse_constant=_refuse_constant,
).decode


def as_json(value: object) -> str:
    """Return JSON in which only half a surrogate pair is escaped, since UTF-8 has no such thing."""
    return json_text(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


def as_json_piece(text: str) -> str:
    """Return a text as it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def parse_object(text: str) -> dict[str, Any] | None:
    """Return the object that a JSON text spells, or None if it spells anything else."""
    with suppress(ValueError, RecursionError):
        value = _decode_json(text)
        return value if isinstance(value, dict) else None
    return None


def parse_bare_value(text: str) -> Any:
    """Return the value that a text spells in JSON or in Python, or else the text itself.

    Templates print `True` and `None` as Jinja does, and so their models write those too.
    """
    with suppress(ValueError, RecursionError):
        return _decode_json(text)
    if len(text) <= _MAX_REPAIRED_LENGTH and "\\" not in text:  # Python warns of a bad escape
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return _decode_json(json.dumps(ast.literal_eval(text.strip())))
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
            return from_json(arguments, allow_partial="trailing-strings")
    return {"arguments": arguments}
