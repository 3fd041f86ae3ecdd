"""The way from the engine's thread to the threads that called `LLM`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from lora_serve.engine.request import Output
from lora_serve.errors import GenerationError

Listener = Callable[[Output], object]


class OutputRouter:
    """Hands each of the engine's outputs to whoever listens for that request."""

    def __init__(self) -> None:
        self._listeners: dict[str, Listener] = {}
        self._closed_error: GenerationError | None = None

    @contextmanager
    def listen(self, request_ids: Sequence[str], listener: Listener) -> Iterator[None]:
        """Within the block, call `listener` on the engine's thread with these requests' outputs."""
        self._listeners |= dict.fromkeys(request_ids, listener)
        try:
            self.require_open()
            yield
        finally:
            for request_id in request_ids:
                del self._listeners[request_id]

    def require_open(self) -> None:
        """Raise a `GenerationError` if the engine has stopped."""
        if self._closed_error:
            raise self._closed_error

    def deliver(self, outputs: list[Output]) -> None:
        """Pass on one step's outputs. Those that nobody listens for are dropped."""
        for output in outputs:
            if listener := self._listeners.get(output.request_id):
                listener(output)

    def close(self, cause: BaseException | None = None) -> None:
        """Fail everyone who listens, and everyone who comes later."""
        error = GenerationError(f"the engine stopped: {cause}" if cause else "the engine is closed")
        error.__cause__ = cause
        self._closed_error = error
        self.deliver([Output(request_id, error=error) for request_id in list(self._listeners)])
