"""What one client's request did, gathered as it runs, for its line in the log."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

from lora_serve.identity import Digest


class Phases(NamedTuple):
    """Where the seconds of one choice went, from its request's arrival to its last token."""

    prepare: float
    """Reading the body, rendering, tokenising, and checking a grammar."""
    adapter: float
    """Finding and reading the adapter: into the store, and on the replica into the pool."""
    queue: float
    """Waiting for a replica, and for its turn there."""
    prefill: float
    decode: float


@dataclass(slots=True)
class RequestRecord:
    """The facts of one request. It holds nothing of the prompt or the reply."""

    received_at: float = field(default_factory=time.monotonic)
    model: str | None = None
    """As it was asked for."""
    digest: Digest | None = None
    resolve_seconds: float = 0.0
    """How long it took to find the adapter, which at its first use is to read it."""
    replicas: list[str] = field(default_factory=list)
    num_prompt_tokens: int = 0
    """The counts are those of a reply's `usage`: a prompt counts once for all its choices."""
    num_cached_tokens: int = 0
    num_output_tokens: int = 0
    phases: Phases | None = None
    """Of the choice that ended last, which the client waited for. None if no choice was sent."""
    error: str | None = None
    """The code of the failure that the client was told of."""
