"""JSON that is written a piece at a time, so that a large reply is never whole in memory.

The encoder is C code that holds the GIL, so no call may be given much.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from json import JSONEncoder
from typing import Any, NoReturn

_PIECE_LENGTH = 256 << 10
_MAX_SMALL_SIZE = 4096


@dataclass(frozen=True, slots=True)
class LazyArray:
    """An array whose items are made as they are written, `batch_size` at a time. It can be written once."""

    items: Iterable[Any]
    batch_size: int = 256


class _LazyArrayFound(Exception):
    pass


def _stop_at_lazy_array(_: object) -> NoReturn:
    raise _LazyArrayFound


def _encoder(on_lazy_array: Callable[[LazyArray], Any]) -> Callable[[object], str]:
    # ASCII only, because some clients end a line at U+2028.
    return JSONEncoder(separators=(",", ":"), check_circular=False, default=on_lazy_array).encode


encode_whole = _encoder(lambda array: list(array.items))
_encode_plain = _encoder(_stop_at_lazy_array)


@dataclass(frozen=True, slots=True)
class LargeJson:
    """A value that is both built and encoded off the event loop."""

    build: Callable[[], object]

    async def pieces(self) -> AsyncIterator[bytes]:
        fragments = _fragments(await asyncio.to_thread(self.build))
        while piece := await asyncio.to_thread(_next_piece, fragments):
            yield piece


def built_if_small(size: int, build: Callable[[], object]) -> object:
    """The value, or a `LargeJson` for it. `size` counts its tokens and their alternatives."""
    return build() if size <= _MAX_SMALL_SIZE else LargeJson(build)


def _next_piece(fragments: Iterator[str]) -> bytes:
    piece = bytearray()
    for fragment in fragments:
        piece += fragment.encode()
        if len(piece) >= _PIECE_LENGTH:
            break
    return bytes(piece)


def _fragments(value: Any) -> Iterator[str]:
    try:
        text = _encode_plain(value)
    except _LazyArrayFound:
        pass
    else:
        yield text
        return

    if isinstance(value, dict):
        for position, (key, item) in enumerate(value.items()):
            yield ("," if position else "{") + _encode_plain(key) + ":"
            yield from _fragments(item)
        yield "}"
    else:
        yield "["
        yield from _item_fragments(value if isinstance(value, LazyArray) else LazyArray(value, 1))
        yield "]"


def _item_fragments(array: LazyArray) -> Iterator[str]:
    items = iter(array.items)
    separator = ""
    while batch := list(islice(items, array.batch_size)):
        yield separator
        if array.batch_size == 1:  # an item that is large, and has lazy arrays of its own
            yield from _fragments(batch[0])
        else:
            yield encode_whole(batch)[1:-1]
        separator = ","
