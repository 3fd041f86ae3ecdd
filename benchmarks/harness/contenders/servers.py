"""The HTTP servers under test, each a subprocess on loopback."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sysconfig
import tempfile
import time
import urllib.request
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import psutil
from prometheus_client.parser import text_string_to_metric_families

from lora_serve.cluster.launch.embedded import free_ports
from lora_serve.commands.bench.client import Client
from lora_serve.commands.bench.stream import Reply
from lora_serve.commands.bench.summary import Summary
from lora_serve.commands.bench.workloads import Call

from ..inputs import MODEL, AdapterSet
from . import llama_build
from .processes import family, resident_beyond, signal_all

START_SECONDS = 600
STOP_SECONDS = 60
_NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    """Runs from construction, which returns once it is healthy, until `close`."""

    def __init__(self, *command: object) -> None:
        (port,) = free_ports(1)
        self.url = f"http://127.0.0.1:{port}"
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.launched = time.perf_counter()
        keys = "_API_KEY", "_ADMIN_KEY"
        self._process = subprocess.Popen(
            [*map(str, command), "--host", "127.0.0.1", "--port", str(port)],
            env={name: value for name, value in os.environ.items() if not name.endswith(keys)},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self.pid = self._process.pid
        try:
            self.wait_until_healthy()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        processes = family(self.pid)
        signal_all(processes, signal.SIGCONT)
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(STOP_SECONDS)
        signal_all(processes, signal.SIGKILL)
        self._process.wait()
        self._log.close()

    def wait_until_healthy(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                self.fetch("/health", timeout=5)
                return
            time.sleep(0.1)
        raise self._failure("is not healthy")

    def fetch(self, path: str, body: dict[str, Any] | None = None, timeout: float = 120) -> str:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        with _NO_PROXY.open(request, timeout=timeout) as response:
            return response.read().decode()

    def send(self, calls: Sequence[Call], concurrency: int | None = None) -> list[Reply]:
        """Every call must get all of its tokens, or the figures would not compare."""

        async def run() -> list[Reply]:
            async with Client(self.url) as client:
                return await client.run(calls, concurrency)

        replies = asyncio.run(run())
        for reply in replies:
            if reply.error or reply.tokens != reply.call.max_tokens:
                raise self._failure(
                    f"failed a request: {reply.error or f'it gave {reply.tokens} tokens'}"
                )
        return replies

    def tokens_per_second(self, calls: Sequence[Call]) -> float:
        return Summary.of(self.send(calls)).tokens_per_second

    def _failure(self, what: str) -> SystemExit:
        self._log.seek(0)
        log = self._log.read()[-3000:].decode(errors="replace")
        return SystemExit(f"{type(self).__name__} {what}. Its log ends:\n{log}")


class Memory(NamedTuple):
    shard: int
    """The largest shard's resident bytes beyond its pool."""
    others: int
    """The bytes of all other processes, with shared pages counted once."""


class LoraServe(Server):
    def __init__(self, *flags: object, checkout: Path | None = None) -> None:
        """`checkout` holds another version of the source, to run in place of the one that is installed."""
        command = [Path(sysconfig.get_path("scripts"), "lora-serve"), "serve", MODEL, *flags]
        if checkout:
            # Ray's workers import from the working directory first.
            root = checkout.resolve()
            command = ["env", "-C", root, f"PYTHONPATH={root}:{root}/kernels", *command]
        super().__init__(*command)

    def load(self, name: str, path: Path, **options: bool) -> None:
        self.fetch("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(path), **options})

    def unload(self, name: str) -> None:
        self.fetch("/v1/unload_lora_adapter", {"lora_name": name})

    def replicas(self) -> list[dict[str, Any]]:
        return json.loads(self.fetch("/v1/placement"))["replicas"]

    def shards(self) -> list[psutil.Process]:
        """Only live processes that descend from this server, whatever pids it reports."""
        reported = {shard["pid"] for replica in self.replicas() for shard in replica["shards"]}
        return [process for process in family(self.pid) if process.pid in reported]

    def pool_bytes(self) -> int:
        metrics = {
            metric.name: metric for metric in text_string_to_metric_families(self.fetch("/metrics"))
        }
        return int(metrics["lora_serve_pool_bytes"].samples[0].value)

    def memory(self) -> Memory:
        if not (shards := self.shards()):
            raise LookupError("no shard is running")
        pool_bytes, others = self.pool_bytes(), 0
        for process in family(self.pid):
            with contextlib.suppress(psutil.NoSuchProcess):
                others += 0 if process in shards else process.memory_full_info().pss
        return Memory(max(resident_beyond(shard, pool_bytes) for shard in shards), others)


class LlamaServer(Server):
    """Default settings, but for a slot for each request and a context that holds them."""

    def __init__(self, adapters: AdapterSet, slots: int, slot_tokens: int) -> None:
        self._names = adapters.names
        super().__init__(
            llama_build.server_binary(),
            *("--model", llama_build.gguf_model()),
            *("--lora", ",".join(map(str, llama_build.gguf_adapters(adapters)))),
            *("--parallel", slots, "--ctx-size", slots * slot_tokens),
        )

    def send(self, calls: Sequence[Call], concurrency: int | None = None) -> list[Reply]:
        return super().send(
            [replace(call, extra=self._scales(call.model)) for call in calls], concurrency
        )

    def _scales(self, model: str) -> dict[str, Any]:
        # With no list, it would apply every adapter at once.
        return {
            "lora": [{"id": i, "scale": float(name == model)} for i, name in enumerate(self._names)]
        }
