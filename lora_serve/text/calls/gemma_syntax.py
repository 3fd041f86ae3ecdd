"""Gemma 4's calls, as in `call:tide{days:2,port:<|"|>Hull<|"|>}`.

The arguments are like JSON, with bare keys, and with a token for the quote so that nothing in a
string is escaped.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lora_serve.text.calls import schemas
from lora_serve.text.calls.json_syntax import JsonCopier
from lora_serve.text.calls.scanner import Emit, Reading, Scanner
from lora_serve.text.calls.syntax import NAME, CallSink
from lora_serve.text.calls.values import as_json, as_json_piece, parse_bare_value
from lora_serve.text.grammar import Rules, literal
from lora_serve.text.tokenizer import Json
from lora_serve.text.tool_calls import Function

_QUOTE = '<|"|>'
_BARE_KEY = re.compile(r"[^:,{}\[\]]*")
_BARE_VALUE = re.compile(r"[^,{}\[\]]*")
_MAX_DEPTH = 16
"""Of the values that a grammar spells in this syntax. Deeper ones are JSON."""


@dataclass(frozen=True, slots=True)
class GemmaSyntax:
    """JSON's own quotes are read too, so any value may be JSON."""

    tags = (_QUOTE,)

    def write(self, name: str, arguments: Json) -> str:
        return f"call:{name}{_written(arguments)}"

    def read(self, scanner: Scanner, sink: CallSink) -> Reading[bool]:
        if not (yield from scanner.accept("call:")):
            return False
        name = yield from scanner.take_run(NAME)
        if (yield from scanner.peek()) != "{" or not sink.begin_call(name):
            return False
        yield from _read_object(scanner, sink.add_arguments)
        sink.end_call()
        return True

    def rule(self, rules: Rules, function: Function) -> str:
        root = schemas.arguments_schema(function)
        can_be_split = schemas.can_be_split(root)
        arguments = _ValueRules(rules, root).of(root) if can_be_split else rules.json(root)
        return f"{literal(f'call:{function.name}')} {arguments}"


def _written(value: object) -> str:
    if isinstance(value, str):
        return f"{_QUOTE}{value}{_QUOTE}"
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_written(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_written, value)) + "]"
    return as_json(value)


def _read_object(scanner: Scanner, emit: Emit) -> Reading[None]:
    """Read an object up to its closing brace, and emit it as JSON."""
    open_brackets = [(yield from scanner.take_character())]
    emit("{")
    expects_key = True
    while open_brackets:
        yield from scanner.take_spaces()
        punctuation = yield from scanner.accept(*"{}[],:")
        if not punctuation:
            yield from _read_scalar(scanner, emit, is_key=expects_key)
            continue
        emit(f"{punctuation} " if punctuation in ",:" else punctuation)
        if punctuation in "{[":
            open_brackets.append(punctuation)
        elif punctuation in "}]":
            open_brackets.pop()
        expects_key = punctuation in "{," and open_brackets[-1] == "{"


def _read_scalar(scanner: Scanner, emit: Emit, *, is_key: bool) -> Reading[None]:
    if (yield from scanner.accept(_QUOTE)):
        emit('"')
        yield from scanner.pass_until([_QUOTE], lambda piece: emit(as_json_piece(piece)))
        emit('"')
    elif (yield from scanner.peek()) == '"':
        yield from JsonCopier(scanner).copy_string(emit)
    else:
        word = (yield from scanner.take_run(_BARE_KEY if is_key else _BARE_VALUE)).rstrip()
        emit(as_json(word if is_key else parse_bare_value(word)))


class _ValueRules:
    """Writes the rules of one function's values. Each part of its schema gets one rule."""

    def __init__(self, rules: Rules, root: Json) -> None:
        self._rules = rules
        self._root = root
        self._quote = rules.tag(_QUOTE)
        self._names: dict[int, str] = {}
        """By the `id` of a part, which a recursive schema leads back to."""

    def of(self, schema: Json, depth: int = 0) -> str:
        if id(schema) not in self._names:
            name = self._names[id(schema)] = self._rules.new_name()
            options = [
                self._spelt(each, depth) or schemas.json_part(self._rules, each, self._root)
                for each in schemas.alternatives(schema, self._root)
            ]
            self._rules.add(" | ".join(options), name)
        return self._names[id(schema)]

    def _spelt(self, schema: Json, depth: int) -> str | None:
        """Return the expression of a value in this syntax, or None if it is to be JSON."""
        if schemas.is_plain(schema, "string"):
            return f"{self._quote} {self._rules.until(_QUOTE)}"
        words = schemas.plain_strings(schema)
        if words and all(word and _QUOTE not in word for word in words):
            return f"{self._quote} ({' | '.join(map(literal, words))}) {self._quote}"
        if depth == _MAX_DEPTH:
            return None
        if (items := schemas.plain_items(schema)) is not None:
            item = self.of(items, depth + 1)
            return f'"[" ({item} ("," {item})*)? "]"'
        if (properties := schemas.plain_properties(schema)) is not None:
            return f'"{{" {self._members(properties, depth + 1)} "}}"'
        return None

    def _members(self, properties: Sequence[schemas.Property], depth: int) -> str:
        """Return the expression of an object's members, sorted as the template sorts them.

        It is built from the last member back. `opening` is the members from here on if none came
        before, and `following` the same if one did, so that each has a comma before it.
        """
        opening = following = ""
        may_be_empty = True
        for key, schema, is_required in sorted(properties, key=lambda p: p.key.lower())[::-1]:
            member = f"{literal(f'{key}:')} {self.of(schema, depth)}"
            later_opening = f"| {opening}" if opening and not is_required else ""
            opening = self._rules.add(f"{member} {following} {later_opening}")
            repetition = "" if is_required else "?"
            following = self._rules.add(f'("," {member}){repetition} {following}')
            may_be_empty = may_be_empty and not is_required
        return f"{opening}?" if opening and may_be_empty else opening
