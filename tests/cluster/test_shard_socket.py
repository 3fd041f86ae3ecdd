"""A shard's socket and its rendezvous with the other shards, without a cluster."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client
from unittest.mock import MagicMock

import pytest

from lora_serve.cluster.workers import worker_actor

KEY = b"a key of the test's own"


@pytest.fixture
def address(monkeypatch):
    shard = MagicMock(step=lambda number: number + 1)
    monkeypatch.setattr(worker_actor, "_build_shard", lambda *args: shard)
    for name in ("_prepare_process", "log_to_stderr", "gc"):
        monkeypatch.setattr(worker_actor, name, MagicMock())
    return worker_actor.WorkerActor().start(None, 0, [], "", KEY).address


def call(address, key):
    with Client(address, "AF_UNIX", key) as connection:
        connection.send(("step", (41,)))
        return connection.recv()


def test_a_silent_caller_blocks_no_other(address):
    with ThreadPoolExecutor(1) as threads, socket.socket(socket.AF_UNIX) as silent:
        silent.connect(address)
        assert threads.submit(call, address, KEY).result(10) == 42


def test_a_silent_caller_is_hung_up_on_but_an_idle_replica_is_not(address, monkeypatch):
    monkeypatch.setattr(worker_actor, "HANDSHAKE_SECONDS", 0.5)
    with Client(address, "AF_UNIX", KEY) as idle, socket.socket(socket.AF_UNIX) as silent:
        silent.connect(address)
        silent.settimeout(10)
        assert (
            b"CHALLENGE" in silent.makefile("rb").read()
        )  # It returns only at the end of the stream.
        idle.send(("step", (1,)))
        assert idle.recv() == 2


def test_a_wrong_key_is_refused(address):
    with pytest.raises(AuthenticationError):
        call(address, b"another key")
    assert call(address, KEY) == 42


POLLING_SHARD = """
import datetime, sys, torch
from lora_serve.model.distributed import join_shards

collective = join_shards(sys.argv[1], int(sys.argv[2]), 2, torch.device("cpu"))
print(int(collective.all_reduce(torch.ones(1))), flush=True)
input()
store = torch.distributed.distributed_c10d._get_default_store()
store.set_timeout(datetime.timedelta(seconds=2))
print(store.check(["exception_dump"]))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="NCCL runs on Linux alone")
def test_the_store_can_be_polled_as_nccl_does_after_its_folder_is_gone(tmp_path):
    (tmp_path / "scratch").mkdir()
    rendezvous = tmp_path / "scratch" / "ranks"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    shards = [
        subprocess.Popen([sys.executable, "-c", POLLING_SHARD, rendezvous, r], **pipes)
        for r in "01"
    ]
    try:
        assert [shard.stdout.readline() for shard in shards] == ["2\n", "2\n"]
        os.remove(rendezvous)
        os.rmdir(rendezvous.parent)
        assert [shard.communicate("\n", timeout=60)[0] for shard in shards] == [
            "False\n",
            "False\n",
        ]
    finally:
        for shard in shards:
            shard.kill()
