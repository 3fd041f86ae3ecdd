"""Binds names, counts demand, and publishes the placement table to ingresses and replicas."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress

from lora_serve.adapters.versions import Binding
from lora_serve.cluster.background import in_background, repeat
from lora_serve.cluster.control.members import Members
from lora_serve.cluster.control.pools import SmallestPool
from lora_serve.cluster.transport.connection import Connection
from lora_serve.cluster.transport.messages import IngressReport, Poll, ReplicaReport, SyncResponse
from lora_serve.config import ServerConfig
from lora_serve.errors import UnavailableError
from lora_serve.identity import AdapterInfo, AdapterName, Digest
from lora_serve.placement import policy
from lora_serve.placement.demand import Demand
from lora_serve.placement.hash_slots import ReplicaId, assign_hash_slots
from lora_serve.placement.table import Placement, PlacementTable, TableLog, TableUpdate
from lora_serve.registry.ownership import Ownership
from lora_serve.registry.registry import AdapterRegistry
from lora_serve.registry.sources.ingest import AdapterIngest
from lora_serve.registry.sources.uploads import Upload
from lora_serve.registry.state import RegistryState
from lora_serve.serving.service import ClusterStatus, ReplicaStatus, WeightedModel
from lora_serve.serving.tenants.tenant import ADMIN, Tenant

POLL_SECONDS = 0.7
"""The longest that a member's poll waits for an update, and so the age of its report."""
SILENT_SECONDS = 1.2
"""A member that is silent for this long has missed a poll, and may be dead."""
LOST_SECONDS = 10
"""A replica that is silent for this long gets no more traffic."""
STARTUP_SECONDS = 2
"""How long a new controller waits for the running replicas before it publishes a table."""
ACKNOWLEDGE_SECONDS = 10
DRAIN_SECONDS = 60

RESCAN_SECONDS = 4
COLLECT_SECONDS = 5
VERIFY_SECONDS = 30
HUB_SECONDS = 300
"""The pauses between the rounds of each kind of periodic work."""


