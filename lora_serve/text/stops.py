"""Finding marker strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Sequence


def first_match(text: str, markers: Sequence[str], num_searched: int = 0) -> tuple[int, str] | None:
    """The position of the marker that ends first, so that no cut between pieces changes the answer.

    No marker ends within the first `num_searched` characters.
    """
    matches = []
    for marker in markers:
        start = text.find(marker, max(num_searched - len(marker) + 1, 0))
        if start >= 0:
            matches.append((start + len(marker), start, marker))
    return min(matches)[1:] if matches else None


def safe_length(text: str, sorted_markers: Sequence[str]) -> int:
    """How much of `text` cannot become the start of a marker, whatever follows.

    Each character that it clears costs one search, however many markers there are.
    """
    longest = max(map(len, sorted_markers), default=0)
    for start in range(max(len(text) - longest + 1, 0), len(text)):
        ending = text[start:]
        position = bisect_left(sorted_markers, ending)
        if position < len(sorted_markers) and sorted_markers[position].startswith(ending):
            return start
    return len(text)
