"""`lora-serve serve`: from the settings to a running server, and back to no process at all.

Each stage pushes what undoes it onto one `ExitStack`, so the shutdown is the start in reverse. Ray
is imported inside the functions, because it reads the embedded cluster's settings on import.
"""

import asyncio
import ipaddress
import logging
import math
import re
import signal
import socket
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from lora_serve.cluster import ray_compat
from lora_serve.cluster.background import start_event_loop
from lora_serve.cluster.launch import embedded, preflight, reaper, watchdog
from lora_serve.cluster.launch.announce import announce, say
from lora_serve.cluster.launch.imports import import_transformers_without_torch, without_collection
from lora_serve.cluster.setup import Setup
from lora_serve.cluster.transport.peer import PeerLostError
from lora_serve.config import ServerConfig
from lora_serve.errors import ConfigError
from lora_serve.registry.sources.folders import AdapterFolders

APPLICATION = "lora-serve"
_CLOSE_SECONDS = 5


def serve_forever(config: ServerConfig, host: str, port: int, ray_address: str | None) -> None:
    """Serve until Ctrl-C or SIGTERM, and let running requests end. A second signal cuts them.

    Call it within `launcher_log`.
    """
    is_embedded = not ray_address
    preflight.require_free_port(host, port)
    with ExitStack() as cleanup, suppress(KeyboardInterrupt):
        # HAProxy's socket paths must be short, and $TMPDIR need not be.
        socket_folder = tempfile.mkdtemp(prefix="lora-", dir="/tmp")
        scratch = tempfile.mkdtemp(prefix="lora-serve-")
        cleanup.enter_context(reaper.removing_at_exit(socket_folder, scratch))

        with without_collection():
            say(f"Reading {config.model}")
            setup = _make_setup(config, host, scratch)
            if ray_address:
                _connect_to_ray(ray_address, cleanup)
            else:
                _start_embedded_ray(setup, Path(socket_folder), cleanup)
        _interrupt_on_signals()

        say(
            "Loading the model and warming up. "
            "A first start also compiles the kernels, for about a minute"
        )
        _start_serve(host, port, cleanup, is_embedded=is_embedded)
        _deploy(setup, cleanup, is_embedded=is_embedded)
        announce(config, host, port, is_embedded=is_embedded)
        try:
            while True:
                signal.pause()
        finally:
            say("Finishing the running requests. Ctrl-C again cuts them")


def _make_setup(config: ServerConfig, host: str, scratch: str) -> Setup:
    """Add the settings that only the launcher can decide, and read the model's config."""
    import_transformers_without_torch()
    decided = {
        "keyless_admin": _is_loopback(host) and not config.api_key,
        "state_dir": config.state_dir or scratch,
    }
    return Setup.of(config.model_copy(update=decided), has_launcher=True)


def _connect_to_ray(address: str, cleanup: ExitStack) -> None:
    import ray

    say(f"Connecting to Ray at {address}")
    cleanup.callback(_stop_ray)
    try:
        ray.init(address, logging_level=logging.WARNING)
    except (ConnectionError, ValueError) as error:
        raise ConfigError(f"cannot reach Ray at {address}: {error}") from None


def _start_embedded_ray(setup: Setup, socket_folder: Path, cleanup: ExitStack) -> None:
    config = setup.config
    # This machine is the whole cluster, so whatever it lacks can be reported before Ray starts.
    preflight.require_memory(config)
    preflight.require_modules(config)
    preflight.require_state_dir(setup.state_dir)
    AdapterFolders(config.adapter_dir)  # refuses one that is no folder
    setup.base.folder(weights=True)  # downloads them

    say("Starting Ray")
    embedded.configure(socket_folder)
    from lora_serve.cluster.app import ACTOR_CPUS

    # An ingress, the controller, and each replica with its workers.
    num_actors = 2 + config.replicas * (1 + config.tensor_parallel_size)
    cleanup.callback(_stop_ray)
    # Twice what they ask for, so that a replacement can start while the old actor drains.
    embedded.start(min_cpus=math.ceil(2 * ACTOR_CPUS * num_actors))
    cleanup.enter_context(watchdog.exiting_on(watchdog.watch_embedded_cluster()))
    preflight.require_gpus(config)


