"""Two replicas of two shards each, with real kills."""

import random
import shutil
import signal
import threading

import psutil
import pytest

from tests.cluster.server import all_at_once, eventually, is_alive, request, serving

NAMES = "abcd"
SEEDED = {"max_tokens": 400, "temperature": 1.0, "seed": 7}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, sources):
    folder = tmp_path_factory.mktemp("adapters")
    for name, source in zip([*NAMES, "unread"], sources, strict=False):
        shutil.copytree(source, folder / name)
    return folder


@pytest.fixture(scope="module")
def server(model, folder):
    with serving(model, "--adapter-dir", folder, "--tensor-parallel-size", 2, replicas=2) as server:
        yield server


def settled(server, requests):
    """The replicas, once they have reported so many requests and the table has stopped changing."""
    eventually(lambda: sum(replica["requests"] for replica in server.replicas()) == requests)
    history = []

    def is_steady():
        history.append([(r["id"], r["version"], r["pinned"], r["loads"]) for r in server.replicas()])
        return len(history) > 15 and history[-15] == history[-1]

    eventually(is_steady)
    return server.replicas()


def busy_replica(server):
    return eventually(lambda: next((replica for replica in server.replicas() if replica["running"]), None))


def test_a_trace_gives_the_same_outputs_pins_and_loads_in_sequence_and_at_once(server, sources, expected):
    trace = ["a"] * 24 + ["b"] * 12 + ["base"] * 6 + ["c"] * 2 + ["d"]
    random.Random(0).shuffle(trace)
    wanted = {
        name: expected(source, shards=2)
        for name, source in zip([*NAMES, "base"], [*sources[:4], None], strict=True)
    }

    assert all_at_once(server.bits, trace) == [wanted[name] for name in trace]
    burst = settled(server, len(trace))
    assert [server.bits(name) for name in trace] == [wanted[name] for name in trace]
    sequence = settled(server, 2 * len(trace))

    for first, second in zip(burst, sequence, strict=True):
        assert set(first["pinned"]) == set(second["pinned"]) == {"a", "b"}
        assert (second["loads"], second["evictions"]) == (len(second["resident"]), 0)
        assert len({shard["pid"] for shard in second["shards"]}) == 2


def test_one_hot_adapter_spreads_and_both_replicas_see_its_replacement(server, sources, expected):
    before = [replica["requests"] for replica in server.replicas()]
    assert server.load("a", "d", load_inplace=True).is_success
    assert all(server.bits("a") == expected(sources[3], shards=2) for _ in range(30))
    after = settled(server, sum(before) + 30)
    assert all(replica["requests"] > count for replica, count in zip(after, before, strict=True))


def test_a_stream_survives_its_shard_and_the_replacement_starts_with_the_pins(server, sources, expected):
    old = {replica["id"] for replica in server.replicas()}
    stream = server.stream("b", **SEEDED)
    first = next(stream)
    psutil.Process((victim := busy_replica(server))["shards"][1]["pid"]).kill()
    assert [first, *stream] == expected(sources[1], shards=2, **SEEDED)

    newcomer = eventually(lambda: next((r for r in server.replicas() if r["id"] not in old), None), 200)
    assert "b" in newcomer["resident"] and newcomer["requests"] == 0
    assert not psutil.pid_exists(victim["shards"][0]["pid"])
    assert all(server.bits("a") == expected(sources[3], shards=2) for _ in range(10))


@pytest.mark.exhaustive
def test_a_hung_shard_is_replaced(server, sources, expected):
    stream = server.stream("b", **SEEDED)
    first = next(stream)
    (hung := psutil.Process(busy_replica(server)["shards"][0]["pid"])).send_signal(signal.SIGSTOP)
    assert [first, *stream] == expected(sources[1], shards=2, **SEEDED)
    eventually(lambda: not is_alive(hung))


def test_traffic_goes_on_while_the_controller_restarts(server, sources, expected):
    assert server.unload("c").is_success
    models, epoch = server.models(), server.http.get("/v1/placement").json()["version"][0]
    server.actors("Controller")[0].kill()
    assert server.bits("b") == expected(sources[1], shards=2)
    assert server.post("completions", **request("unread", [1], 1)).status_code in (200, 503)

    def is_back():
        assert server.bits("a") == expected(sources[3], shards=2)
        reply = server.http.get("/v1/placement")
        return reply.is_success and any(r["version"][0] == epoch + 1 for r in reply.json()["replicas"])

    eventually(is_back, 120)
    assert server.models() == models and "c" not in models
    assert server.bits("unread") == expected(sources[4], shards=2)


@pytest.mark.exhaustive
def test_a_request_that_keeps_killing_replicas_fails_after_two_retries(server):
    eventually(lambda: len(server.replicas()) == 2, 200)
    killed, done = set(), threading.Event()

    def kill_whoever_runs_it():
        while not done.wait(0.2):
            for replica in server.replicas():
                if replica["running"] and replica["id"] not in killed:
                    killed.add(replica["id"])
                    psutil.Process(replica["shards"][0]["pid"]).kill()

    (killer := threading.Thread(target=kill_whoever_runs_it, daemon=True)).start()
    reply = server.post("completions", **request("b", [1], 4000))
    done.set()
    killer.join()
    assert (reply.status_code, len(killed)) == (500, 3)
    assert "3 replicas died" in reply.text
