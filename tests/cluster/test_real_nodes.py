"""The Kubernetes manifests' cluster on real Ray nodes, through the faults of a real one.

The tests share the cluster, and each leaves it with one worker pod that serves.
"""

import hashlib
import itertools
import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from benchmarks.harness.kuberay.cluster import ADMIN_KEY, ray_service, wait_for
from tests.adapters import remotes
from tests.cluster.server import Server, bits_of, eventually, request

pytestmark = [pytest.mark.exhaustive, pytest.mark.timeout(1800)]

DEPLOYMENTS = ("Ingress", "Controller", "Replica")
TENANT_KEY = "the key of acme"
NUM_TOKENS = 300
OUTAGE_SECONDS = 60
PROXY_DEFAULT_SECONDS = 120
"""How long Serve's HAProxy lets a request outlive a reload, unless it is told otherwise."""


class Load:
    """Streams and changes adapters, and knows which changes the service has acknowledged."""

    def __init__(self, api, sources, expected):
        self._api = api
        self._sources = sources
        self._numbers = itertools.count()
        self._acknowledged = {}
        self._short_replies = {source: expected(source) for source in sources}
        self._long_replies = {
            name: expected(source, max_tokens=NUM_TOKENS)
            for name, source in {"base": None, sources[0].name: sources[0]}.items()
        }

    @contextmanager
    def running(self):
        """Keep at it throughout the block. Every stream must be whole and right, to the bit."""
        is_over = threading.Event()
        with ThreadPoolExecutor() as threads:
            clients = [
                threads.submit(self._keep_streaming, name, is_over) for name in self._long_replies
            ]
            clients.append(threads.submit(self._keep_changing, is_over))
            try:
                yield
            finally:
                is_over.set()
        for client in clients:
            client.result()
        assert self._acknowledged
        for name, source in self._acknowledged.items():
            assert self._api.bits(name) == self._short_replies[source]

    def wait_for_streams(self):
        eventually(lambda: sum(replica["running"] for replica in self._api.replicas()) >= 2, 240)

    def _keep_streaming(self, name, is_over):
        """Ask as a tenant, over a connection that is kept alive as real clients' are."""
        url = f"{self._api.url}/v1/completions"
        body = request(name, [1, 2, 3], NUM_TOKENS, stream=True)
        headers = {"Authorization": f"Bearer {TENANT_KEY}"}
        with httpx.Client(headers=headers, timeout=400, trust_env=False) as client:
            while not is_over.is_set():
                with client.stream("POST", url, json=body) as reply:
                    assert reply.is_success, reply.read()
                    lines = [line for line in reply.iter_lines() if line.startswith("data: {")]
                events = (json.loads(line.removeprefix("data: ")) for line in lines)
                bits = [bit for event in events for bit in bits_of(event)]
                assert bits == self._long_replies[name]

    def _keep_changing(self, is_over):
        """Load adapters under new names. A change may get 503, and then it promises nothing."""
        while not is_over.wait(2):
            number = next(self._numbers)
            name, source = f"change-{number}", self._sources[number % len(self._sources)]
            reply = self._api.load(name, source)
            assert reply.status_code in (200, 503), reply.text
            if reply.is_success:
                self._acknowledged[name] = source
                assert name in self._api.models()


@pytest.fixture(scope="module")
def hub(model):
    """A Hub with the model, which is down."""
    with remotes.serving(remotes.Hub) as server:
        server.commits = {"a" * 40: remotes.contents(model)}
        server.refs = {("org/model", "main"): "a" * 40}
        server.failures = [("", 503, None)] * 10_000
        yield server


