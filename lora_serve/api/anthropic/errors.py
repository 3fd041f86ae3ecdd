"""Anthropic's shape of an error."""

from typing import Any

from lora_serve.api.http.errors import ErrorReply, Failure

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def format_anthropic_error(failure: Failure) -> ErrorReply:
    error: dict[str, Any] = {
        "type": _TYPES.get(failure.status, "invalid_request_error"),
        "message": failure.message,
    }
    if failure.param == "thread":
        # On this code the client's tool runner asks again, and keeps the history itself.
        error["details"] = {"error_code": "thread_unsupported_request"}
    return ErrorReply(failure.status, {"type": "error", "error": error})
