"""What has been generated for a client that does not have it yet, held compactly and up to a limit.

The engine does not wait for a client. So the limit is on what a request has made, not on what it
could make.
"""

import asyncio
import pickle
import time
from collections import deque
from collections.abc import Sequence

from lora_serve.errors import RequestError
from lora_serve.serving import limits
from lora_serve.serving.choice import Choice, Delta
from lora_serve.serving.packed import PackedTexts, PackedTokens
from lora_serve.text.output_processor import Finish
from lora_serve.text.parts import JoinedParts, payload_of

_MAX_UNPACKED_DELTAS = 2048
_BYTES_OBJECT_OVERHEAD = 48
_BYTES_PER_CHARACTER = 4
"""One wide character gives every character of a Python string this size."""
_BYTES_PER_PART = 256
_MAX_BUSY_SECONDS = 0.01


class WholeReply:
    """Joins each choice's deltas, for a reply that is not streamed."""

    def __init__(self, choices: Sequence[Choice]) -> None:
        self._joined = [_JoinedDeltas(choice) for choice in choices]
        self._num_bytes = 0

    def add(self, delta: Delta) -> None:
        self._num_bytes += self._joined[delta.choice.index].add(delta)
        if self._num_bytes > limits.MAX_UNSENT_BYTES:
            raise RequestError(
                f"the reply outgrew the limit of {limits.MAX_UNSENT_BYTES} bytes; "
                "stream it, or lower n, max_tokens or the number of log-probabilities"
            )

    def deltas(self) -> list[Delta]:
        """Return each choice as one delta."""
        return [joined.as_delta() for joined in self._joined]


class _JoinedDeltas:
    """The deltas of one choice so far."""

    def __init__(self, choice: Choice) -> None:
        self._choice = choice
        self._tokens = PackedTokens()
        self._token_texts = PackedTexts()
        self._parts = JoinedParts()
        self._finish: Finish | None = None

    def add(self, delta: Delta) -> int:
        """Append a delta, and return the number of bytes that it adds to the joined one."""
        num_bytes = self._tokens.extend(delta.tokens)
        num_bytes += self._token_texts.extend(delta.token_texts)
        num_parts = len(self._parts)
        for part in delta.parts:
            self._parts.add(part)
            num_bytes += _BYTES_PER_CHARACTER * len(payload_of(part))
        num_bytes += _BYTES_PER_PART * (len(self._parts) - num_parts)
        self._finish = delta.finish
        return num_bytes

    def as_delta(self) -> Delta:
        return Delta(
            choice=self._choice,
            tokens=self._tokens,
            token_texts=self._token_texts,
            parts=self._parts.parts(),
            is_first=True,
            finish=self._finish,
            num_draft_tokens=self._choice.num_draft_tokens,
            num_accepted_tokens=self._choice.num_accepted_tokens,
        )


class Backlog:
    """The deltas that a stream's client has yet to read.

    It gives none until the first `num_first_choices` choices have begun. A long backlog is pickled.
    """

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
        is_long = len(self._deltas) >= _MAX_UNPACKED_DELTAS
        self._deltas.append(self._pack(delta) if is_long else delta)
        self._changed.set()

    def close(self) -> None:
        """Note that no more deltas will be added."""
        self._is_closed = True
        self._changed.set()

    async def take(self) -> Delta | None:
        """Wait for the next delta. Return None after the last."""
        while self._num_to_begin or not self._deltas:
            if self._is_closed:
                return None
            self._changed.clear()
            await self._changed.wait()
            self._busy_since = time.monotonic()
        # Sending to a quick client never waits, so a long backlog would hog the event loop.
        if time.monotonic() - self._busy_since > _MAX_BUSY_SECONDS:
            await asyncio.sleep(0)
            self._busy_since = time.monotonic()
        delta = self._deltas.popleft()
        return self._unpack(delta) if isinstance(delta, bytes) else delta

    def _pack(self, delta: Delta) -> bytes:
        _choice, *fields = delta
        packed = pickle.dumps((delta.choice.index, fields), pickle.HIGHEST_PROTOCOL)
        self._num_packed_bytes += len(packed) + _BYTES_OBJECT_OVERHEAD
        if self._num_packed_bytes > limits.MAX_UNSENT_BYTES:
            raise RequestError(
                f"the client fell over {limits.MAX_UNSENT_BYTES} bytes behind; read faster"
            )
        return packed

    def _unpack(self, packed: bytes) -> Delta:
        self._num_packed_bytes -= len(packed) + _BYTES_OBJECT_OVERHEAD
        index, fields = pickle.loads(packed)
        return Delta(self._choices[index], *fields)