@pytest.fixture(scope="module")
def service(hub, sources, tmp_path_factory):
    """A service that has started while first the Hub, and then its volume, was away."""
    folder = tmp_path_factory.mktemp("service")
    key_hash = hashlib.sha256(TENANT_KEY.encode()).hexdigest()
    tenant = {"name": "acme", "key_sha256": key_hash, "models": ["source*"]}
    (folder / "keys.yaml").write_text(json.dumps({"tenants": [tenant]}))
    volume = folder / "volume"
    volume.touch()  # Nothing can be read or written below it, until it is a folder.
    args = {
        "model": "org/model",
        "served_model_name": "base",
        "dtype": "float32",
        "max_model_len": 2048,
        "pool_memory": "64MiB",
        "adapter_dir": str(sources[0].parent),
        "state_dir": str(volume / "state"),
        "keys_file": str(folder / "keys.yaml"),
    }
    variables = {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(folder / "models"),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    with ray_service(args, folder, variables) as service:

        def outlast(cause):
            wait_for(lambda: re.search(f"cannot start yet.*{cause}", service.head.log))
            time.sleep(OUTAGE_SECONDS)

        service.submit()
        outlast("the Hub did not give it")
        hub.failures = []
        service.add_worker_when_needed()
        outlast(re.escape(str(volume)))
        volume.unlink()
        service.wait_until_running()
        yield service


@pytest.fixture(scope="module")
def api(service):
    """A client of the head's proxy, which is all that the Service selects."""
    server = Server(service.head.process, service.head.log_file, service.head.port, ADMIN_KEY)
    server.wait_until_ready()
    return server


@pytest.fixture(scope="module")
def load(api, sources, expected):
    return Load(api, sources, expected)


def test_it_has_waited_out_both_outages_and_logs_to_the_pods_output(service, api, expected):
    assert api.bits("base") == expected(None)
    eventually(lambda: "POST '/v1/completions' 200" in service.head.log)
    assert "cannot start yet" in service.workers[0].log


def test_only_the_model_is_on_the_gpu_pod(service):
    def deployments_on(pod):
        classes = service.actors_on(pod)
        return [name.rpartition(":")[2] for name in classes if name.startswith("ServeReplica")]

    assert deployments_on(service.head) == ["Controller", "Ingress", "Ingress"]
    assert deployments_on(service.workers[0]) == ["Replica"]


def test_streams_outlive_a_node_that_is_lost(service, load):
    (lost,) = service.workers
    with load.running():
        load.wait_for_streams()
        lost.power_off()
        service.add_worker_when_needed()
        service.wait_until_running()
        lost.kill()
    assert re.search(r" replica=\w+,\w+", service.head.log), "no stream has moved"


def test_a_deleted_pod_serves_until_its_replacement_does(service, api, load):
    (deleted,) = service.workers
    (old,) = service.replica_ids("Replica")
    with load.running():
        load.wait_for_streams()
        deleted.terminate()
        service.add_worker_when_needed()
        assert service.replica_ids("Replica", "PENDING_MIGRATION") == {old}
        assert api.bits("base")
        deleted.wait_for_end()
    assert old not in service.replica_ids("Replica")


def test_a_setting_rolls_without_an_outage_and_a_long_request_outlives_it(service, api, load, hub):
    before = {name: service.replica_ids(name) for name in DEPLOYMENTS}
    (old_worker,) = service.workers
    may_finish = threading.Event()
    # The branch moves on, and the roll must stay at its commit.
    hub.commits["b" * 40] = hub.commits["a" * 40]
    hub.refs["org/model", "main"] = "b" * 40

    def slow_body():
        while not may_finish.wait(1):
            yield b" "
        yield json.dumps(request("base", [1, 2, 3], 4)).encode()

    def is_replaced(deployment):
        running = service.replica_ids(deployment, "RUNNING")
        return running and not running & before[deployment]

    with ThreadPoolExecutor() as threads:
        headers = {"Content-Type": "application/json"}
        long_request = threads.submit(
            api.http.post, "/v1/completions", content=slow_body(), headers=headers
        )
        try:
            with load.running():
                load.wait_for_streams()
                service.args["max_model_len"] = 2000
                service.submit()
                wait_for(lambda: is_replaced("Ingress") and is_replaced("Controller"))
                reloaded = time.monotonic()
                assert service.replica_ids("Replica", "RUNNING") == before["Replica"]
                service.add_worker_when_needed()
                wait_for(lambda: is_replaced("Replica"))
            service.release_when_idle(old_worker)
            time.sleep(max(0, reloaded + PROXY_DEFAULT_SECONDS + 5 - time.monotonic()))
        finally:
            may_finish.set()
    assert bits_of(long_request.result().json()) == api.bits("base")
    service.wait_until_running()
    assert api.http.get("/v1/models/base").json()["max_model_len"] == 2000


def test_a_change_of_weights_is_refused_before_it_stops_anything(service, api):
    before = {name: service.replica_ids(name, "RUNNING") for name in DEPLOYMENTS}
    service.submit(quantization="int8")
    assert "cannot roll" in service.wait_for_failure()
    assert api.bits("base")

    service.submit()
    service.wait_until_running()
    assert {name: service.replica_ids(name, "RUNNING") for name in DEPLOYMENTS} == before


def test_a_replica_that_cannot_start_displaces_none(service, load):
    before = service.replica_ids("Replica")
    with load.running():
        service.submit(pool_memory="64KiB")
        spare = service.add_worker_when_needed()
        assert "--pool-memory" in service.wait_for_failure()
        service.submit()
        service.wait_until_running()
    assert service.replica_ids("Replica") == before
    service.release_when_idle(spare)


def test_it_scales_to_zero_and_wakes_on_a_request(service, api, load):
    def is_healthy_and(condition):
        assert api.http.get("/health").is_success
        return condition

    service.autoscaling |= {"min_replicas": 0, "downscale_delay_s": 10, "look_back_period_s": 12}
    service.submit()
    wait_for(lambda: is_healthy_and(not service.replica_ids("Replica")))
    service.release_when_idle(*service.workers)
    assert is_healthy_and(not service.replica_ids("Replica"))

    with load.running():
        service.add_worker_when_needed()
        wait_for(lambda: is_healthy_and(api.replicas()))
