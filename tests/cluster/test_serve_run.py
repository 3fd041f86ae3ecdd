"""Serve's own command line, with YAML configs."""

import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.cluster.serve_run import find_ingresses, serve_run, write_config
from tests.cluster.server import BIN, all_at_once, eventually, free_port, request, running


@pytest.mark.exhaustive
def test_the_local_config_serves_the_examples_on_two_replicas(real_model):
    with socket.socket() as probe:
        if probe.connect_ex(("127.0.0.1", 8000)) == 0:
            pytest.skip("deploy/local.yaml needs port 8000")
    with running([BIN / "serve", "run", "deploy/local.yaml"], 8000, own_ray=True) as server:
        server.wait_until_ready(replicas=2)
        chat = {
            "messages": [{"role": "user", "content": "Why is the sky blue?"}],
            "temperature": 0,
            "max_tokens": 12,
        }
        replies = all_at_once(
            lambda name: server.post("chat/completions", model=name, **chat), server.models()
        )
        assert len({reply.json()["choices"][0]["message"]["content"] for reply in replies}) == 4


@pytest.fixture(scope="module")
def server(model, sources, tmp_path_factory):
    """Two ingresses that can be addressed one by one, and one or two replicas."""
    scaling = {
        "min_replicas": 1,
        "max_replicas": 2,
        "target_ongoing_requests": 4,
        "upscale_delay_s": 0,
        "downscale_delay_s": 3,
        "look_back_period_s": 2,
        "metrics_interval_s": 0.5,
    }
    args = {
        "model": str(model),
        "served_model_name": "base",
        "dtype": "float32",
        "pool_memory": "64MiB",
        "adapter_dir": str(sources[0].parent),
        "keyless_admin": True,
        "max_num_seqs": 2,
    }
    application = {
        "name": "test",
        "import_path": "lora_serve.cluster:build_app",
        "args": args,
        "deployments": [
            {"name": "Ingress", "num_replicas": 2},
            {"name": "Replica", "autoscaling_config": scaling},
        ],
    }
    with serve_run(tmp_path_factory.mktemp("config"), application) as server:
        yield server


def through(port, route, **body):
    return httpx.post(f"http://127.0.0.1:{port}/v1/{route}", json=body, timeout=60, trust_env=False)


def logprobs_through(port):
    reply = through(port, "completions", **request("x", [1, 2, 3], 4))
    return reply.json()["choices"][0]["logprobs"]["token_logprobs"]


def test_a_change_succeeds_only_once_every_ingress_has_it(server, sources, expected):
    (_, first), (paused, second) = find_ingresses(server).items()

    def load(source):
        return through(
            first, "load_lora_adapter", lora_name="x", lora_path=str(source), load_inplace=True
        )

    def logprobs(source):
        return [logprob for _, logprob in expected(source)]

    for source in sources:
        assert load(source).is_success
        assert logprobs_through(second) == logprobs(source)

    paused.send_signal(signal.SIGSTOP)
    try:
        assert load(sources[0]).status_code == 503
        threading.Timer(1, paused.send_signal, [signal.SIGCONT]).start()
        assert load(sources[1]).is_success
        assert paused.status() != "stopped"
    finally:
        paused.send_signal(signal.SIGCONT)
    assert logprobs_through(second) == logprobs(sources[1])

    paused.kill()
    assert through(first, "unload_lora_adapter", lora_name="x").is_success


def test_when_the_node_dies_health_says_so_and_the_temporary_state_directory_goes(model, tmp_path):
    port = free_port()
    args = {"model": str(model), "pool_memory": "32MiB"}
    application = {"import_path": "lora_serve.cluster:build_app", "args": args}
    config = write_config(tmp_path, port, application)
    scratch = tmp_path / "tmp"
    scratch.mkdir()
    env = {
        "TMPDIR": str(scratch),
        "RAY_SERVE_ENABLE_DIRECT_INGRESS": "1",
        "RAY_SERVE_ENABLE_HA_PROXY": "1",
    }
    with running([BIN / "serve", "run", config], port, env=env, own_ray=True) as server:
        server.wait_until_ready()
        (state_dir,) = scratch.glob("lora-serve-state-*")
        assert (state_dir / "registry.json").exists()
        server.process_named("raylet").kill()
        eventually(lambda: not state_dir.exists(), 30)

        def is_unhealthy():
            try:
                return server.http.get("/health", timeout=3).status_code != 200
            except httpx.TransportError:
                return True

        eventually(is_unhealthy, 60)


@pytest.mark.exhaustive
def test_replicas_follow_the_load(server, expected):
    port = next(iter(find_ingresses(server).values()))
    server.http.base_url = f"http://127.0.0.1:{port}"
    wanted = expected(None, max_tokens=200)
    is_enough = threading.Event()

    def keep_asking():
        while not is_enough.is_set():
            assert server.bits("base", max_tokens=200) == wanted

    def are_two_at_work():
        replicas = server.replicas()
        return len(replicas) == 2 and all(replica["requests"] for replica in replicas)

    with ThreadPoolExecutor(9) as threads:
        clients = [threads.submit(keep_asking) for _ in range(9)]
        try:
            eventually(are_two_at_work, 240)
        finally:
            is_enough.set()
    for client in clients:
        client.result()
    eventually(lambda: len(server.replicas()) == 1, 120)
    assert server.bits("base", max_tokens=200) == wanted
