"""The formats in which models call tools, the grammars of their calls, and the calls' ids."""

import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from lora_serve.errors import RequestError
from lora_serve.text.grammar import json_rule, within_limit
from lora_serve.text.tokenizer import Json, Tokenizer


class Function(NamedTuple):
    """A function that a model may call."""

    name: str
    parameters: Json | None = None
    """The JSON schema of its arguments. None means that it takes none."""
    strict: bool = False
    """Whether a grammar must enforce the schema, also where the model may answer instead."""


class ToolChoice(NamedTuple):
    """The functions that a reply may call. Calls of these are parsed out of its text."""

    functions: Sequence[Function]
    is_required: bool
    """Whether the reply must be a call, and may not be an answer."""
    allows_parallel_calls: bool


def choose_tools(
    functions: Sequence[Function],
    mode: Literal["none", "auto", "required"],
    *,
    names: Sequence[str] | None = None,
    parallel: bool = True,
) -> ToolChoice | None:
    """Check a request's tools and its choice among them. Return None if nothing may be called.

    With `names`, only those functions may be called.
    """
    by_name = {function.name: function for function in functions}
    if len(by_name) < len(functions):
        raise RequestError("tools must have distinct names", "tools")
    if names is not None:
        for name in names:
            if name not in by_name:
                raise RequestError(
                    f"tool_choice names {name}, which is not among the tools", "tool_choice"
                )
        functions = [by_name[name] for name in dict.fromkeys(names)]
    if mode == "required" and not functions:
        raise RequestError("tool_choice is required, but there are no tools", "tool_choice")
    if mode == "none" or not functions:
        return None
    return ToolChoice(functions, mode == "required", parallel)


@dataclass(frozen=True, slots=True)
class CallFormat:
    """How a model writes a call: `opener{"name": ..., "<arguments_key>": {...}}closer`."""

    arguments_key: str
    opener: str = ""
    closer: str = ""


HERMES = CallFormat("arguments", "<tool_call>", "</tool_call>")
LLAMA_3 = CallFormat("parameters")
PLAIN = CallFormat("arguments")
"""For a model whose own format is unknown. Only a grammar makes it call this way."""

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
_ANY_TEXT = r"/(.|\n)*/"
_TEXT_THAT_IS_NO_OBJECT = r"/[^{\s](.|\n)*/"
_ID_LENGTH = 9
_ID_ALPHABET = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789"


def call_format(tokenizer: Tokenizer) -> CallFormat:
    """Return the format that the model's chat template writes calls in.

    It is not a setting of the server, since each adapter may bring a template of its own.
    """
    template = tokenizer.chat_template(tools=True) or ""
    has_xml_calls = "<function=" in template
    if HERMES.opener in template and not has_xml_calls:
        return HERMES
    if "<|start_header_id|>" in template and "ipython" in template:
        return LLAMA_3
    return PLAIN


def tag_ids(tokenizer: Tokenizer, style: CallFormat) -> frozenset[int]:
    """Return the ids of the format's tags that are single tokens.

    Some tokenizers mark these as special, which would hide them from the parser.
    """
    ids = (tokenizer.token_id(tag) for tag in (style.opener, style.closer) if tag)
    return frozenset(token_id for token_id in ids if token_id is not None)


def new_call_id() -> str:
    return short_call_id(secrets.token_bytes(_ID_LENGTH))


def short_call_id(entropy: bytes) -> str:
    """Spell an id as nine letters and digits, the only form that Mistral's templates accept."""
    return "".join(_ID_ALPHABET[byte % len(_ID_ALPHABET)] for byte in entropy[:_ID_LENGTH])


def calls_grammar(
    tokenizer: Tokenizer,
    style: CallFormat,
    functions: Sequence[Function],
    *,
    parallel: bool,
    optional: bool = False,
    answer_schema: Json | None = None,
) -> str:
    """Return the Lark grammar of a reply that calls `functions`.

    If `optional`, the reply may be an answer instead: any text, or one that fits `answer_schema`.
    """
    opener = _tag_rule(tokenizer, style.opener)
    closer = _tag_rule(tokenizer, style.closer)
    rules = {
        "start": f"{opener} calls",
        "calls": f'call ("\\n" {opener} call)*' if parallel else "call",
        "call": f'"\\n" function "\\n" {closer}' if closer else "function",
        "function": " | ".join(f"function_{i}" for i in range(len(functions))),
    }
    for i, function in enumerate(functions):
        head = f'{{"name": {json.dumps(function.name)}, "{style.arguments_key}": '
        rules[f"function_{i}"] = f'{json.dumps(head)} arguments_{i} "}}"'
        rules[f"arguments_{i}"] = json_rule(_arguments_schema(function))
    if optional and answer_schema is not None:
        rules["start"] = f"{opener} calls | answer"
        rules["answer"] = json_rule(answer_schema)
    elif optional:
        rules |= _text_or_calls(tokenizer, style)
    grammar = "\n".join(f"{name}: {rule}" for name, rule in rules.items())
    return within_limit(grammar, "tools")


def _text_or_calls(tokenizer: Tokenizer, style: CallFormat) -> dict[str, str]:
    """Return the rules that let a reply be free text, until a call begins."""
    if not style.opener:
        return {"start": f"calls | {_TEXT_THAT_IS_NO_OBJECT}"}
    opener_id = tokenizer.token_id(style.opener)
    if opener_id is not None:
        return {"start": f"<[^{opener_id}]>* (<[{opener_id}]> calls)?"}
    return {
        "start": "TEXT | lead calls",
        "lead[lazy]": f"TEXT {json.dumps(style.opener)}",
        "TEXT": _ANY_TEXT,
    }


def _tag_rule(tokenizer: Tokenizer, tag: str) -> str:
    """Return a tag in Lark's syntax. llguidance matches an added token only by its id."""
    if not tag:
        return ""
    token_id = tokenizer.token_id(tag)
    return json.dumps(tag) if token_id is None else f"<[{token_id}]>"


def _arguments_schema(function: Function) -> Json:
    schema = {"type": "object", **(function.parameters or _NO_PARAMETERS)}
    if schema["type"] != "object":
        raise RequestError(f"the parameters of {function.name} must be of type object", "tools")
    return schema
