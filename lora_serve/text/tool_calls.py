"""The functions that a reply may call, and the ids of its calls."""

import secrets
from collections.abc import Sequence
from typing import Literal, NamedTuple

from lora_serve.errors import RequestError
from lora_serve.text.tokenizer import Json

_ID_LENGTH = 9
_ID_ALPHABET = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789"


class Function(NamedTuple):
    """A function that a model may call."""

    name: str
    parameters: Json | None = None
    """The JSON schema of its arguments. None means that it takes none."""
    strict: bool = False
    """Whether a grammar must enforce the schema, also where the model may answer instead."""


class ToolChoice(NamedTuple):
    """The functions that a reply may call. Calls of these are parsed out of its text."""

    functions: Sequence[Function]
    is_required: bool
    """Whether the reply must be a call, and may not be an answer."""
    allows_parallel_calls: bool


def choose_tools(
    functions: Sequence[Function],
    mode: Literal["none", "auto", "required"],
    *,
    names: Sequence[str] | None = None,
    parallel: bool = True,
) -> ToolChoice | None:
    """Check a request's tools and its choice among them. Return None if nothing may be called.

    With `names`, only those functions may be called.
    """
    by_name = {function.name: function for function in functions}
    if len(by_name) < len(functions):
        raise RequestError("tools must have distinct names", "tools")
    if names is not None:
        for name in names:
            if name not in by_name:
                raise RequestError(
                    f"tool_choice names {name}, which is not among the tools", "tool_choice"
                )
        functions = [by_name[name] for name in dict.fromkeys(names)]
    if mode == "required" and not functions:
        raise RequestError("tool_choice is required, but there are no tools", "tool_choice")
    if mode == "none" or not functions:
        return None
    return ToolChoice(functions, mode == "required", parallel)


def new_call_id() -> str:
    return short_call_id(secrets.token_bytes(_ID_LENGTH))


def short_call_id(entropy: bytes) -> str:
    """Spell an id as nine letters and digits, the only form that Mistral's templates accept."""
    return "".join(_ID_ALPHABET[byte % len(_ID_ALPHABET)] for byte in entropy[:_ID_LENGTH])
