"""Splitting a reply into content and tool calls as it arrives."""

import json
import re
from collections.abc import Set
from typing import NamedTuple

from lora_serve.text.stops import safe_length
from lora_serve.text.tool_calls import CallFormat

_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')


class CallPiece(NamedTuple):
    """A call's first piece has its name."""

    position: int
    name: str | None
    arguments: str


class _Nesting:
    """How deep in braces a JSON text stands."""

    def __init__(self) -> None:
        self.depth = 0
        self._quoted = self._escaped = False

    def advance(self, character: str) -> None:
        if self._quoted:
            self._quoted = self._escaped or character != '"'
            self._escaped = not self._escaped and character == "\\"
        else:
            self._quoted = character == '"'
            self.depth += (character == "{") - (character == "}")


class ToolParser:
    """What looks like a call but is not a call of one of `names` comes back as content, unchanged."""

    def __init__(self, style: CallFormat, names: Set[str], *, parallel: bool = True) -> None:
        self._style = style
        self._names = names
        self._parallel = parallel
        self._read = self._read_text if style.opener else self._read_gap
        self._held: list[str] = []
        self._nesting = _Nesting()
        self._has_nested = False
        self._content: list[str] = []
        self._pieces: list[CallPiece] = []
        self._arguments: list[str] = []
        self.calls = 0

    def add(self, text: str, *, final: bool = False) -> tuple[str, list[CallPiece]]:
        """The new content, and at most one piece of each call."""
        for character in text:
            self._read(character)
        # After a call, what is left over is a separator or a call that was cut short.
        if final and (not self.calls or self._read == self._read_text):
            self._release()
        self._close_piece()
        content, pieces = "".join(self._content), self._pieces
        self._content, self._pieces = [], []
        return content, [piece for piece in pieces if self._parallel or piece.position == 0]

    def _read_text(self, character: str) -> None:
        opener = self._style.opener
        text = "".join(self._held) + character
        if opener and text.endswith(opener):
            self._read = self._read_gap
            end = len(text) - len(opener)
        else:
            end = safe_length(text, [opener] if opener else [])
        self._content.append(text[:end])
        self._held = [text[end:]]

    def _read_gap(self, character: str) -> None:
        """Where a call may begin: after an opener or another call, or at the start if there are no tags."""
        if character == "{":
            self._read, self._nesting, self._has_nested = self._read_object, _Nesting(), False
            self._read(character)
        elif character.isspace() or (self.calls and character == ";"):
            self._held.append(character)
        elif self.calls and self._style.opener and character == self._style.opener[0]:
            self._read = self._read_tag
            self._read(character)
        else:
            self._release()
            self._read_text(character)

    def _read_tag(self, character: str) -> None:
        self._held.append(character)
        tag = "".join(self._held).rpartition(self._style.opener[0])
        tags = (self._style.opener, self._style.closer)
        if (spelling := tag[1] + tag[2]) in tags:
            self._read, self._held = (
                self._read_gap,
                [spelling] if spelling == self._style.opener else [],
            )
        elif not any(whole.startswith(spelling) for whole in tags):
            self._release()

    def _read_object(self, character: str) -> None:
        """Until the object shows whether it is a call."""
        self._held.append(character)
        self._nesting.advance(character)
        if self._nesting.depth == 2 and not self._has_nested:
            self._has_nested = True
            if (head := _HEAD.fullmatch(self._object_text())) and head[1] in self._names:
                self._begin_call(head[1], "{")
                self._read = self._read_arguments
        elif self._nesting.depth == 0:
            self._take_whole_object()

    def _read_arguments(self, character: str) -> None:
        self._arguments.append(character)
        self._nesting.advance(character)
        if self._nesting.depth == 1:
            self._read = self._read_rest_of_call

    def _read_rest_of_call(self, character: str) -> None:
        self._nesting.advance(character)
        if self._nesting.depth == 0:
            self._read = self._read_gap

    def _take_whole_object(self) -> None:
        """For a call whose keys come in another order, or that has no arguments."""
        try:
            call = json.loads(self._object_text())
        except (ValueError, RecursionError):
            call = {}
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
        if isinstance(name, str) and name in self._names and isinstance(arguments, dict):
            self._begin_call(name, json.dumps(arguments))
            self._read = self._read_gap
        else:
            self._release()

    def _object_text(self) -> str:
        return "{" + "".join(self._held).partition("{")[2]

    def _begin_call(self, name: str, arguments: str) -> None:
        self._close_piece()
        self._pieces.append(CallPiece(self.calls, name, ""))
        self._arguments, self._held = [arguments], []
        self.calls += 1

    def _close_piece(self) -> None:
        if self._arguments:
            position = self.calls - 1
            begins_here = self._pieces and self._pieces[-1].position == position
            name = self._pieces.pop().name if begins_here else None
            self._pieces.append(CallPiece(position, name, "".join(self._arguments)))
            self._arguments = []

    def _release(self) -> None:
        self._content += self._held
        self._read, self._held = self._read_text, []
