"""A replica's workers in processes of their own, as in a cluster but without Ray."""

import logging
import multiprocessing
import os
import pickle
import tempfile
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, Self

import torch

from lora_serve.checkpoint.weights import Weights
from lora_serve.config import EngineConfig
from lora_serve.engine.cache.adapter_cache import AdapterHandle, AdapterSize
from lora_serve.engine.capacity import Capacity
from lora_serve.engine.executor import ExecutorLostError
from lora_serve.engine.plan import StepPlan, StepResult
from lora_serve.errors import LoraServeError
from lora_serve.identity import AdapterInfo, Digest
from lora_serve.model.distributed import init_tp_group
from lora_serve.worker.startup.settings import choose_device
from lora_serve.worker.worker import AdapterSource, Worker

Sources = Callable[[torch.device], tuple[Callable[[], Weights], AdapterSource]]
"""Gives a worker its weights and its adapters. It goes to another process, so it must pickle."""

_START_SECONDS = 600
_CALL_SECONDS = 120


class Started(NamedTuple):
    capacity: Capacity
    has_graphs: bool
    collective: str | None
    """torch's name for it, as in "nccl"."""


class ProcessShards:
    """An `Executor`. Its workers get a GPU each and meet over NCCL, or else meet over gloo."""

    def __init__(self, config: EngineConfig, sources: Sources, tp_size: int) -> None:
        self._processes: list[Any] = []
        # Loads have connections of their own, so that steps go on meanwhile.
        self._step_connections: list[Connection] = []
        self._load_connections: list[Connection] = []
        self._load_lock = threading.Lock()
        try:
            with tempfile.TemporaryDirectory(prefix="lora-serve-") as folder:
                for rank in range(tp_size):
                    self._spawn(config, sources, f"{folder}/ranks", rank, tp_size)
                self.started: Started = _replies(self._step_connections, _START_SECONDS)[0]
        except BaseException:
            self.close()
            raise

    def submit(self, plan: StepPlan) -> None:
        _send(self._step_connections, "step", plan)

    def result(self) -> StepResult:
        return _replies(self._step_connections, _CALL_SECONDS)[0]

    def read_adapter(self, info: AdapterInfo) -> AdapterSize:
        return max(self._load("read_adapter", info))

    def copy_adapter(self, info: AdapterInfo, pages: list[int], handle: AdapterHandle) -> None:
        self._load("copy_adapter", info, pages, handle)

    def drop_adapter(self, handle: AdapterHandle | None, host_copy: Digest | None) -> None:
        self._load("drop_adapter", handle, host_copy)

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
        steps, their_steps = context.Pipe()
        loads, their_loads = context.Pipe()
        process = context.Process(
            target=_run_worker, args=(their_steps, their_loads, *arguments), daemon=True
        )
        with their_steps, their_loads:
            process.start()
        self._processes.append(process)
        self._step_connections.append(steps)
        self._load_connections.append(loads)

    def _load(self, method: str, *args: object) -> list[Any]:
        with self._load_lock:
            _send(self._load_connections, method, *args)
            return _replies(self._load_connections, _CALL_SECONDS)


def _send(connections: list[Connection], method: str, *args: object) -> None:
    message = pickle.dumps((method, args), pickle.HIGHEST_PROTOCOL)
    for connection in connections:
        connection.send_bytes(message)


def _replies(connections: list[Connection], timeout: float) -> list[Any]:
    """Wait for every worker's reply, or the first failure: the others may wait for that worker."""
    replies: dict[Any, Any] = {}
    while len(replies) < len(connections):
        ready: list[Any] = wait([c for c in connections if c not in replies], timeout)
        if not ready:
            raise ExecutorLostError(f"a worker did not answer within {timeout} s")
        for connection in ready:
            try:
                replies[connection] = connection.recv()
            except (EOFError, OSError):
                raise ExecutorLostError("a worker died") from None
            if isinstance(replies[connection], ExecutorLostError):
                raise replies[connection]
    return [replies[connection] for connection in connections]


def _run_worker(
    steps: Connection,
    loads: Connection,
    config: EngineConfig,
    sources: Sources,
    rendezvous: str,
    rank: int,
    tp_size: int,
) -> None:
    logging.basicConfig(format=f"worker {rank}: %(message)s")
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // tp_size))
    try:
        device = choose_device(config, reserved_gpu=rank if torch.cuda.is_available() else None)
        tp_group = init_tp_group(rendezvous, rank, tp_size, device)
        worker = Worker(config, *sources(device), tp_group, device)
        worker.warm_up()
    except Exception as error:
        steps.send(_reported(error))
        return
    backend = torch.distributed.get_backend() if tp_size > 1 else None
    has_graphs = worker.runner.layers.graph_config is not None
    steps.send(Started(worker.capacity, has_graphs, backend))
    threading.Thread(target=_answer, args=(worker, loads), daemon=True).start()
    _answer(worker, steps)


def _answer(worker: Worker, connection: Connection) -> None:
    with suppress(EOFError):
        while True:
            method, args = connection.recv()
            try:
                reply = getattr(worker, method)(*args)
            except Exception as error:
                reply = _reported(error)
            connection.send(reply)


def _reported(error: Exception) -> ExecutorLostError:
    is_explained = isinstance(error, LoraServeError)
    return ExecutorLostError(
        str(error) if is_explained else "".join(traceback.format_exception(error))
    )
