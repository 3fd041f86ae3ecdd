"""GET /metrics."""

import asyncio
from contextlib import suppress

from fastapi import Response

from lora_serve.api.context import Context
from lora_serve.api.http.routes import Routes
from lora_serve.api.ops.metrics import render_metrics
from lora_serve.errors import UnavailableError
from lora_serve.serving.metering.request_metrics import RequestMetrics

_STATUS_SECONDS = 2
"""A scrape does not wait longer for the controller."""


def add_routes(routes: Routes, context: Context) -> None:
    # Kept through an outage, since Prometheus takes a counter that falls for one that was reset.
    other_ingresses: tuple[RequestMetrics, ...] = ()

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
