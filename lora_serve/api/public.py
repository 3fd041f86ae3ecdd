"""The routes that need no key: health, metrics and the files of the status page."""

from collections.abc import Awaitable, Callable
from importlib.resources import files

from fastapi import Response

from lora_serve.api.context import Context
from lora_serve.api.metrics import render_metrics
from lora_serve.api.routing import Routes, json_reply
from lora_serve.errors import UnavailableError

_PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/status.css": ("status.css", "text/css"),
    "/status.js": ("status.js", "text/javascript"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


def add_public(routes: Routes, context: Context) -> None:
    @routes.get("/health")
    async def health() -> Response:
        """200 once a request would be served."""
        if not context.service.is_ready():
            raise UnavailableError("no replica is ready")
        return json_reply({"status": "ok"})

    @routes.get("/metrics")
    async def metrics() -> Response:
        """The whole cluster, for Prometheus."""
        text = render_metrics(await context.service.status(), context.traffic, context.config.max_loras)
        return Response(text, media_type="text/plain; version=0.0.4")

    for path, (name, media_type) in _PAGE_FILES.items():
        routes.add_api_route(path, _page_file(name, media_type), include_in_schema=False)


def _page_file(name: str, media_type: str) -> Callable[[], Awaitable[Response]]:
    content = (files("lora_serve.api") / "page" / name).read_bytes()

    async def serve() -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    return serve
