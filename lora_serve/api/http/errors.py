"""Failures as HTTP replies, in OpenAI's shape or LoRAX's."""

import logging
import traceback
from typing import Any, NamedTuple

from starlette.responses import JSONResponse
from starlette.types import Scope

from lora_serve import errors
from lora_serve.errors import LoraServeError

logger = logging.getLogger("lora_serve.api")


class UnauthorizedError(LoraServeError):
    """The key is missing or wrong."""


class TooLargeError(LoraServeError):
    """The body is over the limit."""


class NoRouteError(LoraServeError):
    """Nothing is served at this path."""


class WrongMethodError(LoraServeError):
    """The path is served, but not for this method."""


class _Kind(NamedTuple):
    status: int
    code: str
    lorax_type: str = "validation"


_KINDS = {
    errors.RequestError: _Kind(400, "invalid_request"),
    errors.AdapterError: _Kind(400, "invalid_adapter"),
    UnauthorizedError: _Kind(401, "invalid_api_key", "unauthorized"),
    errors.ForbiddenError: _Kind(403, "forbidden"),
    errors.UnknownModelError: _Kind(404, "model_not_found", "not_found"),
    NoRouteError: _Kind(404, "unknown_route", "not_found"),
    WrongMethodError: _Kind(405, "method_not_allowed"),
    errors.ConflictError: _Kind(409, "name_in_use"),
    TooLargeError: _Kind(413, "body_too_large"),
    errors.OverloadedError: _Kind(429, "overloaded", "overloaded"),
    errors.UnavailableError: _Kind(503, "unavailable", "overloaded"),
    errors.GenerationError: _Kind(500, "generation_failed", "generation"),
    Exception: _Kind(500, "internal_error", "generation"),
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}
_LORAX_PATHS = {"/", "/generate", "/generate_stream"}


def error_response(error: Exception, scope: Scope) -> JSONResponse:
    status = _kind(error).status
    if status == 400 and _is_lorax(scope):
        status = 422
    return JSONResponse(report(error, scope), status, _HEADERS.get(status))


def report(error: Exception, scope: Scope) -> dict[str, Any]:
    """The body that tells the client of a failure. The server's own failures are also logged."""
    kind, request_id = _kind(error), scope["request_id"]
    if isinstance(error, LoraServeError):
        # A file name in a message may hold bytes that are not text.
        message, param = str(error).encode(errors="replace").decode(), error.param
        if kind.status >= 500 and scope["method"] != "GET":  # probes fail all through a start-up
            logger.warning("%s failed: %r", request_id, message)
    else:
        message, param = f"internal error; see the server's log for request {request_id}", None
        # Without the exception's message, which may quote a prompt.
        trace = "".join(traceback.format_tb(error.__traceback__))
        logger.error("%s raised %s\n%s", request_id, type(error).__name__, trace)
    if _is_lorax(scope):
        return {"error": message, "error_type": kind.lorax_type}
    family = (
        "server_error" if kind.status >= 500 else _TYPES.get(kind.status, "invalid_request_error")
    )
    return {"error": {"message": message, "type": family, "param": param, "code": kind.code}}


def _kind(error: Exception) -> _Kind:
    return next(_KINDS[ancestor] for ancestor in type(error).__mro__ if ancestor in _KINDS)


def _is_lorax(scope: Scope) -> bool:
    return scope["path"].removeprefix(scope.get("root_path", "")) in _LORAX_PATHS
