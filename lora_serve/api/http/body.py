"""Reading a request's JSON body into a validated model, without holding up the event loop."""

import asyncio
from functools import partial
from typing import Any, TypeVar

import numpy as np
from fastapi import Request
from pydantic import ValidationError
from pydantic_core import ErrorDetails, from_json

from lora_serve.api.http.errors import TooLargeError
from lora_serve.api.http.request_model import RequestModel
from lora_serve.errors import RequestError
from lora_serve.serving import limits
from lora_serve.serving.offload import MAX_INLINE_ITEMS, off_loop_if
from lora_serve.tenancy import to_thread

ModelT = TypeVar("ModelT", bound=RequestModel)

_MAX_UNPAUSED_BYTES = 1 << 20
_PAUSE_SECONDS = 0.02


async def read_body(request: Request) -> bytearray:
    """Read the whole body, or as much as shows that it is over the limit."""
    declared_length = request.headers.get("content-length", "")
    if declared_length.isdecimal():
        _check_length(int(declared_length))
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        _check_length(len(body))
    return body


async def parse_body(body: bytearray, model: type[ModelT]) -> ModelT:
    """Parse and validate a body. A failure is a `RequestError` that names the field."""
    if len(body) <= _MAX_UNPAUSED_BYTES:
        is_large = len(body) > MAX_INLINE_ITEMS
        return await off_loop_if(is_large, lambda: _validate(_parse_object(body), model))
    # Each stage holds the GIL for up to half a second. Back to back, they would be one long stall.
    fields = await to_thread(partial(_parse_object, body))
    await asyncio.sleep(_PAUSE_SECONDS)
    request = await to_thread(partial(_validate, fields, model))
    await asyncio.sleep(_PAUSE_SECONDS)
    return request


def count_nodes(text: bytes | bytearray) -> int:
    """Count the arrays, objects and strings of a JSON text. Within the limit it may overcount.

    The parser holds the GIL, and would take seconds over millions of them.
    """
    upper_bound = text.count(b"[") + text.count(b"{") + text.count(b'"') // 2
    if upper_bound <= limits.MAX_JSON_NODES:
        return upper_bound
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    codes = np.frombuffer(unescaped, np.uint8)
    is_quoted = np.logical_xor.accumulate(codes == ord('"'))
    is_bracket = (codes == ord("[")) | (codes == ord("{"))
    num_containers = int(np.count_nonzero(is_bracket & ~is_quoted))
    num_strings = unescaped.count(b'"') // 2
    return num_containers + num_strings


def _check_length(num_bytes: int) -> None:
    if num_bytes > limits.MAX_BODY_BYTES:
        raise TooLargeError(f"the body is larger than the limit of {limits.MAX_BODY_BYTES} bytes")


def _parse_object(body: bytearray) -> dict[str, Any]:
    if count_nodes(body) > limits.MAX_JSON_NODES:
        raise RequestError(
            f"the body has more than {limits.MAX_JSON_NODES} arrays, objects and strings"
        )
    try:
        fields = from_json(body.decode("utf-8-sig"), allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise RequestError("the body must be a JSON object")
    return fields


def _validate(fields: dict[str, Any], model: type[ModelT]) -> ModelT:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise _explain(_main_problem(error), fields) from None


def _main_problem(error: ValidationError) -> ErrorDetails:
    """Return the problem to report, of those of the first field that has any.

    pydantic gives one for each branch of a union, such as a text or a list. The useful one is of
    the branch whose type fits. A discriminator would select that branch, but it turns the union's
    `anyOf` in the OpenAPI document into a `oneOf`, which an empty list of prompts does not meet.
    """

    def specificity(problem: ErrorDetails) -> tuple[bool, int, bool]:
        is_wrong_type = problem["type"].endswith("_type")
        is_our_own = problem["type"] == "value_error"
        return not is_wrong_type, len(problem["loc"]), is_our_own

    problems = error.errors(include_input=False, include_url=False)
    first_field = problems[0]["loc"][:1]
    of_first_field = [problem for problem in problems if problem["loc"][:1] == first_field]
    return max(of_first_field, key=specificity)


def _explain(problem: ErrorDetails, fields: dict[str, Any]) -> RequestError:
    path = _path_in(fields, problem["loc"])
    match problem["type"]:
        case "missing":
            path = f"{path}.{problem['loc'][-1]}".removeprefix(".")
            return RequestError(f"{path} is required", path)
        case "extra_forbidden":
            return RequestError(f"{path} is not a supported parameter", path)
        case "value_error":
            return RequestError(f"{path} {problem['ctx']['error']}".strip(), path or None)
        case _:
            path = path or str(problem["loc"][0])  # A null has no path.
            return RequestError(f"{path}: {problem['msg']}", path)


def _path_in(value: Any, location: tuple[int | str, ...]) -> str:
    """Spell a location as in `messages[0].role`, without pydantic's names of union branches."""
    path = ""
    for step in location:
        if isinstance(step, int) and isinstance(value, list):
            path += f"[{step}]"
            value = value[step]
        elif isinstance(value, dict) and value.get(step) is not None:
            path += f".{step!s:.100}"
            value = value[step]
    return path.removeprefix(".")
