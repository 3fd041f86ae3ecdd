"""Real servers for tests: `lora-serve serve`, or `serve run`, in a process of its own."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from benchmarks.harness.kuberay.cluster import loopback_environment
from lora_serve.cluster.launch.embedded import free_ports

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[2]


def free_port():
    return free_ports(1)[0]


def eventually(condition, seconds=60):
    """Wait for `condition` to give something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.1)
    return value


class Server:
    """A client of a server's API, with a view of its processes and its log."""

    def __init__(self, process, log, port, key=None):
        self.process = process
        self.port = port
        self._log = log
        self.url = f"http://127.0.0.1:{port}"
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self.http = httpx.Client(
            base_url=self.url, headers=headers, timeout=180, limits=limits, trust_env=False
        )
        self._seen = set()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def wait_until_ready(self, replicas=1):
        def ready():
            assert self.process.poll() is None, self.log
            with suppress(httpx.TransportError):
                if self.http.get("/health").is_success:
                    return replicas == 1 or len(self.replicas()) == replicas
            return False

        eventually(ready, 400)
        self.processes()

    def processes(self):
        """List every process that it has started and that still runs, orphans included."""
        with suppress(psutil.NoSuchProcess):
            self._seen.update(psutil.Process(self.process.pid).children(recursive=True))
        return [process for process in self._seen if is_alive(process)]

    def actors(self, name):
        """List the processes of the Ray actors, or the Serve deployment, of this name."""
        pattern = re.compile(rf"ray::(\S+:)?{name}\b")
        return [process for process in self.processes() if pattern.match(_title(process))]

    def process_named(self, name):
        (process,) = (process for process in self.processes() if process.name() == name)
        return process

    def replicas(self):
        reply = self.http.get("/v1/placement")
        return reply.json()["replicas"] if reply.is_success else []

    def post(self, route, **body):
        return self.http.post(f"/v1/{route}", json=body)

    def load(self, name, path, **options):
        return self.post("load_lora_adapter", lora_name=name, lora_path=str(path), **options)

    def unload(self, name):
        return self.post("unload_lora_adapter", lora_name=name)

    def models(self):
        return {model["id"] for model in self.http.get("/v1/models").json()["data"]}

    def bits(self, model, prompt=(1, 2, 3), max_tokens=4, **options):
        """Complete a prompt, and return the reply's tokens, each with its log-probability."""
        reply = self.post("completions", **request(model, prompt, max_tokens, **options))
        assert reply.is_success, reply.text
        return bits_of(reply.json())

    def stream(self, model, prompt=(1, 2, 3), max_tokens=4, **options):
        body = request(model, prompt, max_tokens, stream=True, **options)
        with self.http.stream("POST", "/v1/completions", json=body) as reply:
            assert reply.is_success, reply.read()
            for line in reply.iter_lines():
                if line.startswith("data: {"):
                    yield from bits_of(json.loads(line.removeprefix("data: ")))

    def kill(self):
        for process in [*self.processes(), self.process]:
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()


def request(model, prompt, max_tokens, **options):
    """Make the body of a greedy completion that reports its token ids and log-probabilities."""
    settings = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    return {"model": model, "prompt": list(prompt), "max_tokens": max_tokens} | settings | options


def all_at_once(call, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(call, items))


def is_alive(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _title(process):
    with suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def bits_of(reply):
    assert "error" not in reply, reply
    choice = reply["choices"][0]
    logprobs = (choice.get("logprobs") or {}).get("token_logprobs", [])
    return list(zip(choice.get("token_ids") or [], logprobs, strict=True))


@contextmanager
def running(command, port, *, env=None, key=None, own_ray=False):
    """Run a command that serves on `port`. With `own_ray`, it starts Ray without our launcher."""
    with tempfile.TemporaryDirectory(prefix="t", ignore_cleanup_errors=True) as scratch:
        variables = os.environ | {
            "HF_HUB_OFFLINE": "1",
            "GOMP_SPINCOUNT": "0",
            "RAY_TMPDIR": scratch,
            "TMPDIR": scratch,
        }
        if own_ray:
            variables |= loopback_environment(scratch)
        variables |= env or {}
        log = Path(scratch, "log")
        with log.open("w") as output:
            process = subprocess.Popen(
                list(map(str, command)),
                stdout=output,
                stderr=output,
                env=variables,
                cwd=ROOT,
                start_new_session=True,
            )
        server = Server(process, log, port, key)
        try:
            yield server
        finally:
            print(server.log[-6000:])
            server.kill()


@contextmanager
def serving(model, *flags, replicas=1, port=None, **options):
    """Run `lora-serve serve` for a tiny model, whose name is then "base"."""
    port = port or free_port()
    command = [BIN / "lora-serve", "serve", model, "--port", port, "--replicas", replicas]
    command += ["--served-model-name", "base", "--dtype", "float32", "--pool-memory", "32MiB"]
    command += flags
    with running(command, port, **options) as server:
        server.wait_until_ready(replicas)
        yield server


def refused_start(model, *flags, **options):
    """Return the log of a `lora-serve serve` that exits with 1 by itself."""
    port = free_port()
    command = [BIN / "lora-serve", "serve", model, "--port", port, *flags]
    with running(command, port, **options) as server:
        assert server.process.wait(300) == 1
        return server.log


def press_ctrl_c(server):
    """Signal the whole process group, as a terminal does."""
    os.killpg(server.process.pid, signal.SIGINT)
