"""The one actor that binds names, counts demand and publishes the placement table."""

import asyncio
import functools
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import ray
from ray import serve

from lora_serve.cluster import ray_compat
from lora_serve.cluster.deployments.lease import LeaseKeeper
from lora_serve.cluster.deployments.members import Members
from lora_serve.cluster.launch import state_reaper
from lora_serve.cluster.launch.imports import without_collection
from lora_serve.cluster.logs import log_to_stderr
from lora_serve.cluster.setup import Setup
from lora_serve.cluster.transport import connection as wire
from lora_serve.cluster.transport.controller_client import in_background, repeat, stop_background
from lora_serve.cluster.transport.messages import IngressReport, ReplicaReport, SyncResponse
from lora_serve.errors import LoraServeError, UnavailableError
from lora_serve.identity import AdapterInfo, AdapterName, Digest, NamedAdapter
from lora_serve.placement import policy
from lora_serve.placement.demand import Demand
from lora_serve.placement.hash_slots import ReplicaId, assign_hash_slots
from lora_serve.placement.table import Placement, PlacementTable, TableLog, TableUpdate, Version
from lora_serve.registry.ownership import HEARTBEAT_FILE
from lora_serve.registry.records import RegistryFile
from lora_serve.serving.service import ClusterStatus, ReplicaStatus

POLL_SECONDS = 0.7
"""The longest that a member's poll waits for news, and so the age of its report."""
SILENT_SECONDS = 1.2
LOST_SECONDS = 10
"""A replica that is silent for this long gets no more traffic."""
ACKNOWLEDGE_SECONDS = 10
RESCAN_SECONDS = 4
COLLECT_SECONDS = 5
VERIFY_SECONDS = 30
HUB_SECONDS = 300
DRAIN_SECONDS = 60


