"""Reading a text that arrives in pieces, as if it were all there."""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from lora_serve.text.stops import safe_length

T = TypeVar("T")
Reading = Generator[None, None, T]
"""A read that pauses whenever the text so far runs out, and is resumed after the next `feed`."""
Emit = Callable[[str], object]

_SPACES = re.compile(r"\s*")


class Scanner:
    """Moves forward through a text, so the cost is linear however the text is cut.

    What it takes is held, since it may prove to be no call and must then be passed on.
    """

    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._held: list[str] = []

    def feed(self, text: str) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0

    def release(self) -> str:
        """Return the held text, and forget it."""
        held = "".join(self._held)
        self._held = []
        return held

    def take_rest(self) -> None:
        """Take what a paused read has left undecided."""
        self._take(len(self._text) - self._position)

    def peek(self) -> Reading[str]:
        """Return the next character without taking it."""
        while self._position == len(self._text):
            yield
        return self._text[self._position]

    def take_character(self) -> Reading[str]:
        yield from self.peek()
        return self._take(1)

    def accept(self, *literals: str) -> Reading[str]:
        """Take and return the first of the literals that comes next, or return ""."""
        for literal in filter(None, literals):
            while (ahead := self._ahead(len(literal))) != literal and literal.startswith(ahead):
                yield
            if ahead == literal:
                return self._take(len(literal))
        return ""

    def take_run(self, run: re.Pattern[str]) -> Reading[str]:
        """Take a run of some class of characters, given as in `[a-z]*`."""
        pieces = []
        while True:
            yield from self.peek()
            match = run.match(self._text, self._position)
            assert match
            pieces.append(self._take(match.end() - self._position))
            if self._position < len(self._text):
                return "".join(pieces)

    def take_spaces(self) -> Reading[str]:
        return self.take_run(_SPACES)

    def pass_until(self, markers: Sequence[str], emit: Emit) -> Reading[str]:
        """Emit the text up to the first marker, without holding it. Take and return the marker."""
        sorted_markers = sorted(markers)
        any_marker = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        while not (match := any_marker.search(self._text, self._position)):
            undecided = self._text[self._position :]
            length = safe_length(undecided, sorted_markers)
            self._position += length
            emit(undecided[:length])
            yield
        emit(self._text[self._position : match.start()])
        self._position = match.start()
        return self._take(len(match[0]))

    def _ahead(self, length: int) -> str:
        return self._text[self._position : self._position + length]

    def _take(self, length: int) -> str:
        taken = self._ahead(length)
        self._position += length
        self._held.append(taken)
        return taken
