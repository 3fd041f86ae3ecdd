"""JSON responses, and noticing that a client has left."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager

from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from lora_serve.api.http.json_pieces import LargeJson, encode_whole


def json_response(content: object) -> Response:
    """Return a response for a JSON value, which may hold `LazyArray`s, or for a `LargeJson`."""
    if isinstance(content, LargeJson):
        return _LargeJsonResponse(content)
    return Response(encode_whole(content), media_type="application/json")


class _LargeJsonResponse(Response):
    """Sends JSON in chunks, each of which is encoded only when the client has room for it."""

    media_type = "application/json"

    def __init__(self, content: LargeJson) -> None:
        self._content = content
        self.background = None
        self.init_headers()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with until_disconnect(receive):
            pieces = self._content.pieces()
            first = await anext(pieces)
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await send_chunk(send, first)
            async for piece in pieces:
                await send_chunk(send, piece)
        await send({"type": "http.response.body", "body": b""})


def send_chunk(send: Send, chunk: bytes) -> Awaitable[None]:
    """Send a part of a body that is not its last."""
    return send({"type": "http.response.body", "body": chunk, "more_body": True})


@asynccontextmanager
async def until_disconnect(receive: Receive) -> AsyncIterator[None]:
    """Cancel the block, and raise `ClientDisconnect`, when the client leaves.

    The request's body must have been read.
    """

    async def watch(deadline: asyncio.Timeout) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        deadline.reschedule(0)

    try:
        async with asyncio.timeout(None) as deadline:
            watcher = asyncio.create_task(watch(deadline))
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        if deadline.expired():
            raise ClientDisconnect from None
        raise
