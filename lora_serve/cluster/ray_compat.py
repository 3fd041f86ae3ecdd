"""Everything that lora-serve uses of Ray beyond its public API, each with its reason.

`tests/cluster/test_ray_compat.py` fails when Ray moves any of it. Ray is imported inside the
functions, because it reads its settings on import, and the launcher needs this module before that.
"""

import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lora_serve.errors import ConfigError

if TYPE_CHECKING:
    from ray.serve.handle import DeploymentHandle
    from ray.serve.request_router import PendingRequest

START_DASHBOARD = "ray._private.node:Node.start_api_server"
START_AUTOSCALER = "ray._private.node:Node.start_monitor"
PROXY_TIMEOUT = "ray.serve._private.api:HTTP_PROXY_TIMEOUT"

RAYLET_PROCESS = "raylet"
GCS_PROCESS = "gcs_server"
"""The names of the two processes that nothing restarts. Ray has no API for their process ids."""

QUIET_CORE_SETTINGS = {
    "RAY_io_context_event_loop_lag_collection_interval_ms": "2000",
    "RAY_io_context_monitor_probe_interval_ms": "2000",
    "RAY_kill_idle_workers_interval_ms": "2000",
    "RAY_local_fs_monitor_interval_ms": "2000",
    "RAY_object_manager_timer_freq_ms": "2000",
    "RAY_raylet_check_gc_period_milliseconds": "2000",
    "RAY_raylet_report_resources_period_milliseconds": "500",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "10000",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_worker_niceness": "0",
}
"""Slows the housekeeping of Ray's C++ processes, which takes its time from the CPU kernels. The
last setting keeps Ray from also giving the workers a low priority."""

PYTHON_SETTINGS = {
    # Despite its name, this makes the node's address 127.0.0.1 on any system.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # The housekeeping of Ray's Python processes, slowed like the core's.
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.3",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "60000",
    "RAY_SERVE_HAPROXY_NBTHREAD": "1",
    "RAY_SERVE_HAPROXY_METRICS_ENABLED": "0",
    # What RAY_SERVE_THROUGHPUT_OPTIMIZED sets, without its gRPC transport and its banner.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_REQUEST_PATH_LOG_BUFFER_SIZE": "1000",
    "RAY_SERVE_LOG_TO_STDERR": "0",
    "RAY_SERVE_FREEZE_GC_ON_STARTUP": "1",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "1",
    # The default makes every shutdown take half a minute.
    "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "0.2",
    # On a busy machine, Serve would kill the proxy as it starts.
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
    # After each reload, HAProxy would give the replies under way two minutes.
    "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": "3600",
    # A hung replica would hold its GPU for a whole drain.
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
}
"""Settings that Ray's Python modules read from the environment."""

EVERY_LOG_LINE_SETTINGS = {"RAY_DEDUP_LOGS": "0"}
"""A driver would merge lines that differ only in their numbers, as those of requests do."""
BARE_LOG_LINE_SETTINGS = {"RAY_DISABLE_WORKER_LOG_PREFIX": "1", "RAY_COLOR_PREFIX": "0"}
"""A driver would put an actor's name before each of its lines, and colour Ray's own warnings."""

NUM_PROXY_PORTS = 3


def proxy_settings(folder: Path, ports: list[int]) -> dict[str, str]:
    """Give Serve's proxies files and ports of their own.

    The defaults are fixed, so a second server on the machine would share them.
    """
    metrics_port, stats_port, fallback_port = ports
    return {
        "RAY_SERVE_HAPROXY_CONFIG_FILE_LOC": str(folder / "haproxy.cfg"),
        "RAY_SERVE_HAPROXY_SOCKET_PATH": str(folder / "a.sock"),
        "RAY_SERVE_HAPROXY_EXPORTER_SOCKET_PATH": str(folder / "e.sock"),
        "RAY_SERVE_HAPROXY_METRICS_SOCKET_PATH": str(folder / "m.sock"),
        "RAY_SERVE_HAPROXY_SERVER_STATE_BASE": str(folder),
        "RAY_SERVE_HAPROXY_SERVER_STATE_FILE": str(folder / "server-state"),
        "RAY_SERVE_HAPROXY_METRICS_PORT": str(metrics_port),
        "RAY_SERVE_HAPROXY_STATS_PORT": str(stats_port),
        "RAY_SERVE_FALLBACK_PROXY_HTTP_PORT": str(fallback_port),
    }


@contextmanager
def without_dashboard() -> Iterator[None]:
    """Keep a head node that starts within the block from starting the dashboard's process.

    That process starts even with `include_dashboard=False`, and asks the cloud metadata addresses
    which cloud this is. Ray's only switch for that is a file in the home folder, and a substitute
    home would hide the user's Hub and cloud credentials. So if Ray has moved the method, we refuse.
    """
    with _replaced(START_DASHBOARD, _start_nothing) as is_replaced:
        if not is_replaced:
            raise ConfigError(
                f"this version of Ray has no {START_DASHBOARD}, so its dashboard cannot be kept "
                "from contacting the cloud metadata addresses; install the version that "
                "lora-serve requires, or start Ray yourself and give --ray-address"
            )
        yield


