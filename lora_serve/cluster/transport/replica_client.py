"""An ingress's end of its requests on one replica. `replica_server.py` is the other end."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import closing, suppress
from itertools import count

from lora_serve.cluster.background import in_background
from lora_serve.cluster.transport.connection import CONNECTION_ERRORS, connect
from lora_serve.cluster.transport.messages import (
    HEARTBEAT_SECONDS,
    Crash,
    OpenStream,
    Outputs,
    Refusal,
    StreamMessage,
)
from lora_serve.cluster.transport.peer import Peer, PeerLostError
from lora_serve.engine.request import Output, Request
from lora_serve.placement.hash_slots import ReplicaId

logger = logging.getLogger(__name__)

QUIET_HEARTBEATS = 4
"""A replica that has missed this many gets no new request."""
LOST_HEARTBEATS = 10
"""After this many, its requests go on elsewhere."""
PROBE_SECONDS = 5
"""How long Serve may leave all calls to a replica unanswered before it counts as out of reach."""
CRASH_MESSAGE_SECONDS = 0.5
"""How long a failed call waits for the stream, which may yet say what the replica died of."""

_OutputQueue = asyncio.Queue[Output | Exception]


class RefusedError(Exception):
    """The replica did not take the request."""

    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


class ReplicaLostError(Exception):
    """The replica died or hung with the request on it."""

    def __init__(self, *, was_in_step: bool = False) -> None:
        self.was_in_step = was_in_step
        """Whether the replica said that the request was in the step that failed."""


class ReplicaClient:
    """Sends each request to one replica as a Serve call, and reads all outputs from one stream.

    It connects at once, and closes for good when the stream breaks or the heartbeats stop.
    """

    def __init__(self, replicas: Peer, target: ReplicaId, model_id: str) -> None:
        self.is_open = True
        self._replicas = replicas
        self._target = target
        self._model_id = model_id
        self._stream_id = secrets.token_hex(12)
        self._call_numbers = count()
        self._queues: dict[int, _OutputQueue] = {}
        self._is_connected = False
        self._num_missed_heartbeats = 0
        self._probe: asyncio.Task[None] | None = None
        self._last_progress = time.monotonic()
        self._reader = in_background(self._read_stream())
        self._watcher = in_background(self._watch_heartbeats())

    @property
    def num_requests(self) -> int:
        return len(self._queues)

    @property
    def is_responsive(self) -> bool:
        """Whether the replica may be given a new request."""
        has_heartbeat = self._is_connected and self._num_missed_heartbeats < QUIET_HEARTBEATS
        return self.is_open and has_heartbeat

    def is_reachable(self) -> bool:
        """Whether Serve's calls get through, as far as is known. Asking sends the next probe.

        When Ray fails under running actors, their heartbeats go on while every new call hangs.
        """
        waited = time.monotonic() - self._last_progress
        if self._probe and not self._probe.done():
            return waited < PROBE_SECONDS
        if waited > HEARTBEAT_SECONDS:
            self._last_progress = time.monotonic()
            self._probe = in_background(self._send_probe())
        return True

    async def generate(self, request: Request) -> AsyncGenerator[Output, None]:
        """Run a request on the replica, which must be responsive. Closing this aborts it.

        Raises `RefusedError` or `ReplicaLostError`.
        """
        call_number = next(self._call_numbers)
        queue = _OutputQueue()
        self._queues[call_number] = queue
        call = in_background(self._call(call_number, request, queue))
        has_ended = False
        try:
            while not has_ended:
                output = await queue.get()
                if isinstance(output, Exception):
                    raise output
                has_ended = output.is_last
                yield output
        finally:
            if not has_ended:
                call.cancel()
            del self._queues[call_number]

    def close(self) -> None:
        """Drop the stream. The requests that are on it learn that the replica is lost."""
        if not self.is_open:
            return
        self.is_open = False
        self._reader.cancel()
        self._watcher.cancel()
        if self._probe:
            self._probe.cancel()
        for queue in self._queues.values():
            queue.put_nowait(ReplicaLostError())

    async def _call(self, call_number: int, request: Request, queue: _OutputQueue) -> None:
        """Make a request's Serve call, which lasts as long as the request but brings no output."""
        try:
            refusal = await self._replicas.call(
                "generate", self._target, self._stream_id, call_number, request
            )
        except PeerLostError:
            await asyncio.wait([self._reader], timeout=CRASH_MESSAGE_SECONDS)
            queue.put_nowait(ReplicaLostError())
            return
        except Exception as error:  # This request fails, and the replica stays in use.
            queue.put_nowait(error)
            return
        if refusal:
            queue.put_nowait(RefusedError(refusal))
        else:
            self._last_progress = time.monotonic()

    async def _read_stream(self) -> None:
        try:
            address = await self._replicas.call("address", self._target)
            if address is None:
                return
            with closing(await connect(address, self._model_id, StreamMessage)) as stream:
                stream.send(OpenStream(self._stream_id))
                while True:
                    self._deliver(await stream.receive())
        except (PeerLostError, *CONNECTION_ERRORS) as error:
            if not self._is_connected:
                logger.warning("cannot connect to replica %s: %r", self._target, error)
        finally:
            self.close()

    def _deliver(self, message: StreamMessage) -> None:
        self._is_connected = True
        self._num_missed_heartbeats = 0
        if isinstance(message, Outputs):
            for call_number, output in message.by_call:
                if queue := self._queues.get(call_number):
                    queue.put_nowait(output)
        elif isinstance(message, Crash):
            for call_number in message.calls_in_step:
                if queue := self._queues.get(call_number):
                    queue.put_nowait(ReplicaLostError(was_in_step=True))
            self.close()

    async def _send_probe(self) -> None:
        """Call the replica through Serve until it answers."""
        while True:
            with suppress(PeerLostError):
                if await self._replicas.call("address", self._target):
                    return
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _watch_heartbeats(self) -> None:
        """Count missed heartbeats in turns of this loop, so that our own pause loses no replica."""
        while self._num_missed_heartbeats < LOST_HEARTBEATS:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._num_missed_heartbeats += 1
        if self._is_connected:
            logger.warning("replica %s has fallen silent, and its requests move", self._target)
        self.close()
