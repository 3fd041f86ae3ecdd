"""The routes that push, route and unload names. A tenant may call them for its own."""

from contextlib import aclosing

from fastapi import Request, Response
from pydantic import Field, field_validator

from lora_serve.adapters.names import require_not_base, require_plain, unknown_adapter
from lora_serve.adapters.versions import MAX_TARGETS
from lora_serve.api.context import Context
from lora_serve.api.http.request_model import Name, RequestModel
from lora_serve.api.http.responses import json_response
from lora_serve.api.http.routes import Info, Routes
from lora_serve.api.ops.multipart import read_files
from lora_serve.api.ops.open_pushes import OpenPushes
from lora_serve.errors import RequestError
from lora_serve.serving import limits
from lora_serve.serving.inputs import RequestInfo
from lora_serve.serving.model_names import ModelNames, may_use
from lora_serve.serving.service import WeightedModel

_PUSH_DOCUMENT = {
    "parameters": [
        {"name": "activate", "in": "query", "schema": {"type": "boolean", "default": True}}
    ],
    "requestBody": {
        "required": True,
        "content": {
            "multipart/form-data": {
                "schema": {
                    "type": "object",
                    "properties": {
                        "adapter_config.json": {"type": "string", "format": "binary"},
                        "adapter_model.safetensors": {"type": "string", "format": "binary"},
                    },
                }
            }
        },
    },
}


class RouteTarget(RequestModel):
    """The base model, a name or a NAME@DIGEST, and its share of the requests."""

    model: Name
    weight: float = Field(1.0, ge=0, le=1e12)


class RouteLoRAAdapterRequest(RequestModel):
    """A name, and where its requests are to go. No targets remove its route."""

    lora_name: Name
    targets: list[RouteTarget] = Field(max_length=MAX_TARGETS, fail_fast=True)

    @field_validator("targets")
    @classmethod
    def _require_some_weight(cls, targets: list[RouteTarget]) -> list[RouteTarget]:
        if targets and not any(target.weight for target in targets):
            raise ValueError("must have a weight above 0")
        return targets


class UnloadLoRAAdapterRequest(RequestModel):
    """A name to stop serving, or one of its old versions as NAME@DIGEST."""

    lora_name: Name
    lora_int_id: int | None = None
    """vLLM's number for the adapter. It is not read, since the name is enough."""


def add_routes(routes: Routes, context: Context) -> None:
    service = context.service
    base_name = context.config.base_name
    names = ModelNames(service, base_name)
    pushes = OpenPushes()

    def require_own(name: str, info: RequestInfo) -> None:
        info.record.model = name
        if not may_use(info.tenant, name):
            raise unknown_adapter(name)

    def require_bindable(name: str, info: RequestInfo) -> None:
        require_not_base(name, base_name)
        require_own(name, info)

    @routes.put("/v1/adapters/{name:path}", openapi_extra=_PUSH_DOCUMENT)
    async def push_adapter(name: str, request: Request, info: Info) -> Response:
        """Upload an adapter's files, validate them, and serve them as the name's next version."""
        if not 1 <= len(name) <= limits.MAX_NAME_LENGTH:
            raise RequestError(f"a name has 1 to {limits.MAX_NAME_LENGTH} characters", "lora_name")
        require_bindable(name, info)
        activate = _activate_option(request)
        require_plain(name, base_name)  # before the upload, which may take minutes
        with pushes.open(info.tenant) as push:
            async with aclosing(pushes.metered(push, read_files(request))) as chunks:
                adapter = await service.push(name, chunks, activate=activate, tenant=info.tenant)
        info.record.digest = adapter.digest
        return json_response({"lora_name": name, "digest": adapter.digest})

    async def route_adapter(request: RouteLoRAAdapterRequest, info: RequestInfo) -> Response:
        """Send a name's requests to other models or versions: an alias, a canary or a rollback."""
        require_bindable(request.lora_name, info)
        targets = []
        for target in request.targets:
            model = target.model
            if model != base_name:
                model = await names.canonical(model, info.tenant, "targets")
            targets.append(WeightedModel(model, target.weight))
        routed = await service.route(request.lora_name, targets, info.tenant)
        body = {"lora_name": request.lora_name, "targets": [target._asdict() for target in routed]}
        return json_response(body)

    async def unload_adapter(request: UnloadLoRAAdapterRequest, info: RequestInfo) -> Response:
        """Stop serving a name, and drop its versions. Running requests finish."""
        require_own(request.lora_name, info)
        await service.unload(request.lora_name, info.tenant)
        return json_response({"lora_name": request.lora_name})

    routes.add_post("/v1/route_lora_adapter", RouteLoRAAdapterRequest, route_adapter)
    routes.add_post("/v1/unload_lora_adapter", UnloadLoRAAdapterRequest, unload_adapter)


def _activate_option(request: Request) -> bool:
    """Read `?activate`. Anything else is refused: a misspelt one would put a version live."""
    options = request.query_params.multi_items()
    values = [value.lower() for key, value in options if key == "activate"]
    if len(values) < len(options):
        raise RequestError("the only query parameter is activate")
    if values in ([], ["true"], ["1"]):
        return True
    if values in (["false"], ["0"]):
        return False
    raise RequestError("activate must be true or false", "activate")
