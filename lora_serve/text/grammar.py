"""Writing llguidance's Lark grammars. `sandbox.grammars` checks each before an engine sees it."""

import io
import json
import re

from lora_serve.errors import RequestError
from lora_serve.text.tokenizer import Json
from lora_serve.text.vocabulary import Vocabulary

MAX_GRAMMAR_BYTES = 1 << 20

# With free whitespace, a small model can pad a reply for ever and never close it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_TAG = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")


def json_text(value: object, *, ensure_ascii: bool = True) -> str:
    """Return the text of `json.dumps`, without holding the GIL over millions of numbers."""
    text = io.StringIO()
    for fragment in json.JSONEncoder(ensure_ascii=ensure_ascii).iterencode(value):
        text.write(fragment)
    return text.getvalue()


def json_grammar(schema: Json) -> str:
    """Return the grammar of a reply that is one of the schema's values, and nothing else."""
    grammar = f"start: {_json_rule(schema)}"
    _check_length(len(grammar), "response_format")
    return grammar


def _json_rule(schema: Json) -> str:
    return "%json " + json_text({**schema, "x-guidance": _LAYOUT})


def _check_length(length: int, param: str) -> None:
    if length > MAX_GRAMMAR_BYTES:
        raise RequestError(f"{param} is larger than the limit of {MAX_GRAMMAR_BYTES} bytes", param)


def literal(text: str) -> str:
    """Return the expression of exactly this text."""
    return json.dumps(text) if text else ""


def tag_token(vocabulary: Vocabulary, tag: str) -> tuple[int | None, str]:
    """Return the id of the token that a tag begins with, if there is one, and the tag's rest."""
    match = _TAG.match(tag)
    token_id = vocabulary.token_id(match[0]) if match else None
    return (token_id, tag[match.end() :]) if match and token_id is not None else (None, tag)


class Rules:
    """Collects a grammar's rules. The terminal `TEXT` is any text, with no added token in it.

    Each method returns an expression to use in other rules. `param` is the request's field that
    is blamed for a grammar over the limit.
    """

    def __init__(self, vocabulary: Vocabulary, param: str) -> None:
        self._vocabulary = vocabulary
        self._param = param
        self._lines = [r"TEXT: /(.|\n)*/"]
        self._length = 0
        self._num_names = 0
        self._lazy_names: dict[str, str] = {}

    def new_name(self) -> str:
        self._num_names += 1
        return f"rule_{self._num_names}"

    def add(self, expression: str, name: str | None = None) -> str:
        """Add a rule, and return its name."""
        name = name or self.new_name()
        self._lines.append(f"{name}: {expression}")
        self._length += len(self._lines[-1])
        _check_length(self._length, self._param)
        return name

    def lazy(self, terminals: str) -> str:
        """Match the shortest text that fits some terminals in a row."""
        if terminals not in self._lazy_names:
            name = self._lazy_names[terminals] = self.new_name()
            self.add(terminals, f"{name}[lazy]")
        return self._lazy_names[terminals]

    def json(self, schema: Json) -> str:
        """Match the values of a schema."""
        return self.add(_json_rule(schema))

    def tag(self, tag: str) -> str:
        """Match a tag. llguidance matches an added token only by its id."""
        token_id, rest = tag_token(self._vocabulary, tag)
        if token_id is None:
            return self.lazy(literal(tag)) if tag else ""  # lazy, or `TEXT` would run past it
        return f"<[{token_id}]> {literal(rest)}"

    def until(self, tag: str) -> str:
        """Match any text up to and with a tag. As for a parser, it may be a token or spelt out."""
        spelt = self.lazy(f"TEXT {literal(tag)}")
        token_id, _ = tag_token(self._vocabulary, tag)
        return spelt if token_id is None else f"({spelt} | TEXT {self.tag(tag)})"

    def grammar(self, start: str) -> str:
        self.add(start, "start")
        return "\n".join(self._lines)
