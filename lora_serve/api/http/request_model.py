"""The base of every protocol's request models, and the types of field that they share."""

from collections.abc import Collection
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from lora_serve.serving import limits

Name = Annotated[str, Field(min_length=1, max_length=limits.MAX_NAME_LENGTH)]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
TokenIds = Annotated[list[TokenId], Field(fail_fast=True)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64), AfterValidator(lambda seed: seed % 2**64)]
Stop = Annotated[str, Field(max_length=limits.MAX_STOP_LENGTH)]
Stops = Annotated[list[Stop], Field(max_length=limits.MAX_STOPS, fail_fast=True)]

NO_STATE = "the server stores no conversation, so send the whole history with each request"
"""Why a field that refers to an earlier request is refused."""

_MAX_EXACT_INTEGER = 2**53
"""A larger float may not be the integer that the client wrote."""


class RequestModel(BaseModel):
    """A JSON object in a request's body. Null means a field's default, and 64.0 means 64.

    An unknown field is refused, since it may be meant to change the result.
    """

    model_config = ConfigDict(
        extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _normalise(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > limits.MAX_FIELDS:
            raise ValueError(f"an object has more than {limits.MAX_FIELDS} fields")
        # As in vLLM, a null max_tokens asks for the whole context.
        return {
            name: _as_integer_if_whole(value)
            for name, value in fields.items()
            if value is not None or name == "max_tokens"
        }


class HistoryModel(RequestModel):
    """A part of a history. Clients send replies back with fields of their own, which it drops."""

    model_config = ConfigDict(extra="ignore")


def _as_integer_if_whole(value: object) -> object:
    """Let a whole float stand for its integer. A field that takes a float converts it back."""
    if isinstance(value, float) and value.is_integer() and abs(value) <= _MAX_EXACT_INTEGER:
        return int(value)
    return value


def only(neutral_value: object, *, instead: str | None = None) -> AfterValidator:
    """Accept an unsupported parameter at the one value that changes nothing, which clients send."""

    def check(value: object) -> object:
        if value != neutral_value:
            raise ValueError(f"is not supported; use {instead}" if instead else "is not supported")
        return value

    return AfterValidator(check)


def refused(reason: str, *, unless: object = None) -> AfterValidator:
    """Refuse an unsupported parameter with the reason, `unless` it is at its neutral value."""

    def check(value: object) -> object:
        if value != unless:
            raise ValueError(f"is not supported: {reason}")
        return value

    return AfterValidator(check)


def of_types(types: Collection[str], reason: str, *, default: str | None = None) -> BeforeValidator:
    """Refuse an object whose `type` is none of `types`, by that type's name and with the reason."""

    def check(fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        given = fields.get("type")
        if given is None:
            if default is None:
                raise ValueError("must have a type")
            return {**fields, "type": default}
        if not isinstance(given, str):
            raise ValueError("must have a string as its type")
        if given not in types:
            raise ValueError(f"has the type {given!r:.60}, but {reason}")
        return fields

    return BeforeValidator(check)
