"""What the routes share."""

from dataclasses import dataclass

from lora_serve.config import ServerConfig
from lora_serve.serving.model_resolver import ModelResolver, ResolvedModel
from lora_serve.serving.pipeline import Generation
from lora_serve.serving.request_metrics import RequestMetrics
from lora_serve.serving.service import Service


@dataclass(frozen=True, slots=True)
class Context:
    service: Service
    config: ServerConfig
    catalog: ModelResolver
    traffic: RequestMetrics

    def generation(self, target: ResolvedModel, request_id: str) -> Generation:
        return Generation(self.service, self.traffic, target, request_id)
