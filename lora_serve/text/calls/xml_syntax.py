"""The calls of Qwen3-Coder and Qwen3.5, in which each argument stands between tags.

    <function=tide>
    <parameter=port>
    Hull
    </parameter>
    </function>

A string has no quotes, so only the function's schema tells 12 from "12".
"""

import re
from dataclasses import dataclass
from typing import Any

from lora_serve.text.calls import schemas
from lora_serve.text.calls.json_syntax import read_json_arguments
from lora_serve.text.calls.scanner import Emit, Reading, Scanner
from lora_serve.text.calls.syntax import NAME, CallSink
from lora_serve.text.calls.values import as_json, as_json_piece, parse_bare_value
from lora_serve.text.grammar import Rules, literal
from lora_serve.text.tokenizer import Json
from lora_serve.text.tool_calls import Function

_KEY = re.compile(r"[^>\n]*")
_VALUE_END = "</parameter>\n"


@dataclass(frozen=True, slots=True)
class XmlSyntax:
    """A JSON object in place of the parameters is read too."""

    tags = ()

    def write(self, name: str, arguments: Json) -> str:
        texts = {key: v if isinstance(v, str) else as_json(v) for key, v in arguments.items()}
        parameters = "".join(f"<parameter={k}>\n{text}\n{_VALUE_END}" for k, text in texts.items())
        return f"<function={name}>\n{parameters}</function>"

    def read(self, scanner: Scanner, sink: CallSink) -> Reading[bool]:
        if not (yield from scanner.accept("<function=")):
            return False
        name = yield from scanner.take_run(NAME)
        if not (yield from scanner.accept(">")) or not (function := sink.begin_call(name)):
            return False
        yield from scanner.take_spaces()
        if (yield from scanner.peek()) == "{":
            yield from read_json_arguments(scanner, sink)
            yield from scanner.take_spaces()
            yield from scanner.accept("</function>")
            return True

        sink.add_arguments("{")
        separator = ""
        while (yield from scanner.accept("<parameter=")):
            key = yield from scanner.take_run(_KEY)
            yield from scanner.accept(">")
            sink.add_arguments(f"{separator}{as_json(key)}: ")
            yield from _read_value(scanner, function, key, sink.add_arguments)
            yield from scanner.take_spaces()
            separator = ", "
        if not (yield from scanner.accept("</function>", "</tool_call>")):
            return False
        sink.add_arguments("}")
        sink.end_call()
        return True

    def rule(self, rules: Rules, function: Function) -> str:
        root = schemas.arguments_schema(function)
        properties = schemas.plain_properties(root)
        if properties is None or not schemas.can_be_split(root):
            body = f'{rules.json(root)} "\\n"'
        else:
            body = " ".join(_parameter_rule(rules, each, root) for each in properties)
        head = literal(f"<function={function.name}>\n")
        return f'{head} {body} "</function>"'


def _read_value(scanner: Scanner, function: Function, key: str, emit: Emit) -> Reading[None]:
    """Read a value and its closing tag, and emit it as JSON. A plain string is streamed."""
    is_on_own_line = yield from scanner.accept("\n")
    ends = [f"\n{_VALUE_END}", _VALUE_END] if is_on_own_line else ["</parameter>"]
    schema = schemas.parameter_schema(function, key)
    if schemas.is_plain(schema, "string"):
        emit('"')
        yield from scanner.pass_until(ends, lambda piece: emit(as_json_piece(piece)))
        emit('"')
    else:
        pieces: list[str] = []
        yield from scanner.pass_until(ends, pieces.append)
        types = schemas.possible_types(schema, function.parameters or {})
        emit(as_json(_typed("".join(pieces), types)))


def _typed(text: str, types: set[str]) -> Any:
    """Return the value that a text spells, if the schema allows its type, and else the text."""
    value = parse_bare_value(text)
    return value if schemas.type_of(value) in types else text


def _parameter_rule(rules: Rules, parameter: schemas.Property, root: Json) -> str:
    value = _value_rule(rules, parameter.schema, root)
    expression = f"({literal(f'<parameter={parameter.key}>')} {value})"
    return expression if parameter.is_required else f"{expression}?"


def _value_rule(rules: Rules, schema: Json, root: Json) -> str:
    """Return the expression of a value, with the line breaks around it and its closing tag."""
    alternatives = schemas.alternatives(schema, root)
    not_null = [each for each in alternatives if not schemas.is_plain(each, "null")]
    if not_null and all(schemas.is_plain(each, "string") for each in not_null):
        return rules.lazy(f'"\\n" TEXT {literal(_VALUE_END)}')

    words = schemas.plain_strings(not_null[0]) if len(not_null) == 1 else []
    if words and all(word.isprintable() and parse_bare_value(word) == word for word in words):
        words = words if not_null == alternatives else [*words, "null"]
        value = f"({' | '.join(map(literal, words))})"
    else:
        value = schemas.json_part(rules, schema, root)
    end = literal(f"\n{_VALUE_END}")
    return f'"\\n" {value} {end}'
