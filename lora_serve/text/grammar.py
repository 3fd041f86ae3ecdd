"""JSON schemas as llguidance grammars, checked before an engine sees them."""

import json
import subprocess
import sys
from functools import lru_cache
from pathlib import Path

from lora_serve.errors import RequestError
from lora_serve.text.tokenizer import Json

MAX_GRAMMAR_BYTES = 1 << 20
MAX_COMPILE_SECONDS = 10

# With free whitespace, a small model can pad a reply for ever and never close it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: Json) -> str:
    """The right-hand side of a Lark rule that matches the schema's values."""
    return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT})


def json_grammar(schema: Json, param: str = "response_format") -> str:
    """Blocks while the grammar is compiled."""
    return checked(f"start: {json_rule(schema)}", param)


def checked(grammar: str, param: str) -> str:
    """`grammar`, if it compiles. Otherwise a `RequestError` that blames `param`."""
    if len(grammar) > MAX_GRAMMAR_BYTES:
        raise RequestError(f"{param} is larger than the limit of {MAX_GRAMMAR_BYTES} bytes", param)
    if (verdict := _trial(grammar)) != "ok":
        raise RequestError(f"{param} cannot be enforced: {verdict}", param)
    return grammar


@lru_cache(maxsize=128)
def _trial(grammar: str) -> str:
    command = [sys.executable, "-P", str(Path(__file__).with_name("grammar_trial.py"))]
    try:
        child = subprocess.run(
            command, input=grammar.encode(), capture_output=True, timeout=MAX_COMPILE_SECONDS
        )
    except subprocess.TimeoutExpired:
        # Raised, so that it is not remembered: the machine may only have been busy.
        raise RequestError(f"the schema takes over {MAX_COMPILE_SECONDS} s to compile") from None
    # llguidance follows its reason with a listing of the grammar.
    reason = child.stdout.decode(errors="replace").partition("\n   1 |")[0]
    return " ".join(reason.split())[:400] or "it is too deeply nested or too large to compile"
