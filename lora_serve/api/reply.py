"""Running a `Generation`, and sending its deltas in a protocol's shapes."""

from collections.abc import Sequence
from typing import Protocol

from fastapi import Response

from lora_serve.api.http.responses import json_response
from lora_serve.api.http.sse import EventFormatter, EventStream
from lora_serve.serving.choice import Delta
from lora_serve.serving.generation import Generation


class ReplyFormatter(EventFormatter[Delta], Protocol):
    """Writes the deltas of one generation as a protocol's events, or as its whole reply."""

    def whole(self, deltas: Sequence[Delta]) -> object:
        """Return the JSON value of a reply that is not streamed. Each choice is one delta."""


async def reply(generation: Generation, formatter: ReplyFormatter, *, stream: bool) -> Response:
    """Answer with a stream of events, or wait for the whole reply."""
    if stream:
        return EventStream(generation.stream(), formatter)
    deltas = await generation.complete()
    return json_response(formatter.whole(deltas))
