"""The HTTP status of each failure, and its log line. A protocol's `ErrorFormat` shapes the body."""

import logging
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from starlette.responses import JSONResponse
from starlette.types import Scope

from lora_serve import errors
from lora_serve.errors import LoraServeError

logger = logging.getLogger("lora_serve.api")

CLIENT_LEFT = 499
"""The status that is logged and counted for a request whose client hung up."""


class UnauthorizedError(LoraServeError):
    """The key is missing or wrong."""


class TooLargeError(LoraServeError):
    """The body is over the limit."""


class NoRouteError(LoraServeError):
    """Nothing is served at this path."""


class WrongMethodError(LoraServeError):
    """The path is served, but not for this method."""


class Failure(NamedTuple):
    """What a client may be told of an exception."""

    status: int
    code: str
    message: str
    param: str | None
    """The request's field that is at fault."""


class ErrorReply(NamedTuple):
    """A failure in a protocol's shape."""

    status: int
    body: dict[str, Any]


ErrorFormat = Callable[[Failure], ErrorReply]


class _Kind(NamedTuple):
    status: int
    code: str


_KINDS = {
    errors.RequestError: _Kind(400, "invalid_request"),
    errors.ContextLengthError: _Kind(400, "context_length_exceeded"),
    errors.AdapterError: _Kind(400, "invalid_adapter"),
    UnauthorizedError: _Kind(401, "invalid_api_key"),
    errors.ForbiddenError: _Kind(403, "forbidden"),
    errors.UnknownModelError: _Kind(404, "model_not_found"),
    NoRouteError: _Kind(404, "unknown_route"),
    WrongMethodError: _Kind(405, "method_not_allowed"),
    errors.ConflictError: _Kind(409, "name_in_use"),
    TooLargeError: _Kind(413, "body_too_large"),
    errors.OverloadedError: _Kind(429, "overloaded"),
    errors.UnavailableError: _Kind(503, "unavailable"),
    errors.GenerationError: _Kind(500, "generation_failed"),
    Exception: _Kind(500, "internal_error"),
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


@contextmanager
def renaming_params(names: Mapping[str, str]) -> Iterator[None]:
    """Have the block's refusals name a protocol's own fields, where the pipeline names chat's."""
    try:
        yield
    except errors.RequestError as error:
        if error.param is None or error.param not in names:
            raise
        name = names[error.param]
        message = str(error)
        if "_" in error.param:  # A name like `prompt` is also a plain word of the message.
            message = message.replace(error.param, name, 1)
        raise type(error)(message, name) from None


def error_response(error: Exception, scope: Scope) -> JSONResponse:
    """Return the response to a request that failed before its reply began."""
    status, body = report_error(error, scope)
    return JSONResponse(body, status, _HEADERS.get(status))


def report_error(error: Exception, scope: Scope) -> ErrorReply:
    """Log a failure if it is the server's own, and shape it for the request's protocol."""
    format_error: ErrorFormat = scope["error_format"]
    request_id = scope["request_id"]
    kind = next(_KINDS[ancestor] for ancestor in type(error).__mro__ if ancestor in _KINDS)
    scope["record"].error = kind.code

    if not isinstance(error, LoraServeError):
        # The exception's message is left out, since it may quote a prompt.
        trace = "".join(traceback.format_tb(error.__traceback__))
        logger.error("%s raised %s\n%s", request_id, type(error).__name__, trace)
        message = f"internal error; see the server's log for request {request_id}"
        return format_error(Failure(kind.status, kind.code, message, param=None))

    # A file name may hold lone surrogates, which strict JSON parsers refuse even when escaped.
    message = str(error).encode(errors="replace").decode()
    is_probe = scope["method"] == "GET"  # Probes fail all through a start-up.
    if kind.status >= 500 and not is_probe:
        logger.warning("%s failed: %r", request_id, message)
    return format_error(Failure(kind.status, kind.code, message, error.param))
