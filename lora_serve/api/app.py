"""The HTTP application."""

from collections.abc import Awaitable, Callable
from functools import cache
from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from starlette.exceptions import HTTPException

from lora_serve.api.context import Context
from lora_serve.api.draining import Drain, DrainMiddleware
from lora_serve.api.http.auth import Access
from lora_serve.api.http.errors import NoRouteError, WrongMethodError, error_response
from lora_serve.api.http.middleware import RequestMiddleware
from lora_serve.api.http.routes import Routes, body_schemas
from lora_serve.api.lorax.generate import add_lorax
from lora_serve.api.openai.chat import add_chat
from lora_serve.api.openai.completions import add_completions
from lora_serve.api.openai.models import add_models
from lora_serve.api.openai.tokenize import add_tokens
from lora_serve.api.ops.admin import add_admin
from lora_serve.api.ops.health import add_public
from lora_serve.config import ServerConfig
from lora_serve.sandbox import templates
from lora_serve.serving.model_resolver import ModelResolver
from lora_serve.serving.request_metrics import RequestMetrics
from lora_serve.serving.service import Service
from lora_serve.text.tokenizer import Tokenizer


def build_api(
    service: Service,
    tokenizer: Tokenizer,
    config: ServerConfig,
    traffic: RequestMetrics,
    drain: Drain | None = None,
) -> FastAPI:
    context = Context(service, config, ModelResolver(service, tokenizer, config.base_name), traffic)
    access = Access(config)
    public = Routes(dependencies=[Depends(_warming_up(service, tokenizer))])
    clients = Routes(dependencies=[Depends(access.require_client)])
    admins = Routes(dependencies=[Depends(access.require_admin)])
    add_public(public, context)
    for add in (add_completions, add_chat, add_models, add_lorax, add_tokens):
        add(clients, context)
    add_admin(admins, context)

    # FastAPI's documentation pages load scripts from other hosts.
    app = FastAPI(docs_url=None, redoc_url=None, redirect_slashes=False)
    for routes in (clients, public, admins):
        app.include_router(routes)
    app.add_middleware(DrainMiddleware, drain=drain or Drain())
    app.add_middleware(RequestMiddleware, traffic=traffic)
    app.add_exception_handler(HTTPException, _no_such_route)  # type: ignore[arg-type]

    def openapi() -> dict[str, Any]:
        document = get_openapi(title="lora-serve", version=version("lora-serve"), routes=app.routes)
        schemas = document.setdefault("components", {}).setdefault("schemas", {})
        schemas.update(body_schemas([clients, admins]))
        return document

    app.openapi = cache(openapi)  # type: ignore[method-assign]
    return app


def _warming_up(service: Service, tokenizer: Tokenizer) -> Callable[[Request], Awaitable[None]]:
    """Starts the templates' sandbox at the first good health check: after the start, before most chats."""
    is_due = tokenizer.chat_template() is not None

    async def warm_up_once(request: Request) -> None:
        nonlocal is_due
        if is_due and request.scope["path"].endswith("/health") and service.is_ready():
            is_due = False
            templates.warm_up()

    return warm_up_once


async def _no_such_route(request: Request, refusal: HTTPException) -> Response:
    kind = WrongMethodError if refusal.status_code == 405 else NoRouteError
    error = kind(f"nothing answers {request.method} {request.scope['path']}")
    response = error_response(error, request.scope)
    response.headers.update(refusal.headers or {})
    return response
