"""Failures whose cause is worth telling the caller. All survive pickling between processes."""

import errno
from typing import Self

_OUTAGE_ERRNOS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN)
"""How a network filesystem fails while its server is away."""
_CONTEXT_LIMIT = "this model's maximum context length is {} tokens"


class LoraServeError(Exception):
    """The base of all our errors. `param` names the request field at fault, if there is one."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ConfigError(LoraServeError):
    """The settings or the base model cannot be served."""


class RequestError(LoraServeError):
    """The request is malformed or asks for something unsupported."""


class ContextLengthError(RequestError):
    """The prompt, or the prompt and its reply, would not fit the context.

    Gateways fall back to another model on this error, and know it by OpenAI's and Anthropic's
    words. So those are fixed here.
    """

    @classmethod
    def of_prompt(cls, max_model_len: int, length: str, param: str) -> Self:
        """Return the error for a prompt that leaves no room. `length` has its unit."""
        limit = _CONTEXT_LIMIT.format(max_model_len)
        return cls(f"the prompt is too long: {limit}, but the prompt has {length}", param)

    @classmethod
    def of_reply(cls, max_model_len: int, num_prompt_tokens: int, max_tokens: int) -> Self:
        """Return the error for a prompt that leaves less room than the reply may take."""
        limit = _CONTEXT_LIMIT.format(max_model_len)
        asked = f"the prompt has {num_prompt_tokens} and max_tokens adds {max_tokens}"
        return cls(f"the prompt is too long for such a reply: {limit}, but {asked}", "max_tokens")


class AdapterError(LoraServeError):
    """The adapter is broken, or cannot be served exactly."""


class UnknownModelError(LoraServeError):
    """No base model or adapter has this name."""


class ForbiddenError(LoraServeError):
    """The server's settings do not allow this path, repository or route."""


class ConflictError(LoraServeError):
    """The name is already bound to another adapter."""


class OverloadedError(LoraServeError):
    """The queue is full. Trying again later may work."""


class UnavailableError(LoraServeError):
    """A part of the cluster did not answer in time."""


class OutageError(ConfigError, UnavailableError):
    """The server cannot start while the Hub or its storage is failing."""


class GenerationError(LoraServeError):
    """A request failed after it was admitted."""


def is_outage(error: Exception) -> bool:
    """Whether the same work may succeed once the Hub, storage or a peer is back."""
    if isinstance(error, OSError):
        return error.errno in _OUTAGE_ERRNOS
    return isinstance(error, UnavailableError)
