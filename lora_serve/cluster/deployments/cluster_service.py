"""The rest of the cluster, as one ingress's API sees it."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncGenerator, AsyncIterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from lora_serve.adapters.storage.stored_files import DamagedCopyError
from lora_serve.adapters.versions import Binding
from lora_serve.api.draining import Drain
from lora_serve.cluster.deployments.dispatcher import Dispatcher
from lora_serve.cluster.deployments.keys_backup import open_tenants
from lora_serve.cluster.setup import Setup, TokenizerFolders
from lora_serve.cluster.transport.controller_client import ControllerClient
from lora_serve.cluster.transport.messages import IngressReport
from lora_serve.cluster.transport.peer import Peer
from lora_serve.cluster.transport.replica_client import ReplicaClient
from lora_serve.config import ServerConfig
from lora_serve.engine.request import Output, Request
from lora_serve.errors import UnavailableError
from lora_serve.identity import AdapterInfo, AdapterName, Digest, NamedAdapter
from lora_serve.registry.sources.uploads import Uploads
from lora_serve.serving.metering.request_metrics import RequestMetrics
from lora_serve.serving.service import ClusterStatus, FileChunk, WeightedModel
from lora_serve.serving.tenants.directory import TenantDirectory
from lora_serve.serving.tenants.tenant import ADMIN, Tenant
from lora_serve.tenancy import TenantSlots

_MAX_UNREPORTED_ARRIVALS = 100_000
"""Bounds what piles up while the controller is down."""


class ClusterService:
    """Is the API's `Service`: requests go to the replicas, and changes to the controller."""

    def __init__(self, setup: Setup, ingress_id: str, controller: Peer, replicas: Peer) -> None:
        self.limits = setup.limits
        self.traffic = RequestMetrics()
        self.drain = Drain()
        self._base_name = setup.config.base_name
        self._controller = ControllerClient(controller, ingress_id, setup.model_id)
        self._dispatcher = Dispatcher(
            self._controller,
            connect=partial(ReplicaClient, replicas, model_id=setup.model_id),
            call_any_replica=partial(replicas.call, "address", None),
            max_num_unrouted=setup.config.max_queued_requests,
        )
        # The controller and its validator serve all tenants' calls in the order of their arrival.
        self._lookups = TenantSlots(2)
        self._first_reads = TenantSlots(1)
        self._changes = TenantSlots(1)
        self._uploads = Uploads(setup.state_dir)
        self._tokenizer_folders = TokenizerFolders(setup)
        self._arrivals: deque[Digest | None] = deque(maxlen=_MAX_UNREPORTED_ARRIVALS)
        self._ref_counts: Counter[Digest] = Counter()
        """How many open requests need each stored adapter."""

    async def open_tenants(self, config: ServerConfig) -> TenantDirectory | None:
        return await open_tenants(config, self._controller) if config.keys_file else None

    async def follow_table(self) -> None:
        """Poll the controller once: report the traffic, and take in the answer."""
        self._ref_counts = +self._ref_counts  # drops the zeros
        report = IngressReport(
            arrivals=list(self._arrivals),
            digests_in_use=frozenset(self._ref_counts),
            load=self._dispatcher.load,
            metrics=self.traffic,
            is_drained=self.drain.has_begun and not self.drain.num_open_requests,
        )
        self._arrivals.clear()
        # Taken before the poll, so that the table which answers it is newer than these labels.
        labels = self.traffic.models.keys() - {self._base_name}
        response = await self._controller.sync(report)
        self.traffic.forget(label for label in labels if label not in self._controller.table.names)
        self._dispatcher.follow(response)
        if response.is_draining:
            self.drain.has_begun = True
        if response.max_model_len:
            self.limits = replace(self.limits, max_model_len=response.max_model_len)

    def is_ready(self) -> bool:
        return self._dispatcher.has_replica()

    def bindings(self) -> Mapping[AdapterName, Binding]:
        return self._controller.table.names

    async def canonical_name(self, asked: str, tenant: Tenant) -> str:
        return await self._lookups.run(
            partial(self._controller.call, "canonical_name", asked, tenant)
        )

    async def resolve(self, name: str) -> NamedAdapter:
        return await self._first_reads.run_to_end(partial(self._read_if_new, AdapterName(name)))

    async def _read_if_new(self, name: AdapterName) -> NamedAdapter:
        binding = self.bindings().get(name)
        if binding and binding.active:  # An earlier request has had it read.
            return NamedAdapter(name, binding.active)
        return await self._controller.call("resolve", name)

    async def tokenizer_folder(self, adapter: AdapterInfo) -> Path:
        try:
            return await asyncio.to_thread(self._tokenizer_folders, adapter)
        except DamagedCopyError:
            await self._controller.call("repair", adapter.stored_digests)
            return await asyncio.to_thread(self._tokenizer_folders, adapter)

    async def generate(self, request: Request) -> AsyncGenerator[Output, None]:
        adapter = request.adapter
        self._arrivals.append(adapter.digest if adapter else None)
        digests = adapter.stored_digests if adapter else ()
        self._ref_counts.update(digests)
        try:
            async with aclosing(self._dispatcher.generate(request)) as outputs:
                async for output in outputs:
                    yield output
        finally:
            self._ref_counts.subtract(digests)

    async def load(
        self, name: str, path: str, *, replace: bool, pinned: bool | None
    ) -> AdapterInfo:
        return await self._controller.call("load", name, path, replace, pinned)

    async def push(
        self, name: str, chunks: AsyncIterable[FileChunk], *, activate: bool, tenant: Tenant
    ) -> AdapterInfo:
        async with self._uploads.receive(self._controller.member_id, chunks) as upload:
            return await self._controller.call("push", name, upload, activate, tenant)

    async def route(
        self, name: str, targets: Sequence[WeightedModel], tenant: Tenant
    ) -> list[WeightedModel]:
        return await self._change(tenant, "route", name, targets, tenant)

    async def unload(self, name: str, tenant: Tenant) -> None:
        await self._change(tenant, "unload", name, tenant)

    async def _change(self, tenant: Tenant, method: str, *args: object) -> Any:
        """Have the controller change a name. Only the admin may have many changes under way."""
        call = partial(self._controller.call, method, *args)
        return await (call() if tenant is ADMIN else self._changes.run_to_end(call))

    async def pin(self, name: str, pinned: bool) -> None:
        await self._controller.call("pin", name, pinned)

    async def status(self) -> ClusterStatus:
        if not self._controller.is_connected:
            raise UnavailableError("the controller is restarting; try again shortly")
        return await self._controller.call("status", self._controller.member_id)
