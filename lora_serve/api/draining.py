"""A shutdown as clients see it: running requests finish, and new ones get 503."""

from dataclasses import dataclass

from starlette.types import ASGIApp, Receive, Scope, Send

from lora_serve.errors import UnavailableError


@dataclass(slots=True)
class Drain:
    """The state of an ingress's shutdown. The cluster begins it, and waits for the count."""

    has_begun: bool = False
    num_open_requests: int = 0


class DrainMiddleware:
    """Counts the open requests, and refuses new ones once the drain has begun, except scrapes."""

    def __init__(self, app: ASGIApp, drain: Drain) -> None:
        self._app = app
        self._drain = drain

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        metrics_path = scope.get("root_path", "") + "/metrics"
        if scope["type"] != "http" or scope["path"] == metrics_path:
            await self._app(scope, receive, send)
            return
        if self._drain.has_begun:
            raise UnavailableError("the server is shutting down")
        self._drain.num_open_requests += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._drain.num_open_requests -= 1
