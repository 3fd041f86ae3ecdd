"""GET /metrics."""

import asyncio
import math
import time
from contextlib import suppress

from fastapi import Response

from lora_serve.api.context import Context
from lora_serve.api.http.routes import Routes
from lora_serve.api.ops.metrics import render_metrics
from lora_serve.errors import UnavailableError
from lora_serve.serving.metering.request_metrics import RequestMetrics
from lora_serve.serving.service import ClusterStatus, Service

_STATUS_SECONDS = 2
"""A scrape does not wait longer for the controller."""
MAX_STATUS_AGE_SECONDS = 0.25
"""A gateway scrapes every pod twenty times a second, and all of them share one controller."""


class _RecentStatus:
    """The controller's last answer, which scrapes in quick succession share."""

    def __init__(self, service: Service) -> None:
        self.status: ClusterStatus | None = None
        """None if it did not answer."""
        self.other_ingresses: tuple[RequestMetrics, ...] = ()
        """Kept through an outage, since Prometheus takes a counter that falls for a reset."""
        self._service = service
        self._updated_at = -math.inf
        self._lock = asyncio.Lock()

    async def refresh(self) -> None:
        async with self._lock:
            if time.monotonic() - self._updated_at < MAX_STATUS_AGE_SECONDS:
                return
            status = None
            with suppress(UnavailableError, TimeoutError):
                status = await asyncio.wait_for(self._service.status(), _STATUS_SECONDS)
                self.other_ingresses = status.other_ingresses
            self.status = status
            self._updated_at = time.monotonic()


def add_routes(routes: Routes, context: Context) -> None:
    recent = _RecentStatus(context.service)

    @routes.get("/metrics")
    async def metrics() -> Response:
        """Report the cluster to Prometheus, or only the requests while the controller is down."""
        await recent.refresh()
        requests = context.metrics.plus(recent.other_ingresses)
        # Hundreds of models' histograms would hold up the event loop.
        text = await asyncio.to_thread(render_metrics, recent.status, requests, context.config)
        return Response(text, media_type="text/plain; version=0.0.4")
