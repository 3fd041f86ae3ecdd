"""An ingress's requests on one replica, and the one stream that brings all their outputs."""

import asyncio
import uuid
from collections.abc import AsyncGenerator
from dataclasses import replace
from itertools import count

from ray.serve.handle import DeploymentHandle, DeploymentResponse, DeploymentResponseGenerator

from lora_serve.cluster.link import PEER_FAILURES, in_background
from lora_serve.cluster.messages import Refusal
from lora_serve.engine.request import Output, Request
from lora_serve.placement.seats import ReplicaId

IDLE_SECONDS = 2
"""An open stream counts as a request, and would keep its replica from being scaled down."""


class RefusedError(Exception):
    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


class ReplicaLostError(Exception):
    """The replica died with the request on it."""


class Channel:
    def __init__(self, replicas: DeploymentHandle, streams: DeploymentHandle, target: ReplicaId) -> None:
        self.is_open = True
        self.queues: dict[str, asyncio.Queue[Output | Exception]] = {}
        self._replicas = replicas
        self._address = target, uuid.uuid4().hex
        self._numbers = count()
        self._idle_timer: asyncio.TimerHandle | None = None
        self._reader = in_background(self._read(streams))

    async def generate(self, request: Request) -> AsyncGenerator[Output, None]:
        """Outputs carry an id of the channel's own, since a client may choose, and repeat, a request's."""
        key = f"{self._address[1]}-{next(self._numbers)}"
        queue = self.queues[key] = asyncio.Queue()
        if self._idle_timer:
            self._idle_timer.cancel()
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
            if not self.queues:
                self._idle_timer = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._close)

    async def _call(self, request: Request, queue: asyncio.Queue[Output | Exception]) -> None:
        response = self._replicas.generate.remote(*self._address, request)
        assert isinstance(response, DeploymentResponse)
        try:
            if refusal := await response:
                queue.put_nowait(RefusedError(refusal))
        except PEER_FAILURES:
            queue.put_nowait(ReplicaLostError())
        except asyncio.CancelledError:
            response.cancel()

    async def _read(self, streams: DeploymentHandle) -> None:
        stream = streams.outputs.remote(*self._address)
        assert isinstance(stream, DeploymentResponseGenerator)
        ending: Exception = RefusedError(Refusal.WRONG_REPLICA)
        try:
            async for outputs in stream:
                for output in outputs:
                    if queue := self.queues.get(output.request_id):
                        queue.put_nowait(output)
        except PEER_FAILURES:
            ending = ReplicaLostError()
        except asyncio.CancelledError:
            stream.cancel()
        finally:
            self.is_open = False
            for queue in self.queues.values():
                queue.put_nowait(ending)

    def _close(self) -> None:
        self.is_open = False
        self._reader.cancel()
