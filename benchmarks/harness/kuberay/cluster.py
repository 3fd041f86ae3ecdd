"""Plays KubeRay's operator and Ray's autoscaler, over real Ray nodes on loopback.

The variables, labels, GPUs and Serve config are the manifests'. What differs is what one machine
forces: ports, folders, the number of CPUs, and a small model on the CPU backend.
"""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import httpx
import yaml

from lora_serve.cluster.launch.embedded import free_ports

from .manifests import HEAD, SERVICE, WORKERS, Fields, container_of, deployment_of
from .pod import NAME_LABEL, RAY, Pod

T = TypeVar("T")

ADMIN_KEY = "the admin key"
PATIENCE_SECONDS = 600
_NUM_START_ATTEMPTS = 3
_SECRETS = {"LORA_SERVE_API_KEY": "the api key", "LORA_SERVE_ADMIN_KEY": ADMIN_KEY}
_NUM_GPUS = container_of(WORKERS)["resources"]["limits"]["nvidia.com/gpu"]


def wait_for(condition: Callable[[], T | None]) -> T:
    """Wait for `condition` to give something true, and return that."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} is false after {PATIENCE_SECONDS} s")
        time.sleep(1)
    return value


def loopback_environment(home: str | Path) -> dict[str, str]:
    """Keep Ray's own commands, which do not go through our launcher, on loopback.

    A head node asks the cloud metadata addresses which cloud it is on, unless its home folder has
    this file. With usage statistics off it still reports that they are, unless it has no URL.
    """
    (Path(home) / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
        "HOME": str(home),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": os.urandom(16).hex(),
    }


class RayService:
    """A head, its worker pods, and the Serve config that the operator submits."""

    def __init__(self, folder: Path, logs: Path, variables: dict[str, str]) -> None:
        self._folder = folder
        self._logs = logs
        self._pods: list[Pod] = []
        self._variables = loopback_environment(folder) | _SECRETS
        self._variables |= {
            "HF_HUB_OFFLINE": "1",
            "RAY_TMPDIR": str(folder),
            "TMPDIR": str(folder),
            # The pods share this machine's cores, and Serve would take a slow proxy for a dead one.
            "GOMP_SPINCOUNT": "0",
            "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "60",
        }
        self._variables |= variables

    @property
    def workers(self) -> list[Pod]:
        """The worker pods that have not ended, the oldest first."""
        return [pod for pod in self._pods if pod.is_running and pod is not self.head]

    def start(self, args: Fields) -> None:
        """Start the head, and read `serveConfigV2`, with other `args`."""
        gcs_port, dashboard_port, client_port = free_ports(3)
        self._address = f"--address=127.0.0.1:{gcs_port}"
        self._dashboard = httpx.Client(
            base_url=f"http://127.0.0.1:{dashboard_port}/api",
            headers={"Authorization": f"Bearer {self._variables['RAY_AUTH_TOKEN']}"},
            timeout=120,
            trust_env=False,
        )
        flags = ["--head", "--no-monitor", f"--port={gcs_port}"]
        flags += [f"--dashboard-port={dashboard_port}", f"--ray-client-server-port={client_port}"]
        self.head = self._start_pod(HEAD, flags)
        self.config = _serve_config(self.head.port, args)
        self.args: Fields = self.config["applications"][0]["args"]
        self.autoscaling: Fields = deployment_of(self.config, "Replica")["autoscaling_config"]

    def close(self) -> None:
        for pod in self._pods:
            pod.kill()

    def submit(self, **changes: Any) -> None:
        """Submit `self.config`. `changes` to its `args` hold for this once."""
        (app,) = self.config["applications"]
        config = self.config | {"applications": [app | {"args": self.args | changes}]}
        self._dashboard.put("/serve/applications/", json=config).raise_for_status()

    def application(self) -> Fields:
        (app,) = self._dashboard.get("/serve/applications/").json()["applications"].values()
        return app

    def replica_ids(self, deployment: str, state: str | None = None) -> set[str]:
        """Return the ids of a deployment's Serve replicas. During a build, Serve lists none."""
        replicas = self.application()["deployments"].get(deployment, {}).get("replicas", [])
        return {each["replica_id"] for each in replicas if state in (None, each["state"])}

    def wait_until_running(self) -> None:
        def is_running() -> bool:
            app = self.application()
            if app["status"] == "DEPLOY_FAILED":
                raise RuntimeError(f"the application has failed: {app}")
            return app["status"] == "RUNNING"

        wait_for(is_running)

    def wait_for_failure(self) -> str:
        """Wait until Serve gives the config up, and return the reasons."""
        wait_for(lambda: self.application()["status"] == "DEPLOY_FAILED")
        app = self.application()
        return "\n".join(part["message"] for part in (app, *app["deployments"].values()))

    def add_worker_when_needed(self) -> Pod:
        """Add a pod once a replica finds no room, as the autoscaler does."""
        wait_for(lambda: any(each["state"] == "PENDING" for each in self._list("placement_groups")))
        return self._start_pod(WORKERS, [self._address, f"--num-gpus={_NUM_GPUS}"])

    def release_when_idle(self, pod: Pod) -> None:
        """Remove a pod by the autoscaler's request, which Ray refuses until the node is idle."""
        command = [*RAY, "drain-node", self._address, f"--node-id={self._node_id(pod)}"]
        command += ["--reason=DRAIN_NODE_REASON_IDLE_TERMINATION", "--reason-message=idle"]

        def is_accepted() -> bool:
            environment = os.environ | self._variables
            return subprocess.run(command, env=environment, capture_output=True).returncode == 0

        wait_for(lambda: not self.actors_on(pod) and is_accepted())
        pod.terminate()
        pod.wait_for_end()

    def actors_on(self, pod: Pod) -> list[str]:
        """List the classes of a pod's living actors, as Ray has them."""
        node_id = self._node_id(pod)
        living = (actor for actor in self._list("actors") if actor["state"] == "ALIVE")
        return sorted(actor["class_name"] for actor in living if actor["node_id"] == node_id)

    def _node_id(self, pod: Pod) -> str | None:
        ids = {node["labels"][NAME_LABEL]: node["node_id"] for node in self._list("nodes")}
        return ids.get(pod.name)

    def _list(self, kind: str) -> list[Fields]:
        reply = self._dashboard.get(f"/v0/{kind}", params={"limit": 10_000}).raise_for_status()
        return reply.json()["data"]["result"]["result"]

    def _start_pod(self, group: Fields, flags: list[str]) -> Pod:
        """Start a pod, and another if it ends first: Ray gives its agents only seconds to start."""
        for _ in range(_NUM_START_ATTEMPTS):
            name = f"{group.get('groupName', 'head')}-{len(self._pods)}"
            log = self._logs / f"{name}.log"
            pod = Pod(group, flags, self._variables, self._folder / name, log)
            self._pods.append(pod)
            wait_for(partial(self._has_joined_or_ended, pod))
            if pod.is_running:
                return pod
            pod.kill()
        raise RuntimeError(f"{pod.name} has ended:\n{pod.log[-3000:]}")

    def _has_joined_or_ended(self, pod: Pod) -> bool:
        pod.processes()  # so that they are known if it ends
        with suppress(httpx.HTTPError):
            if self._node_id(pod):
                return True
        return not pod.is_running


@contextmanager
def ray_service(
    args: Fields, logs: Path, variables: dict[str, str] | None = None
) -> Iterator[RayService]:
    """Run a head, to which nothing is submitted yet. Each pod's output goes to a file in `logs`."""
    with ExitStack() as cleanup:
        # Sockets go in this folder, and their paths must be short.
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        service = RayService(Path(folder), logs, variables or {})
        cleanup.callback(service.close)
        service.start(args)
        yield service


def _serve_config(port: int, args: Fields) -> Fields:
    config = yaml.safe_load(SERVICE["serveConfigV2"])
    config["http_options"] = {"host": "127.0.0.1", "port": port}
    (app,) = config["applications"]
    app["args"] |= {"kernel_backend": "cpu", "tensor_parallel_size": 1} | args
    # The CPU backend asks for no GPU, so the replica's own bundle takes those of a pod.
    bundles = [{"CPU": 0.1, "GPU": _NUM_GPUS}, {"CPU": 0.1}]
    deployment_of(config, "Replica")["placement_group_bundles"] = bundles
    return config