def remote_call(method: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    """Runs to its end even if the caller leaves, and returns a refusal, which Ray would wrap if raised."""

    @functools.wraps(method)
    async def call(*args: Any) -> Any:
        async def outcome() -> Any:
            try:
                return await method(*args)
            except LoraServeError as error:
                return error

        return await asyncio.shield(outcome())

    return call


class Controller:
    async def __init__(self, setup: Setup) -> None:  # type: ignore[misc]  # Serve awaits it
        # They bring in torch, which the process that builds the application can do without.
        with without_collection():
            from lora_serve.registry.ingest import AdapterIngest
            from lora_serve.registry.registry import AdapterRegistry

        log_to_stderr()
        ray_compat.require_known_actor_names()
        self._config = setup.config
        self._spec = setup.base.spec
        app = f"{serve.get_replica_context().app_name} in {ray.get_runtime_context().get_session_name()}"
        self._file = await asyncio.to_thread(RegistryFile, setup.state_dir, setup.base, app)
        self._lease = LeaseKeeper(self._file.ownership)
        if setup.is_state_temporary:
            state_reaper.remove_when_unused(
                setup.state_dir, HEARTBEAT_FILE, ray_compat.RAYLET_PROCESS
            )
        self._shelf = AdapterIngest(
            setup.state_dir, setup.base, setup.config.ignore_adapter_settings
        )
        self._log = TableLog(self._file.ownership.epoch)
        self._recently_used: set[Digest] = set()
        self._is_draining = False
        self._demand = Demand()
        self._ingresses: Members[IngressReport] = Members("Ingress")
        self._replicas: Members[ReplicaReport] = Members("Replica")
        self._published = asyncio.Event()
        self._needs_round = self._may_hold_garbage = True
        self._roll_call: asyncio.Task[None] | None = None
        self._names = AdapterRegistry(
            setup.config, self._file, self._shelf, self._bind, self._pins_fit
        )
        await self._names.start(setup.run)
        self._listener, self._address = await wire.listen(
            ray.util.get_node_ip_address(), self._answer_polls
        )
        in_background(repeat(self._place, POLL_SECONDS / 2))
        in_background(repeat(self._follow_folders, RESCAN_SECONDS))
        in_background(repeat(self._collect, COLLECT_SECONDS))
        in_background(repeat(self._names.state.repair, VERIFY_SECONDS))
        in_background(repeat(self._follow_hub, HUB_SECONDS))

    async def __del__(self) -> None:
        """Serve awaits this before it shuts down the threads that the rounds use."""
        await self.close()

    async def close(self) -> None:
        """Store what is not stored yet, and give up the state directory."""
        stop_background()
        with suppress(LoraServeError):
            await self._names.state.save()
        await asyncio.to_thread(self._lease.release)

    async def drain(self) -> None:
        """Have the ingresses refuse new requests, and wait until their open ones have ended."""
        self._is_draining = True
        self._wake_polls()
        with suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_SECONDS):
                while not all(
                    report.is_drained for report in self._ingresses.reports(LOST_SECONDS).values()
                ):
                    await asyncio.sleep(0.05)

    async def address(self) -> wire.Address:
        """Where members poll."""
        return self._address

    @remote_call
    async def welcome(self, replica: ReplicaId, report: ReplicaReport) -> list[AdapterInfo]:
        """What a new replica will be told to pin, so that it can load them before it takes traffic."""
        self._note_room([report, *self._replicas.reports().values()])
        await self._names.require_flags_fit()
        table = self._log.table
        hash_slots = assign_hash_slots(table.hash_slots, [*table.replicas, replica])
        table = table.apply(TableUpdate(table.version, table.version, hash_slots))
        placements = await self._plan(table, report)
        pins = (
            digest
            for digest, place in placements.items()
            if place.pinned and replica in place.replicas
        )
        return list(filter(None, map(table.info, pins)))

    @remote_call
    async def resolve(self, name: str) -> NamedAdapter:
        return await self._names.resolve(name)

    @remote_call
    async def repair(self, digests: Iterable[Digest]) -> None:
        self._may_hold_garbage = True
        for digest in digests:
            await self._names.repair(digest)

    @remote_call
    async def load(
        self, name: AdapterName, path: str, replace: bool, pinned: bool | None
    ) -> AdapterInfo:
        self._may_hold_garbage = True  # a refused load may have stored its adapter
        await self._after_roll_call()
        info = await self._names.load(name, path, replace=replace, pinned=pinned)
        await self._acknowledged()
        return info

    @remote_call
    async def unload(self, name: AdapterName) -> None:
        await self._names.unload(name)
        await self._acknowledged()

    @remote_call
    async def pin(self, name: AdapterName, pinned: bool) -> None:
        await self._names.pin(name, pinned)
        await self._place()
        await self._acknowledged()

    async def status(self, asker: str) -> ClusterStatus:
        table, members = self._log.table, self._replicas.all
        replicas = tuple(
            ReplicaStatus(name, members[name].version, report.shards, report.stats)
            for name, report in self._replicas.reports().items()
            if name in table.replicas
        )
        digests = {digest for r in replicas for digest in r.stats.resident | r.stats.awaited}
        traffic = tuple(
            report.traffic for name, report in self._ingresses.reports().items() if name != asker
        )
        return ClusterStatus(
            table.version, replicas, {d: table.names_of(d) for d in digests}, traffic
        )

    async def _answer_polls(self, connection: wire.Connection) -> None:
        while True:
            connection.send(await self._sync(*await connection.receive()))

    async def _sync(
        self, member: str, version: Version, report: IngressReport | ReplicaReport
    ) -> SyncResponse:
        """A long poll. Asking for what follows a version acknowledges that version."""
        if isinstance(report, IngressReport):
            self._ingresses.hear(member, version, report)
            self._demand.record(report.arrivals, len(self._log.table.replicas))
            self._needs_round |= bool(report.arrivals)
            self._recently_used.update(filter(None, report.arrivals))
        else:
            self._replicas.hear(member, version, report)
        await self._after_roll_call()
        if version == self._log.table.version:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._published.wait(), POLL_SECONDS)

        if isinstance(report, ReplicaReport):
            return SyncResponse(self._log.since(version), {}, {})
        others = (
            Counter(other.sent)
            for name, other in self._ingresses.reports().items()
            if name != member
        )
        replicas = self._replicas.reports()
        return SyncResponse(
            updates=self._log.since(version),
            resident={name: replica.stats.resident for name, replica in replicas.items()},
            others_load=sum(others, Counter()),
            max_model_len=min(
                (replica.max_model_len for replica in replicas.values()), default=None
            ),
            is_draining=self._is_draining,
        )

    async def _after_roll_call(self) -> None:
        self._roll_call = self._roll_call or in_background(self._wait_for_replicas())
        await asyncio.shield(self._roll_call)

    def _bind(
        self, bound: Mapping[AdapterName, AdapterInfo | None], unbound: Iterable[AdapterName]
    ) -> None:
        before, unbound = self._log.table, list(unbound)
        self._may_hold_garbage |= any(name in before.names for name in (*bound, *unbound))
        self._needs_round |= bool(bound or unbound)
        self._log.bind(bound, unbound)
        self._announce(before)

    def _announce(self, before: PlacementTable) -> None:
        if self._log.table is not before:
            self._wake_polls()

    def _wake_polls(self) -> None:
        self._published.set()
        self._published = asyncio.Event()

    async def _acknowledged(self) -> None:
        version = self._log.table.version
        try:
            async with asyncio.timeout(ACKNOWLEDGE_SECONDS):
                while any(member.version < version for member in self._ingresses.all.values()):
                    await asyncio.sleep(0.005)
        except TimeoutError:
            raise UnavailableError(
                f"the change is stored, but an ingress has not acknowledged it within {ACKNOWLEDGE_SECONDS} "
                "s and may not serve it yet"
            ) from None

    async def _wait_for_replicas(self) -> None:
        """After a restart, a first table without the running replicas would stall their traffic."""
        with suppress(TimeoutError):
            async with asyncio.timeout(2):
                while not all(member.report for member in self._replicas.all.values()):
                    await asyncio.sleep(0.05)
        await self._place()

    async def _place(self) -> None:
        await self._ingresses.drop_dead(SILENT_SECONDS)
        await self._replicas.drop_dead(SILENT_SECONDS)
        reports, before = self._replicas.reports(LOST_SECONDS), self._log.table
        table = self._log.set_replicas(map(ReplicaId, reports))
        if reports and table is not before:
            self._note_room(reports.values())
        if reports and (self._needs_round or table is not before):
            self._needs_round = False
            self._log.place(await self._plan(table, self._smallest(reports.values())))
        self._announce(before)

    async def _plan(self, table: PlacementTable, replica: ReplicaReport) -> dict[Digest, Placement]:
        pins = [info.digest for info in self._names.pinned.values()]
        size_of, capacity = functools.partial(self._size, replica), self._capacity(replica)
        return await asyncio.to_thread(
            policy.plan, table, self._demand.estimate(), size_of, capacity, pins
        )

    def _note_room(self, replicas: Iterable[ReplicaReport]) -> None:
        from lora_serve.registry.fit import PoolRoom

        smallest = self._smallest(replicas)
        tp_size = self._config.tensor_parallel_size
        self._shelf.room = PoolRoom(
            self._spec, tp_size, smallest.pool_format, smallest.stats.pool_bytes
        )

    def _pins_fit(self, pins: list[AdapterInfo]) -> bool:
        if not (reports := self._replicas.reports()):
            raise UnavailableError("no replica is running, so the room for pins is not known")
        replica = self._smallest(reports.values())
        return policy.pins_fit(
            (self._size(replica, info) for info in set(pins)), self._capacity(replica)
        )

    def _size(self, replica: ReplicaReport, info: AdapterInfo) -> int:
        """An estimate per shard. Of each pair of factors, one is split among the shards and one is not."""
        share = (1 + 1 / self._config.tensor_parallel_size) / 2
        pages = math.ceil(
            info.num_parameters * replica.bytes_per_parameter * share / replica.page_bytes
        )
        return pages * replica.page_bytes

    def _capacity(self, replica: ReplicaReport) -> policy.AdapterBudget:
        return policy.AdapterBudget(replica.stats.adapter_budget_bytes, self._config.max_loras)

    @staticmethod
    def _smallest(reports: Iterable[ReplicaReport]) -> ReplicaReport:
        return min(reports, key=lambda report: report.stats.adapter_budget_bytes)

    async def _follow_folders(self) -> None:
        await self._names.follower.follow_folders()
        await self._names.state.save()

    async def _follow_hub(self) -> None:
        used, self._recently_used = self._recently_used, set()
        await self._names.follower.follow_hub(used)

    async def _collect(self) -> None:
        """Only with a fresh report from every ingress, since each knows the digests of its own requests."""
        fresh = self._ingresses.reports(SILENT_SECONDS)
        if not self._may_hold_garbage or len(fresh) < len(self._ingresses.all):
            return
        await asyncio.to_thread(self._file.ownership.require)
        await self._names.state.save()
        in_flight = {digest for report in fresh.values() for digest in report.in_flight}
        self._may_hold_garbage = False
        finished = await self._shelf.collect(lambda: in_flight | self._names.digests)
        nameless_in_flight = any(self._log.table.info(digest) is None for digest in in_flight)
        self._may_hold_garbage |= not finished or bool(self._shelf.suspects) or nameless_in_flight
