"""Sees a request through to its end, on whichever replicas that takes."""

import asyncio
import random
import time
from array import array
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import replace

from lora_serve.adapters.storage.stored_files import DamagedCopyError
from lora_serve.cluster.background import in_background
from lora_serve.cluster.transport.controller_client import ControllerClient
from lora_serve.cluster.transport.messages import Refusal, SyncResponse
from lora_serve.cluster.transport.peer import PeerLostError
from lora_serve.cluster.transport.replica_client import (
    RefusedError,
    ReplicaClient,
    ReplicaLostError,
)
from lora_serve.engine.request import Output, Request
from lora_serve.errors import GenerationError, OverloadedError, UnavailableError
from lora_serve.placement.hash_slots import ReplicaId
from lora_serve.placement.routing import ReplicaRouter
from lora_serve.tenancy import SharedLimit

MAX_CRASHED_STEPS = 2
"""A request that was in this many failed steps is probably their cause, and is not run again."""
MAX_LOST_REPLICAS = 3
"""The limit for losses of any kind. A replica that is killed or hangs cannot say which requests
were in its step, and a request can also end one outside a step, as its adapter is read."""
NO_REPLICA_SECONDS = 300
"""How long a request waits for a replacement, which must load the model."""
REFUSED_BACKOFF_SECONDS = 0.25
LOST_BACKOFF_SECONDS = 5
_REROUTE_SECONDS = 0.1
_WAKE_SECONDS = 1


