"""The routes that need no key: health, and the files of the status page."""

from collections.abc import Awaitable, Callable
from importlib.resources import files

from fastapi import Response

from lora_serve.api.context import Context
from lora_serve.api.http.responses import json_response
from lora_serve.api.http.routes import Routes
from lora_serve.errors import UnavailableError

_PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/status.css": ("status.css", "text/css"),
    "/status.js": ("status.js", "text/javascript"),
    "/common.js": ("common.js", "text/javascript"),
    "/compare.js": ("compare.js", "text/javascript"),
    "/models.js": ("models.js", "text/javascript"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


def add_routes(routes: Routes, context: Context) -> None:
    @routes.get("/health")
    async def health() -> Response:
        """Answer 200 once a request would be served."""
        if not context.service.is_ready():
            raise UnavailableError("no replica is ready")
        return json_response({"status": "ok"})

    for path, (name, media_type) in _PAGE_FILES.items():
        routes.add_api_route(path, _page_file(name, media_type), include_in_schema=False)


def _page_file(name: str, media_type: str) -> Callable[[], Awaitable[Response]]:
    """Return the handler that serves one file of the status page."""
    content = (files("lora_serve.api.ops") / "page" / name).read_bytes()

    async def serve() -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    return serve
