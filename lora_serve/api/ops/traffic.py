"""Each model's traffic and latency, for the status page."""

from typing import Any

from lora_serve.serving.metering.request_metrics import Histogram, ModelMetrics, RequestMetrics


def describe_traffic(metrics: RequestMetrics) -> dict[str, Any]:
    """Return the body of GET /v1/traffic. Each of its objects is by model."""
    models = metrics.models
    return {
        "requests": {name: model.num_requests for name, model in models.items()},
        "generated_tokens": {name: model.num_generated_tokens for name, model in models.items()},
        "latency": {name: _describe_latency(model) for name, model in models.items()},
    }


def _describe_latency(model: ModelMetrics) -> dict[str, Any]:
    return {"first_token": _quantiles(model.first_token), "per_token": _quantiles(model.per_token)}


def _quantiles(histogram: Histogram) -> dict[str, float | None]:
    """Return the median and the 95th percentile in seconds, which are None before any sample."""
    return {"p50": histogram.quantile(0.5), "p95": histogram.quantile(0.95)}