class Coordinator:
    """Keeps every ingress and replica on one truth: the placement table.

    Members learn of the table by long polls, and each poll acknowledges the version before. A
    change to the adapters succeeds only once every living ingress has acknowledged it.
    """

    def __init__(
        self,
        config: ServerConfig,
        state: RegistryState,
        ownership: Ownership,
        ingest: AdapterIngest,
        ingresses: Members[IngressReport],
        replicas: Members[ReplicaReport],
    ) -> None:
        self.registry = AdapterRegistry(config, state, ingest, self._publish_names, self._pins_fit)
        self.wakes_on_demand = False
        """Whether Serve may stop the last replica, and would start one for a request."""
        self._config = config
        self._ownership = ownership
        self._ingest = ingest
        self._ingresses = ingresses
        self._replicas = replicas
        self._log = TableLog(ownership.epoch)
        self._demand = Demand()
        self._recently_used: set[Digest] = set()
        self._has_news = asyncio.Event()
        self._startup_barrier: asyncio.Task[None] | None = None
        self._needs_planning = True
        self._may_hold_garbage = True
        self._is_draining = False

    @property
    def has_replicas(self) -> bool:
        return bool(self._replicas.reports())

    async def start(self, run: str) -> None:
        """Publish the registry's names, and start the periodic work."""
        await self.registry.start(run)
        in_background(repeat(self._update_placement, POLL_SECONDS / 2))
        in_background(repeat(self._follow_folders, RESCAN_SECONDS))
        in_background(repeat(self._collect_garbage, COLLECT_SECONDS))
        in_background(repeat(self.registry.state.repair, VERIFY_SECONDS))
        in_background(repeat(self._remove_abandoned_uploads, VERIFY_SECONDS))
        in_background(repeat(self._follow_hub, HUB_SECONDS))

    # What operators ask for, through an ingress.

    async def load(
        self, name: AdapterName, path: str, replace: bool, pinned: bool | None
    ) -> AdapterInfo:
        await self._pass_startup_barrier()
        try:
            info = await self.registry.load(name, path, replace=replace, pinned=pinned)
        finally:
            self._may_hold_garbage = True  # a refused load may have stored its adapter
        self._needs_planning = True  # the pin may have changed, even if the adapter has not
        await self._wait_for_acknowledgements()
        return info

    async def push(
        self, name: AdapterName, upload: Upload, activate: bool, tenant: Tenant
    ) -> AdapterInfo:
        await self._pass_startup_barrier()
        try:
            info = await self.registry.push(name, upload, activate=activate, tenant=tenant)
        finally:
            self._may_hold_garbage = True
        await self._wait_for_acknowledgements()
        return info

    async def route(
        self, name: AdapterName, targets: Sequence[WeightedModel], tenant: Tenant = ADMIN
    ) -> list[WeightedModel]:
        routed = await self.registry.route(name, targets, tenant)
        await self._wait_for_acknowledgements()
        return routed

    async def unload(self, name: AdapterName, tenant: Tenant = ADMIN) -> None:
        await self.registry.unload(name, tenant)
        await self._wait_for_acknowledgements()

    async def pin(self, name: AdapterName, pinned: bool) -> None:
        await self.registry.pin(name, pinned)
        self._needs_planning = True
        await self._update_placement()
        await self._wait_for_acknowledgements()

    def status(self, asking_ingress: str) -> ClusterStatus:
        """Describe the cluster, without the asking ingress's traffic, which it knows better."""
        table = self._log.table
        replicas = []
        names = {}
        for replica_id, report in self._replicas.reports().items():
            if replica_id not in table.replicas:
                continue
            version = self._replicas.by_id[replica_id].version
            replicas.append(ReplicaStatus(replica_id, version, report.workers, report.stats))
            for digest in report.stats.resident | report.stats.awaited:
                names[digest] = table.names_of(digest)
        metrics = tuple(report.metrics for report in self._other_ingresses(asking_ingress))
        return ClusterStatus(table.version, tuple(replicas), names, metrics, table.operator_pins())

    async def drain(self) -> None:
        """Have the ingresses refuse new requests, and wait until their open ones have ended."""

        def are_all_drained() -> bool:
            reports = self._ingresses.reports(LOST_SECONDS).values()
            return all(report.is_drained for report in reports)

        self._is_draining = True
        self._wake_polls()
        await _wait_until(are_all_drained, DRAIN_SECONDS)

    # What members ask for.

    async def initial_pins(self, replica: ReplicaId, report: ReplicaReport) -> list[AdapterInfo]:
        """List what a new replica will be told to pin, for it to load before it takes traffic."""
        reports = [report, *self._replicas.reports().values()]
        self._ingest.room = SmallestPool(self._config, reports).room
        await self.registry.flags.require_fit()

        # Plan on the table that there will be once the replica has joined.
        table = self._log.table
        hash_slots = assign_hash_slots(table.hash_slots, [*table.replicas, replica])
        table = table.apply(TableUpdate(table.version, table.version, hash_slots))
        placements = await self._plan(table, SmallestPool(self._config, [report]))
        pins = [
            digest
            for digest, placement in placements.items()
            if placement.pinned and replica in placement.replicas
        ]
        return list(filter(None, map(table.info, pins)))

    async def repair(self, digests: Iterable[Digest]) -> None:
        """Store the adapters again whose copies a member has found damaged."""
        for digest in digests:
            await self.registry.repair(digest)
        self._may_hold_garbage = True

    async def answer_polls(self, connection: Connection) -> None:
        while True:
            poll = await connection.receive()
            connection.send(await self.sync(poll))

    async def sync(self, poll: Poll) -> SyncResponse:
        """Take in a member's report, and answer when the table changes, or after a moment."""
        report = poll.report
        if isinstance(report, IngressReport):
            self._ingresses.heartbeat(poll.member_id, poll.version, report)
            self._record_arrivals(report.arrivals)
        else:
            self._replicas.heartbeat(poll.member_id, poll.version, report)

        await self._pass_startup_barrier()
        if poll.version == self._log.table.version:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_news.wait(), POLL_SECONDS)

        updates = self._log.since(poll.version)
        if isinstance(report, IngressReport):
            return self._answer_ingress(poll.member_id, updates)
        return SyncResponse(updates)

    def _answer_ingress(self, ingress: str, updates: list[TableUpdate]) -> SyncResponse:
        """Add what an ingress needs for routing."""
        others_load: Counter[ReplicaId] = Counter()
        for other in self._other_ingresses(ingress):
            others_load.update(other.load)
        reports = self._replicas.reports()
        return SyncResponse(
            updates=updates,
            resident={replica: report.stats.resident for replica, report in reports.items()},
            others_load=others_load,
            max_model_len=min((report.max_model_len for report in reports.values()), default=None),
            is_draining=self._is_draining,
            wakes_on_demand=self.wakes_on_demand,
        )

    def _other_ingresses(self, ingress: str) -> list[IngressReport]:
        return [report for other, report in self._ingresses.reports().items() if other != ingress]

    def _record_arrivals(self, arrivals: list[Digest | None]) -> None:
        self._demand.record(arrivals, len(self._log.table.replicas))
        self._recently_used.update(filter(None, arrivals))
        if arrivals:
            self._needs_planning = True

    # Publishing the table.

    def _publish_names(
        self, bound: Mapping[AdapterName, Binding], unbound: Iterable[AdapterName]
    ) -> None:
        before = self._log.table
        unbound = list(unbound)
        if any(name in before.names for name in (*bound, *unbound)):
            self._may_hold_garbage = True
        self._needs_planning = True
        if self._log.bind(bound, unbound) is not before:
            self._wake_polls()

    def _wake_polls(self) -> None:
        self._has_news.set()
        self._has_news = asyncio.Event()

    async def _wait_for_acknowledgements(self) -> None:
        """Wait until every living ingress has the current table."""
        version = self._log.table.version
        is_acknowledged = await _wait_until(
            lambda: self._ingresses.have_all_acknowledged(version),
            ACKNOWLEDGE_SECONDS,
            check_seconds=0.005,
        )
        if not is_acknowledged:
            raise UnavailableError(
                "the change is stored, but an ingress has not acknowledged it within "
                f"{ACKNOWLEDGE_SECONDS} s and may not serve it yet"
            )

    async def _pass_startup_barrier(self) -> None:
        """Wait until the table has the replicas that were running when this controller started.

        After a restart, a first table without them would stall their traffic.
        """

        async def wait_for_replicas() -> None:
            await _wait_until(self._replicas.have_all_reported, STARTUP_SECONDS)
            await self._update_placement()

        if self._startup_barrier is None:
            self._startup_barrier = in_background(wait_for_replicas())
        await asyncio.shield(self._startup_barrier)

    # Placement.

    async def _update_placement(self) -> None:
        """Put the live replicas in the table, and plan again if they or the demand have changed."""
        await self._ingresses.drop_dead(SILENT_SECONDS)
        await self._replicas.drop_dead(SILENT_SECONDS)
        reports = self._replicas.reports(LOST_SECONDS)
        before = self._log.table
        table = self._log.set_replicas(reports)
        have_replicas_changed = table is not before

        if reports and (have_replicas_changed or self._needs_planning):
            pool = SmallestPool(self._config, reports.values())
            if have_replicas_changed:
                self._ingest.room = pool.room
            self._needs_planning = False
            self._log.place(await self._plan(table, pool))
        if self._log.table is not before:
            self._wake_polls()

    async def _plan(self, table: PlacementTable, pool: SmallestPool) -> dict[Digest, Placement]:
        """Run the policy in a thread, since it takes up to a second for a large cluster."""
        demand = self._demand.estimate()
        pins = [info.digest for info in pool.choose_pins(self.registry.pins)]
        return await asyncio.to_thread(policy.plan, table, demand, pool.size_of, pool.budget, pins)

    def _pins_fit(self, pins: list[AdapterInfo]) -> bool:
        reports = self._replicas.reports()
        if not reports:
            raise UnavailableError("no replica is running, so the room for pins is not known")
        return SmallestPool(self._config, reports.values()).holds_pins(pins)

    # The sources and the store.

    async def _follow_folders(self) -> None:
        await self.registry.follower.follow_folders()
        self.registry.trim_histories()
        await self.registry.state.save()

    async def _remove_abandoned_uploads(self) -> None:
        await asyncio.to_thread(self._ownership.require)
        await asyncio.to_thread(self._ingest.uploads.remove_abandoned, self._ingresses.by_id.copy)

    async def _follow_hub(self) -> None:
        used = self._recently_used
        self._recently_used = set()
        await self.registry.follower.follow_hub(used)

    async def _collect_garbage(self) -> None:
        """Remove the stored copies that no name and no open request needs.

        That takes a fresh report from every ingress, since each knows only its own requests.
        """
        if not self._may_hold_garbage or not self._ingresses.have_all_reported(SILENT_SECONDS):
            return
        reports = self._ingresses.reports().values()
        in_use = {digest for report in reports for digest in report.digests_in_use}
        await asyncio.to_thread(self._ownership.require)
        await self.registry.state.save()

        self._may_hold_garbage = False
        await self._ingest.collect(lambda: in_use | self.registry.digests)
        is_unnamed_in_use = not all(map(self._log.table.keeps, in_use))
        if self._ingest.gc_candidates or is_unnamed_in_use:
            self._may_hold_garbage = True


async def _wait_until(
    condition: Callable[[], bool], timeout_seconds: float, check_seconds: float = 0.05
) -> bool:
    """Wait for `condition` to hold. Returns False if the time runs out first."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_seconds):
            while not condition():
                await asyncio.sleep(check_seconds)
            return True
    return False
