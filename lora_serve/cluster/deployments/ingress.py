"""The Ingress deployment: the HTTP API, over a `Service` that is the rest of the cluster."""

import asyncio
from functools import partial
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle

from lora_serve.cluster.background import in_background, repeat
from lora_serve.cluster.deployments.cluster_service import ClusterService
from lora_serve.cluster.launch.imports import import_transformers_without_torch, without_collection
from lora_serve.cluster.logs import log_to_stderr
from lora_serve.cluster.outages import wait_out_outage
from lora_serve.cluster.setup import Setup
from lora_serve.cluster.transport.ray_peers import DeploymentPeer
from lora_serve.text.tokenizer import Tokenizer


class Ingress:
    """Serves the API. It takes no traffic before it has a placement table."""

    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self, setup: Setup, controller: DeploymentHandle, replicas: DeploymentHandle
    ) -> None:
        log_to_stderr(setup.config.log_format)
        with without_collection():
            import_transformers_without_torch()
            read = partial(asyncio.to_thread, lambda: Tokenizer(setup.base.folder(weights=False)))
            tokenizer = await wait_out_outage(read, setup.patience_seconds)
        self._tokenizer = tokenizer.with_chat_template(setup.chat_template)
        self._config = setup.config
        own_id = serve.get_replica_context().replica_id.unique_id
        self._service = ClusterService(
            setup, own_id, DeploymentPeer(controller), DeploymentPeer(replicas)
        )
        has_table = asyncio.Event()

        async def follow_table() -> None:
            await self._service.follow_table()
            has_table.set()

        in_background(repeat(follow_table))
        await has_table.wait()
        self._tenants = await self._service.open_tenants(setup.config)

    def __serve_build_asgi_app__(self) -> Any:
        """Return the FastAPI app. Serve calls this, and gives the app the requests of its proxy."""
        from lora_serve.api.app import build_api

        service = self._service
        return build_api(
            service, self._tokenizer, self._config, service.traffic, service.drain, self._tenants
        )
