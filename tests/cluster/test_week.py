"""A week of one adapter on two replicas and two ingresses, under steady traffic.

Every reply is judged by its tokens and log-probabilities, against the engine in this process.
"""

import itertools
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from lora_serve.cli import main
from tests.cluster.serve_run import find_ingresses, serve_run
from tests.cluster.server import bits_of, eventually, request

KEY = "admin-key"
USERS = [f"user {number}" for number in range(24)]


class Week:
    """Runs the commands, and knows what each version answers and which may be serving."""

    def __init__(self, expected, capsys):
        self.answers = {}
        self.serving = []
        """For each change that has begun, the versions that "acme" has after it."""
        self.num_done = 0
        self._expected = expected
        self._capsys = capsys
        self._turns = itertools.count()

    def connect(self, server):
        self.ports = list(find_ingresses(server).values())
        self._http = server.http

    def run(self, *words):
        """Run `lora-serve adapters` through each ingress in turn, and return what it printed."""
        url = f"127.0.0.1:{self.ports[next(self._turns) % 2]}"
        self._capsys.readouterr()
        status = main(["adapters", *map(str, words), "--url", url, "--admin-key", KEY])
        printed = self._capsys.readouterr()
        assert status == 0, printed.err
        return printed.out

    def stage(self, folder):
        version = self.run("push", "acme", folder, "--stage").split()[1]
        self.answers[version] = self._expected(folder)
        return version

    def change(self, *words, to):
        """Make a change, and return each user's version, which both ingresses give at once."""
        self.serving.append(to)
        self.run(*words)
        self.num_done += 1
        return self.assignments()

    def assignments(self):
        first, second = ([self.ask(port, user=user) for user in USERS] for port in self.ports)
        assert first == second
        assert set(first) == self.serving[-1]
        return first

    def ask(self, port, model="acme", **options):
        """Return the version that a reply names, once its bits show that it came from there."""
        body = request(model, [1, 2, 3], 4, **options)
        reply = self._http.post(f"http://127.0.0.1:{port}/v1/completions", json=body)
        assert reply.is_success, reply.text
        digest = reply.headers["x-adapter-digest"]
        assert (reply.json()["model"], reply.json()["system_fingerprint"]) == (model, digest)
        version = f"acme@{digest[:12]}"
        assert bits_of(reply.json()) == self.answers[version]
        return version

    @contextmanager
    def traffic(self):
        """Keep asking through both ingresses. No reply may be older than the last change done."""
        is_over = threading.Event()
        seen = set()

        def keep_asking(port):
            while not is_over.wait(0.02):
                oldest = self.num_done - 1
                version = self.ask(port)
                assert any(version in versions for versions in self.serving[oldest:])
                seen.add(version)

        with ThreadPoolExecutor(2) as threads:
            clients = [threads.submit(keep_asking, port) for port in self.ports]
            try:
                yield seen
            finally:
                is_over.set()
        for client in clients:
            client.result()


@pytest.fixture
def start(model, tmp_path):
    args = {
        "model": str(model),
        "served_model_name": "base",
        "dtype": "float32",
        "pool_memory": "32MiB",
        "state_dir": str(tmp_path / "state"),
        "replicas": 2,
        "admin_key": KEY,
    }
    application = {
        "import_path": "lora_serve.cluster:build_app",
        "args": args,
        "deployments": [{"name": "Ingress", "num_replicas": 2}],
    }
    return lambda: serve_run(tmp_path, application, replicas=2, key=KEY)


def begin_push(port):
    """Return a connection that has sent the first megabytes of a push."""
    connection = socket.create_connection(("127.0.0.1", port))
    head = (
        f"PUT /v1/adapters/acme HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n"
        f"Content-Length: {1 << 30}\r\nContent-Type: multipart/form-data; boundary=cut\r\n\r\n"
        '--cut\r\nContent-Disposition: form-data; name="adapter_model.safetensors"\r\n\r\n'
    )
    connection.sendall(head.encode() + bytes(8 << 20))
    return connection


def test_no_reply_comes_from_a_version_other_than_the_one_that_it_names(
    start, sources, expected, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    week = Week(expected, capsys)

    def uploads():
        return list(tmp_path.glob("state/uploads/*"))

    with start() as server:
        week.connect(server)
        v1 = week.stage(sources[0])
        week.change("push", "acme", sources[0], to={v1})

        with week.traffic() as seen:
            v2, v3 = week.stage(sources[1]), week.stage(sources[2])
            assert [week.ask(port, v2) for port in week.ports] == [v2, v2]
            small = week.change("route", "acme", "acme=3", f"{v2}=1", to={v1, v2})
            large = week.change("route", "acme", "acme=1", f"{v2}=3", to={v1, v2})
            assert (v2, v1) not in zip(small, large, strict=True)
            week.change("route", "acme", v2, to={v2})

            # A request that is running finishes on the version that is rolled back.
            running = server.stream("acme", max_tokens=300)
            first = next(running)
            week.change("rollback", "acme", to={v1})
            assert [first, *running] == expected(sources[1], max_tokens=300)

            canary = week.change("route", "acme", "acme", v3, to={v1, v3})
            with begin_push(week.ports[0]):
                eventually(uploads)
            eventually(lambda: not uploads())
            assert all(replica["requests"] for replica in server.replicas())
        assert seen == {v1, v2, v3}

        versions = week.run("versions", "acme")
        with begin_push(week.ports[1]):
            eventually(uploads)
            server.kill()

    with start() as server:
        week.connect(server)
        assert week.run("versions", "acme") == versions
        assert week.assignments() == canary
        with week.traffic():
            assert [week.ask(port, v2) for port in week.ports] == [v2, v2]
            week.change("push", "acme", sources[2], to={v3})
            week.change("rollback", "acme", to={v1})
        eventually(lambda: not uploads())
