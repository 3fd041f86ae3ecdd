"""What the routes share."""

from dataclasses import dataclass

from lora_serve.config import ServerConfig
from lora_serve.serving.metering.request_metrics import RequestMetrics
from lora_serve.serving.model_resolver import ModelResolver
from lora_serve.serving.pipeline import Pipeline
from lora_serve.serving.service import Service


@dataclass(frozen=True, slots=True)
class Context:
    """The objects that live as long as the ingress does."""

    config: ServerConfig
    service: Service
    resolver: ModelResolver
    pipeline: Pipeline
    metrics: RequestMetrics