class Dispatcher:
    """Chooses a replica for each request of one ingress, and moves the request if that one is lost.

    `connect` makes the client of a replica. `call_any_replica` makes a Serve call that does
    nothing, and waits in Serve's queue until there is a replica.
    """

    def __init__(
        self,
        controller: ControllerClient,
        connect: Callable[[ReplicaId], ReplicaClient],
        call_any_replica: Callable[[], Awaitable[object]],
        max_num_unrouted: int,
    ) -> None:
        self._controller = controller
        self._connect = connect
        self._call_any_replica = call_any_replica
        self._waking: asyncio.Task[None] | None = None
        self._unrouted = SharedLimit(max_num_unrouted)
        self._router = ReplicaRouter(random.getrandbits(32))
        self._clients: dict[ReplicaId, ReplicaClient] = {}
        self._backoff_until: dict[ReplicaId, float] = {}
        self._last_sync = SyncResponse(updates=[])

    @property
    def load(self) -> Counter[ReplicaId]:
        """How many requests this ingress has open on each replica."""
        return Counter({replica: client.num_requests for replica, client in self._clients.items()})

    def has_replica(self) -> bool:
        """Whether a request would reach a replica, or start one. Asking may probe each of them."""
        if self._last_sync.wakes_on_demand and self._controller.is_connected:
            return True  # Serve would count a probe as demand.
        usable = set(self._controller.table.replicas) - self._unusable_replicas()
        reachable = [replica for replica in usable if self._clients[replica].is_reachable()]
        return bool(reachable)

    def follow(self, response: SyncResponse) -> None:
        """Take in the controller's answer, and keep a client open to each replica in the table."""
        self._last_sync = response
        replicas = self._controller.table.replicas
        for replica, client in list(self._clients.items()):
            if replica not in replicas and not client.num_requests:
                client.close()
                del self._clients[replica]
        # The last replica is still in the table just after it stops. A call would start the next.
        may_reconnect = self._is_waking or self.load.total() > 0 or not response.wakes_on_demand
        for replica in replicas:
            known = self._clients.get(replica)
            if known is None or (may_reconnect and not known.is_open):
                self._clients[replica] = self._connect(replica)

    async def generate(self, request: Request) -> AsyncGenerator[Output, None]:
        """Run a request. If its replica is lost, it goes on elsewhere after its last token."""
        output_token_ids = array("i", request.output_token_ids)
        full_replicas: set[ReplicaId] = set()
        losses: list[ReplicaLostError] = []
        has_repaired = False
        deadline = time.monotonic() + NO_REPLICA_SECONDS
        while True:
            # A stream that has begun cannot be told 429, so it waits for room.
            has_begun = bool(output_token_ids)
            replica = await self._choose_replica(request, full_replicas, deadline, has_begun)
            attempt = replace(request, output_token_ids=tuple(output_token_ids))
            is_first_output = True
            try:
                async with aclosing(self._clients[replica].generate(attempt)) as outputs:
                    async for output in outputs:
                        if output.error:
                            raise output.error
                        full_replicas.clear()  # They may have room by the time it has to move.
                        output_token_ids.extend(token.id for token in output.tokens)
                        yield output._replace(replica=replica) if is_first_output else output
                        is_first_output = False
                return
            except RefusedError as error:
                if error.refusal is Refusal.FULL and not has_begun:
                    full_replicas.add(replica)
                else:
                    self._back_off(replica, REFUSED_BACKOFF_SECONDS)
            except DamagedCopyError:
                if has_repaired or request.adapter is None:
                    raise
                has_repaired = True
                await self._controller.call("repair", request.adapter.stored_digests)
            except ReplicaLostError as loss:
                self._back_off(replica, LOST_BACKOFF_SECONDS)
                losses.append(loss)
                _require_another_attempt(losses)
                deadline = time.monotonic() + NO_REPLICA_SECONDS

    async def _choose_replica(
        self, request: Request, full_replicas: set[ReplicaId], deadline: float, has_begun: bool
    ) -> ReplicaId:
        """Ask the router for a replica, and wait for one if none is usable."""
        digest = request.adapter.digest if request.adapter else None
        while True:
            replica = self._router.choose(
                self._controller.table,
                digest,
                resident=self._last_sync.resident,
                load=self.load + Counter(self._last_sync.others_load),
                exclude=self._unusable_replicas() | full_replicas,
            )
            if replica:
                return replica
            is_full = bool(full_replicas) or not self._unrouted.has_room(request.share)
            if is_full and not has_begun:
                raise OverloadedError("the queue is full; try again shortly")
            if time.monotonic() > deadline:
                raise UnavailableError("no replica is running, or none can be reached")
            if not self._is_waking:
                self._waking = in_background(self._wake_replica())
            with self._unrouted.holding(request.share):
                await asyncio.sleep(_REROUTE_SECONDS)

    @property
    def _is_waking(self) -> bool:
        return self._waking is not None and not self._waking.done()

    async def _wake_replica(self) -> None:
        """Show Serve that requests are waiting. It scales up from zero only for a call."""
        with suppress(PeerLostError):
            await self._call_any_replica()
        await asyncio.sleep(_WAKE_SECONDS)

    def _unusable_replicas(self) -> set[ReplicaId]:
        responsive = {replica for replica, client in self._clients.items() if client.is_responsive}
        unresponsive = set(self._controller.table.replicas) - responsive
        return unresponsive | self._current_backoffs().keys()

    def _back_off(self, replica: ReplicaId, seconds: float) -> None:
        """Send a replica no request for a while. A longer back-off that is under way stays."""
        self._backoff_until = self._current_backoffs()
        until = time.monotonic() + seconds
        self._backoff_until[replica] = max(self._backoff_until.get(replica, 0), until)

    def _current_backoffs(self) -> dict[ReplicaId, float]:
        now = time.monotonic()
        return {replica: until for replica, until in self._backoff_until.items() if until > now}


def _require_another_attempt(losses: list[ReplicaLostError]) -> None:
    """Fail a request that has lost too many replicas, before it can end any more of them."""
    num_crashed_steps = sum(loss.was_in_step for loss in losses)
    if num_crashed_steps >= MAX_CRASHED_STEPS:
        raise GenerationError(
            f"{num_crashed_steps} replicas crashed in a step that held this request, "
            "so it is not run again"
        ) from None
    if len(losses) >= MAX_LOST_REPLICAS:
        raise GenerationError(f"{len(losses)} replicas died while they ran this request") from None