def _stop_ray() -> None:
    import ray

    with reaper.ending_descendants():
        ray.shutdown()


def _interrupt_on_signals() -> None:
    """Make SIGINT and SIGTERM raise `KeyboardInterrupt`.

    Ray's own handler exits without draining, and a shell's background jobs ignore SIGINT.
    """
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)


def _start_serve(host: str, port: int, cleanup: ExitStack, *, is_embedded: bool) -> None:
    """Start Serve on the cluster, or check that it already listens where the user expects."""
    from ray import serve

    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
    address = ray_compat.serve_http_address()
    if address is None:
        if not is_embedded:
            cleanup.callback(serve.shutdown)
        with ray_compat.without_waiting_for_proxies():
            serve.start(
                http_options={"host": host, "port": port}, logging_config={"log_level": "WARNING"}
            )
    elif address != (host, port):
        # Serve would ignore our address, and the admin routes would be open where it does listen.
        its_host, its_port = address
        raise ConfigError(
            f"Serve already listens on this cluster: give --host {its_host} --port {its_port}"
        )


def _deploy(setup: Setup, cleanup: ExitStack, *, is_embedded: bool) -> None:
    """Run the application, and wait until all of its deployments are up."""
    from ray import serve

    from lora_serve.cluster.app import assemble

    cleanup.callback(reaper.close_proxies if is_embedded else _delete_application)
    # The watchdog outlasts the drain, and ends before the application is deleted.
    watching = cleanup.enter_context(ExitStack())
    cleanup.callback(_drain)
    try:
        serve.run(assemble(setup, num_start_attempts=1), name=APPLICATION)
    except RuntimeError as error:
        raise ConfigError(_explain_failed_start(error)) from None
    if not is_embedded:
        watching.enter_context(watchdog.exiting_on(watchdog.watch_application(APPLICATION)))


def _explain_failed_start(error: RuntimeError) -> str:
    """Pick our own error out of Serve's report, which has a constructor's failure only as text."""
    from ray import serve

    deployments = serve.status().applications[APPLICATION].deployments.values()
    report = "\n".join([str(error), *(deployment.message for deployment in deployments)])
    causes = re.findall(r"lora_serve\.errors\.\w+: (.+)", report)
    return causes[-1] if causes else report


def _drain() -> None:
    """Let running requests finish, while new ones get 503.

    Deleting the application would let them finish too, but would answer new ones with 404.
    """
    from ray import serve

    from lora_serve.cluster.control.coordinator import DRAIN_SECONDS
    from lora_serve.cluster.transport.ray_peers import DeploymentPeer

    application = serve.status().applications.get(APPLICATION)
    ingress = application and application.deployments.get("Ingress")
    if not ingress or "RUNNING" not in ingress.replica_states:
        return
    controller = serve.get_deployment_handle("Controller", APPLICATION)

    async def call(method: str) -> None:
        await DeploymentPeer(controller).call(method)

    loop = start_event_loop()
    for method, timeout in ("drain", DRAIN_SECONDS + _CLOSE_SECONDS), ("close", _CLOSE_SECONDS):
        with suppress(KeyboardInterrupt, TimeoutError, PeerLostError):
            asyncio.run_coroutine_threadsafe(call(method), loop).result(timeout)


def _delete_application() -> None:
    from ray import serve

    with suppress(KeyboardInterrupt, TimeoutError):
        serve.delete(APPLICATION)


def _is_loopback(host: str) -> bool:
    addresses = [address[0] for *_, address in socket.getaddrinfo(host, None)]
    return all(ipaddress.ip_address(address).is_loopback for address in addresses)
