"""Finding marker strings in text that arrives in pieces."""

from collections.abc import Sequence


def first_match(text: str, markers: Sequence[str]) -> tuple[int, str] | None:
    """The position of the marker that ends first, so that no cut between pieces changes the answer."""
    matches = [
        (start + len(marker), start, marker) for marker in markers if (start := text.find(marker)) >= 0
    ]
    return min(matches)[1:] if matches else None


def safe_length(text: str, markers: Sequence[str]) -> int:
    """How much of `text` cannot become the start of a marker, whatever follows."""
    safe = len(text)
    for marker in markers:
        start = text.find(marker[0], max(len(text) - len(marker) + 1, 0), safe)
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1, safe)
        if start >= 0:
            safe = start
    return safe
