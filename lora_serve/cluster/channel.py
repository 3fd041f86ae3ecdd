"""An ingress's requests on one replica, and the one connection that brings all their outputs."""

import asyncio
import logging
import secrets
from collections.abc import AsyncGenerator
from contextlib import closing
from dataclasses import replace
from itertools import count

from ray.serve.handle import DeploymentHandle, DeploymentResponse

from lora_serve.cluster import wire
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
        self._outlet = secrets.token_hex(12)
        self._numbers = count()
        self._connected = asyncio.Event()
        self._reader = in_background(self._read())

    async def generate(self, request: Request) -> AsyncGenerator[Output, None]:
        """Outputs carry an id of the channel's own, since a client may choose, and repeat, a request's."""
        key = f"{self._outlet}-{next(self._numbers)}"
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
                with closing(await wire.connect(address)) as outlet:
                    outlet.send(self._outlet)
                    while True:
                        self._deliver(await outlet.receive())
                        self._connected.set()
        except (*PEER_FAILURES, *wire.BROKEN) as error:
            if not self._connected.is_set():
                logger.warning("cannot connect to replica %s: %s", self._target, type(error).__name__)
        finally:
            self.is_open = False
            ending = ReplicaLostError() if self._connected.is_set() else RefusedError(Refusal.WRONG_REPLICA)
            for queue in self.queues.values():
                queue.put_nowait(ending)

    def _deliver(self, outputs: list[Output]) -> None:
        for output in outputs:
            if queue := self.queues.get(output.request_id):
                queue.put_nowait(output)
