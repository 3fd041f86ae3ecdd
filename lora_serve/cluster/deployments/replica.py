"""The Replica deployment: one copy of the model, as an engine and the workers that it drives."""

import asyncio
import logging
import os
import threading
from contextlib import suppress
from functools import partial
from typing import NoReturn

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from lora_serve.cluster.background import in_background, repeat
from lora_serve.cluster.logs import log_to_stderr
from lora_serve.cluster.outages import wait_out_outage
from lora_serve.cluster.rollout import require_same_weights
from lora_serve.cluster.setup import Setup, TokenizerFolders
from lora_serve.cluster.transport.connection import Address
from lora_serve.cluster.transport.controller_client import ControllerClient
from lora_serve.cluster.transport.messages import Refusal, ReplicaReport, WorkerProcess
from lora_serve.cluster.transport.peer import Peer, call_until_answered
from lora_serve.cluster.transport.ray_peers import DeploymentPeer
from lora_serve.cluster.transport.replica_server import ReplicaServer
from lora_serve.cluster.workers.interpreter import tune_replica
from lora_serve.cluster.workers.ray_executor import RayExecutor
from lora_serve.engine.engine import Engine
from lora_serve.engine.request import Output, Request
from lora_serve.engine.sched.fair_share import FairSharePolicy
from lora_serve.engine.stats import EngineSnapshot
from lora_serve.engine.structured_output.matcher import GrammarMatcher
from lora_serve.errors import ConfigError
from lora_serve.identity import AdapterInfo, Digest
from lora_serve.placement.hash_slots import ReplicaId
from lora_serve.placement.table import PlacementTable, TableUpdate
from lora_serve.registry.ownership import has_had_controller

logger = logging.getLogger(__name__)

_SNAPSHOT_SECONDS = 0.3
"""How long a poll waits for the engine to come out of its step."""
_CRASH_REPORT_SECONDS = 1


