"""Calls whose arguments are JSON: `{"name": ..., "arguments": ...}`, and Mistral's newer form."""

import json
import re
from collections.abc import Container
from dataclasses import dataclass

from lora_serve.text.calls.scanner import Emit, Reading, Scanner
from lora_serve.text.calls.schemas import arguments_schema
from lora_serve.text.calls.syntax import NAME, CallSink
from lora_serve.text.calls.values import as_json, parse_object
from lora_serve.text.grammar import Rules, literal
from lora_serve.text.tokenizer import Json
from lora_serve.text.tool_calls import Function

_CALL_HEAD = re.compile(
    r'\{\s*"name"\s*:\s*"(?P<name>[^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'
)
"""A call, up to the brace that opens its arguments."""
_CALL_KEYS = {"name", "arguments", "parameters", "type", "id"}
_ARGUMENTS_TAG = "[ARGS]"
_ID_TAG = "[CALL_ID]"


class JsonCopier:
    """Copies JSON text from a scanner. A raw line break in a string is escaped on the way."""

    def __init__(self, scanner: Scanner) -> None:
        self.depth = 0
        """In braces. Those in strings do not count."""
        self._scanner = scanner
        self._is_in_string = False
        self._is_escaped = False

    def copy_to_depth(self, depths: Container[int], emit: Emit) -> Reading[None]:
        """Copy up to the brace that leads to one of these depths."""
        yield from self._copy_character(emit)
        while self.depth not in depths:
            yield from self._copy_character(emit)

    def copy_string(self, emit: Emit) -> Reading[None]:
        """Copy from an opening quote to the closing one."""
        yield from self._copy_character(emit)
        while self._is_in_string:
            yield from self._copy_character(emit)

    def _copy_character(self, emit: Emit) -> Reading[None]:
        character = yield from self._scanner.take_character()
        if self._is_escaped:
            self._is_escaped = False
        elif character == '"':
            self._is_in_string = not self._is_in_string
        elif self._is_in_string:
            self._is_escaped = character == "\\"
            if character < " ":
                character = json.dumps(character).strip('"')
        elif character == "{":
            self.depth += 1
        elif character == "}":
            self.depth -= 1
        emit(character)


def read_json_arguments(scanner: Scanner, sink: CallSink) -> Reading[None]:
    """Read the object that comes next as the whole of a call's arguments."""
    yield from JsonCopier(scanner).copy_to_depth({0}, sink.add_arguments)
    sink.end_call()


@dataclass(frozen=True, slots=True)
class JsonSyntax:
    """One object with the name and the arguments. Either key for the arguments is read."""

    arguments_key: str = "arguments"
    tags = ()

    def write(self, name: str, arguments: Json) -> str:
        return as_json({"name": name, self.arguments_key: arguments})

    def read(self, scanner: Scanner, sink: CallSink) -> Reading[bool]:
        if (yield from scanner.peek()) != "{":
            return False
        copier = JsonCopier(scanner)
        characters: list[str] = []
        yield from copier.copy_to_depth({0, 2}, characters.append)
        head = _CALL_HEAD.fullmatch("".join(characters))
        if head and sink.begin_call(head["name"]):
            sink.add_arguments("{")
            yield from copier.copy_to_depth({1}, sink.add_arguments)
            sink.end_call()
            yield from copier.copy_to_depth({0}, characters.append)
            return True
        if copier.depth:
            yield from copier.copy_to_depth({0}, characters.append)
        return _report_whole_call(parse_object("".join(characters)) or {}, sink)

    def rule(self, rules: Rules, function: Function) -> str:
        head = f'{{"name": {json.dumps(function.name)}, "{self.arguments_key}": '
        return f'{literal(head)} {rules.json(arguments_schema(function))} "}}"'


def _report_whole_call(call: Json, sink: CallSink) -> bool:
    """Report a call whose keys come in another order, or whose arguments are missing or quoted."""
    if not call.keys() <= _CALL_KEYS:
        return False  # It is an answer, or a copy of the function's definition.
    name = call.get("name")
    arguments = call.get("arguments", call.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = parse_object(arguments or "{}")
    if not (isinstance(name, str) and isinstance(arguments, dict) and sink.begin_call(name)):
        return False
    sink.add_arguments(as_json(arguments))
    sink.end_call()
    return True


@dataclass(frozen=True, slots=True)
class MistralSyntax:
    """`name[ARGS]{...}`. Some models put `[CALL_ID]` and an id between, which is dropped."""

    tags = (_ID_TAG, _ARGUMENTS_TAG)

    def write(self, name: str, arguments: Json) -> str:
        return f"{name}{_ARGUMENTS_TAG}{as_json(arguments)}"

    def read(self, scanner: Scanner, sink: CallSink) -> Reading[bool]:
        name = yield from scanner.take_run(NAME)
        if (yield from scanner.accept(_ID_TAG)):
            yield from scanner.take_run(NAME)
        yield from scanner.accept(_ARGUMENTS_TAG)
        yield from scanner.take_spaces()
        if (yield from scanner.peek()) != "{" or not sink.begin_call(name):
            return False
        yield from read_json_arguments(scanner, sink)
        return True

    def rule(self, rules: Rules, function: Function) -> str:
        call_id = f"({rules.tag(_ID_TAG)} /[A-Za-z0-9]{{9}}/)?"
        arguments = rules.json(arguments_schema(function))
        return f"{literal(function.name)} {call_id} {rules.tag(_ARGUMENTS_TAG)} {arguments}"
