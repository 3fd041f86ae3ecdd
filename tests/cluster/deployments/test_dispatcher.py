"""A dispatcher with real replica clients, replica servers and engines, but with no Ray or model."""

import asyncio
import threading
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from functools import partial

import pytest

from lora_serve.adapters.storage.stored_files import DamagedCopyError
from lora_serve.cluster.deployments import dispatcher
from lora_serve.cluster.deployments.dispatcher import Dispatcher
from lora_serve.cluster.transport import replica_client, replica_server
from lora_serve.cluster.transport.controller_client import ControllerClient
from lora_serve.cluster.transport.messages import SyncResponse
from lora_serve.cluster.transport.replica_client import ReplicaClient
from lora_serve.errors import AdapterError, GenerationError, OverloadedError, UnavailableError
from lora_serve.placement.table import TableLog
from tests.asyncio_helpers import in_loop, until
from tests.cluster.without_ray import (
    MODEL_ID,
    LocalPeer,
    LocalReplica,
    ReplicaDeployment,
    make_request,
)
from tests.simulation import adapter, expected_output


class Cluster:
    """One ingress's dispatcher, and its replicas. The test plays the controller."""

    def __init__(self):
        self.replicas = ReplicaDeployment()
        self.controller = LocalPeer()
        self._log = TableLog(epoch=1)
        self._client = ControllerClient(self.controller, "ingress", MODEL_ID)
        connect = partial(ReplicaClient, self.replicas, model_id=MODEL_ID)
        self.dispatcher = Dispatcher(self._client, connect, self._queue_call, max_num_unrouted=2)
        self.num_queued_calls = 0

    async def _queue_call(self):
        """Wait for a replica, as a call does in Serve's queue."""
        self.num_queued_calls += 1
        await until(lambda: self.replicas.by_id)

    async def add_replica(self, max_num_requests=8, **script):
        """Start a replica whose executor has the attributes in `script`, and publish it."""
        replica = LocalReplica(max_num_requests)
        vars(replica.executor).update(script)
        await replica.start()
        self.replicas.by_id[f"replica {len(self.replicas.by_id)}"] = replica
        self.publish(self.replicas.by_id)
        return replica

    def publish(self, replica_ids, **response):
        self._client.table = self._log.set_replicas(replica_ids)
        self.dispatcher.follow(SyncResponse(updates=[], **response))

    def start(self, request):
        """Run a request in a task, whose `token_ids` grows as they come."""

        async def collect():
            async with aclosing(self.dispatcher.generate(request)) as outputs:
                async for output in outputs:
                    assert output.request_id == request.id
                    task.token_ids += [token.id for token in output.tokens]
            return task.token_ids

        task = Generation(collect())
        task.token_ids = []
        return task


class Generation(asyncio.Task):
    token_ids: list[int]


@asynccontextmanager
async def running_cluster():
    cluster = Cluster()
    try:
        yield cluster
    finally:
        for replica in cluster.replicas.by_id.values():
            replica.close()


