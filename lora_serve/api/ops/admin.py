"""The routes for the admin key alone: load, pin, and show where adapters sit."""

from typing import Any

from fastapi import Response

from lora_serve.adapters.names import require_not_base
from lora_serve.api.context import Context
from lora_serve.api.http.request_model import Name, RequestModel
from lora_serve.api.http.responses import json_response
from lora_serve.api.http.routes import Routes
from lora_serve.api.ops.placement import describe_placement
from lora_serve.api.ops.traffic import describe_traffic
from lora_serve.serving.inputs import RequestInfo


class LoadLoRAAdapterRequest(RequestModel):
    """An adapter to read, and the name to serve it under."""

    lora_name: Name
    lora_path: Name
    load_inplace: bool = False
    pinned: bool | None = None
    """The default keeps the pin of the adapter that it replaces."""

    # The first is sent by the Kubernetes Gateway's sidecar, and the second is a hint for vLLM.
    # The adapter's own files tell both.
    base_model_name: Any = None
    is_3d_lora_weight: Any = None


class PinLoRAAdapterRequest(RequestModel):
    """A name, and whether its adapter is to stay resident."""

    lora_name: Name
    pinned: bool = True


def add_routes(routes: Routes, context: Context) -> None:
    service = context.service

    async def load_adapter(request: LoadLoRAAdapterRequest, info: RequestInfo) -> Response:
        """Validate an adapter and serve it under a name."""
        name = request.lora_name
        info.record.model = name
        require_not_base(name, context.config.base_name)
        adapter = await service.load(
            name, request.lora_path, replace=request.load_inplace, pinned=request.pinned
        )
        info.record.digest = adapter.digest
        return json_response({"lora_name": name, "digest": adapter.digest})

    async def replace_adapter(request: LoadLoRAAdapterRequest, info: RequestInfo) -> Response:
        """Load an adapter, in place of any that has its name. This is prime-rl's route."""
        return await load_adapter(request.model_copy(update={"load_inplace": True}), info)

    async def pin_adapter(request: PinLoRAAdapterRequest, info: RequestInfo) -> Response:
        """Keep an adapter resident on every replica, or stop doing so."""
        info.record.model = request.lora_name
        await service.pin(request.lora_name, request.pinned)
        return json_response({"lora_name": request.lora_name, "pinned": request.pinned})

    routes.add_post("/v1/load_lora_adapter", LoadLoRAAdapterRequest, load_adapter)
    routes.add_post("/load_lora_adapter", LoadLoRAAdapterRequest, replace_adapter)
    routes.add_post("/v1/pin_lora_adapter", PinLoRAAdapterRequest, pin_adapter)

    @routes.get("/v1/placement")
    async def placement() -> Response:
        """Give each replica's resident and pinned adapters, pool and counters."""
        return json_response(describe_placement(await service.status()))

    @routes.get("/v1/traffic")
    async def traffic() -> Response:
        """Give the requests, generated tokens and latency by model, over all ingresses."""
        status = await service.status()
        return json_response(describe_traffic(context.metrics.plus(status.other_ingresses)))
