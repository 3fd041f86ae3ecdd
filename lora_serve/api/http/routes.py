"""Routes that take a JSON body, and their part of the OpenAPI document."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic.json_schema import models_json_schema
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from lora_serve.api.http.body import B, RequestModel, read_body
from lora_serve.api.http.errors import report
from lora_serve.api.http.json_pieces import LargeJson, encode_whole


def json_reply(content: object) -> Response:
    if isinstance(content, LargeJson):
        return _LargeReply(content)
    return Response(encode_whole(content), media_type="application/json")


class _LargeReply(Response):
    """Sent in chunks, each of which is encoded only when the client has room for it."""

    media_type = "application/json"

    def __init__(self, content: LargeJson) -> None:
        self._content = content
        self.background = None
        self.init_headers()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with _until_disconnect(receive):
            pieces = self._content.pieces()
            first = await anext(pieces)
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await _send_part(send, first)
            async for piece in pieces:
                await _send_part(send, piece)
        await send({"type": "http.response.body", "body": b""})


class EventStream(Response):
    """Server-sent events. A failure before the first keeps its status code; a later one is the last event."""

    media_type = "text/event-stream"

    def __init__(self, events: AsyncGenerator[object, None], ending: bytes = b"") -> None:
        self._events = events
        self._ending = ending
        self.background = None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with _until_disconnect(receive), aclosing(self._events) as events:
            first = await anext(events)
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await _send_event(send, first)
            ending = self._ending
            try:
                async for event in events:
                    await _send_event(send, event)
            except Exception as error:
                ending = _frame(report(error, scope)) + ending
        await send({"type": "http.response.body", "body": ending})


async def _send_event(send: Send, event: object) -> None:
    if not isinstance(event, LargeJson):
        await _send_part(send, _frame(event))
        return
    await _send_part(send, b"data: ")
    async for piece in event.pieces():
        await _send_part(send, piece)
    await _send_part(send, b"\n\n")


def _send_part(send: Send, part: bytes) -> Awaitable[None]:
    return send({"type": "http.response.body", "body": part, "more_body": True})


def _frame(event: object) -> bytes:
    return f"data: {encode_whole(event)}\n\n".encode()


@asynccontextmanager
async def _until_disconnect(receive: Receive) -> AsyncIterator[None]:
    """Cancel the block when the client leaves. The body must have been read."""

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


class Routes(APIRouter):
    """FastAPI would parse and validate a body of any size on the event loop, so `accept` does it instead."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.bodies: list[type[RequestModel]] = []

    def accept(
        self, path: str, model: type[B], handler: Callable[[B, str], Awaitable[Response]]
    ) -> None:
        """POST `path` calls `handler(body, request_id)`, and cancels it if the client leaves."""

        async def endpoint(request: Request) -> Response:
            body = await read_body(request, model)
            async with _until_disconnect(request.receive):
                return await handler(body, request.scope["request_id"])

        schema = {"$ref": f"#/components/schemas/{model.__name__}"}
        self.bodies.append(model)
        self.add_api_route(
            path,
            endpoint,
            methods=["POST"],
            name=handler.__name__,
            description=handler.__doc__,
            openapi_extra={
                "requestBody": {
                    "required": True,
                    "content": {"application/json": {"schema": schema}},
                }
            },
        )


def body_schemas(routers: Sequence[Routes]) -> dict[str, Any]:
    models = [model for router in routers for model in router.bodies]
    template = "#/components/schemas/{model}"
    return models_json_schema([(model, "validation") for model in models], ref_template=template)[
        1
    ]["$defs"]
