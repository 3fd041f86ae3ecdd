"""What the routes share."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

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
    _compilers: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(4, "grammar"))

    def generation(self, target: Target, request_id: str) -> Generation:
        return Generation(self.service, self.traffic, target, request_id)

    async def compile(self, build_grammar: Callable[[], str]) -> str:
        """On threads of their own, so that slow grammars cannot keep other requests from being tokenised."""
        return await asyncio.get_running_loop().run_in_executor(self._compilers, build_grammar)
