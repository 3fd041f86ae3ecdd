"""An ingress's requests on one replica, and the one connection that brings all their outputs."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import count

from ray.serve.handle import DeploymentHandle, DeploymentResponse

from lora_serve.cluster.transport import connection
from lora_serve.cluster.transport.controller_client import PEER_FAILURES, in_background
from lora_serve.cluster.transport.messages import HEARTBEAT_SECONDS, Refusal
from lora_serve.engine.request import Output, Request
from lora_serve.placement.hash_slots import ReplicaId

logger = logging.getLogger(__name__)

QUIET_HEARTBEATS = 4
"""A replica that has missed this many gets no new request."""
LOST_HEARTBEATS = 10
"""After this many, its requests go on elsewhere."""
PROBE_SECONDS = 5
"""How long Serve may leave all calls to a replica unanswered before it counts as out of reach."""


class RefusedError(Exception):
    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


class ReplicaLostError(Exception):
    """The replica died or hung with the request on it."""


class ReplicaClient:
    """Connects at once, and closes when the connection breaks or the replica's heartbeats stop."""

    def __init__(self, replicas: DeploymentHandle, target: ReplicaId) -> None:
        self.is_open = True
        self.queues: dict[str, asyncio.Queue[Output | Exception]] = {}
        self._replicas = replicas
        self._target = target
        self._outlet = secrets.token_hex(12)
        self._numbers = count()
        self._is_connected = False
        self._num_missed_heartbeats = 0
        self._probe: asyncio.Task[None] | None = None
        self._last_progress = time.monotonic()
        self._reader = in_background(self._read())
        self._watcher = in_background(self._watch_heartbeats())

    @property
    def is_responsive(self) -> bool:
        return (
            self.is_open and self._is_connected and self._num_missed_heartbeats < QUIET_HEARTBEATS
        )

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
        """Run a request on the replica, which must be responsive.

        Outputs carry an id of the channel's own, since a client may choose, and repeat, a request's.
        """
        key = f"{self._outlet}-{next(self._numbers)}"
        queue = self.queues[key] = asyncio.Queue()
        call = in_background(self._call(replace(request, id=key), queue))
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
            del self.queues[key]

    def close(self) -> None:
        """Drop the connection. The requests that are on it learn that the replica is lost."""
        if self.is_open:
            self.is_open = False
            self._reader.cancel()
            self._watcher.cancel()
            if self._probe:
                self._probe.cancel()
            for queue in self.queues.values():
                queue.put_nowait(ReplicaLostError())

    async def _call(self, request: Request, queue: asyncio.Queue[Output | Exception]) -> None:
        response = self._replicas.generate.remote(self._target, self._outlet, request)
        assert isinstance(response, DeploymentResponse)
        try:
            if refusal := await response:
                queue.put_nowait(RefusedError(refusal))
            else:
                self._last_progress = time.monotonic()
        except PEER_FAILURES:
            queue.put_nowait(ReplicaLostError())
        except asyncio.CancelledError:
            response.cancel()

    async def _read(self) -> None:
        try:
            if address := await self._ask_address():
                with closing(await connection.connect(address)) as outlet:
                    outlet.send(self._outlet)
                    while True:
                        self._deliver(await outlet.receive())
        except (*PEER_FAILURES, *connection.BROKEN) as error:
            if not self._is_connected:
                logger.warning(
                    "cannot connect to replica %s: %s", self._target, type(error).__name__
                )
        finally:
            self.close()

    async def _send_probe(self) -> None:
        while True:
            with suppress(*PEER_FAILURES):
                if await self._ask_address():
                    return
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _ask_address(self) -> connection.Address | None:
        response = self._replicas.address.remote(self._target)
        assert isinstance(response, DeploymentResponse)
        try:
            return await response
        except asyncio.CancelledError:
            response.cancel()
            raise

    async def _watch_heartbeats(self) -> None:
        """Count missed heartbeats in turns of this loop, so that a pause of our own loses no replica."""
        while self._num_missed_heartbeats < LOST_HEARTBEATS:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._num_missed_heartbeats += 1
        if self._is_connected:
            logger.warning("replica %s has fallen silent, and its requests move", self._target)
        self.close()

    def _deliver(self, outputs: list[Output]) -> None:
        self._is_connected = True
        self._num_missed_heartbeats = 0
        for output in outputs:
            if queue := self.queues.get(output.request_id):
                queue.put_nowait(output)
