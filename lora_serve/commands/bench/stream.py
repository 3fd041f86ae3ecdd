"""From the timed bytes of a streamed completion to its tokens and their times."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from lora_serve.commands.bench.workloads import Call

MALFORMED = (ValueError, TypeError, AttributeError, KeyError)
"""What reading a reply of another shape may raise."""

Read = tuple[float, bytes]
"""When some bytes arrived, and the bytes."""


@dataclass(slots=True)
class Reply:
    """What came back for one call. Times are `time.perf_counter` values."""

    call: Call
    sent: float
    ended: float
    error: str | None = None
    num_tokens: int = 0
    """The server's own count: a chunk may hold any number of tokens."""
    arrivals: list[float] = field(default_factory=list)
    """When each chunk that held output arrived."""
    token_ids: list[int] = field(default_factory=list)
    """Filled when the call asks for `return_token_ids`."""


@dataclass(frozen=True, slots=True)
class Recording:
    """A response as it arrived. It is parsed after the run: the server may need our cores."""

    call: Call
    sent: float
    ended: float
    reads: list[Read]
    error: str | None

    def parse(self) -> Reply:
        reply = Reply(self.call, self.sent, self.ended, self.error)
        try:
            for arrival, event in _events(self.reads):
                _apply(event, arrival, reply)
        except MALFORMED as error:
            reply.error = reply.error or f"not an OpenAI completion stream: {error!r}"
        if not reply.num_tokens:
            reply.error = reply.error or "the stream ended without a token count in `usage`"
        return reply


def _events(reads: Iterable[Read]) -> Iterator[tuple[float, Any]]:
    """Yield each server-sent event, with the time at which its last byte arrived."""
    unfinished = b""
    for arrival, data in reads:
        *lines, unfinished = (unfinished + data).split(b"\n")
        for line in lines:
            kind, _, payload = line.partition(b":")
            if kind == b"data" and payload.strip() != b"[DONE]":
                yield arrival, json.loads(payload)


def _apply(event: dict[str, Any], arrival: float, reply: Reply) -> None:
    """Add one event's error, token count and output to `reply`."""
    if error := event.get("error"):
        reply.error = str(error.get("message", error) if isinstance(error, dict) else error)
    if usage := event.get("usage"):
        reply.num_tokens = int(usage["completion_tokens"])
    for choice in event.get("choices") or ():
        token_ids = choice.get("token_ids") or ()
        reply.token_ids += token_ids
        # Special tokens have no text, so a whole reply may show only as its closing chunk.
        is_only_chunk = choice.get("finish_reason") and not reply.arrivals
        if token_ids or choice.get("text") or is_only_chunk:
            reply.arrivals.append(arrival)
