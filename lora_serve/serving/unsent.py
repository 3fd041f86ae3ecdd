"""What has been generated for a client that does not have it yet: held compactly, and up to a limit.

The engine does not wait for a client. So the limit is on what a request has made, not on what it could make.
"""

import asyncio
import pickle
import time
from array import array
from collections import deque
from collections.abc import Sequence

from lora_serve.engine.request import FinishReason
from lora_serve.errors import RequestError
from lora_serve.serving import limits
from lora_serve.serving.choice import Choice, Delta
from lora_serve.serving.packed_tokens import PackedTokens

_MAX_UNPACKED_DELTAS = 2048
_BYTES_OBJECT_OVERHEAD = 48
_MAX_BUSY_SECONDS = 0.01


class WholeReply:
    """Joins each choice's deltas."""

    def __init__(self, choices: Sequence[Choice]) -> None:
        self._parts = [_JoinedDeltas(choice) for choice in choices]
        self._num_bytes = 0

    def add(self, delta: Delta) -> None:
        part = self._parts[delta.choice.index]
        self._num_bytes -= part.num_bytes
        part.add(delta)
        self._num_bytes += part.num_bytes
        if self._num_bytes > limits.MAX_UNSENT_BYTES:
            remedy = "stream it, or lower n, max_tokens or the number of log-probabilities"
            raise RequestError(
                f"the reply outgrew the limit of {limits.MAX_UNSENT_BYTES} bytes; {remedy}"
            )

    def deltas(self) -> list[Delta]:
        """Each choice as one delta."""
        return [part.as_delta() for part in self._parts]


class _JoinedDeltas:
    def __init__(self, choice: Choice) -> None:
        self._choice = choice
        self._text = bytearray()
        self._tokens = PackedTokens()
        self._offsets = array("q")
        self._finish_reason: FinishReason | None = None

    @property
    def num_bytes(self) -> int:
        # One wide character gives every character of a Python string four bytes.
        return 4 * len(self._text) + 8 * len(self._offsets) + self._tokens.num_bytes

    def add(self, delta: Delta) -> None:
        self._text += delta.text.encode()
        self._tokens.extend(delta.tokens)
        self._offsets.extend(delta.offsets)
        self._finish_reason = delta.finish_reason

    def as_delta(self) -> Delta:
        return Delta(
            choice=self._choice,
            text=self._text.decode(),
            tokens=self._tokens,
            offsets=self._offsets,
            is_first=True,
            finish_reason=self._finish_reason,
            num_drafted=self._choice.num_drafted,
            num_accepted=self._choice.num_accepted,
        )


class Backlog:
    """The deltas that a stream's client has yet to read. It gives none until the first choices have begun."""

    def __init__(self, choices: Sequence[Choice], num_first_choices: int) -> None:
        self._choices = choices
        self._num_first_choices = num_first_choices
        self._num_to_begin = num_first_choices
        self._deltas: deque[Delta | bytes] = deque()
        self._num_packed_bytes = 0
        self._is_closed = False
        self._changed = asyncio.Event()
        self._busy_since = 0.0

    def add(self, delta: Delta) -> None:
        if delta.is_first and delta.choice.index < self._num_first_choices:
            self._num_to_begin -= 1
        self._deltas.append(
            delta if len(self._deltas) < _MAX_UNPACKED_DELTAS else self._pack(delta)
        )
        self._changed.set()

    def close(self) -> None:
        self._is_closed = True
        self._changed.set()

    async def take(self) -> Delta | None:
        """The next delta, or None after the last."""
        while self._num_to_begin or not self._deltas:
            if self._is_closed:
                return None
            self._changed.clear()
            await self._changed.wait()
            self._busy_since = time.monotonic()
        # Sending to a quick client never waits, so a long backlog would keep the event loop to itself.
        if time.monotonic() - self._busy_since > _MAX_BUSY_SECONDS:
            await asyncio.sleep(0)
            self._busy_since = time.monotonic()
        delta = self._deltas.popleft()
        return self._unpack(delta) if isinstance(delta, bytes) else delta

    def _pack(self, delta: Delta) -> bytes:
        packed = pickle.dumps((delta.choice.index, *delta[1:]), pickle.HIGHEST_PROTOCOL)
        self._num_packed_bytes += len(packed) + _BYTES_OBJECT_OVERHEAD
        if self._num_packed_bytes > limits.MAX_UNSENT_BYTES:
            raise RequestError(
                f"the client fell over {limits.MAX_UNSENT_BYTES} bytes behind; read faster"
            )
        return packed

    def _unpack(self, packed: bytes) -> Delta:
        self._num_packed_bytes -= len(packed) + _BYTES_OBJECT_OVERHEAD
        index, *fields = pickle.loads(packed)
        return Delta(self._choices[index], *fields)