@pytest.fixture
def quick_heartbeats(monkeypatch):
    monkeypatch.setattr(replica_client, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(replica_server, "HEARTBEAT_SECONDS", 0.02)


@in_loop
async def test_requests_reach_the_engine_as_they_are_and_get_their_own_tokens():
    requests = [make_request(f"id {n}", 3 + n, adapter(f"adapter {n}")) for n in range(2)]
    async with running_cluster() as cluster:
        replica = await cluster.add_replica()
        replies = await asyncio.gather(*map(cluster.start, requests))
        assert replies == list(map(expected_output, requests))
        assert sorted(replica.requests, key=lambda request: request.id) == requests
        assert cluster.dispatcher.load.total() == 0


@in_loop
async def test_the_first_output_names_its_replica():
    async with running_cluster() as cluster:
        await cluster.add_replica()
        outputs = [output async for output in cluster.dispatcher.generate(make_request())]
        assert [output.replica for output in outputs[:2]] == ["replica 0", None]


@in_loop
async def test_the_other_ingresses_load_counts_in_the_choice():
    async with running_cluster() as cluster:
        busy = await cluster.add_replica()
        idle = await cluster.add_replica()
        while not (busy.requests and idle.requests):  # until both are connected
            await cluster.start(make_request())
        busy.requests.clear()
        cluster.publish(cluster.replicas.by_id, others_load={"replica 0": 5})
        for number in range(10):
            await cluster.start(make_request(f"id {number}"))
        assert busy.requests == []


@pytest.mark.parametrize("fault", ["killed", "hung", "crashed"])
@in_loop
async def test_a_request_goes_on_elsewhere_after_its_last_token(fault, quick_heartbeats):
    request = make_request(adapter=adapter("a"))
    async with running_cluster() as cluster:
        first = await cluster.add_replica(pause_at_step=3)
        generation = cluster.start(request)
        await until(lambda: len(generation.token_ids) == 3)
        second = await cluster.add_replica()
        if fault == "killed":
            first.kill()
        elif fault == "hung":
            first.is_hung = True
        else:
            first.executor.fail_at_step = 3
            first.executor.resumed.set()

        assert await generation == expected_output(request)
        (retry,) = second.requests
        assert retry.id == request.id
        assert list(retry.output_token_ids) == expected_output(request)[:3]


@in_loop
async def test_a_request_that_was_in_two_crashed_steps_is_not_run_again():
    async with running_cluster() as cluster:
        replicas = [await cluster.add_replica(fail_at_step=1) for _ in range(3)]
        with pytest.raises(GenerationError, match="2 replicas crashed in a step"):
            await cluster.start(make_request())
        assert sorted(len(replica.requests) for replica in replicas) == [0, 1, 1]


@in_loop
async def test_a_request_that_only_waited_during_two_crashes_is_run_again():
    request = make_request(adapter=adapter("slow to read"))
    reading = threading.Event()
    async with running_cluster() as cluster:
        generation = cluster.start(request)
        for number in range(2):
            replica = await cluster.add_replica(
                fail_at_step=0, read_adapter=lambda info: reading.wait(60)
            )
            await until(lambda replica=replica: replica.requests)
            culprit = cluster.start(make_request(f"culprit {number}"))
            await until(lambda replica=replica: replica.is_dead)
            culprit.cancel()
        await cluster.add_replica()
        assert await generation == expected_output(request)
        reading.set()


@in_loop
async def test_a_request_fails_with_the_third_replica_that_dies_under_it():
    async with running_cluster() as cluster:
        generation = cluster.start(make_request())
        for _ in range(3):
            replica = await cluster.add_replica(pause_at_step=0)
            await until(lambda replica=replica: replica.requests)
            replica.kill()
        with pytest.raises(GenerationError, match="3 replicas died"):
            await generation


@in_loop
async def test_a_full_replica_refuses_a_new_request_but_a_begun_one_waits_for_room():
    moved = make_request("moved")
    async with running_cluster() as cluster:
        first = await cluster.add_replica(max_num_requests=1, pause_at_step=1)
        generation = cluster.start(moved)
        await until(lambda: generation.token_ids)
        with pytest.raises(OverloadedError):
            await cluster.start(make_request("refused"))

        second = await cluster.add_replica(max_num_requests=1, pause_at_step=1)
        cluster.publish(["replica 1"])
        occupant = cluster.start(make_request("occupant"))
        await until(lambda: occupant.token_ids)
        first.kill()
        await until(lambda: len(second.requests) >= 3)  # it has been refused, and has come again
        second.executor.resumed.set()
        assert await generation == expected_output(moved)


@pytest.mark.parametrize("has_replica", [True, False])
@in_loop
async def test_a_tenant_that_fills_the_queue_leaves_another_its_share(has_replica):
    def request_of(tenant, number):
        return replace(make_request(f"{tenant} {number}"), tenant=tenant)

    async with running_cluster() as cluster:
        if has_replica:
            replica = await cluster.add_replica(max_num_requests=2, pause_at_step=1)
            await until(cluster.dispatcher.has_replica)
        accepted = []
        for tenant, num_accepted in ("acme", 2), ("globex", 1):
            accepted += [cluster.start(request_of(tenant, n)) for n in range(num_accepted)]
            with pytest.raises(OverloadedError):
                await cluster.start(request_of(tenant, num_accepted))
        if has_replica:
            replica.executor.resumed.set()
        else:
            await cluster.add_replica()
        assert await asyncio.gather(*accepted) == [expected_output(make_request())] * 3


@in_loop
async def test_a_begun_stream_may_move_to_the_replica_that_once_refused_it():
    moved = make_request("moved")
    async with running_cluster() as cluster:
        once_full = await cluster.add_replica(max_num_requests=1, pause_at_step=1)
        occupant = cluster.start(make_request("occupant"))
        await until(lambda: occupant.token_ids)
        doomed = await cluster.add_replica(pause_at_step=1)
        await until(lambda: not cluster.dispatcher._unusable_replicas())
        cluster.publish(cluster.replicas.by_id, others_load={"replica 1": 50})
        generation = cluster.start(moved)
        await until(lambda: generation.token_ids)
        assert moved in once_full.requests

        once_full.executor.resumed.set()
        await occupant
        doomed.kill()
        assert await generation == expected_output(moved)


@in_loop
async def test_begun_streams_wait_for_a_replacement_however_many_they_are():
    requests = [make_request(f"id {number}", max_tokens=50) for number in range(4)]
    async with running_cluster() as cluster:
        first = await cluster.add_replica()
        await cluster.start(make_request())
        first.executor.pause_at_step = len(first.executor.plans) + 40
        generations = list(map(cluster.start, requests))
        await until(lambda: all(generation.token_ids for generation in generations))
        first.kill()
        await until(lambda: not cluster.dispatcher.load.total())
        await cluster.add_replica()
        assert await asyncio.gather(*generations) == list(map(expected_output, requests))


@in_loop
async def test_a_call_that_raises_fails_its_request_alone():
    async def raise_a_bug(*args):
        raise KeyError("a bug")

    async with running_cluster() as cluster:
        replica = await cluster.add_replica()
        replica.generate = raise_a_bug
        with pytest.raises(KeyError, match="a bug"):
            await asyncio.wait_for(cluster.start(make_request()), 10)
        del replica.generate
        assert await cluster.start(make_request()) == expected_output(make_request())


@in_loop
async def test_only_so_many_requests_wait_for_a_replica():
    async with running_cluster() as cluster:
        assert not cluster.dispatcher.has_replica()
        waiting = [cluster.start(make_request(f"id {number}")) for number in range(2)]
        with pytest.raises(OverloadedError):
            await cluster.start(make_request("one too many"))
        await cluster.add_replica()
        assert await asyncio.gather(*waiting) == [expected_output(make_request())] * 2
        assert cluster.dispatcher.has_replica()


@in_loop
async def test_a_request_does_not_wait_for_a_replica_for_ever(monkeypatch):
    monkeypatch.setattr(dispatcher, "NO_REPLICA_SECONDS", 0.05)
    async with running_cluster() as cluster:
        with pytest.raises(UnavailableError, match="no replica is running"):
            await cluster.start(make_request())


@in_loop
async def test_at_zero_replicas_it_is_healthy_and_waiting_requests_make_one_call_to_wake_one():
    async with running_cluster() as cluster:
        cluster.publish([], wakes_on_demand=True)
        assert cluster.dispatcher.has_replica()
        await asyncio.sleep(0.05)
        assert cluster.num_queued_calls == 0

        waiting = [cluster.start(make_request(f"id {number}")) for number in range(2)]
        await until(lambda: cluster.num_queued_calls)
        await cluster.add_replica()
        assert await asyncio.gather(*waiting) == [expected_output(make_request())] * 2
        assert cluster.num_queued_calls == 1


@in_loop
async def test_an_idle_ingress_makes_no_call_that_would_keep_a_replica_or_wake_one(monkeypatch):
    async with running_cluster() as cluster:
        replica = await cluster.add_replica()
        await until(cluster.dispatcher.has_replica)
        calls = []

        async def record(*args):
            calls.append(args)

        monkeypatch.setattr(cluster.replicas, "call", record)
        monkeypatch.setattr(replica_client, "HEARTBEAT_SECONDS", 0)  # A probe is always due.
        for stage in (lambda: None), replica.kill:
            stage()
            for _ in range(5):
                cluster.publish(cluster.replicas.by_id, wakes_on_demand=True)
                assert cluster.dispatcher.has_replica()
                await asyncio.sleep(0.01)
        assert calls == []


@in_loop
async def test_a_replica_that_leaves_the_table_finishes_its_requests():
    request = make_request()
    async with running_cluster() as cluster:
        replica = await cluster.add_replica(pause_at_step=1)
        generation = cluster.start(request)
        await until(lambda: generation.token_ids)
        cluster.publish([])
        replica.executor.resumed.set()
        assert await generation == expected_output(request)
        assert len(replica.requests) == 1


@in_loop
async def test_a_cancelled_request_leaves_the_engine_and_its_tokens_reach_no_retry(
    quick_heartbeats,
):
    request = make_request(max_tokens=100)
    async with running_cluster() as cluster:
        replica = await cluster.add_replica(pause_at_step=2)
        abandoned = cluster.start(request)
        await until(lambda: len(abandoned.token_ids) == 2)
        abandoned.cancel()
        await asyncio.wait([abandoned])

        # The step in flight still has a token for the first attempt.
        retry = cluster.start(request)
        await until(lambda: len(replica.requests) >= 3)
        replica.executor.resumed.set()
        assert await retry == expected_output(request)
        assert len(replica.executor.plans) == 3 + 100


@pytest.mark.parametrize("can_be_repaired", [True, False])
@in_loop
async def test_a_damaged_copy_is_repaired_once(can_be_repaired):
    request = make_request(adapter=adapter("a"))
    repairs = []

    def read_damaged_copy(info):
        raise DamagedCopyError("the copy is damaged")

    async def repair(digests):
        repairs.append(digests)
        if can_be_repaired:
            del replica.executor.read_adapter

    async with running_cluster() as cluster:
        cluster.controller.methods["repair"] = repair
        replica = await cluster.add_replica(read_adapter=read_damaged_copy)
        if can_be_repaired:
            assert await cluster.start(request) == expected_output(request)
        else:
            with pytest.raises(DamagedCopyError):
                await cluster.start(request)
    assert repairs == [("a",)]


@in_loop
async def test_a_requests_own_error_is_raised_and_not_tried_elsewhere():
    async with running_cluster() as cluster:
        replicas = [await cluster.add_replica(broken={"a"}) for _ in range(2)]
        with pytest.raises(AdapterError, match="broken"):
            await cluster.start(make_request(adapter=adapter("a")))
        assert sum(len(replica.requests) for replica in replicas) == 1


@in_loop
async def test_a_replica_with_heartbeats_is_not_ready_while_calls_to_it_hang(
    quick_heartbeats, monkeypatch
):
    monkeypatch.setattr(replica_client, "PROBE_SECONDS", 0.1)
    async with running_cluster() as cluster:
        replica = await cluster.add_replica()
        await until(cluster.dispatcher.has_replica)
        answer = asyncio.get_running_loop().create_future()
        address = await replica.address()
        replica.address = lambda: answer
        await until(lambda: not cluster.dispatcher.has_replica())
        answer.set_result(address)
        await until(cluster.dispatcher.has_replica)
