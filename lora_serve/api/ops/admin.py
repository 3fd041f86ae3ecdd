"""The routes that change the set of adapters, or show where they sit."""

from fastapi import Response

from lora_serve.api.context import Context
from lora_serve.api.http.body import Name, RequestModel
from lora_serve.api.http.routes import Routes, json_reply
from lora_serve.api.ops.placement import describe_placement
from lora_serve.errors import ConflictError


class UnloadRequest(RequestModel):
    lora_name: Name


class LoadRequest(UnloadRequest):
    lora_path: Name
    load_inplace: bool = False
    pinned: bool | None = None
    """The default keeps the pin of the adapter that it replaces."""


class PinRequest(UnloadRequest):
    pinned: bool = True


def add_admin(routes: Routes, context: Context) -> None:
    service = context.service

    async def load_adapter(body: LoadRequest, request_id: str) -> Response:
        """Validate an adapter and serve it under a name."""
        if body.lora_name == context.config.base_name:
            raise ConflictError(f"{body.lora_name!r} is the base model's name", "lora_name")
        adapter = await service.load(
            body.lora_name, body.lora_path, replace=body.load_inplace, pinned=body.pinned
        )
        return json_reply({"lora_name": body.lora_name, "digest": adapter.digest})

    async def unload_adapter(body: UnloadRequest, request_id: str) -> Response:
        """Stop serving a name. Running requests finish."""
        await service.unload(body.lora_name)
        return json_reply({"lora_name": body.lora_name})

    async def pin_adapter(body: PinRequest, request_id: str) -> Response:
        """Keep an adapter resident on every replica, or stop doing so."""
        await service.pin(body.lora_name, body.pinned)
        return json_reply({"lora_name": body.lora_name, "pinned": body.pinned})

    routes.accept("/v1/load_lora_adapter", LoadRequest, load_adapter)
    routes.accept("/v1/unload_lora_adapter", UnloadRequest, unload_adapter)
    routes.accept("/v1/pin_lora_adapter", PinRequest, pin_adapter)

    @routes.get("/v1/placement")
    async def placement() -> Response:
        """Each replica's resident and pinned adapters, pool and counters."""
        return json_reply(describe_placement(await service.status()))

    @routes.get("/v1/traffic")
    async def traffic() -> Response:
        """Requests and generated tokens by model, over all ingresses."""
        total = context.traffic.plus((await service.status()).other_ingresses)
        return json_reply({"requests": total.requests, "generated_tokens": total.generated_tokens})
