"""Reading a request's JSON body into a validated model."""

import asyncio
from collections.abc import Callable
from contextvars import ContextVar
from typing import Annotated, Any, TypeVar

import numpy as np
from fastapi import Request
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from lora_serve.api.http.errors import TooLargeError
from lora_serve.errors import RequestError
from lora_serve.serving import limits

T = TypeVar("T")

_QUICK_SIZE = 4096
_QUICK_BODY_BYTES = 32 << 10
_LARGE_BODY_BYTES = 1 << 20
_PAUSE_SECONDS = 0.02
_body_bytes = ContextVar("body_bytes", default=0)

Name = Annotated[str, Field(min_length=1, max_length=limits.MAX_NAME_LENGTH)]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
TokenIds = Annotated[list[TokenId], Field(fail_fast=True)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64), AfterValidator(lambda seed: seed % 2**64)]
Stop = Annotated[str, Field(max_length=limits.MAX_STOP_LENGTH)]
Stops = Annotated[list[Stop], Field(max_length=limits.MAX_STOPS, fail_fast=True)]


class RequestModel(BaseModel):
    """An unknown field may be meant to change the result, so it is refused. Null means the default."""

    model_config = ConfigDict(
        extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > limits.MAX_FIELDS:
            raise ValueError(f"an object has more than {limits.MAX_FIELDS} fields")
        # As in vLLM, a null max_tokens asks for the whole context.
        return {
            name: value
            for name, value in fields.items()
            if value is not None or name == "max_tokens"
        }


B = TypeVar("B", bound=RequestModel)


def only(*neutral: object) -> AfterValidator:
    """For a parameter that is not supported, but that clients send with a value that changes nothing."""

    def check(value: object) -> object:
        if value not in neutral:
            raise ValueError("is not supported")
        return value

    return AfterValidator(check)


async def off_loop_if_large(size: int, work: Callable[[], T]) -> T:
    """Handing small work to a thread costs more than doing it."""
    return work() if size <= _QUICK_SIZE else await asyncio.to_thread(work)


async def off_loop_if_body_is_large(work: Callable[[], T]) -> T:
    """For work on the current request that takes no longer than parsing its body did."""
    return work() if _body_bytes.get() <= _QUICK_BODY_BYTES else await asyncio.to_thread(work)


async def read_body(request: Request, model: type[B]) -> B:
    too_large = TooLargeError(f"the body is larger than the limit of {limits.MAX_BODY_BYTES} bytes")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limits.MAX_BODY_BYTES:
        raise too_large
    raw = bytearray()
    async for chunk in request.stream():
        raw += chunk
        if len(raw) > limits.MAX_BODY_BYTES:
            raise too_large
    _body_bytes.set(len(raw))
    if len(raw) <= _LARGE_BODY_BYTES:
        return await off_loop_if_large(len(raw), lambda: _validate(_parse(raw), model))
    # Each stage holds the GIL for up to half a second. Back to back, they would be one long stall.
    fields = await asyncio.to_thread(_parse, raw)
    await asyncio.sleep(_PAUSE_SECONDS)
    body = await asyncio.to_thread(_validate, fields, model)
    await asyncio.sleep(_PAUSE_SECONDS)
    return body


def count_nodes(text: bytes) -> int:
    """How many arrays, objects and strings a JSON text has, or somewhat more while that is within the limit.

    The parser holds the GIL, and would take seconds over millions of them.
    """
    upper_bound = text.count(b"[") + text.count(b"{") + text.count(b'"') // 2
    if upper_bound <= limits.MAX_JSON_NODES:
        return upper_bound
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    codes = np.frombuffer(unescaped, np.uint8)
    is_quoted = np.logical_xor.accumulate(codes == ord('"'))
    is_bracket = (codes == ord("[")) | (codes == ord("{"))
    return int(np.count_nonzero(is_bracket & ~is_quoted)) + unescaped.count(b'"') // 2


def _parse(raw: bytearray) -> dict[str, Any]:
    text = bytes(raw).removeprefix(b"\xef\xbb\xbf")
    if count_nodes(text) > limits.MAX_JSON_NODES:
        raise RequestError(
            f"the body has more than {limits.MAX_JSON_NODES} arrays, objects and strings"
        )
    try:
        fields = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise RequestError("the body must be a JSON object")
    return fields


def _validate(fields: dict[str, Any], model: type[B]) -> B:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise _explain(error, fields) from None


def _explain(error: ValidationError, fields: dict[str, Any]) -> RequestError:
    """Of the reasons why each branch of a union failed, the useful one is of the branch whose type fits."""
    problems = error.errors(include_input=False, include_url=False)
    first_field = problems[0]["loc"][:1]
    problem = max(
        (problem for problem in problems if problem["loc"][:1] == first_field),
        key=lambda problem: (not problem["type"].endswith("_type"), len(problem["loc"])),
    )
    path = _path_in(fields, problem["loc"])
    if problem["type"] == "missing":
        path = ".".join(filter(None, [path, str(problem["loc"][-1])]))
    plain = {"missing": "is required", "extra_forbidden": "is not a supported parameter"}
    if problem["type"] in plain:
        return RequestError(f"{path} {plain[problem['type']]}", path)
    if problem["type"] == "value_error":
        return RequestError(f"{path} {problem['ctx']['error']}".strip(), path or None)
    return RequestError(f"{path}: {problem['msg']}", path)


def _path_in(value: Any, location: tuple[int | str, ...]) -> str:
    """As in messages[0].role, without the names that pydantic gives to the branches of a union."""
    path = ""
    for step in location:
        if isinstance(step, int) and isinstance(value, list):
            path, value = f"{path}[{step}]", value[step]
        elif isinstance(value, dict) and value.get(step) is not None:
            path, value = f"{path}.{step!s:.100}", value[step]
    return path.removeprefix(".")
