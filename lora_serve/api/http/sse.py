"""Server-sent events."""

from collections.abc import AsyncGenerator, Awaitable, Iterable
from contextlib import aclosing
from typing import Any, NamedTuple, Protocol, TypeVar

from fastapi import Response
from starlette.types import Receive, Scope, Send

from lora_serve.api.http.errors import report_error
from lora_serve.api.http.json_pieces import LargeJson, encode_whole
from lora_serve.api.http.responses import send_chunk, until_disconnect

T = TypeVar("T")
T_contra = TypeVar("T_contra", contravariant=True)


class NamedEvent(NamedTuple):
    """An event with an `event:` line, by which some clients dispatch."""

    name: str
    data: object
    """A JSON value or a `LargeJson`."""


class EventFormatter(Protocol[T_contra]):
    """Makes the events of one stream. Each is a JSON value, a `LargeJson` or a `NamedEvent`."""

    terminator: bytes
    """The bytes that end the stream, also after a failure."""

    def events(self, item: T_contra, /) -> Iterable[object]:
        """Return the events for the stream's next item."""

    def closing_events(self) -> Iterable[object]:
        """Return the events that follow the last item, if nothing has failed."""

    def failure_events(self, body: dict[str, Any], /) -> Iterable[object]:
        """Return the events that tell of a failure, given its body in the protocol's shape."""


class EventStream(Response):
    """Sends the events of a generator's items, and closes the generator if the client leaves.

    The headers wait for the first item, so a failure before that keeps its status code. A later
    failure is the last event.
    """

    media_type = "text/event-stream"

    def __init__(self, items: AsyncGenerator[T, None], formatter: EventFormatter[T]) -> None:
        self._items = items
        self._formatter = formatter
        self.background = None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        formatter = self._formatter
        async with until_disconnect(receive), aclosing(self._items) as items:
            first_events = formatter.events(await anext(items))
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            try:
                for event in first_events:
                    await _send_event(send, event)
                async for item in items:
                    for event in formatter.events(item):
                        await _send_event(send, event)
                for event in formatter.closing_events():
                    await _send_event(send, event)
            except Exception as error:
                for event in formatter.failure_events(report_error(error, scope).body):
                    await _send_event(send, event)
        await send({"type": "http.response.body", "body": formatter.terminator})


def _send_event(send: Send, event: object) -> Awaitable[None]:
    head = "data: "
    if isinstance(event, NamedEvent):
        head = f"event: {event.name}\n{head}"
        event = event.data
    if isinstance(event, LargeJson):
        return _send_large_event(send, head, event)
    return send_chunk(send, f"{head}{encode_whole(event)}\n\n".encode())


async def _send_large_event(send: Send, head: str, event: LargeJson) -> None:
    await send_chunk(send, head.encode())
    async for piece in event.pieces():
        await send_chunk(send, piece)
    await send_chunk(send, b"\n\n")
