"""The HTTP application: which routes there are, and which key each needs."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import cache, partial
from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from starlette.exceptions import HTTPException

from lora_serve.api.anthropic import messages
from lora_serve.api.anthropic.errors import format_anthropic_error
from lora_serve.api.context import Context
from lora_serve.api.draining import Drain, DrainMiddleware
from lora_serve.api.http.auth import Access
from lora_serve.api.http.errors import NoRouteError, WrongMethodError, error_response
from lora_serve.api.http.middleware import RequestMiddleware
from lora_serve.api.http.request_model import NO_STATE
from lora_serve.api.http.routes import Routes, request_schemas
from lora_serve.api.lorax import generate
from lora_serve.api.lorax.errors import format_lorax_error
from lora_serve.api.openai import chat, classify, completions, generate_tokens, models, tokenize
from lora_serve.api.openai.errors import format_openai_error
from lora_serve.api.openai.responses import create as responses
from lora_serve.api.ops import admin, health, scrape, trainers, versions
from lora_serve.config import ServerConfig
from lora_serve.sandbox import templates
from lora_serve.serving.chat_renderer import ParserNames
from lora_serve.serving.metering.request_metrics import RequestMetrics
from lora_serve.serving.model_resolver import ModelResolver
from lora_serve.serving.pipeline import Pipeline
from lora_serve.serving.service import Service
from lora_serve.serving.tenants.directory import TenantDirectory
from lora_serve.text.tokenizer import Tokenizer

_ERROR_FORMATS = {
    **dict.fromkeys(generate.PATHS, format_lorax_error),
    **dict.fromkeys(messages.PATHS, format_anthropic_error),
}
"""By path. Every other has OpenAI's."""


def build_api(
    service: Service,
    tokenizer: Tokenizer,
    config: ServerConfig,
    metrics: RequestMetrics,
    drain: Drain | None = None,
    tenants: TenantDirectory | None = None,
) -> FastAPI:
    """Build the application of one ingress. `tokenizer` is the base model's."""
    parsers = ParserNames(config.tool_call_parser, config.reasoning_parser)
    resolver = ModelResolver(service, tokenizer, config.base_name, parsers)
    pipeline = Pipeline(service, resolver, metrics)
    context = Context(config, service, resolver, pipeline, metrics)
    if config.keys_file and tenants is None:
        tenants = TenantDirectory(config)
    access = Access(config, tenants)

    client_routes = Routes(dependencies=[Depends(access.require_client)])
    for module in (completions, chat, responses, messages, classify, models, generate, tokenize):
        module.add_routes(client_routes, context)
    generate_tokens.add_routes(client_routes, context)
    trainers.add_client_routes(client_routes, context)
    public_routes = Routes(dependencies=[Depends(_template_warm_up(service, tokenizer))])
    health.add_routes(public_routes, context)
    scraper_routes = Routes(dependencies=[Depends(access.require_scraper)])
    scrape.add_routes(scraper_routes, context)
    admin_routes = Routes(dependencies=[Depends(access.require_admin)])
    admin.add_routes(admin_routes, context)
    trainers.add_admin_routes(admin_routes)
    pusher_routes = Routes(dependencies=[Depends(access.require_pusher)])
    versions.add_routes(pusher_routes, context)
    routers = (client_routes, public_routes, scraper_routes, admin_routes, pusher_routes)

    # FastAPI's documentation pages load scripts from other hosts.
    app = FastAPI(
        docs_url=None, redoc_url=None, redirect_slashes=False, lifespan=partial(_following, tenants)
    )
    for routes in routers:
        app.include_router(routes)
    app.add_middleware(DrainMiddleware, drain=drain or Drain())
    app.add_middleware(
        RequestMiddleware,
        metrics=metrics,
        error_formats=_ERROR_FORMATS,
        default_error_format=format_openai_error,
    )
    app.add_exception_handler(HTTPException, _no_such_route)  # type: ignore[arg-type]
    app.openapi = cache(partial(_openapi_document, app, routers))  # type: ignore[method-assign]
    return app


@asynccontextmanager
async def _following(tenants: TenantDirectory | None, app: FastAPI) -> AsyncIterator[None]:
    """Follow the keys file, if there is one, for as long as the application runs."""
    follower = tenants and asyncio.create_task(tenants.follow())
    try:
        yield
    finally:
        if follower:
            follower.cancel()


def _openapi_document(app: FastAPI, routers: Sequence[Routes]) -> dict[str, Any]:
    document = get_openapi(title="lora-serve", version=version("lora-serve"), routes=app.routes)
    components = document.setdefault("components", {})
    components.setdefault("schemas", {}).update(request_schemas(routers))
    return document


def _template_warm_up(
    service: Service, tokenizer: Tokenizer
) -> Callable[[Request], Awaitable[None]]:
    """Return a dependency that starts the templates' sandbox at the first good health check.

    That is after the server's start, which it would slow, and before most chats.
    """
    is_due = tokenizer.chat_template() is not None

    async def warm_up_once(request: Request) -> None:
        nonlocal is_due
        if is_due and request.scope["path"].endswith("/health") and service.is_ready():
            is_due = False
            templates.warm_up()

    return warm_up_once


async def _no_such_route(request: Request, refusal: HTTPException) -> Response:
    """Give the router's 404 and 405 the shape of every other error."""
    kind = WrongMethodError if refusal.status_code == 405 else NoRouteError
    path = request.scope["path"]
    reason = f": {NO_STATE}" if path.startswith(responses.STATEFUL_PREFIXES) else ""
    error = kind(f"nothing answers {request.method} {path}{reason}")
    response = error_response(error, request.scope)
    response.headers.update(refusal.headers or {})
    return response
