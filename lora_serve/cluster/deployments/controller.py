"""The Controller deployment: a `Coordinator`, with the state directory and a validator."""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial

import ray
from ray import serve

from lora_serve.cluster import ray_compat
from lora_serve.cluster.background import in_background, repeat, stop_background
from lora_serve.cluster.control.coordinator import Coordinator
from lora_serve.cluster.control.lease import LeaseKeeper
from lora_serve.cluster.control.members import Members
from lora_serve.cluster.control.validator_client import ValidatorClient
from lora_serve.cluster.deployments.validator import start_validator
from lora_serve.cluster.launch import state_reaper
from lora_serve.cluster.logs import log_to_stderr
from lora_serve.cluster.outages import wait_out_outage
from lora_serve.cluster.rollout import RunningApp
from lora_serve.cluster.setup import Setup
from lora_serve.cluster.transport.connection import Address, listen
from lora_serve.cluster.transport.messages import Poll, ReplicaReport
from lora_serve.cluster.transport.peer import remote_method
from lora_serve.errors import LoraServeError
from lora_serve.identity import AdapterInfo, AdapterName, Digest, NamedAdapter
from lora_serve.placement.hash_slots import ReplicaId
from lora_serve.registry.ownership import HEARTBEAT_FILE
from lora_serve.registry.records import RegistryFile
from lora_serve.registry.sources.ingest import AdapterIngest
from lora_serve.registry.sources.uploads import Upload
from lora_serve.registry.state import RegistryState
from lora_serve.serving.service import ClusterStatus, WeightedModel
from lora_serve.serving.tenants.tenant import Tenant

SCALING_SECONDS = 3
"""How often Serve is asked whether the replicas may scale to zero."""


class Controller:
    """The one actor that may change the adapters. It imports no torch, and reads no tensors."""

    async def __init__(self, setup: Setup) -> None:  # type: ignore[misc]  # Serve awaits it
        log_to_stderr(setup.config.log_format)
        ray_compat.require_known_actor_names()
        self._setup = setup
        self._last_good_keys: bytes | None = None
        validator = ValidatorClient(partial(start_validator, setup))
        try:
            await wait_out_outage(partial(self._take_over, validator), setup.patience_seconds)
        finally:
            if setup.is_state_temporary:
                state_reaper.remove_when_unused(
                    setup.state_dir, HEARTBEAT_FILE, ray_compat.RAYLET_PROCESS
                )
        self._listener, self._address = await listen(
            ray.util.get_node_ip_address(), setup.model_id, Poll, self._coordinator.answer_polls
        )
        if not setup.has_launcher:
            in_background(repeat(self._follow_scaling, SCALING_SECONDS))

    async def _take_over(self, validator: ValidatorClient) -> None:
        """Claim the state directory, and start a coordinator on what it holds."""
        setup = self._setup
        app_name = serve.get_replica_context().app_name
        app = f"{app_name} in {ray.get_runtime_context().get_session_name()}"
        file = await asyncio.to_thread(RegistryFile, setup.state_dir, setup.base.spec, app)
        self._state = RegistryState(file, await file.open(validator.fingerprint_base))
        self._lease = LeaseKeeper(file.ownership)
        try:
            self._coordinator = Coordinator(
                config=setup.config,
                state=self._state,
                ownership=file.ownership,
                ingest=AdapterIngest(setup.state_dir, validator),
                ingresses=Members(partial(ray_compat.list_living_replicas, "Ingress")),
                replicas=Members(partial(ray_compat.list_living_replicas, "Replica")),
            )
            await self._coordinator.start(setup.run)
        except Exception:
            await asyncio.to_thread(self._lease.release)
            raise

    async def _follow_scaling(self) -> None:
        wakes_on_demand = await asyncio.to_thread(ray_compat.wakes_on_demand, "Replica")
        if wakes_on_demand is not None:
            self._coordinator.wakes_on_demand = wakes_on_demand

    async def __del__(self) -> None:
        """Close while there is time: Serve awaits this before it shuts down the threads."""
        await self.close()

    async def close(self) -> None:
        """Store what is not stored yet, and give up the state directory."""
        stop_background()
        with suppress(LoraServeError):
            await self._state.save()
        await asyncio.to_thread(self._lease.release)

    async def address(self) -> Address:
        """Return where members poll."""
        return self._address

    async def describe(self) -> RunningApp:
        """Return what a new replica, or a new config, must agree with."""
        base = self._state.registry.base
        assert base is not None  # A registry gets one when it is opened.
        return RunningApp(self._setup, base, self._coordinator.has_replicas)

    async def status(self, asking_ingress: str) -> ClusterStatus:
        return self._coordinator.status(asking_ingress)

    async def keep_good_keys(self, content: bytes) -> None:
        """Remember a keys file that an ingress has found good."""
        self._last_good_keys = content

    async def last_good_keys(self) -> bytes | None:
        return self._last_good_keys

    async def drain(self) -> None:
        await self._coordinator.drain()

    @remote_method
    async def initial_pins(self, replica: ReplicaId, report: ReplicaReport) -> list[AdapterInfo]:
        return await self._coordinator.initial_pins(replica, report)

    @remote_method
    async def canonical_name(self, asked: str, tenant: Tenant) -> str:
        return await self._coordinator.registry.canonical_name(asked, tenant)

    @remote_method
    async def resolve(self, name: str) -> NamedAdapter:
        return await self._coordinator.registry.resolve(name)

    @remote_method
    async def repair(self, digests: Iterable[Digest]) -> None:
        await self._coordinator.repair(digests)

    @remote_method
    async def load(
        self, name: AdapterName, path: str, replace: bool, pinned: bool | None
    ) -> AdapterInfo:
        return await self._coordinator.load(name, path, replace, pinned)

    @remote_method
    async def push(
        self, name: AdapterName, upload: Upload, activate: bool, tenant: Tenant
    ) -> AdapterInfo:
        return await self._coordinator.push(name, upload, activate, tenant)

    @remote_method
    async def route(
        self, name: AdapterName, targets: Sequence[WeightedModel], tenant: Tenant
    ) -> list[WeightedModel]:
        return await self._coordinator.route(name, targets, tenant)

    @remote_method
    async def unload(self, name: AdapterName, tenant: Tenant) -> None:
        await self._coordinator.unload(name, tenant)

    @remote_method
    async def pin(self, name: AdapterName, pinned: bool) -> None:
        await self._coordinator.pin(name, pinned)
