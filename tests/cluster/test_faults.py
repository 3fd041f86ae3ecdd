"""Two replicas of two shards each, with real kills. Their steps overlap, as on GPUs."""

import shutil
import threading
import time
from contextlib import suppress

import psutil
import pytest

from lora_serve.api.ops.scrape import MAX_STATUS_AGE_SECONDS
from tests.cluster.server import eventually, is_alive, request, serving

SEEDED = {"max_tokens": 400, "temperature": 1.0, "seed": 7}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, sources):
    folder = tmp_path_factory.mktemp("adapters")
    for name, source in zip(["a", "b", "c", "unread"], sources, strict=False):
        shutil.copytree(source, folder / name)
    return folder


@pytest.fixture(scope="module")
def _server(model, folder):
    flags = ["--adapter-dir", folder, "--tensor-parallel-size", 2]
    with serving(model, *flags, replicas=2, env={"LORA_SERVE_OVERLAP": "1"}) as server:
        assert server.post("pin_lora_adapter", lora_name="b").is_success
        yield server


@pytest.fixture
def server(_server):
    """The server, once whatever an earlier test killed has been replaced, and nothing runs."""

    def is_whole():
        replicas = _server.replicas()
        running = {process.pid for process in _server.processes() if is_running(process)}
        workers = {shard["pid"] for replica in replicas for shard in replica["shards"]}
        is_idle = not any(replica["running"] for replica in replicas)
        return len(replicas) == 2 and workers <= running and is_idle

    eventually(is_whole, 300)
    return _server


def is_running(process):
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_STOPPED
    return False


def wait_for_replica(server, condition, seconds=60):
    return eventually(lambda: next(filter(condition, server.replicas()), None), seconds)


def busy_replica(server):
    return wait_for_replica(server, lambda replica: replica["running"])


def process_of(server, replica):
    """Find a replica's own process, by the name of its log file."""
    for process in server.actors("Replica"):
        if any(replica["id"] in file.path for file in process.open_files()):
            return process
    raise AssertionError(f"no process writes the log of {replica['id']}")


def test_a_stream_survives_its_worker_and_the_replacement_starts_with_the_pins(
    server, sources, expected
):
    old = {replica["id"] for replica in server.replicas()}
    stream = server.stream("b", **SEEDED)
    first = next(stream)
    victim = busy_replica(server)
    assert len({shard["pid"] for shard in victim["shards"]}) == 2
    psutil.Process(victim["shards"][1]["pid"]).kill()
    assert [first, *stream] == expected(sources[1], shards=2, **SEEDED)

    newcomer = wait_for_replica(server, lambda replica: replica["id"] not in old, 200)
    assert "b" in newcomer["resident"]
    assert newcomer["requests"] == 0
    assert not psutil.pid_exists(victim["shards"][0]["pid"])
    assert all(server.bits("a") == expected(sources[0], shards=2) for _ in range(10))


def test_a_hung_worker_is_replaced(server, sources, expected):
    stream = server.stream("b", **SEEDED)
    first = next(stream)
    hung = psutil.Process(busy_replica(server)["shards"][0]["pid"])
    hung.suspend()
    assert [first, *stream] == expected(sources[1], shards=2, **SEEDED)
    eventually(lambda: not is_alive(hung))


def test_a_hung_replicas_stream_moves_and_the_replica_is_replaced(server, sources, expected):
    wanted = expected(sources[1], shards=2, **SEEDED)
    stream = server.stream("b", **SEEDED)
    first = next(stream)
    victim = busy_replica(server)
    hung = process_of(server, victim)
    hung.suspend()

    assert [first, *stream] == wanted
    eventually(lambda: f"replica {victim['id']} has fallen silent" in server.log)
    assert server.bits("a") == expected(sources[0], shards=2)
    eventually(lambda: not is_alive(hung), 90)
    eventually(lambda: not any(psutil.pid_exists(shard["pid"]) for shard in victim["shards"]))


def test_traffic_and_metrics_go_on_while_the_controller_is_down(server, sources, expected):
    assert server.bits("a")
    assert server.unload("c").is_success
    models = server.models()
    epoch = server.http.get("/v1/placement").json()["version"][0]
    assert "lora_serve_controller_up 1.0" in server.http.get("/metrics").text

    (controller,) = server.actors("Controller")
    (validator,) = server.actors("ValidatorActor")
    controller.suspend()
    assert server.bits("b") == expected(sources[1], shards=2)
    time.sleep(MAX_STATUS_AGE_SECONDS)
    metrics = server.http.get("/metrics").text
    assert "lora_serve_controller_up 0.0" in metrics
    assert 'lora_serve_requests_total{model="a"}' in metrics
    assert server.post("completions", **request("unread", [1], 1)).status_code == 503
    assert server.http.get("/health").status_code == 200
    controller.kill()

    def is_back():
        assert server.bits("a") == expected(sources[0], shards=2)
        return any(replica["version"][0] == epoch + 1 for replica in server.replicas())

    eventually(is_back, 120)
    eventually(lambda: not is_alive(validator))
    assert server.models() == models
    assert "c" not in models
    assert server.bits("unread") == expected(sources[3], shards=2)


def test_a_request_that_was_in_two_crashed_steps_is_not_run_again(server):
    killed = set()
    done = threading.Event()

    def kill_whoever_runs_it():
        while not done.wait(0.2):
            for replica in server.replicas():
                if replica["running"] and replica["id"] not in killed:
                    killed.add(replica["id"])
                    worker = psutil.Process(replica["shards"][0]["pid"])
                    worker.suspend()  # so that it dies in a step, and not between two
                    time.sleep(1)
                    worker.kill()

    killer = threading.Thread(target=kill_whoever_runs_it, daemon=True)
    killer.start()
    reply = server.post("completions", **request("b", [1], 4000))
    done.set()
    killer.join()
    assert (reply.status_code, len(killed)) == (500, 2)
    assert "2 replicas crashed in a step that held this request" in reply.text
