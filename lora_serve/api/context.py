"""What the routes share."""

from dataclasses import dataclass

from lora_serve.api.catalog import Catalog, Target
from lora_serve.api.generation import Generation
from lora_serve.api.service import Service
from lora_serve.api.traffic import Traffic
from lora_serve.config import ServerConfig


@dataclass(frozen=True, slots=True)
class Context:
    service: Service
    config: ServerConfig
    catalog: Catalog
    traffic: Traffic

    def generation(self, target: Target, request_id: str) -> Generation:
        return Generation(self.service, self.traffic, target, request_id)
