"""Hands each of the engine's outputs to whoever waits for that request."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from lora_serve.engine.request import Output
from lora_serve.errors import GenerationError


class OutputRouter:
    def __init__(self) -> None:
        self._listeners: dict[str, Callable[[Output], object]] = {}
        self._closed: GenerationError | None = None

    @contextmanager
    def listen(
        self, request_ids: Sequence[str], listener: Callable[[Output], object]
    ) -> Iterator[None]:
        self._listeners |= dict.fromkeys(request_ids, listener)
        try:
            self.require_open()
            yield
        finally:
            for request_id in request_ids:
                del self._listeners[request_id]

    def require_open(self) -> None:
        if self._closed:
            raise self._closed

    def deliver(self, outputs: list[Output]) -> None:
        for output in outputs:
            if listener := self._listeners.get(output.request_id):
                listener(output)

    def close(self, cause: BaseException | None = None) -> None:
        """Fail everyone who waits, and everyone who comes later."""
        self._closed = GenerationError(
            f"the engine stopped: {cause}" if cause else "the engine is closed"
        )
        self._closed.__cause__ = cause
        self.deliver(
            [Output(request_id, error=self._closed) for request_id in list(self._listeners)]
        )
