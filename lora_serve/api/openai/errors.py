"""OpenAI's shape of an error."""

from lora_serve.api.http.errors import ErrorReply, Failure

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}


def format_openai_error(failure: Failure) -> ErrorReply:
    error = {
        "message": failure.message,
        "type": _TYPES.get(failure.status, "invalid_request_error"),
        "param": failure.param,
        "code": failure.code,
    }
    return ErrorReply(failure.status, {"error": error})
