"""The Ray actor around one shard. Ray starts it; after that its replica calls it over a Unix socket."""

import gc
import logging
import os
import socket
import sys
import threading
from contextlib import suppress
from functools import partial
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, Listener, answer_challenge, deliver_challenge
from typing import Any, NamedTuple

import ray

from lora_serve.cluster.launch.imports import without_collection
from lora_serve.cluster.logs import log_to_stderr
from lora_serve.cluster.setup import Setup
from lora_serve.engine.capacity import Capacity, PoolFormat
from lora_serve.errors import LoraServeError
from lora_serve.registry.records import store_location

logger = logging.getLogger(__name__)

HANDSHAKE_SECONDS = 30
"""A caller that has not shown the key by then is hung up on."""


class WorkerLocation(NamedTuple):
    """Where Ray put a shard."""

    node: str
    pid: int
    gpus: list[str]


class Started(NamedTuple):
    address: str
    capacity: Capacity
    bytes_per_parameter: int
    pool_format: PoolFormat


class WorkerActor:
    def seat(self) -> WorkerLocation:
        context = ray.get_runtime_context()
        return WorkerLocation(
            context.get_node_id(), os.getpid(), context.get_accelerator_ids().get("GPU", [])
        )

    def start(
        self, setup: Setup, rank: int, gpus: list[str], rendezvous: str, key: bytes
    ) -> Started | LoraServeError:
        """Load the weights and warm up, together with the replica's other shards."""
        log_to_stderr()
        if gpus:
            own, size = self.seat().gpus[0], len(gpus)
            logger.info("shard %d of %d has GPU %s among %s", rank, size, own, ",".join(gpus))
        _prepare_process(setup, gpus)
        try:
            self._shard = _build_shard(setup, rank, bool(gpus), rendezvous)
        except LoraServeError as error:
            return error
        gc.freeze()
        # On Linux the name is abstract, so that a killed shard leaves no file.
        folder = "\0" if sys.platform == "linux" else "/tmp/"
        address = f"{folder}lora-serve-{os.urandom(8).hex()}"
        listener = Listener(address, "AF_UNIX", backlog=16)
        threading.Thread(target=self._accept, args=(listener, key), daemon=True).start()
        shard = self._shard
        return Started(
            address, shard.capacity, shard.pool.layout.adapter_dtype.itemsize, shard.pool_format
        )

    def _accept(self, listener: Listener, key: bytes) -> None:
        """The handshake is left to each connection's own thread, so that a silent caller blocks no other."""
        while True:
            with suppress(
                OSError, RuntimeError
            ):  # out of descriptors or threads, until callers leave
                connection = listener.accept()
                threading.Thread(target=self._answer, args=(connection, key), daemon=True).start()

    def _answer(self, connection: Connection, key: bytes) -> None:
        """Each of the replica's threads has a connection, so a slow load never delays a step."""
        with connection, suppress(EOFError, OSError, AuthenticationError):
            _authenticate(connection, key)
            while True:
                method, args = connection.recv()
                try:
                    result = getattr(self._shard, method)(*args) if method else None
                except LoraServeError as error:
                    result = error
                except Exception as error:
                    logger.exception("%s failed", method)
                    result = RuntimeError(f"{type(error).__name__}: {error}")
                connection.send(result)


def _authenticate(connection: Connection, key: bytes) -> None:
    """Do the handshake that a `Listener` with a key does, but within a time limit."""
    with socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as duplicate:
        hang_up = threading.Timer(HANDSHAKE_SECONDS, duplicate.shutdown, [socket.SHUT_RDWR])
        hang_up.start()
        try:
            deliver_challenge(connection, key)
            answer_challenge(connection, key)
        finally:
            hang_up.cancel()


def _prepare_process(setup: Setup, gpus: list[str]) -> None:
    """Before torch and numba are imported, since they read these once."""
    config = setup.config
    cores = _usable_cores()
    os.environ.setdefault(
        "NUMBA_NUM_THREADS", str(max(1, cores // (config.replicas * config.tensor_parallel_size)))
    )
    # Between steps the replica and the ingress need the cores that idle threads would spin on.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # Ray shows an actor only its own GPU, and NCCL needs to see its peers' to reach them directly.
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    # A step gives up the interpreter at every kernel, and must get it back quickly from a loading thread.
    sys.setswitchinterval(0.0002)


def _usable_cores() -> int:
    """Ray's count for this node respects a container's limit."""
    node = ray.get_runtime_context().get_node_id()
    declared = next(
        entry["Resources"].get("CPU", 1) for entry in ray.nodes() if entry["NodeID"] == node
    )
    present = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    return int(min(declared, present))


def _build_shard(setup: Setup, rank: int, on_gpu: bool, rendezvous: str) -> Any:
    with without_collection():
        import torch

        from lora_serve.adapters.storage.store import AdapterStore
        from lora_serve.checkpoint.weights import Checkpoint
        from lora_serve.model.distributed import init_tp_group
        from lora_serve.worker.settings import choose_device
        from lora_serve.worker.worker import Worker

    device = choose_device(setup.config, reserved_gpu=rank) if on_gpu else torch.device("cpu")
    collective = init_tp_group(rendezvous, rank, setup.config.tensor_parallel_size, device)
    open_weights = partial(Checkpoint, setup.base.folder(weights=True), setup.base.spec)
    adapters = AdapterStore(store_location(setup.state_dir))
    shard = Worker(setup.config, open_weights, adapters, collective, device)
    shard.warm_up()
    return shard