class Replica:
    """Runs requests, and keeps the adapters that the placement table gives it.

    Serve's event loop takes the requests and sends their outputs. The engine's own thread runs the
    steps, and a third one watches the workers. If either of those fails, the process exits.
    """

    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self, setup: Setup, controller: DeploymentHandle
    ) -> None:
        log_to_stderr(setup.config.log_format)
        self._id = serve.get_replica_context().replica_id.unique_id
        self._loop = asyncio.get_running_loop()
        self._exiting = threading.Lock()

        self._executor = await wait_out_outage(
            partial(RayExecutor.start, setup), setup.patience_seconds
        )
        tune_replica()
        capacity = self._executor.capacity
        make_matcher = partial(
            GrammarMatcher, vocab_size=setup.base.spec.vocab_size, folders=TokenizerFolders(setup)
        )
        self._engine = Engine(
            self._executor, capacity, make_matcher, self._emit, self._exit, FairSharePolicy()
        )
        max_num_requests = capacity.max_num_seqs + setup.config.max_queued_requests
        self._server = ReplicaServer(self._engine, max_num_requests)
        threading.Thread(target=self._watch_workers, name="worker-watch", daemon=True).start()

        self._next_snapshot = self._ask_for_snapshot()
        self._last_snapshot = await self._next_snapshot
        peer = DeploymentPeer(controller)
        await wait_out_outage(partial(self._prepare_to_join, setup, peer), setup.patience_seconds)

        self._replaced: set[Digest] = set()
        """The adapters that have lost their place to another version, and are still to be freed."""
        self._address = await self._server.start(ray.util.get_node_ip_address(), setup.model_id)
        self._controller = ControllerClient(peer, self._id, setup.model_id)
        in_background(repeat(self._follow_table))

    async def address(self, target: ReplicaId | None) -> Address | None:
        """Return where an ingress can open its stream, unless it meant another replica."""
        return self._address if target == self._id else None

    async def generate(
        self, target: ReplicaId, stream_id: str, call_number: int, request: Request
    ) -> Refusal | None:
        """Run a request, and return when it has ended. Its outputs go to the stream."""
        if target != self._id:
            return Refusal.WRONG_REPLICA
        if request.adapter and not self._controller.table.info(request.adapter.digest):
            self._replaced.discard(request.adapter.digest)
        return await self._server.generate(stream_id, call_number, request)

    def _emit(self, outputs: list[Output]) -> None:
        self._loop.call_soon_threadsafe(self._server.deliver, outputs)

    async def _prepare_to_join(self, setup: Setup, controller: Peer) -> None:
        """Check this node's files, and load the adapters that this replica will be told to pin."""
        running = await call_until_answered(controller, "describe")
        await asyncio.to_thread(require_same_weights, setup, running)
        # The controller has just answered, so it has written to the state directory.
        if not has_had_controller(setup.state_dir):
            raise ConfigError(
                f"this node cannot see {setup.state_dir}; "
                "give state_dir a place that all nodes share"
            )
        report = self._report(self._last_snapshot)
        pins = await call_until_answered(controller, "initial_pins", self._id, report)
        self._engine.place([info.digest for info in pins], pins)
        while (await self._ask_for_snapshot()).is_loading:
            await asyncio.sleep(0.02)

    async def _follow_table(self) -> None:
        """Poll the controller once, and have the engine load and free what the answer implies."""
        # This is taken first, so the table that answers the poll is at least as new as any request
        # that brought one of these adapters in.
        snapshot = await self._recent_snapshot()
        old_table = self._controller.table
        response = await self._controller.sync(self._report(snapshot))
        table = self._controller.table

        if any(update.may_change_placements for update in response.updates):
            pins = [info.digest for info in table.pins(self._id)]
            self._engine.place(pins, table.prefetches(self._id), table.operator_pins())
        # An old version is freed once, when it is replaced. One that is asked for again is cached.
        displaced = _displaced_adapters(old_table, response.updates)
        self._replaced &= {info.digest for info in snapshot.cached_adapters}
        self._replaced |= {info.digest for info in displaced}
        for info in (*snapshot.cached_adapters, *displaced):
            is_unused = info.digest in self._replaced and not table.info(info.digest)
            if is_unused or not all(map(table.keeps, info.stored_digests)):
                self._engine.retire(info.digest)

    async def _recent_snapshot(self) -> EngineSnapshot:
        """Return a new snapshot of the engine, or during a long step the last one.

        The engine answers only between steps, and a replica that stops polling counts as lost.
        """
        if self._next_snapshot.done():
            self._last_snapshot = self._next_snapshot.result()
            self._next_snapshot = self._ask_for_snapshot()
        await asyncio.wait([self._next_snapshot], timeout=_SNAPSHOT_SECONDS)
        if self._next_snapshot.done():
            self._last_snapshot = self._next_snapshot.result()
        return self._last_snapshot

    def _ask_for_snapshot(self) -> asyncio.Future[EngineSnapshot]:
        return asyncio.wrap_future(self._engine.snapshot())

    def _report(self, snapshot: EngineSnapshot) -> ReplicaReport:
        executor = self._executor
        return ReplicaReport(
            workers=tuple(WorkerProcess(place.node, place.pid) for place in executor.locations),
            stats=snapshot.stats,
            page_bytes=executor.capacity.page_bytes,
            bytes_per_parameter=executor.bytes_per_parameter,
            pool_format=executor.pool_format,
            max_model_len=executor.capacity.max_model_len,
        )

    def _watch_workers(self) -> None:
        try:
            self._executor.watch()
        except Exception as error:
            self._exit(error)

    def _exit(self, error: BaseException) -> NoReturn:
        """End the workers and this process, and tell the ingresses what was in the step.

        Dying is the quickest way to have Serve start a replacement: health checks take seconds.
        """
        self._exiting.acquire()  # a second thread that sees the failure waits here for the end
        try:
            in_step = self._engine.request_ids_in_flight()
            logger.error("this replica stops: %s (requests in its step: %s)", error, in_step)
            self._executor.kill()
            report = self._server.report_crash(in_step)
            with suppress(TimeoutError):
                asyncio.run_coroutine_threadsafe(report, self._loop).result(_CRASH_REPORT_SECONDS)
        finally:
            os._exit(1)


def _displaced_adapters(old_table: PlacementTable, updates: list[TableUpdate]) -> list[AdapterInfo]:
    """List what the names that `updates` change used to mean."""
    names = [name for update in updates for name in (*update.bound, *update.unbound)]
    bindings = filter(None, map(old_table.names.get, names))
    return [info for binding in bindings for info in binding.served]
