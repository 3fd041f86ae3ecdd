"""The Ray actor in which the controller has adapters validated.

Validation imports torch, maps the base weights, and may hold gigabytes of someone else's files. In
a process of its own it can neither stall the controller's polls nor take the controller down.
"""

from functools import cached_property
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from lora_serve.checkpoint.fingerprint import Fingerprint
from lora_serve.cluster.launch.imports import without_collection
from lora_serve.cluster.logs import log_to_stderr
from lora_serve.cluster.setup import Setup
from lora_serve.cluster.transport.peer import remote_method
from lora_serve.cluster.transport.ray_peers import ActorPeer
from lora_serve.identity import AdapterInfo
from lora_serve.registry.sources.ingest import PoolRoom, Validator
from lora_serve.registry.sources.quota import Allowance
from lora_serve.registry.sources.uploads import Upload


def start_validator(setup: Setup) -> ActorPeer:
    """Start a validator that ends with the caller, on the caller's node so that paths agree."""
    node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor_class = ray.remote(ValidatorActor).options(num_cpus=0, scheduling_strategy=node)
    return ActorPeer(actor_class.remote(setup))


class ValidatorActor:
    """Offers the methods of an `AdapterValidator` to the controller."""

    def __init__(self, setup: Setup) -> None:
        log_to_stderr(setup.config.log_format)
        self._setup = setup

    @remote_method
    async def add(self, source: str | Path, room: PoolRoom | None) -> AdapterInfo:
        return await self._validator.add(source, room)

    @remote_method
    async def add_upload(
        self, upload: Upload, room: PoolRoom | None, allowance: Allowance | None
    ) -> AdapterInfo:
        return await self._validator.add_upload(upload, room, allowance)

    @remote_method
    async def require_fit(self, info: AdapterInfo, room: PoolRoom) -> None:
        await self._validator.require_fit(info, room)

    @remote_method
    async def fingerprint_base(self, known: Fingerprint | None) -> Fingerprint:
        return await self._validator.fingerprint_base(known)

    @cached_property
    def _validator(self) -> Validator:
        """Open the base model within the first call. A constructor's refusal would be a death."""
        with without_collection():
            from lora_serve.registry.sources.validator import AdapterValidator

        setup = self._setup
        return AdapterValidator(setup.state_dir, setup.base, setup.config.ignore_adapter_settings)
