"""JSON that is written a piece at a time, so that a large reply is never whole in memory.

The encoder is C code that holds the GIL, so no call may be given much.
"""

from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from json import JSONEncoder
from typing import Any, NoReturn

from lora_serve.tenancy import to_thread

Fields = dict[str, Any]
"""A JSON object of a reply."""

TOKENS_PER_BATCH = 32
"""The `batch_size` for tokens with their alternatives, which may be long."""
CHARACTERS_PER_TOKEN = 16
"""Writing this much text costs about as much as writing one token's fields does."""

_MIN_LOGPROB = -9999.0
_PIECE_LENGTH = 256 << 10
_MAX_SMALL_SIZE = 4096


@dataclass(slots=True)  # A frozen one is slower to make, and a stream makes several for each token.
class LazyArray:
    """An array whose items are made as they are written, `batch_size` at a time, and only once.

    With a `batch_size` of 1, an item may be large and hold lazy arrays of its own.
    """

    items: Iterable[Any]
    batch_size: int = 256


def finite_logprob(logprob: float | None) -> float | None:
    """Return a log-probability as JSON can hold it, which has no infinity."""
    return logprob if logprob is None or logprob > _MIN_LOGPROB else _MIN_LOGPROB


class _LazyArrayFound(Exception):
    """A value cannot be encoded in one call, and must be taken apart."""


def _stop_at_lazy_array(_: object) -> NoReturn:
    raise _LazyArrayFound


def _encoder(on_lazy_array: Callable[[LazyArray], Any]) -> Callable[[object], str]:
    # ASCII only, because some clients end a line at U+2028.
    return JSONEncoder(separators=(",", ":"), check_circular=False, default=on_lazy_array).encode


encode_whole = _encoder(lambda array: list(array.items))
"""Encodes a small value in one call."""
_encode_plain = _encoder(_stop_at_lazy_array)


@dataclass(frozen=True, slots=True)
class LargeJson:
    """A value that is both built and encoded off the event loop."""

    build: Callable[[], object]

    async def pieces(self) -> AsyncIterator[bytes]:
        fragments = _fragments(await to_thread(self.build))
        while piece := await to_thread(partial(_next_piece, fragments)):
            yield piece


def is_large(size: int) -> bool:
    """Return whether a value with this many tokens and alternatives should be a `LargeJson`."""
    return size > _MAX_SMALL_SIZE


def built_if_small(size: int, build: Callable[[], object]) -> object:
    """Return the value, or a `LargeJson` for it."""
    return LargeJson(build) if is_large(size) else build()


def _next_piece(fragments: Iterator[str]) -> bytes:
    piece = bytearray()
    for fragment in fragments:
        piece += fragment.encode()
        if len(piece) >= _PIECE_LENGTH:
            break
    return bytes(piece)


def _fragments(value: Any) -> Iterator[str]:
    """Return a value's JSON text in parts. A value with no lazy array is a single part."""
    try:
        return iter([_encode_plain(value)])
    except _LazyArrayFound:
        if isinstance(value, dict):
            return _object_fragments(value)
        if isinstance(value, LazyArray):
            return _array_fragments(value)
        return _array_fragments(LazyArray(value, batch_size=1))


def _object_fragments(fields: dict[str, Any]) -> Iterator[str]:
    yield "{"
    separator = ""
    for key, value in fields.items():
        yield f"{separator}{_encode_plain(key)}:"
        yield from _fragments(value)
        separator = ","
    yield "}"


def _array_fragments(array: LazyArray) -> Iterator[str]:
    yield "["
    items = iter(array.items)
    separator = ""
    while batch := list(islice(items, array.batch_size)):
        yield separator
        if array.batch_size == 1:
            yield from _fragments(batch[0])
        else:
            yield encode_whole(batch)[1:-1]  # Without its brackets.
        separator = ","
    yield "]"
