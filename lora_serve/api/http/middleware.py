"""What surrounds every request: its id, its log line, and the reply to a failure."""

import logging
import time
import uuid
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lora_serve.api.http.errors import error_response, logger
from lora_serve.serving.request_metrics import RequestMetrics

_MAX_ID_LENGTH = 128
_CLIENT_LEFT = 499


class RequestMiddleware:
    """Plain ASGI middleware: Starlette's own kind costs a queue and a task switch for each chunk."""

    def __init__(self, app: ASGIApp, traffic: RequestMetrics) -> None:
        self._app = app
        self._traffic = traffic

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        offered = Headers(scope=scope).get("x-request-id")
        request_id = (
            quote(offered, safe="", encoding="latin-1")[:_MAX_ID_LENGTH]
            if offered
            else uuid.uuid4().hex
        )
        scope["request_id"] = request_id
        began = time.monotonic()
        status = _CLIENT_LEFT

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                if offered is None:  # Serve itself sends back the id that it passed in
                    message["headers"] = [
                        *message["headers"],
                        (b"x-request-id", request_id.encode()),
                    ]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except Exception as error:
            if status != _CLIENT_LEFT:
                raise  # too late for another reply
            await error_response(error, scope)(scope, receive, send_with_id)
        finally:
            self._traffic.count_reply(status)
            is_poll = scope["method"] == "GET" and status in (200, _CLIENT_LEFT, 503)
            level = logging.DEBUG if is_poll else logging.INFO
            seconds = time.monotonic() - began
            logger.log(
                level,
                "%s %s %.200a %d %.3fs",
                request_id,
                scope["method"],
                scope["path"],
                status,
                seconds,
            )
