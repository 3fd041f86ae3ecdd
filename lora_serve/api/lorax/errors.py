"""LoRAX's shape of an error."""

from lora_serve.api.http.errors import ErrorReply, Failure

_TYPES = {
    401: "unauthorized",
    404: "not_found",
    429: "overloaded",
    500: "generation",
    503: "overloaded",
}


def format_lorax_error(failure: Failure) -> ErrorReply:
    """Shape a failure as LoRAX does, whose status for a bad request is 422."""
    status = 422 if failure.status == 400 else failure.status
    error_type = _TYPES.get(failure.status, "validation")
    return ErrorReply(status, {"error": failure.message, "error_type": error_type})
