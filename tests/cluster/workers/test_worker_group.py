"""A `WorkerGroup` and its `WorkerServer`s, over real sockets but with scripted workers."""

import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import AuthenticationError
from queue import SimpleQueue
from types import SimpleNamespace

import pytest

from lora_serve.cluster.workers import worker_group, worker_server
from lora_serve.cluster.workers.worker_group import WorkerGroup
from lora_serve.cluster.workers.worker_server import WorkerServer
from lora_serve.engine.cache.adapter_cache import AdapterSize
from lora_serve.engine.executor import ExecutorLostError
from lora_serve.errors import AdapterError

KEY = b"a key of the test's own"


class ScriptedWorker:
    """Answers a step with its rank and the plan. A test replaces the methods that it needs to."""

    def __init__(self, rank):
        self.rank = rank
        self.calls = []
        self.capacity = SimpleNamespace(max_in_flight=1)

    def step(self, plan):
        return self.rank, plan

    def read_adapter(self, info):
        return AdapterSize(num_pages=2 + self.rank)

    def copy_adapter(self, *args):
        self.calls.append(("copy", *args))

    def drop_adapter(self, *args):
        self.calls.append(("drop", *args))


def raising(error):
    def fail(*args):
        raise error

    return fail


@pytest.fixture
def workers():
    return [ScriptedWorker(0), ScriptedWorker(1)]


@pytest.fixture
def addresses(workers):
    return [WorkerServer(worker, KEY).address for worker in workers]


@pytest.fixture
def group(addresses):
    return WorkerGroup(addresses, KEY)


@pytest.fixture
def gate():
    """An event for a worker to wait on, which is set at the latest when the test ends."""
    gate = threading.Event()
    yield gate
    gate.set()


def step(group, plan):
    group.submit(plan)
    return group.result()


def test_submit_returns_before_the_step_ends_and_the_result_is_rank_0s(group, workers, gate):
    workers[0].step = lambda plan: (gate.wait(60), plan)
    group.submit("plan")
    gate.set()
    assert group.result() == (True, "plan")


def test_two_large_steps_in_flight_end_in_order_without_a_deadlock(group):
    plans = [bytes([number]) * 4_000_000 for number in (1, 2)] + [b"small"]
    for plan in plans:
        group.submit(plan)
    assert [group.result() for _ in plans] == [(0, plan) for plan in plans]


def test_overlapping_workers_launch_the_next_step_while_the_device_runs_one(group, workers, gate):
    launched = SimpleQueue()

    def launch(plan):
        launched.put(plan)
        return lambda: gate.wait(60) and plan

    for worker in workers:
        worker.capacity.max_in_flight = 2
        worker.launch = launch
    group.submit("first")
    group.submit("second")
    assert Counter(launched.get(timeout=30) for _ in range(4)) == {"first": 2, "second": 2}
    gate.set()
    assert [group.result(), group.result()] == ["first", "second"]


@pytest.mark.parametrize("launch", [raising(KeyError(1)), lambda plan: raising(KeyError(1))])
def test_an_overlapped_step_may_fail_in_its_launch_or_on_the_device(group, workers, launch):
    workers[1].capacity.max_in_flight = 2
    workers[1].launch = launch
    with pytest.raises(RuntimeError, match="KeyError: 1"):
        step(group, "plan")


def test_every_worker_gets_the_adapter_calls(group, workers):
    assert group.read_adapter("info") == AdapterSize(num_pages=3)  # the most that any needs
    group.copy_adapter("info", [4, 5], "handle")
    group.drop_adapter("handle", "digest")
    for worker in workers:
        assert worker.calls == [("copy", "info", [4, 5], "handle"), ("drop", "handle", "digest")]


def test_a_slow_read_delays_no_step(group, workers, gate):
    workers[1].read_adapter = lambda info: gate.wait(60) and AdapterSize(num_pages=9)
    with ThreadPoolExecutor(1) as threads:
        read = threads.submit(group.read_adapter, "info")
        assert step(group, "plan") == (0, "plan")
        assert not read.done()
        gate.set()
    assert read.result() == AdapterSize(num_pages=9)


def test_one_workers_refusal_leaves_no_reply_behind(group, workers):
    workers[0].read_adapter = raising(AdapterError("broken"))
    with pytest.raises(AdapterError, match="broken"):
        group.read_adapter("info")
    assert step(group, "plan") == (0, "plan")


def test_a_failed_step_is_raised_while_another_rank_still_waits(group, workers, gate):
    workers[0].step = lambda plan: gate.wait()
    workers[1].step = raising(MemoryError("no room"))
    with pytest.raises(RuntimeError, match="MemoryError: no room"):
        step(group, "plan")


def test_a_stuck_step_loses_the_executor(group, workers, gate, monkeypatch):
    monkeypatch.setattr(worker_group, "STEP_SECONDS", 0.05)
    workers[1].step = lambda plan: gate.wait()
    with pytest.raises(ExecutorLostError, match="did not answer"):
        step(group, "plan")


def test_a_closed_connection_loses_the_executor(group, monkeypatch):
    monkeypatch.setattr(WorkerServer, "_handle", raising(EOFError()))
    with pytest.raises(ExecutorLostError, match="a worker died"):
        group.watch()


def test_a_wrong_key_is_refused(addresses, group):
    with pytest.raises(AuthenticationError):
        step(WorkerGroup(addresses, b"another key"), "plan")
    assert step(group, "plan") == (0, "plan")


def test_a_silent_caller_blocks_no_other(addresses, group, monkeypatch):
    monkeypatch.setattr(worker_server, "HANDSHAKE_SECONDS", 60)
    with ThreadPoolExecutor(1) as threads, socket.socket(socket.AF_UNIX) as silent:
        silent.connect(addresses[0])
        assert threads.submit(step, group, "plan").result(30) == (0, "plan")


def test_a_silent_caller_is_hung_up_on_but_an_idle_replica_is_not(addresses, group, monkeypatch):
    monkeypatch.setattr(worker_server, "HANDSHAKE_SECONDS", 0.5)
    step(group, "first")
    with socket.socket(socket.AF_UNIX) as silent:
        silent.connect(addresses[0])
        silent.settimeout(30)
        assert b"CHALLENGE" in silent.makefile("rb").read()  # it returns only at the stream's end
    assert step(group, "second") == (0, "second")
