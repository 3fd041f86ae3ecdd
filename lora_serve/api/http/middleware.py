"""What surrounds every request: its id, its log line, and the reply to a failure."""

import uuid
from collections.abc import Mapping
from contextlib import ExitStack
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lora_serve.api.http.errors import CLIENT_LEFT, ErrorFormat, error_response
from lora_serve.api.http.request_log import log_request
from lora_serve.serving.metering.record import RequestRecord
from lora_serve.serving.metering.request_metrics import RequestMetrics

_MAX_ID_LENGTH = 128


class RequestMiddleware:
    """Answers failures, and logs the request.

    It puts `request_id`, `error_format`, `record` and `cleanup` into the scope.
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
        headers = Headers(scope=scope)
        offered_id = headers.get("x-request-id")
        request_id = _safe_id(offered_id) if offered_id else uuid.uuid4().hex
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        scope["request_id"] = request_id
        scope["error_format"] = self._error_formats.get(path, self._default_error_format)
        scope["record"] = RequestRecord()
        status = CLIENT_LEFT

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                if offered_id is None:  # Serve itself sends back an id that it passed in.
                    id_header = (b"x-request-id", request_id.encode())
                    message["headers"] = [*message["headers"], id_header]
                if "anthropic-version" in headers:  # Those clients read the id under this name.
                    message["headers"] = [*message["headers"], (b"request-id", request_id.encode())]
                if digest := scope["record"].digest:
                    digest_header = (b"x-adapter-digest", digest.encode())
                    message["headers"] = [*message["headers"], digest_header]
            await send(message)

        try:
            with ExitStack() as cleanup:
                scope["cleanup"] = cleanup
                await self._app(scope, receive, send_with_id)
        except ClientDisconnect:
            status = CLIENT_LEFT
        except Exception as error:
            if status != CLIENT_LEFT:
                raise  # A reply has begun, so it is too late for another.
            response = error_response(error, scope)
            await response(scope, receive, send_with_id)
        finally:
            self._metrics.count_reply(status)
            log_request(scope, status)


def _safe_id(offered_id: str) -> str:
    """Make a client's id fit for logs and replies."""
    return quote(offered_id, safe="", encoding="latin-1")[:_MAX_ID_LENGTH]
