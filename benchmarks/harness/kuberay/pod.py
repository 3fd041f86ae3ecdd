"""A pod's stand-in: one `ray start`, with its group's variables, labels and grace period."""

import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from lora_serve.cluster import ray_compat
from lora_serve.cluster.launch.embedded import free_ports

from ..contenders.processes import family, signal_all
from .manifests import Fields, variables_of

RAY = [sys.executable, "-P", str(Path(__file__).with_name("ray_on_loopback.py"))]
NAME_LABEL = "pod"
"""Tells the nodes apart. `--node-name` would not do, since Serve takes that for a host."""


class Pod:
    """A Ray node. It has a folder and ports of its own, which a real pod would not need."""

    def __init__(
        self, group: Fields, flags: list[str], variables: dict[str, str], folder: Path, log: Path
    ) -> None:
        self.name = folder.name
        self.log_file = log
        self.port, agent_port, *proxy_ports = free_ports(2 + ray_compat.NUM_PROXY_PORTS)
        self._grace_seconds = group["template"]["spec"]["terminationGracePeriodSeconds"]
        self._seen: set[psutil.Process] = set()

        labels = group["labels"] | {NAME_LABEL: self.name}
        command = [*RAY, "start", "--block", *flags]
        command += ["--labels=" + ",".join(f"{name}={value}" for name, value in labels.items())]
        command += [f"--{name}={value}" for name, value in group["rayStartParams"].items()]
        command += [f"--dashboard-agent-listen-port={agent_port}"]
        command += ["--num-cpus=1", f"--object-store-memory={2**27}"]
        command += ["--min-worker-port=0", "--max-worker-port=0"]

        folder.mkdir()
        environment = os.environ | variables_of(group) | variables
        environment |= ray_compat.proxy_settings(folder, proxy_ports)
        environment["RAY_SERVE_WORKER_PROXY_HTTP_PORT"] = str(self.port)
        # KubeRay has a shell run the command, and the pod's SIGTERM goes to that process.
        script = f"ulimit -n $(ulimit -Hn); {shlex.join(command)}"
        with log.open("a") as output:
            self.process = subprocess.Popen(
                ["bash", "-c", script],
                env=environment,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def log(self) -> str:
        """What `kubectl logs` would show."""
        return self.log_file.read_text(errors="replace")

    @property
    def is_running(self) -> bool:
        return self.process.poll() is None

    def processes(self) -> list[psutil.Process]:
        """List the processes that it has started and that still run, the oldest first."""
        if self.is_running:
            self._seen.update(family(self.process.pid))
        self._seen = {process for process in self._seen if process.is_running()}
        return sorted(self._seen, key=psutil.Process.create_time)

    def actors(self, name: str) -> list[psutil.Process]:
        """List the processes of the Ray actors, or the Serve deployment, of this name."""
        pattern = re.compile(rf"ray::(\S+:)?{name}\b")
        return [process for process in self.processes() if pattern.match(_title(process))]

    def terminate(self) -> None:
        """Do what the kubelet does when the pod is deleted."""
        self.processes()
        self.process.terminate()

    def wait_for_end(self) -> None:
        """Wait for a terminated pod, and fail if it outlasts its grace period."""
        self.process.wait(self._grace_seconds)
        self.kill()

    def power_off(self) -> None:
        """Stop every process, so that the pod closes no connection, as when its node is lost."""
        signal_all(self.processes(), signal.SIGSTOP)

    def kill(self) -> None:
        signal_all(self.processes(), signal.SIGKILL)
        self.process.wait()


def _title(process: psutil.Process) -> str:
    with suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""
