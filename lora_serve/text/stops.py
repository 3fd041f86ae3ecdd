"""Finding stop strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple


class _Match(NamedTuple):
    """Ordered by where it ends, so that no cut between pieces changes which match is first."""

    end: int
    start: int
    stop_string: str


class StopChecker:
    """Passes text on up to the first stop string, and holds back what may begin one.

    A stop string that ends within the first `min_pieces` pieces does not count.
    """

    def __init__(self, stop_strings: Sequence[str], min_pieces: int = 0) -> None:
        self.stop_string: str | None = None
        """The one that was found. Nothing may be added after it."""
        self._sorted_stop_strings = sorted(stop_strings)
        self._min_pieces = min_pieces
        self._num_pieces = 0
        self._held = ""

    def add(self, new_text: str) -> str:
        """Return the text that is now known to lie before any stop string."""
        if not self._sorted_stop_strings:
            return new_text
        text = self._held + new_text
        self._num_pieces += 1
        match = self._first_match(text) if self._num_pieces > self._min_pieces else None
        if match:
            self.stop_string = match.stop_string
            self._held = ""
            return text[: match.start]
        end = safe_length(text, self._sorted_stop_strings)
        self._held = text[end:]
        return text[:end]

    def flush(self) -> str:
        """Return what was held back, once no text follows."""
        held = self._held
        self._held = ""
        return held

    def _first_match(self, text: str) -> _Match | None:
        matches = []
        for stop_string in self._sorted_stop_strings:
            # No match ends within the held text, which has been searched already.
            earliest = max(len(self._held) - len(stop_string) + 1, 0)
            start = text.find(stop_string, earliest)
            if start >= 0:
                matches.append(_Match(start + len(stop_string), start, stop_string))
        return min(matches, default=None)


def safe_length(text: str, sorted_markers: Sequence[str]) -> int:
    """Return how much of `text` cannot become the start of a marker, whatever follows.

    Each character that it clears costs one search, however many markers there are.
    """
    longest = max(map(len, sorted_markers), default=0)
    for start in range(max(len(text) - longest + 1, 0), len(text)):
        ending = text[start:]
        position = bisect_left(sorted_markers, ending)
        if position < len(sorted_markers) and sorted_markers[position].startswith(ending):
            return start
    return len(text)
