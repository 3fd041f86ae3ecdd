"""GET /v1/models."""

import time
from typing import Any

from fastapi import Response

from lora_serve.api.context import Context
from lora_serve.api.http.responses import json_response
from lora_serve.api.http.routes import Routes
from lora_serve.errors import UnknownModelError
from lora_serve.serving.offload import MAX_INLINE_ITEMS, off_loop_if


def add_routes(routes: Routes, context: Context) -> None:
    base_name = context.config.base_name
    started_at = int(time.time())

    def model_card(name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": started_at,
            "owned_by": "lora-serve",
            "parent": None if name == base_name else base_name,
            "max_model_len": context.service.limits.max_model_len,
        }

    @routes.get("/v1/models")
    async def list_models() -> Response:
        """List the base model, then every adapter."""
        names = [base_name, *sorted(context.service.adapter_names())]

        def respond() -> Response:
            return json_response({"object": "list", "data": [model_card(name) for name in names]})

        return await off_loop_if(len(names) > MAX_INLINE_ITEMS, respond)

    @routes.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        """Give one entry of the list. Nothing is read or fetched."""
        if name != base_name and name not in context.service.adapter_names():
            raise UnknownModelError(f"there is no model or adapter named {name!r}", "model")
        return json_response(model_card(name))
