"""The routes that need no key: health, metrics and the files of the status page."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib.resources import files

from fastapi import Response

from lora_serve.api.context import Context
from lora_serve.api.http.responses import json_response
from lora_serve.api.http.routes import Routes
from lora_serve.api.ops.metrics import render_metrics
from lora_serve.errors import UnavailableError
from lora_serve.serving.request_metrics import RequestMetrics

_STATUS_SECONDS = 2
"""A scrape does not wait longer for the controller."""
_PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/status.css": ("status.css", "text/css"),
    "/status.js": ("status.js", "text/javascript"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


def add_routes(routes: Routes, context: Context) -> None:
    # Kept through an outage, since Prometheus takes a counter that falls for one that was reset.
    other_ingresses: tuple[RequestMetrics, ...] = ()

    @routes.get("/health")
    async def health() -> Response:
        """Answer 200 once a request would be served."""
        if not context.service.is_ready():
            raise UnavailableError("no replica is ready")
        return json_response({"status": "ok"})

    @routes.get("/metrics")
    async def metrics() -> Response:
        """Report the cluster to Prometheus, or only the requests while the controller is down."""
        nonlocal other_ingresses
        status = None
        with suppress(UnavailableError, TimeoutError):
            status = await asyncio.wait_for(context.service.status(), _STATUS_SECONDS)
            other_ingresses = status.other_ingresses
        requests = context.metrics.plus(other_ingresses)
        # Hundreds of models' histograms would hold up the event loop.
        text = await asyncio.to_thread(render_metrics, status, requests, context.config.max_loras)
        return Response(text, media_type="text/plain; version=0.0.4")

    for path, (name, media_type) in _PAGE_FILES.items():
        routes.add_api_route(path, _page_file(name, media_type), include_in_schema=False)


def _page_file(name: str, media_type: str) -> Callable[[], Awaitable[Response]]:
    """Return the handler that serves one file of the status page."""
    content = (files("lora_serve.api.ops") / "page" / name).read_bytes()

    async def serve() -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    return serve
