"""`lora-serve serve`: from the settings to a running server, and back to no process at all."""

import asyncio
import ipaddress
import json
import logging
import math
import os
import re
import shlex
import signal
import socket
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

import psutil

from lora_serve.cluster.launch import embedded, reaper, watchdog
from lora_serve.cluster.launch.imports import import_transformers_without_torch, without_collection
from lora_serve.cluster.setup import Setup
from lora_serve.config import ServerConfig
from lora_serve.errors import ConfigError, UnavailableError
from lora_serve.registry.folders import AdapterFolders

APPLICATION = "lora-serve"
_HEALTHY_SECONDS = 60


def serve_forever(config: ServerConfig, host: str, port: int, ray_address: str | None) -> None:
    """Returns after Ctrl-C or SIGTERM, once running requests have ended. A second signal cuts them."""
    _require_free_port(host, port)
    with ExitStack() as cleanup, suppress(KeyboardInterrupt):
        # HAProxy's socket paths must be short, and $TMPDIR need not be.
        sockets = tempfile.mkdtemp(prefix="lora-", dir="/tmp")
        scratch = tempfile.mkdtemp(prefix="lora-serve-")
        cleanup.enter_context(reaper.sweeping(sockets, scratch))
        keyless = _is_loopback(host) and not config.api_key
        state_dir = config.state_dir or scratch
        with without_collection():
            _say(f"Reading {config.model}")
            import_transformers_without_torch()
            setup = Setup.of(
                config.model_copy(update={"keyless_admin": keyless, "state_dir": state_dir})
            )
            if not ray_address:
                _require_memory(config)
                AdapterFolders(config.adapter_dir)
                setup.base.folder(weights=True)
                embedded.configure(Path(sockets))
            _say(f"Connecting to Ray at {ray_address}" if ray_address else "Starting Ray")
            _start_ray(config, ray_address, cleanup)
        _say(
            "Loading the model and warming up. A first start also compiles the kernels, for about a minute"
        )
        _deploy(setup, host, port, cleanup, is_embedded=not ray_address)
        url = _url(host, port)
        _announce(config, url, is_embedded=not ray_address)
        try:
            while True:
                signal.pause()
        finally:
            _say("Finishing the running requests. Ctrl-C again cuts them")


def _start_ray(config: ServerConfig, address: str | None, cleanup: ExitStack) -> None:
    import ray

    from lora_serve.cluster.app import ACTOR_CPUS

    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
    cleanup.callback(_stop_ray)
    if address:
        try:
            ray.init(address, logging_level=logging.WARNING)
        except (ConnectionError, ValueError) as error:
            raise ConfigError(f"cannot reach Ray at {address}: {error}") from None
    else:
        # Twice what the actors ask for, so that a replacement can start while the old one drains.
        cpus = math.ceil(2 * ACTOR_CPUS * (2 + config.replicas * (1 + config.tensor_parallel_size)))
        with embedded.without_helpers():
            ray.init(
                "local",
                num_cpus=cpus if cpus > (os.cpu_count() or 1) else None,
                include_dashboard=False,
                object_store_memory=2**28,
                logging_level=logging.WARNING,
            )
        cleanup.enter_context(watchdog.exiting_on(watchdog.watch_embedded_cluster()))
        _require_gpus(config, ray.cluster_resources().get("GPU", 0))
    # Ray's own handler exits without draining, and a shell starts background jobs with SIGINT ignored.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)


def _stop_ray() -> None:
    import ray

    with reaper.ending_descendants():
        ray.shutdown()


def _require_memory(config: ServerConfig) -> None:
    """Refuse a CPU pool that the machine cannot hold, before the half minute that a start takes."""
    may_use_gpus = config.kernel_backend != "cpu" and os.path.exists("/dev/nvidiactl")
    if may_use_gpus or not config.pool_memory:
        return
    memory = psutil.virtual_memory()
    asked = f"--pool-memory is {config.pool_memory / 2**30:.1f} GiB"
    present = f"this machine has {memory.total / 2**30:.1f} GiB, {memory.available / 2**30:.1f} of them free"
    if config.pool_memory > memory.total:
        raise ConfigError(f"{asked}, but {present}")
    num_shards = config.replicas * config.tensor_parallel_size
    if config.pool_memory * num_shards > memory.available:
        _say(f"Memory may run out as the pools fill: {asked}, times {num_shards}, and {present}")


def _require_gpus(config: ServerConfig, present: float) -> None:
    """Serve would wait for them for ever."""
    from lora_serve.cluster.app import uses_gpus

    needed = config.replicas * config.tensor_parallel_size
    if uses_gpus(config.kernel_backend) and needed > present:
        raise ConfigError(
            f"every shard needs a GPU: that is {needed}, and this machine has {present:.0f}"
        )


