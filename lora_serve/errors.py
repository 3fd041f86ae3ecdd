"""Failures whose cause is worth telling the caller. All survive pickling between processes."""


class LoraServeError(Exception):
    """The base of all our errors. `param` names the request field at fault, if there is one."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ConfigError(LoraServeError):
    """The settings or the base model cannot be served."""


class RequestError(LoraServeError):
    """The request is malformed or asks for something unsupported."""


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


class GenerationError(LoraServeError):
    """A request failed after it was admitted."""
