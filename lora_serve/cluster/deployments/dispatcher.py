"""Sees a request through to its end, on whichever replicas that takes."""

import asyncio
import random
import time
from array import array
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from ray.serve.handle import DeploymentHandle

from lora_serve.adapters.storage.stored_files import DamagedCopyError
from lora_serve.cluster.ray_compat import by_reference
from lora_serve.cluster.transport.controller_client import ControllerClient
from lora_serve.cluster.transport.messages import Refusal, SyncResponse
from lora_serve.cluster.transport.replica_client import (
    RefusedError,
    ReplicaClient,
    ReplicaLostError,
)
from lora_serve.engine.request import Output, Request
from lora_serve.errors import GenerationError, OverloadedError, UnavailableError
from lora_serve.identity import Digest
from lora_serve.placement.hash_slots import ReplicaId
from lora_serve.placement.routing import ReplicaRouter

MAX_RETRIES = 2
NO_REPLICA_SECONDS = 300
"""How long a request waits for a replacement, which must load the model."""
_SHUN_STARTING_SECONDS, _SHUN_LOST_SECONDS = 0.25, 5


class Dispatcher:
    def __init__(self, replicas: DeploymentHandle, link: ControllerClient, max_queued: int) -> None:
        self._replicas = by_reference(replicas)
        self._link = link
        self._max_queued = max_queued
        self._router = ReplicaRouter(random.getrandbits(32))
        self._channels: dict[ReplicaId, ReplicaClient] = {}
        self._shunned_until: dict[ReplicaId, float] = {}
        self._homeless = 0
        self._news = SyncResponse([], {}, {})

    @property
    def has_replica(self) -> bool:
        usable = set(self._link.table.replicas) - self._unusable()
        return any([self._channels[replica].is_reachable() for replica in usable])  # noqa: C419 (probe all)

    @property
    def sent(self) -> Counter[ReplicaId]:
        return Counter(
            {replica: len(channel.queues) for replica, channel in self._channels.items()}
        )

    def follow(self, news: SyncResponse) -> None:
        """Take in the controller's news, and keep a channel open to each replica in the table."""
        self._news = news
        replicas = self._link.table.replicas
        for replica, channel in list(self._channels.items()):
            if replica not in replicas and not channel.queues:
                self._channels.pop(replica).close()
        for replica in replicas:
            if replica not in self._channels or not self._channels[replica].is_open:
                self._channels[replica] = ReplicaClient(self._replicas, replica)

    async def generate(self, request: Request) -> AsyncGenerator[Output, None]:
        """When a replica is lost, the request goes on elsewhere from the last token that was yielded."""
        tokens = array("i", request.output_token_ids)
        losses = 0
        full: set[ReplicaId] = set()
        may_repair = True
        digest = request.adapter.digest if request.adapter else None
        deadline = time.monotonic() + NO_REPLICA_SECONDS
        while True:
            replica = await self._choose(digest, full, deadline)
            try:
                attempt = self._channels[replica].generate(
                    replace(request, output_token_ids=tuple(tokens))
                )
                async with aclosing(attempt) as outputs:
                    async for output in outputs:
                        if output.error:
                            raise output.error
                        tokens.extend(token.id for token in output.tokens)
                        yield output._replace(request_id=request.id)
                return
            except RefusedError as error:
                if error.refusal is Refusal.FULL and not tokens:
                    full.add(replica)
                else:  # a stream that has begun cannot be told 429, so it waits for room
                    self._shun(replica, _SHUN_STARTING_SECONDS)
            except DamagedCopyError:
                if not (may_repair and request.adapter):
                    raise
                may_repair = False
                await self._link.call("repair", request.adapter.stored_digests)
            except ReplicaLostError:
                self._shun(replica, _SHUN_LOST_SECONDS)
                deadline = time.monotonic() + NO_REPLICA_SECONDS
                if (losses := losses + 1) > MAX_RETRIES:
                    raise GenerationError(
                        f"{losses} replicas died while they ran this request"
                    ) from None

    async def _choose(
        self, digest: Digest | None, full: set[ReplicaId], deadline: float
    ) -> ReplicaId:
        while True:
            load = self.sent + Counter(self._news.others_load)
            exclude = self._unusable() | full
            if replica := self._router.choose(
                self._link.table, digest, self._news.resident, load, exclude
            ):
                return replica
            if full or self._homeless >= self._max_queued:
                raise OverloadedError("the queue is full; try again shortly")
            if time.monotonic() > deadline:
                raise UnavailableError("no replica is running, or none can be reached")
            self._homeless += 1
            try:
                await asyncio.sleep(0.1)
            finally:
                self._homeless -= 1

    def _unusable(self) -> set[ReplicaId]:
        responsive = {
            replica for replica, channel in self._channels.items() if channel.is_responsive
        }
        return set(self._link.table.replicas) - responsive | self._shunned()

    def _shun(self, replica: ReplicaId, seconds: float) -> None:
        until = {other: self._shunned_until[other] for other in self._shunned()}
        self._shunned_until = until | {
            replica: max(until.get(replica, 0), time.monotonic() + seconds)
        }

    def _shunned(self) -> set[ReplicaId]:
        now = time.monotonic()
        return {replica for replica, until in self._shunned_until.items() if until > now}