def _deploy(setup: Setup, host: str, port: int, cleanup: ExitStack, *, is_embedded: bool) -> None:
    from ray import serve
    from ray.serve.context import _get_global_client

    from lora_serve.cluster.app import assemble

    if running := _get_global_client(raise_if_no_controller_running=False):
        # Serve would ignore our address, and the admin routes would be open wherever it does listen.
        if (found := (running.http_config.host, running.http_config.port)) != (host, port):
            raise ConfigError(
                "Serve already listens on this cluster: give --host {} --port {}".format(*found)
            )
    else:
        if not is_embedded:
            cleanup.callback(serve.shutdown)
        with embedded.without_waiting_for_proxies():
            serve.start(
                http_options={"host": host, "port": port}, logging_config={"log_level": "WARNING"}
            )
    cleanup.callback(reaper.close_proxies if is_embedded else _delete_application)
    watching = cleanup.enter_context(
        ExitStack()
    )  # it outlasts the drain, and ends before the deletion
    cleanup.callback(_drain)
    try:
        serve.run(assemble(setup, start_attempts=1), name=APPLICATION)
    except RuntimeError as error:
        deployments = serve.status().applications[APPLICATION].deployments.values()
        report = "\n".join([str(error), *(deployment.message for deployment in deployments)])
        causes = re.findall(r"lora_serve\.errors\.\w+: (.+)", report)
        raise ConfigError(causes[-1] if causes else report) from None
    if not is_embedded:
        watching.enter_context(watchdog.exiting_on(watchdog.watch_application(APPLICATION)))


def _drain() -> None:
    """Let running requests finish. Deleting the application would do that too, but answer new ones 404."""
    from ray import serve

    from lora_serve.cluster.deployments.controller import DRAIN_SECONDS
    from lora_serve.cluster.transport.controller_client import PEER_FAILURES

    application = serve.status().applications.get(APPLICATION)
    ingress = application and application.deployments.get("Ingress")
    if not ingress or "RUNNING" not in ingress.replica_states:
        return
    controller: Any = serve.get_deployment_handle("Controller", APPLICATION)

    async def call(method: str) -> None:
        await getattr(controller, method).remote()

    # With the embedded cluster's settings a handle needs an event loop, and goes on calling back into it.
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    for method, timeout in ("drain", DRAIN_SECONDS + 5), ("close", 5):
        with suppress(KeyboardInterrupt, TimeoutError, *PEER_FAILURES):
            asyncio.run_coroutine_threadsafe(call(method), loop).result(timeout)


def _delete_application() -> None:
    from ray import serve

    with suppress(KeyboardInterrupt, TimeoutError):
        serve.delete(APPLICATION)


def _require_free_port(host: str, port: int) -> None:
    """HAProxy would share a port with another server in silence."""
    try:
        socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        ).close()
    except (OSError, OverflowError) as error:
        raise ConfigError(f"cannot listen on {host} port {port}: {error}") from None


def _is_loopback(host: str) -> bool:
    return all(
        ipaddress.ip_address(found[4][0]).is_loopback for found in socket.getaddrinfo(host, None)
    )


def _url(host: str, port: int) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _announce(config: ServerConfig, url: str, *, is_embedded: bool) -> None:
    """Say that the server is up, once it is."""
    if _becomes_healthy(url):
        _say(f"Serving at {url}. Try:\n\n  {_example_request(config, url)}\n")
    elif is_embedded:
        raise UnavailableError(
            f"the model is loaded, but {url}/health gave no 200 in {_HEALTHY_SECONDS} s"
        )
    else:
        _say(f"Deployed, but {url}/health gives no 200 from here. Try it on a node of the cluster")


def _becomes_healthy(url: str) -> bool:
    deadline = time.monotonic() + _HEALTHY_SECONDS
    while time.monotonic() < deadline:
        with suppress(OSError), build_opener(ProxyHandler({})).open(f"{url}/health", timeout=5):
            return True
        time.sleep(0.1)
    return False


def _example_request(config: ServerConfig, url: str) -> str:
    folders = (
        AdapterFolders(config.adapter_dir).names()
        if os.path.isdir(config.adapter_dir or "")
        else ()
    )
    model = min([*config.lora_modules, *folders], default=config.base_name)
    body = json.dumps({"model": model, "prompt": "The capital of France is", "max_tokens": 16})
    key = ' -H "Authorization: Bearer $LORA_SERVE_API_KEY"' if config.api_key else ""
    return (
        f"curl {url}/v1/completions -H 'Content-Type: application/json'{key} -d {shlex.quote(body)}"
    )


def _say(message: str) -> None:
    print(f"[lora-serve] {message}", file=sys.stderr, flush=True)
