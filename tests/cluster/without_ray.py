"""Peers, reports and replicas for the tests that need no Ray. The sockets between them are real."""

import asyncio
import pickle
import threading
from contextlib import closing, suppress

from lora_serve import SamplingParams
from lora_serve.cluster.transport.messages import (
    IngressReport,
    Refusal,
    ReplicaReport,
    WorkerProcess,
)
from lora_serve.cluster.transport.peer import PeerLostError
from lora_serve.cluster.transport.replica_server import ReplicaServer
from lora_serve.engine.admission import ModelLimits, admit
from lora_serve.engine.capacity import Capacity, PoolFormat
from lora_serve.engine.engine import Engine
from lora_serve.engine.stats import EngineStats
from lora_serve.serving.metering.request_metrics import RequestMetrics
from tests.simulation import VOCAB_SIZE, AnythingMatcher, SimulatedExecutor

MODEL_ID = "the base model"
CAPACITY = Capacity(
    num_pages=64, page_bytes=1, max_model_len=128, max_num_seqs=8, max_num_batched_tokens=32
)


def make_request(request_id="request", max_tokens=8, adapter=None):
    limits = ModelLimits(CAPACITY.max_model_len, VOCAB_SIZE, frozenset())
    params = SamplingParams(max_tokens=max_tokens)
    return admit([0, 1, 2], params, adapter, limits, request_id=request_id)


def ingress_report(**fields):
    idle = {"arrivals": [], "digests_in_use": frozenset(), "load": {}, "metrics": RequestMetrics()}
    return IngressReport(**idle | fields)


def replica_report(max_model_len=128, budget_bytes=1000, resident=frozenset()):
    return ReplicaReport(
        workers=(WorkerProcess("node", 1),),
        stats=EngineStats(
            pool_bytes=4 * budget_bytes, adapter_budget_bytes=budget_bytes, resident=resident
        ),
        page_bytes=10,
        bytes_per_parameter=1,
        pool_format=PoolFormat(7, 10, "float32", "float32"),
        max_model_len=max_model_len,
    )


class LocalPeer:
    """A `Peer` whose methods are the coroutine functions that it is given."""

    def __init__(self, **methods):
        self.methods = methods

    async def call(self, method, *args):
        return await self.methods[method](*args)


class ScriptedExecutor(SimulatedExecutor):
    """A simulated worker whose steps a test can hold up, or make fail."""

    def __init__(self):
        super().__init__(CAPACITY)
        self.pause_at_step = None
        self.fail_at_step = None
        self.resumed = threading.Event()

    def submit(self, plan):
        if plan.step_id == self.pause_at_step:
            self.resumed.wait()
        if plan.step_id == self.fail_at_step:
            raise RuntimeError("the step failed")
        super().submit(plan)


class LocalReplica:
    """A real `ReplicaServer` and `Engine`, behind a relay that can go dead or silent."""

    def __init__(self, max_num_requests):
        self.executor = ScriptedExecutor()
        self.requests = []
        """All that it was sent, also those that it refused."""
        self.is_hung = False
        self._has_last_word = False
        self._loop = asyncio.get_running_loop()
        self._death = self._loop.create_future()
        self._engine = Engine(self.executor, CAPACITY, AnythingMatcher, self._emit, self._crash)
        self._server = ReplicaServer(self._engine, max_num_requests)

    async def start(self):
        self._own_address = await self._server.start("127.0.0.1", MODEL_ID)
        self._relay = await asyncio.start_server(self._relay_stream, "127.0.0.1", 0)

    async def address(self):
        return self._own_address._replace(port=self._relay.sockets[0].getsockname()[1])

    async def generate(self, stream_id, call_number, request):
        self.requests.append(request)
        call = asyncio.ensure_future(self._server.generate(stream_id, call_number, request))
        try:
            await asyncio.wait([call, self._death], return_when=asyncio.FIRST_COMPLETED)
            if self.is_dead:
                raise PeerLostError("ActorDiedError")
            return call.result()
        finally:
            call.cancel()

    @property
    def is_dead(self):
        return self._death.done()

    def kill(self):
        """Die with no last word, as by SIGKILL."""
        if not self.is_dead:
            self._death.set_result(None)

    def close(self):
        self.executor.resumed.set()
        self._engine.close()
        self._relay.close()

    def _emit(self, outputs):
        self._loop.call_soon_threadsafe(self._server.deliver, outputs)

    def _crash(self, error):
        """Report the step, and then die. The calls fail before the report has been relayed."""

        async def report_and_die():
            await self._server.report_crash(self._engine.request_ids_in_flight())
            self._has_last_word = True
            self.kill()

        asyncio.run_coroutine_threadsafe(report_and_die(), self._loop)

    async def _relay_stream(self, ingress_reader, ingress_writer):
        host, port, _ = self._own_address
        reader, writer = await asyncio.open_connection(host, port)
        with closing(writer), closing(ingress_writer):
            inward = asyncio.create_task(self._copy(ingress_reader, writer))
            outward = asyncio.create_task(self._copy(reader, ingress_writer))
            await asyncio.wait([inward, outward, self._death], return_when=asyncio.FIRST_COMPLETED)
            if self._has_last_word:
                await outward

    async def _copy(self, reader, writer):
        with suppress(ConnectionError):
            while data := await reader.read(2**16):
                if not self.is_hung:
                    writer.write(data)


class ReplicaDeployment:
    """The `Peer` that stands for all replicas. It routes a call by its first argument."""

    def __init__(self):
        self.by_id = {}

    async def call(self, method, target, *args):
        replica = self.by_id.get(target)
        if replica is None or replica.is_dead:  # Serve would send the call to another one
            return Refusal.WRONG_REPLICA if method == "generate" else None
        return await getattr(replica, method)(*pickle.loads(pickle.dumps(args)))
