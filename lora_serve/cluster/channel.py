"""An ingress's requests on one replica, and the one connection that brings all their outputs."""

import asyncio
import logging
import os
from collections.abc import AsyncGenerator
from dataclasses import replace
from itertools import count

from ray.serve.handle import DeploymentHandle, DeploymentResponse

from lora_serve.cluster import outlets
from lora_serve.cluster.link import PEER_FAILURES, in_background
from lora_serve.cluster.messages import Refusal
from lora_serve.engine.request import Output, Request
from lora_serve.placement.seats import ReplicaId

logger = logging.getLogger(__name__)


class RefusedError(Exception):
    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


class ReplicaLostError(Exception):
    """The replica died with the request on it."""


class Channel:
    def __init__(self, replicas: DeploymentHandle, target: ReplicaId) -> None:
        self.is_open = True
        self.queues: dict[str, asyncio.Queue[Output | Exception]] = {}
        self._replicas, self._target = replicas, target
        self._outlet = os.urandom(outlets.KEY_BYTES)
        self._numbers = count()
        self._connected = asyncio.Event()
        self._reader = in_background(self._read())

    async def generate(self, request: Request) -> AsyncGenerator[Output, None]:
        """Outputs carry an id of the channel's own, since a client may choose, and repeat, a request's."""
        key = f"{self._outlet[:12].hex()}-{next(self._numbers)}"
        queue = self.queues[key] = asyncio.Queue()
        call, has_ended = in_background(self._call(replace(request, id=key), queue)), False
        try:
            while not has_ended:
                if isinstance(output := await queue.get(), Exception):
                    raise output
                has_ended = output.is_last
                yield output
        finally:
            if not has_ended:
                call.cancel()
            del self.queues[key]

    def close(self) -> None:
        self.is_open = False
        self._reader.cancel()

    async def _call(self, request: Request, queue: asyncio.Queue[Output | Exception]) -> None:
        await self._connected.wait()
        response = self._replicas.generate.remote(self._target, self._outlet, request)
        assert isinstance(response, DeploymentResponse)
        try:
            if refusal := await response:
                queue.put_nowait(RefusedError(refusal))
        except PEER_FAILURES:
            queue.put_nowait(ReplicaLostError())
        except asyncio.CancelledError:
            response.cancel()

    async def _read(self) -> None:
        try:
            if address := await self._replicas.address.remote(self._target):
                async for outputs in outlets.receive(address, self._outlet):
                    self._connected.set()
                    for output in outputs:
                        if queue := self.queues.get(output.request_id):
                            queue.put_nowait(output)
        except (*PEER_FAILURES, OSError, EOFError) as error:
            if not self._connected.is_set():
                logger.warning("cannot connect to replica %s: %s", self._target, type(error).__name__)
        finally:
            self.is_open = False
            ending = ReplicaLostError() if self._connected.is_set() else RefusedError(Refusal.WRONG_REPLICA)
            for queue in self.queues.values():
                queue.put_nowait(ending)
