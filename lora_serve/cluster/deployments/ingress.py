"""The HTTP deployment: the API, over a `Service` that is the rest of the cluster."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path
from typing import Any

from ray.serve.handle import DeploymentHandle

from lora_serve.adapters.storage.stored_files import DamagedCopyError
from lora_serve.api.draining import Drain
from lora_serve.cluster.deployments.dispatcher import Dispatcher
from lora_serve.cluster.launch.imports import import_transformers_without_torch, without_collection
from lora_serve.cluster.logs import log_to_stderr
from lora_serve.cluster.setup import Setup, TokenizerFolders
from lora_serve.cluster.transport.controller_client import ControllerClient, in_background, repeat
from lora_serve.cluster.transport.messages import IngressReport
from lora_serve.engine.request import Output, Request
from lora_serve.errors import UnavailableError
from lora_serve.identity import AdapterInfo, AdapterName, Digest, NamedAdapter
from lora_serve.serving.request_metrics import RequestMetrics
from lora_serve.serving.service import ClusterStatus
from lora_serve.text.tokenizer import Tokenizer


class Ingress:
    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self, setup: Setup, controller: DeploymentHandle, replicas: DeploymentHandle
    ) -> None:
        log_to_stderr()
        with without_collection():
            import_transformers_without_torch()
            self._tokenizer = await asyncio.to_thread(
                lambda: Tokenizer(setup.base.folder(weights=False))
            )
        self._config = setup.config
        self._service = ClusterService(setup, controller, replicas)
        await self._service.follow_table()
        in_background(repeat(self._service.follow_table))

    def __serve_build_asgi_app__(self) -> Any:
        from lora_serve.api.app import build_api

        service = self._service
        return build_api(service, self._tokenizer, self._config, service.traffic, service.drain)


class ClusterService:
    def __init__(
        self, setup: Setup, controller: DeploymentHandle, replicas: DeploymentHandle
    ) -> None:
        self.limits = setup.limits
        self.traffic = RequestMetrics()
        self.drain = Drain()
        self._link = ControllerClient(controller)
        self._dispatcher = Dispatcher(replicas, self._link, setup.config.max_queued_requests)
        self._tokenizer_folders = TokenizerFolders(setup)
        self._arrivals: deque[Digest | None] = deque(maxlen=100_000)
        self._in_flight: Counter[Digest] = Counter()

    async def follow_table(self) -> None:
        self._in_flight = +self._in_flight
        report = IngressReport(
            arrivals=list(self._arrivals),
            in_flight=frozenset(self._in_flight),
            sent=self._dispatcher.sent,
            traffic=self.traffic.snapshot(),
            is_drained=self.drain.has_begun and not self.drain.num_open_requests,
        )
        self._arrivals.clear()
        news = await self._link.sync(report)
        self._dispatcher.follow(news)
        self.drain.has_begun |= news.is_draining
        if news.max_model_len:
            self.limits = replace(self.limits, max_model_len=news.max_model_len)

    def is_ready(self) -> bool:
        return self._dispatcher.has_replica

    def adapter_names(self) -> list[AdapterName]:
        return list(self._link.table.names)

    async def resolve(self, name: str) -> NamedAdapter:
        if info := self._link.table.names.get(AdapterName(name)):
            return NamedAdapter(AdapterName(name), info)
        return await self._link.call("resolve", name)

    async def tokenizer_folder(self, adapter: AdapterInfo) -> Path:
        try:
            return await asyncio.to_thread(self._tokenizer_folders, adapter)
        except DamagedCopyError:
            await self._link.call("repair", adapter.stored_digests)
            return await asyncio.to_thread(self._tokenizer_folders, adapter)

    async def generate(self, request: Request) -> AsyncGenerator[Output, None]:
        adapter = request.adapter
        self._arrivals.append(adapter.digest if adapter else None)
        digests = adapter.stored_digests if adapter else ()
        self._in_flight.update(digests)
        try:
            async with aclosing(self._dispatcher.generate(request)) as outputs:
                async for output in outputs:
                    yield output
        finally:
            self._in_flight.subtract(digests)

    async def load(
        self, name: str, path: str, *, replace: bool, pinned: bool | None
    ) -> AdapterInfo:
        return await self._link.call("load", name, path, replace, pinned)

    async def unload(self, name: str) -> None:
        await self._link.call("unload", name)

    async def pin(self, name: str, pinned: bool) -> None:
        await self._link.call("pin", name, pinned)

    async def status(self) -> ClusterStatus:
        if not self._link.is_connected:
            raise UnavailableError("the controller is restarting; try again shortly")
        return await self._link.call("status", self._link.id)
