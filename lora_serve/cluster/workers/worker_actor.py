"""The Ray actor around one `Worker`, which holds one shard of the model."""

import logging
import os
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import ray

from lora_serve.cluster.launch.imports import without_collection
from lora_serve.cluster.logs import log_to_stderr
from lora_serve.cluster.setup import Setup
from lora_serve.cluster.workers.interpreter import tune_worker
from lora_serve.cluster.workers.worker_server import WorkerServer
from lora_serve.engine.capacity import Capacity, PoolFormat
from lora_serve.errors import LoraServeError
from lora_serve.registry.records import store_location

if TYPE_CHECKING:
    from lora_serve.worker.worker import Worker

logger = logging.getLogger(__name__)


class WorkerLocation(NamedTuple):
    """Where Ray put a worker."""

    node: str
    pid: int
    gpus: list[str]


class StartedWorker(NamedTuple):
    """Where a worker listens, and what it has found that it can hold."""

    address: str
    capacity: Capacity
    bytes_per_parameter: int
    pool_format: PoolFormat


class WorkerActor:
    """Builds a worker, and serves it on a socket. Ray makes no calls to it after `start`."""

    def locate(self) -> WorkerLocation:
        context = ray.get_runtime_context()
        gpus = context.get_accelerator_ids().get("GPU", [])
        return WorkerLocation(context.get_node_id(), os.getpid(), gpus)

    def start(
        self, setup: Setup, tp_rank: int, gpus: list[str], rendezvous: str, key: bytes
    ) -> StartedWorker | LoraServeError:
        """Load the weights and warm up, together with the other workers, whose `gpus` it gets."""
        log_to_stderr(setup.config.log_format)
        if gpus:
            own_gpu = self.locate().gpus[0]
            logger.info(
                "shard %d of %d has GPU %s among %s", tp_rank, len(gpus), own_gpu, ",".join(gpus)
            )
        _prepare_process(setup, gpus)
        try:
            worker = build_worker(setup, tp_rank, bool(gpus), rendezvous)
        except LoraServeError as error:
            return error
        tune_worker()
        self._server = WorkerServer(worker, key)
        return StartedWorker(
            address=self._server.address,
            capacity=worker.capacity,
            bytes_per_parameter=worker.pool.layout.adapter_dtype.itemsize,
            pool_format=worker.pool_format,
        )


def build_worker(setup: Setup, tp_rank: int, on_gpu: bool, rendezvous: str) -> "Worker":
    """Join the other workers through the file `rendezvous`, load this one's shard, and warm up."""
    with without_collection():
        import torch

        from lora_serve.adapters.storage.store import AdapterStore
        from lora_serve.checkpoint.weights import Checkpoint
        from lora_serve.model.distributed import init_tp_group
        from lora_serve.worker.startup.settings import choose_device
        from lora_serve.worker.worker import Worker

    device = choose_device(setup.config, reserved_gpu=tp_rank) if on_gpu else torch.device("cpu")
    tp_group = init_tp_group(rendezvous, tp_rank, setup.config.tensor_parallel_size, device)
    open_weights = partial(Checkpoint, setup.base.folder(weights=True), setup.base.spec)
    adapters = AdapterStore(store_location(setup.state_dir))
    worker = Worker(setup.config, open_weights, adapters, tp_group, device)
    worker.warm_up()
    return worker


def _prepare_process(setup: Setup, gpus: list[str]) -> None:
    """Set the process's threads and GPUs, before torch and numba read them on import."""
    num_workers = setup.config.replicas * setup.config.tensor_parallel_size
    num_threads = max(1, _num_usable_cores() // num_workers)
    os.environ.setdefault("NUMBA_NUM_THREADS", str(num_threads))
    # Between steps the replica and the ingress need the cores that idle threads would spin on.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # Ray shows an actor only its own GPU, and NCCL needs to see its peers' to reach them directly.
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)


def _num_usable_cores() -> int:
    """Count this node's cores. Ray's own count is a bound too, as it knows a container's limit."""
    node_id = ray.get_runtime_context().get_node_id()
    node = next(node for node in ray.nodes() if node["NodeID"] == node_id)
    num_declared = node["Resources"].get("CPU", 1)
    if hasattr(os, "sched_getaffinity"):
        return int(min(num_declared, len(os.sched_getaffinity(0))))
    return int(min(num_declared, os.cpu_count() or 1))
