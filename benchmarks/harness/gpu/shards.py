"""A replica's workers in processes of their own, as in a cluster but without Ray."""

import logging
import multiprocessing
import os
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from logging.handlers import BufferingHandler
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, Self

import torch

from lora_serve.checkpoint.weights import Weights
from lora_serve.cluster.workers.interpreter import tune_worker
from lora_serve.cluster.workers.worker_group import WorkerGroup
from lora_serve.cluster.workers.worker_server import WorkerServer
from lora_serve.config import EngineConfig
from lora_serve.engine.capacity import Capacity
from lora_serve.engine.executor import ExecutorLostError
from lora_serve.errors import LoraServeError
from lora_serve.model.distributed import TPGroup, init_tp_group
from lora_serve.worker import cuda
from lora_serve.worker.startup.settings import choose_device
from lora_serve.worker.worker import AdapterSource, Worker

Sources = Callable[[torch.device], tuple[Callable[[], Weights], AdapterSource]]
"""Gives a worker its weights and its adapters. It goes to another process, so it must pickle."""
StartWorker = Callable[[EngineConfig, Sources, TPGroup, torch.device], Worker]

_START_SECONDS = 600


class Started(NamedTuple):
    address: str
    capacity: Capacity
    has_graphs: bool
    collective: str | None
    """torch's name for it, as in "nccl"."""
    notes: list[str]
    """What the GPU's start-up logged, such as how long the graphs took."""
    fallbacks: list[str]
    """The warnings among those: each names a path that was wrong, and is not used."""


def start_worker(
    config: EngineConfig, sources: Sources, tp_group: TPGroup, device: torch.device
) -> Worker:
    worker = Worker(config, *sources(device), tp_group, device)
    worker.warm_up()
    return worker


class ProcessShards(WorkerGroup):
    """A server's `Executor`. Its workers get a GPU each and meet over NCCL, or else over gloo."""

    def __init__(
        self,
        config: EngineConfig,
        sources: Sources,
        tp_size: int,
        start: StartWorker = start_worker,
    ) -> None:
        self._processes: list[Any] = []
        self._pipes: list[Connection] = []
        key = os.urandom(32)
        try:
            with tempfile.TemporaryDirectory(prefix="lora-serve-") as folder:
                for rank in range(tp_size):
                    self._spawn(key, start, config, sources, f"{folder}/ranks", rank, tp_size)
                workers = _wait_until_started(self._pipes)
        except BaseException:
            self.close()
            raise
        super().__init__([worker.address for worker in workers], key)
        self.started = workers[0]

    def close(self) -> None:
        for process in self._processes:
            process.kill()  # One that waits in a collective would not leave when asked.
            process.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _spawn(self, *arguments: object) -> None:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_run_worker, args=(theirs, *arguments), daemon=True)
        with theirs:
            process.start()
        self._processes.append(process)
        self._pipes.append(ours)


def _wait_until_started(pipes: list[Connection]) -> list[Started]:
    """Wait for every worker, or for the first failure: the others may wait for that worker."""
    replies: dict[Any, Any] = {}
    while len(replies) < len(pipes):
        ready: list[Any] = wait([pipe for pipe in pipes if pipe not in replies], _START_SECONDS)
        if not ready:
            raise ExecutorLostError(f"a worker did not start within {_START_SECONDS} s")
        for pipe in ready:
            try:
                replies[pipe] = pipe.recv()
            except (EOFError, OSError):
                raise ExecutorLostError("a worker died") from None
            if isinstance(replies[pipe], ExecutorLostError):
                raise replies[pipe]
    return [replies[pipe] for pipe in pipes]


def _run_worker(
    pipe: Connection,
    key: bytes,
    start: StartWorker,
    config: EngineConfig,
    sources: Sources,
    rendezvous: str,
    rank: int,
    tp_size: int,
) -> None:
    logging.basicConfig(format=f"worker {rank}: %(message)s")
    start_up_log = BufferingHandler(capacity=sys.maxsize)
    logging.getLogger(cuda.__name__).addHandler(start_up_log)
    logging.getLogger(cuda.__name__).setLevel(logging.INFO)
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // tp_size))
    try:
        device = choose_device(config, reserved_gpu=rank if torch.cuda.is_available() else None)
        worker = start(config, sources, init_tp_group(rendezvous, rank, tp_size, device), device)
    except Exception as error:
        pipe.send(_reported(error))
        return
    backend = torch.distributed.get_backend() if tp_size > 1 else None
    has_graphs = worker.runner.layers.graph_config is not None
    tune_worker()
    server = WorkerServer(worker, key)
    records = start_up_log.buffer
    notes = [record.getMessage() for record in records]
    fallbacks = [record.getMessage() for record in records if record.levelno >= logging.WARNING]
    pipe.send(Started(server.address, worker.capacity, has_graphs, backend, notes, fallbacks))
    with suppress(EOFError):
        pipe.recv()  # Nothing comes, so this lasts for as long as the parent does.


def _reported(error: Exception) -> ExecutorLostError:
    is_explained = isinstance(error, LoraServeError)
    return ExecutorLostError(
        str(error) if is_explained else "".join(traceback.format_exception(error))
    )