@contextmanager
def without_autoscaler() -> Iterator[None]:
    """Keep a head node that starts within the block from starting the autoscaler's process.

    One machine has nothing to scale, and the process takes 0.7 s of CPU and 80 MB. `ray start` has
    a flag for this, but `ray.init` has none.
    """
    with _replaced(START_AUTOSCALER, _start_nothing):
        yield


@contextmanager
def without_waiting_for_proxies() -> Iterator[None]:
    """Make `serve.start` return before its proxies are up, which saves two seconds or more.

    The proxies then start beside the deployments, and the launcher waits for `/health` anyway.
    """
    with _replaced(PROXY_TIMEOUT, 0) as is_replaced:
        expected_errors = [TimeoutError] if is_replaced else []
        with suppress(*expected_errors):
            yield


def serve_http_address() -> tuple[str, int] | None:
    """Return the host and port on which Serve listens, or None if it does not run on this cluster.

    The public way to ask is the dashboard's REST API, and a cluster need not have a dashboard.
    """
    from ray.serve.context import _get_global_client

    client = _get_global_client(raise_if_no_controller_running=False)
    if client is None:
        return None
    return str(client.http_config.host), client.http_config.port


def app_being_built(args: dict[str, Any]) -> str | None:
    """Return the name of the application that Serve is building from these `args`, if any.

    Serve does not tell a builder its application's name.
    """
    for name, app in _application_details().items():
        config = app.get("deployed_app_config") or {}
        # An application has no deployments between a new config and the end of its build.
        if config.get("args") == args and not app["deployments"]:
            return name
    return None


def wakes_on_demand(deployment: str) -> bool | None:
    """Whether Serve may scale a deployment of the caller's application to zero, and up again.

    Returns None while Serve builds the application. A config's overrides reach no constructor.
    """
    from ray import serve

    app = _application_details()[serve.get_replica_context().app_name]
    details = app["deployments"].get(deployment)
    if details is None:
        # After a build that has failed, Serve scales nothing.
        return False if app["status"] == "DEPLOY_FAILED" else None
    autoscaling = details["deployment_config"].get("autoscaling_config") or {}
    is_failing = details["status"] in ("UNHEALTHY", "DEPLOY_FAILED")
    return autoscaling.get("min_replicas") == 0 and not is_failing


def _application_details() -> dict[str, Any]:
    """Return the applications as the dashboard's REST API would. Without Serve there are none."""
    import ray
    from ray.serve.context import _get_global_client

    if not ray.is_initialized():
        return {}
    client = _get_global_client(raise_if_no_controller_running=False)
    return client.get_serve_details()["applications"] if client else {}


def by_reference(handle: "DeploymentHandle") -> "DeploymentHandle":
    """Make a handle send its calls as Ray actor calls, whatever the cluster's default is.

    Serve's gRPC transport caps a message at 4 MiB, and a request or a status can be larger.
    """
    return handle.options(_by_reference=True)


def pause_between_routing_attempts(request: "PendingRequest") -> None:
    """Make Serve wait before it asks a request router about `request` again.

    It would otherwise ask in a tight loop for as long as the chosen replica does not answer.
    """
    request.routing_context.should_backoff = True


def actor_name_prefix(app: str, deployment: str) -> str:
    """Return what precedes a Serve replica's id in the name of its actor."""
    return f"SERVE_REPLICA::{app}#{deployment}#"


def list_living_replicas(deployment: str, app: str | None = None) -> set[str]:
    """Return the ids of a deployment's living Serve replicas, in `app` or else in the caller's.

    Serve tells a replica nothing of another deployment's, so they are found by their actors' names.
    """
    import ray
    from ray import serve

    prefix = actor_name_prefix(app or serve.get_replica_context().app_name, deployment)
    # Serve's actors have a namespace of their own, which need not be that of the caller's job.
    actors: list[Any] = ray.util.list_named_actors(all_namespaces=True)
    names = [actor["name"] for actor in actors]
    return {name.removeprefix(prefix) for name in names if name.startswith(prefix)}


def require_known_actor_names() -> None:
    """Refuse to go on unless `list_living_replicas` finds the Serve replica that calls this.

    With another pattern of names, a paused ingress would count as dead, and a change to the
    adapters would succeed without it.
    """
    import ray
    from ray import serve

    context = serve.get_replica_context()
    if context.replica_id.unique_id not in list_living_replicas(context.deployment):
        own_name = ray.get_runtime_context().get_actor_name()
        raise ConfigError(
            f"this version of Ray names a Serve actor {own_name!r}, which lora-serve does not "
            "expect; install the version that it requires"
        )


@contextmanager
def _replaced(target: str, value: object) -> Iterator[bool]:
    """Set `module:attribute` to `value` within the block. Yields False if it does not exist."""
    try:
        original = pkgutil.resolve_name(target)
    except (ImportError, AttributeError):
        original = None
    if original is None:
        yield False
        return
    owner_name, _, attribute = target.replace(":", ".").rpartition(".")
    owner = pkgutil.resolve_name(owner_name)
    setattr(owner, attribute, value)
    try:
        yield True
    finally:
        setattr(owner, attribute, original)


def _start_nothing(*args: object, **options: object) -> None:
    """Take the place of a method that would start a process."""
