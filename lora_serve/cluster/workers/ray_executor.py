"""A replica's shards, as one `Executor`."""

import asyncio
import os
import pickle
import signal
import tempfile
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Client, Connection, wait
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from lora_serve.cluster.setup import Setup
from lora_serve.cluster.workers.worker_actor import Started, WorkerActor, WorkerLocation
from lora_serve.engine.cache.adapter_cache import AdapterHandle, AdapterSize
from lora_serve.engine.executor import ExecutorLostError
from lora_serve.engine.plan import StepPlan, StepResult
from lora_serve.errors import ConfigError
from lora_serve.identity import AdapterInfo, Digest

HEARTBEAT_SECONDS = 10
"""A shard's process must answer within this, even in the middle of a step."""
STEP_SECONDS = 300
"""A step that takes longer is stuck, say in a collective."""


class RayExecutor:
    def __init__(
        self, actors: list[Any], seats: list[WorkerLocation], started: list[Started], key: bytes
    ) -> None:
        self.seats = seats
        self.capacity = started[0].capacity
        self.bytes_per_parameter = started[0].bytes_per_parameter
        self.pool_format = started[0].pool_format
        self._actors = actors  # Ray ends an actor when its last handle goes
        self._addresses = [shard.address for shard in started]
        self._key = key
        self._threads = threading.local()

    @classmethod
    async def start(cls, setup: Setup) -> "RayExecutor":
        """One actor in each bundle of the replica's placement group, after the replica's own."""
        group, size = ray.util.get_current_placement_group(), setup.config.tensor_parallel_size
        if group is None or len(bundles := group.bundle_specs[1:]) != size:
            raise ConfigError(
                f"Replica needs {size + 1} placement group bundles: its own, and one for each shard"
            )
        actors: list[Any] = [
            ray.remote(WorkerActor)
            .options(
                num_cpus=0,
                num_gpus=bundle.get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
            )
            .remote()
            for index, bundle in enumerate(bundles, 1)
        ]
        seats = await asyncio.gather(*(actor.seat.remote() for actor in actors))
        gpus, key = [gpu for seat in seats for gpu in seat.gpus], os.urandom(32)
        with tempfile.TemporaryDirectory(prefix="lora-serve-") as scratch:
            starts = [
                a.start.remote(setup, rank, gpus, f"{scratch}/ranks", key)
                for rank, a in enumerate(actors)
            ]
            for start in asyncio.as_completed(
                starts
            ):  # one shard's failure leaves the others waiting for it
                if isinstance(outcome := await start, Exception):
                    raise outcome
        return cls(actors, seats, await asyncio.gather(*starts), key)

    def submit(self, plan: StepPlan) -> None:
        self._plan = plan

    def result(self) -> StepResult:
        return self._call("step", self._plan, timeout=STEP_SECONDS)[0]

    def read_adapter(self, info: AdapterInfo) -> AdapterSize:
        return max(self._call("read_adapter", info))

    def copy_adapter(self, info: AdapterInfo, pages: list[int], entry: AdapterHandle) -> None:
        self._call("copy_adapter", info, pages, entry)

    def drop_adapter(self, entry: AdapterHandle | None, host_copy: Digest | None) -> None:
        self._call("drop_adapter", entry, host_copy)

    def watch(self) -> None:
        """Raises as soon as a shard dies or stops answering. It never returns."""
        while True:
            self._call("", timeout=HEARTBEAT_SECONDS)
            wait(self._connections(), 1)  # readable only once it is closed

    def kill(self) -> None:
        """Ray asks an actor to exit, which a hung one never does."""
        for seat in self.seats:
            with suppress(ProcessLookupError):
                os.kill(seat.pid, signal.SIGKILL)

    def _call(self, method: str, *args: object, timeout: float | None = None) -> list[Any]:
        """The same message goes to every shard."""
        message, results = (
            pickle.dumps((method, args), pickle.HIGHEST_PROTOCOL),
            dict[Connection, Any](),
        )
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            connections = self._connections()
            for connection in connections:
                connection.send_bytes(message)
            while pending := [
                connection for connection in connections if connection not in results
            ]:
                if not (ready := wait(pending, deadline and max(0, deadline - time.monotonic()))):
                    raise ExecutorLostError(f"a shard did not answer within {timeout} s")
                results |= {
                    connection: connection.recv() for connection in pending if connection in ready
                }
                # Shards that wait for a failed one in a collective would never answer.
                if method == "step" and any(
                    isinstance(result, Exception) for result in results.values()
                ):
                    break
        except (EOFError, OSError) as error:
            raise ExecutorLostError("a shard died") from error
        for result in results.values():
            if isinstance(result, Exception):
                raise result
        return [results[connection] for connection in connections]

    def _connections(self) -> list[Connection]:
        if not hasattr(self._threads, "connections"):
            self._threads.connections = [
                Client(address, "AF_UNIX", self._key) for address in self._addresses
            ]
        return self._threads.connections
