"""Routes that take a JSON body, and their part of the OpenAPI document."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from pydantic.json_schema import models_json_schema

from lora_serve.api.http.body import ModelT, parse_body, read_body
from lora_serve.api.http.request_model import RequestModel
from lora_serve.api.http.responses import until_disconnect
from lora_serve.serving.inputs import RequestInfo

_SCHEMA_REFERENCE = "#/components/schemas/{model}"
_MAX_SMALL_BODY_BYTES = 32 << 10


async def _info_without_body(request: Request) -> RequestInfo:
    return request_info(request, is_large=False)


Info = Annotated[RequestInfo, Depends(_info_without_body)]
"""The type of a parameter that gets the `RequestInfo`, in a route that takes no JSON body."""


class Routes(APIRouter):
    """A router whose POST routes read their own bodies.

    FastAPI would parse and validate a body of any size on the event loop.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.request_models: list[type[RequestModel]] = []

    def add_post(
        self,
        path: str,
        model: type[ModelT],
        handler: Callable[[ModelT, RequestInfo], Awaitable[Response]],
    ) -> None:
        """Have POST `path` call `handler` with its body, and cancel that if the client leaves."""

        async def endpoint(http_request: Request) -> Response:
            body = await read_body(http_request)
            info = request_info(http_request, is_large=len(body) > _MAX_SMALL_BODY_BYTES)
            request = await parse_body(body, model)
            del body  # It may be megabytes, and the handler may run for minutes.
            async with until_disconnect(http_request.receive):
                return await handler(request, info)

        self.request_models.append(model)
        schema = {"$ref": _SCHEMA_REFERENCE.format(model=model.__name__)}
        request_body = {"required": True, "content": {"application/json": {"schema": schema}}}
        self.add_api_route(
            path,
            endpoint,
            methods=["POST"],
            name=handler.__name__,
            description=handler.__doc__,
            openapi_extra={"requestBody": request_body},
        )


def request_info(request: Request, *, is_large: bool = False) -> RequestInfo:
    """Collect what the middleware and the check of the key have noted of a request."""
    scope = request.scope
    return RequestInfo(
        scope["request_id"], is_large, scope["tenant"], scope["record"], scope["cleanup"]
    )


def request_schemas(routers: Sequence[Routes]) -> dict[str, Any]:
    """Return the JSON schemas of the routes' request models, by name."""
    models = [model for routes in routers for model in routes.request_models]
    _, document = models_json_schema(
        [(model, "validation") for model in models], ref_template=_SCHEMA_REFERENCE
    )
    return document["$defs"]
