"""What surrounds every request: its id, its log line, and the reply to a failure."""

import logging
import time
import uuid
from collections.abc import Mapping
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lora_serve.api.http.errors import ErrorFormat, error_response, logger
from lora_serve.serving.request_metrics import RequestMetrics

_MAX_ID_LENGTH = 128
_CLIENT_LEFT = 499


class RequestMiddleware:
    """Puts `request_id` and `error_format` into the scope, answers failures, and logs the request.

    `error_formats` is by path, since a request can fail before it is routed. This is plain ASGI
    middleware, because Starlette's own kind costs a queue and a task switch for each chunk.
    """

    def __init__(
        self,
        app: ASGIApp,
        metrics: RequestMetrics,
        error_formats: Mapping[str, ErrorFormat],
        default_error_format: ErrorFormat,
    ) -> None:
        self._app = app
        self._metrics = metrics
        self._error_formats = error_formats
        self._default_error_format = default_error_format

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        offered_id = Headers(scope=scope).get("x-request-id")
        request_id = _safe_id(offered_id) if offered_id else uuid.uuid4().hex
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        scope["request_id"] = request_id
        scope["error_format"] = self._error_formats.get(path, self._default_error_format)
        began_at = time.monotonic()
        status = _CLIENT_LEFT

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                if offered_id is None:  # Serve itself sends back an id that it passed in.
                    id_header = (b"x-request-id", request_id.encode())
                    message["headers"] = [*message["headers"], id_header]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except Exception as error:
            if status != _CLIENT_LEFT:
                raise  # A reply has begun, so it is too late for another.
            response = error_response(error, scope)
            await response(scope, receive, send_with_id)
        finally:
            self._metrics.count_reply(status)
            _log_request(scope, status, time.monotonic() - began_at)


def _safe_id(offered_id: str) -> str:
    """Make a client's id fit for logs and replies."""
    return quote(offered_id, safe="", encoding="latin-1")[:_MAX_ID_LENGTH]


def _log_request(scope: Scope, status: int, seconds: float) -> None:
    method = scope["method"]
    is_poll = method == "GET" and status in (200, _CLIENT_LEFT, 503)
    level = logging.DEBUG if is_poll else logging.INFO
    request_id = scope["request_id"]
    logger.log(level, "%s %s %.200a %d %.3fs", request_id, method, scope["path"], status, seconds)
