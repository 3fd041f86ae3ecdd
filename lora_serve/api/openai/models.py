"""GET /v1/models."""

import time
from typing import Any

from fastapi import Response

from lora_serve.api.context import Context
from lora_serve.api.http.body import off_loop_if_large
from lora_serve.api.http.routes import Routes, json_reply
from lora_serve.errors import UnknownModelError


def add_models(routes: Routes, context: Context) -> None:
    base, started = context.config.base_name, int(time.time())

    def card(name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "lora-serve",
            "parent": None if name == base else base,
            "max_model_len": context.service.limits.max_model_len,
        }

    @routes.get("/v1/models")
    async def list_models() -> Response:
        """The base model, then every adapter."""
        names = [base, *sorted(context.service.adapter_names())]
        return await off_loop_if_large(
            len(names), lambda: json_reply({"object": "list", "data": [*map(card, names)]})
        )

    @routes.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        """One entry of the list. Nothing is read or fetched."""
        if name != base and name not in context.service.adapter_names():
            raise UnknownModelError(f"there is no model or adapter named {name!r}", "model")
        return json_reply(card(name))
