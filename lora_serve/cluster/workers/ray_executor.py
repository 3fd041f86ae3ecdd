"""Starts a replica's workers as Ray actors, and ends them."""

import asyncio
import os
import signal
import tempfile
from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from lora_serve.cluster.setup import Setup
from lora_serve.cluster.transport.peer import raise_if_error
from lora_serve.cluster.workers.worker_actor import StartedWorker, WorkerActor, WorkerLocation
from lora_serve.cluster.workers.worker_group import WorkerGroup
from lora_serve.errors import ConfigError, LoraServeError


class RayExecutor(WorkerGroup):
    """Is the `WorkerGroup` of one replica, and owns its actors. All are on the replica's node."""

    def __init__(
        self,
        actors: list[Any],
        locations: list[WorkerLocation],
        workers: list[StartedWorker],
        key: bytes,
    ) -> None:
        super().__init__([worker.address for worker in workers], key)
        self.locations = locations
        self.capacity = workers[0].capacity
        self.bytes_per_parameter = workers[0].bytes_per_parameter
        self.pool_format = workers[0].pool_format
        self._actors = actors  # Ray ends an actor when its last handle goes

    @classmethod
    async def start(cls, setup: Setup) -> "RayExecutor":
        """Start the workers, and wait until all have loaded their shards and warmed up."""
        actors = _create_actors(setup.config.tensor_parallel_size)
        locations = await asyncio.gather(*(actor.locate.remote() for actor in actors))
        gpus = [gpu for location in locations for gpu in location.gpus]
        key = os.urandom(32)
        with tempfile.TemporaryDirectory(prefix="lora-serve-") as scratch:
            rendezvous = f"{scratch}/ranks"
            starts = [
                actor.start.remote(setup, tp_rank, gpus, rendezvous, key)
                for tp_rank, actor in enumerate(actors)
            ]
            # Take them as they end, since one worker's failure leaves the others waiting for it.
            try:
                for start in asyncio.as_completed(starts):
                    raise_if_error(await start)
            except LoraServeError:
                for actor in actors:  # Another attempt needs their bundles.
                    ray.kill(actor)
                raise
        return cls(actors, locations, await asyncio.gather(*starts), key)

    def kill(self) -> None:
        """Kill the workers' processes. Ray would only ask them to exit, which a hung one won't."""
        for location in self.locations:
            with suppress(ProcessLookupError):
                os.kill(location.pid, signal.SIGKILL)


def _create_actors(tp_size: int) -> list[Any]:
    """Put one actor in each bundle of the replica's placement group, after the replica's own."""
    group = ray.util.get_current_placement_group()
    if group is None or len(group.bundle_specs) != tp_size + 1:
        raise ConfigError(
            f"Replica needs {tp_size + 1} placement group bundles: its own, and one for each shard"
        )
    actors = []
    for index, bundle in enumerate(group.bundle_specs[1:], start=1):
        actor_class = ray.remote(WorkerActor).options(
            num_cpus=0,
            num_gpus=bundle.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
        )
        actors.append(actor_class.remote())
    return actors
