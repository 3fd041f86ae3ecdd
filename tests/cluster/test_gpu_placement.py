"""An existing cluster of several nodes, whose GPUs are declared but absent."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.harness.kuberay.cluster import loopback_environment
from tests.cluster.server import eventually, press_ctrl_c, running, serving


@pytest.mark.exhaustive
def test_a_replica_gets_one_node_and_each_shard_one_gpu(model, sources, expected, tmp_path):
    env = loopback_environment(tmp_path)
    address = tmp_path / "address"
    command = [sys.executable, Path(__file__).with_name("gpu_nodes.py"), address]
    with running(command, port=0, env=env) as cluster:
        eventually(lambda: address.exists() and address.read_text(), 200)
        flags = ["--ray-address", address.read_text(), "--tensor-parallel-size", 3]
        flags += ["--lora-modules", f"a={sources[0]}"]
        # The other backends refuse a GPU that torch cannot use, or ask for none.
        flags += ["--kernel-backend", "portable"]
        with serving(model, *flags, env=env | {"RAY_DEDUP_LOGS": "0"}) as server:
            (replica,) = server.replicas()
            assert len({shard["node"] for shard in replica["shards"]}) == 1
            np.testing.assert_allclose(server.bits("a"), expected(sources[0]), rtol=0, atol=1e-3)

            pattern = re.compile(r"shard (\d) of 3 has GPU (\d) among (\S+)")
            eventually(lambda: len(pattern.findall(server.log)) == 3)
            for rank, gpu, listed in pattern.findall(server.log):
                visible = listed.split(",")
                assert visible[int(rank)] == gpu
                assert sorted(visible) == ["0", "1", "2"]

            press_ctrl_c(server)
            assert server.process.wait(90) == 0
            eventually(lambda: not cluster.actors("WorkerActor"))
            assert cluster.process.poll() is None
