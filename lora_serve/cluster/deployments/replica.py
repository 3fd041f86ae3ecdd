"""One copy of the model: an engine, its shards, and an outlet to each ingress."""

import asyncio
import logging
import os
import threading
from collections import defaultdict
from functools import partial
from typing import NoReturn

import ray
from ray.serve.handle import DeploymentHandle

from lora_serve.cluster.logs import log_to_stderr
from lora_serve.cluster.setup import Setup, TokenizerFolders
from lora_serve.cluster.transport import connection as wire
from lora_serve.cluster.transport.controller_client import ControllerClient, in_background, repeat
from lora_serve.cluster.transport.messages import HEARTBEAT_SECONDS, Refusal, ReplicaReport
from lora_serve.cluster.workers.ray_executor import RayExecutor
from lora_serve.engine.engine import Engine
from lora_serve.engine.request import Output, Request
from lora_serve.engine.stats import EngineSnapshot, EngineStats
from lora_serve.engine.structured_output.matcher import GrammarMatcher
from lora_serve.errors import ConfigError, LoraServeError
from lora_serve.identity import AdapterInfo
from lora_serve.placement.hash_slots import ReplicaId
from lora_serve.placement.table import PlacementTable
from lora_serve.registry.ownership import has_had_controller

logger = logging.getLogger(__name__)


class Replica:
    """A request is one Serve call, which Serve counts for autoscaling and draining.

    Its tokens go back on a connection shared by an ingress's requests, as one message a step.
    """

    async def __init__(self, setup: Setup, controller: DeploymentHandle) -> None:  # type: ignore[misc]
        log_to_stderr()
        self._loop = asyncio.get_running_loop()
        self._link = ControllerClient(controller)
        self._outlets: dict[str, wire.Connection] = {}
        self._listener, self._address = await wire.listen(
            ray.util.get_node_ip_address(), self._hold_outlet
        )
        self._open: dict[str, tuple[str, asyncio.Event]] = {}
        self._shards = await RayExecutor.start(setup)
        self._limit = self._shards.capacity.max_num_seqs + setup.config.max_queued_requests
        guide = partial(
            GrammarMatcher, vocab_size=setup.base.spec.vocab_size, folders=TokenizerFolders(setup)
        )
        self._engine = Engine(self._shards, self._shards.capacity, guide, self._emit, self._exit)
        threading.Thread(target=self._watch_shards, daemon=True).start()

        self._next_snapshot = self._ask()
        self._last_snapshot = await self._next_snapshot
        pins = await controller.welcome.remote(
            self._link.id, self._report(self._last_snapshot.stats)
        )
        if isinstance(pins, LoraServeError):
            raise pins
        if not has_had_controller(setup.state_dir):
            raise ConfigError(
                f"this node cannot see {setup.state_dir}; give state_dir a place that all nodes share"
            )
        self._engine.place([info.digest for info in pins], pins)
        while (await self._ask()).is_loading:
            await asyncio.sleep(0.02)
        in_background(repeat(self._follow_table))
        in_background(repeat(self._send_heartbeats, HEARTBEAT_SECONDS))

    async def address(self, target: ReplicaId) -> wire.Address | None:
        return self._address if target == self._link.id else None

    async def generate(self, target: ReplicaId, outlet: str, request: Request) -> Refusal | None:
        """Returns when the request has ended."""
        if target != self._link.id or outlet not in self._outlets:
            return Refusal.WRONG_REPLICA
        if len(self._open) >= self._limit:
            return Refusal.FULL
        self._open[request.id] = outlet, (ended := asyncio.Event())
        self._engine.add_requests(request)
        try:
            await ended.wait()
        finally:
            del self._open[request.id]
            if not ended.is_set() or outlet not in self._outlets:
                self._engine.abort_request(request.id)
        return None

    async def _hold_outlet(self, connection: wire.Connection) -> None:
        """An ingress names its outlet, and is told when it may send requests for it."""
        self._outlets[name := await connection.receive()] = connection
        try:
            connection.send([])
            await connection.receive()  # fails when the ingress leaves
        finally:
            del self._outlets[name]

    async def _send_heartbeats(self) -> None:
        for connection in self._outlets.values():
            connection.send([])

    def _emit(self, outputs: list[Output]) -> None:
        self._loop.call_soon_threadsafe(self._deliver, outputs)

    def _deliver(self, outputs: list[Output]) -> None:
        by_outlet: defaultdict[str, list[Output]] = defaultdict(list)
        for output in outputs:
            if found := self._open.get(output.request_id):
                outlet, ended = found
                by_outlet[outlet].append(output)
                if output.is_last or outlet not in self._outlets:  # its ingress has died
                    ended.set()
        for outlet, own in by_outlet.items():
            if outlet in self._outlets:
                self._outlets[outlet].send(own)

    async def _follow_table(self) -> None:
        # Taken before the poll, so that the table that answers it has every name that these came in under.
        snapshot = await self._snapshot()
        before = self._link.table
        news = await self._link.sync(self._report(snapshot.stats))
        table, own = self._link.table, ReplicaId(self._link.id)
        if any(
            update.base is None or update.placed or update.unplaced or update.unbound
            for update in news.updates
        ):
            pins = [info.digest for info in table.pins(own)]
            self._engine.place(pins, table.prefetches(own), table.operator_pins())
        changed = (name for update in news.updates for name in (*update.bound, *update.unbound))
        for info in (*snapshot.cached_adapters, *filter(None, map(before.names.get, changed))):
            if not _is_named(info, table):
                self._engine.retire(info.digest)

    async def _snapshot(self) -> EngineSnapshot:
        """The engine answers between steps. During a long one, the last answer keeps the replica heard."""
        if self._next_snapshot.done():
            self._last_snapshot, self._next_snapshot = (
                self._next_snapshot.result(),
                self._ask(),
            )
        await asyncio.wait([self._next_snapshot], timeout=0.3)
        if self._next_snapshot.done():
            self._last_snapshot = self._next_snapshot.result()
        return self._last_snapshot

    def _report(self, stats: EngineStats) -> ReplicaReport:
        shards = self._shards
        seats = tuple((seat.node, seat.pid) for seat in shards.seats)
        return ReplicaReport(
            shards=seats,
            stats=stats,
            page_bytes=shards.capacity.page_bytes,
            bytes_per_parameter=shards.bytes_per_parameter,
            pool_format=shards.pool_format,
            max_model_len=shards.capacity.max_model_len,
        )

    def _ask(
        self,
    ) -> asyncio.Future[EngineSnapshot]:
        return asyncio.wrap_future(self._engine.snapshot())

    def _watch_shards(self) -> None:
        try:
            self._shards.watch()
        except Exception as error:
            self._exit(error)

    def _exit(self, error: BaseException) -> NoReturn:
        """Dying is the quickest way to tell the ingresses and Serve. A failed health check takes seconds."""
        logger.error("this replica stops: %s", error)
        self._shards.kill()
        os._exit(1)


def _is_named(info: AdapterInfo, table: PlacementTable) -> bool:
    return all(table.info(digest) for digest in info.stored_digests)
