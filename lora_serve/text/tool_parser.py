"""Splitting a reply into content and tool calls as it arrives."""

import json
import re
from collections.abc import Set

from lora_serve.text.parts import JoinedParts, Part, Text, ToolCall
from lora_serve.text.stops import safe_length
from lora_serve.text.tool_calls import CallFormat, new_call_id

_CALL_HEAD = re.compile(
    r'\{\s*"name"\s*:\s*"(?P<name>[^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'
)
"""A call, up to the brace that opens its arguments."""


class _BraceCounter:
    """Follows how deep in braces a JSON text stands. Braces in its strings do not count."""

    def __init__(self) -> None:
        self.depth = 0
        self._is_in_string = False
        self._is_escaped = False

    def advance(self, character: str) -> None:
        if self._is_escaped:
            self._is_escaped = False
        elif character == '"':
            self._is_in_string = not self._is_in_string
        elif self._is_in_string:
            self._is_escaped = character == "\\"
        elif character == "{":
            self.depth += 1
        elif character == "}":
            self.depth -= 1


class ToolParser:
    """Finds the calls of the functions in `names`. All other text is content, and is unchanged.

    It is a state machine over characters, so its cost is linear however the text is cut. The state
    is the `_read_...` method that gets the next character. Text that may yet prove to be part of a
    call is held back. Without `parallel`, only the first call is reported.
    """

    def __init__(self, style: CallFormat, names: Set[str], *, parallel: bool = True) -> None:
        self._style = style
        self._names = names
        self._parallel = parallel
        self._read = self._read_text if style.opener else self._read_gap
        self._held: list[str] = []
        self._braces = _BraceCounter()
        self._has_checked_head = False
        self._num_calls = 0

        self._parts = JoinedParts()
        """What the current `add` will return."""

    @property
    def num_calls(self) -> int:
        return self._num_calls

    @property
    def is_in_call(self) -> bool:
        """Whether the arguments of a reported call are still open."""
        return self._read == self._read_arguments and (self._parallel or self._num_calls == 1)

    def add(self, text: str, *, final: bool = False) -> list[Part]:
        """Return the new content and the new pieces of calls, in order."""
        if self._is_all_content(text):
            return [Text(text)]
        for character in text:
            self._read(character)
        # After a call, what is held outside text is a separator or a call that was cut short.
        if final and (not self._num_calls or self._read == self._read_text):
            self._release_held()
        parts = self._parts.parts()
        self._parts = JoinedParts()
        return parts

    def _is_all_content(self, text: str) -> bool:
        """Return whether no call can begin in `text`, as in most of an answer."""
        opener = self._style.opener
        has_opener_start = opener != "" and opener[0] in text
        return self._read == self._read_text and not self._held and not has_opener_start

    def _read_text(self, character: str) -> None:
        """Read content, and watch for the opening tag."""
        opener = self._style.opener
        text = "".join(self._held) + character
        if opener and text.endswith(opener):
            self._read = self._read_gap
            end = len(text) - len(opener)
        else:
            end = safe_length(text, [opener] if opener else [])
        self._parts.add(Text(text[:end]))
        self._held = list(text[end:])

    def _read_gap(self, character: str) -> None:
        """Read where a call may begin: after an opener or a call, or at an untagged start."""
        follows_call = self._num_calls > 0
        if character == "{":
            self._braces = _BraceCounter()
            self._has_checked_head = False
            self._read = self._read_object
            self._read(character)
        elif character.isspace() or (follows_call and character == ";"):
            self._held.append(character)
        elif follows_call and self._style.opener.startswith(character):
            self._read = self._read_tag
            self._read(character)
        else:
            self._release_held()
            self._read_text(character)

    def _read_tag(self, character: str) -> None:
        """Read what may be a closer or an opener, after a call."""
        self._held.append(character)
        opener = self._style.opener
        closer = self._style.closer
        held = "".join(self._held)
        tag = held[held.rindex(opener[0]) :]
        if tag in (opener, closer):
            self._held = [opener] if tag == opener else []
            self._read = self._read_gap
        elif not opener.startswith(tag) and not closer.startswith(tag):
            self._release_held()

    def _read_object(self, character: str) -> None:
        """Read a JSON object until it shows whether it is a call."""
        self._held.append(character)
        self._braces.advance(character)
        if self._braces.depth == 2 and not self._has_checked_head:
            self._has_checked_head = True
            head = _CALL_HEAD.fullmatch(self._held_object())
            if head and head["name"] in self._names:
                self._begin_call(head["name"], "{")
                self._read = self._read_arguments
        elif self._braces.depth == 0:
            self._take_whole_object()

    def _read_arguments(self, character: str) -> None:
        self._report(ToolCall(self._num_calls - 1, character))
        self._braces.advance(character)
        if self._braces.depth == 1:
            self._read = self._read_rest_of_call

    def _read_rest_of_call(self, character: str) -> None:
        self._braces.advance(character)
        if self._braces.depth == 0:
            self._read = self._read_gap

    def _take_whole_object(self) -> None:
        """Accept a call whose keys come in another order, or that has no arguments."""
        try:
            call = json.loads(self._held_object())
        except (ValueError, RecursionError):
            call = {}
        name = call.get("name")
        arguments = call.get("arguments", call.get("parameters", {}))
        if isinstance(name, str) and name in self._names and isinstance(arguments, dict):
            self._begin_call(name, json.dumps(arguments, ensure_ascii=False))
            self._read = self._read_gap
        else:
            self._release_held()

    def _held_object(self) -> str:
        held = "".join(self._held)
        return held[held.index("{") :]

    def _begin_call(self, name: str, arguments: str) -> None:
        self._num_calls += 1
        self._report(ToolCall(self._num_calls - 1, arguments, name, new_call_id()))
        self._held = []

    def _report(self, call: ToolCall) -> None:
        if self._parallel or call.position == 0:
            self._parts.add(call)

    def _release_held(self) -> None:
        """Pass on the held text as content, since it is no call."""
        self._parts.add(Text("".join(self._held)))
        self._held = []
        self._read = self._read_text
