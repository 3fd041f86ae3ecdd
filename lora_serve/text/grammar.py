"""JSON schemas as llguidance grammars. `sandbox.grammars` checks each before an engine sees it."""

import io
import json

from lora_serve.errors import RequestError
from lora_serve.text.tokenizer import Json

MAX_GRAMMAR_BYTES = 1 << 20

# With free whitespace, a small model can pad a reply for ever and never close it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_text(value: object, *, ensure_ascii: bool = True) -> str:
    """Return the text of `json.dumps`, without holding the GIL over millions of numbers."""
    text = io.StringIO()
    for fragment in json.JSONEncoder(ensure_ascii=ensure_ascii).iterencode(value):
        text.write(fragment)
    return text.getvalue()


def json_rule(schema: Json) -> str:
    """Return the right-hand side of a Lark rule that matches the schema's values."""
    return "%json " + json_text({**schema, "x-guidance": _LAYOUT})


def json_grammar(schema: Json) -> str:
    """Return the grammar of a reply that is one of the schema's values."""
    return within_limit(f"start: {json_rule(schema)}", "response_format")


def within_limit(grammar: str, param: str) -> str:
    """Return the grammar, or refuse it for its size."""
    if len(grammar) > MAX_GRAMMAR_BYTES:
        raise RequestError(f"{param} is larger than the limit of {MAX_GRAMMAR_BYTES} bytes", param)
    return grammar
