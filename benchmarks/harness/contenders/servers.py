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
from itertools import chain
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
    """A server in a subprocess. The constructor returns once it is healthy."""

    def __init__(self, *command: object) -> None:
        (port,) = free_ports(1)
        self.url = f"http://127.0.0.1:{port}"
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.launched = time.perf_counter()
        secrets = ("_API_KEY", "_ADMIN_KEY")
        self._process = subprocess.Popen(
            [*map(str, command), "--host", "127.0.0.1", "--port", str(port)],
            env={name: value for name, value in os.environ.items() if not name.endswith(secrets)},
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
        """Ask the server to stop, and then kill whatever is left of it."""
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
        """GET `path`, or POST `body` to it. Any failure, a refusal too, is an `OSError`."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        with _NO_PROXY.open(request, timeout=timeout) as response:
            return response.read().decode()

    def send(self, calls: Sequence[Call], concurrency: int | None = None) -> list[Reply]:
        """Run the calls. Each must get all of its tokens, or the figures would not compare."""

        async def run() -> list[Reply]:
            async with Client(self.url) as client:
                return await client.run(calls, concurrency)

        replies = asyncio.run(run())
        for reply in replies:
            if reply.error or reply.num_tokens != reply.call.max_tokens:
                reason = reply.error or f"it gave {reply.num_tokens} tokens"
                raise self._failure(f"failed a request: {reason}")
        return replies

    def tokens_per_second(self, calls: Sequence[Call]) -> float:
        return Summary.of(self.send(calls)).tokens_per_second

    def _failure(self, what: str) -> SystemExit:
        self._log.seek(0)
        log = self._log.read()[-3000:].decode(errors="replace")
        return SystemExit(f"{type(self).__name__} {what}. Its log ends:\n{log}")


class Memory(NamedTuple):
    """What a server holds in memory, apart from its pools."""

    worker: int
    """The largest worker's resident bytes beyond its pool."""
    others: int
    """The bytes of all other processes, with shared pages counted once."""


class LoraServe(Server):
    """`lora-serve serve` on a model, with some flags."""

    def __init__(self, *flags: object, model: str = MODEL, checkout: Path | None = None) -> None:
        """`checkout` holds another version of the code, to run in place of the installed one."""
        command = [Path(sysconfig.get_path("scripts"), "lora-serve"), "serve", model, *flags]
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

    def workers(self) -> list[psutil.Process]:
        """Return the workers' processes: only live descendants, whatever pids are reported."""
        reported = {shard["pid"] for replica in self.replicas() for shard in replica["shards"]}
        return [process for process in family(self.pid) if process.pid in reported]

    def pool_bytes(self) -> int:
        parsed = text_string_to_metric_families(self.fetch("/metrics"))
        metrics = {metric.name: metric for metric in parsed}
        return int(metrics["lora_serve_pool_bytes"].samples[0].value)

    def memory(self) -> Memory:
        workers = self.workers()
        if not workers:
            raise LookupError("no worker is running")
        pool_bytes = self.pool_bytes()
        other_bytes = 0
        for process in family(self.pid):
            if process not in workers:
                with contextlib.suppress(psutil.NoSuchProcess):
                    other_bytes += process.memory_full_info().pss
        worker_bytes = max(resident_beyond(worker, pool_bytes) for worker in workers)
        return Memory(worker_bytes, other_bytes)


class LlamaServer(Server):
    """llama-server with its defaults, but for a slot for each request and room for them all."""

    def __init__(
        self, adapters: AdapterSet, num_slots: int, context_len: int, gguf: Path | None = None
    ) -> None:
        """`gguf` is the base's file, if that is not the one in float16."""
        self._names = adapters.names
        options = {
            "--model": gguf or llama_build.gguf_model(adapters.model),
            "--lora": ",".join(map(str, llama_build.gguf_adapters(adapters))),
            "--parallel": num_slots,
            "--ctx-size": num_slots * context_len,
        }
        super().__init__(llama_build.server_binary(), *chain.from_iterable(options.items()))

    def send(self, calls: Sequence[Call], concurrency: int | None = None) -> list[Reply]:
        scaled = [
            replace(call, extra={**call.extra, "lora": self._scales(call.model)}) for call in calls
        ]
        return super().send(scaled, concurrency)

    def _scales(self, model: str) -> list[dict[str, float]]:
        """Turn one adapter on. Without such a list, llama-server would apply all at once."""
        return [{"id": i, "scale": float(name == model)} for i, name in enumerate(self._names)]
