"""A one-node Ray cluster that belongs to this process and contacts nothing."""

import os
import secrets
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

_PORT_SETTINGS = ("HAPROXY_METRICS_PORT", "HAPROXY_STATS_PORT", "FALLBACK_PROXY_HTTP_PORT")
_HOUSEKEEPING = (
    "RAY_io_context_event_loop_lag_collection_interval_ms",
    "RAY_io_context_monitor_probe_interval_ms",
    "RAY_kill_idle_workers_interval_ms",
    "RAY_local_fs_monitor_interval_ms",
    "RAY_object_manager_timer_freq_ms",
    "RAY_raylet_check_gc_period_milliseconds",
)
_FILE_SETTINGS = {
    "HAPROXY_CONFIG_FILE_LOC": "haproxy.cfg",
    "HAPROXY_SOCKET_PATH": "a.sock",
    "HAPROXY_EXPORTER_SOCKET_PATH": "e.sock",
    "HAPROXY_METRICS_SOCKET_PATH": "m.sock",
    "HAPROXY_SERVER_STATE_BASE": "",
    "HAPROXY_SERVER_STATE_FILE": "server-state",
}


def configure(scratch: Path) -> None:
    """Before Ray is imported. Whatever the environment already sets is left alone."""
    settings = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: the node's address is 127.0.0.1
        "RAY_USAGE_STATS_ENABLED": "0",
        # Some of Serve's ports listen on every interface whatever the host is, so they need a secret.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_DEDUP_LOGS": "0",
        # Whatever else runs takes its time from the CPU shards, which Ray would also give a low priority.
        **dict.fromkeys(_HOUSEKEEPING, "2000"),
        "RAY_worker_niceness": "0",
        "RAY_enable_metrics_collection": "0",
        "RAY_task_events_report_interval_ms": "0",
        "RAY_raylet_report_resources_period_milliseconds": "500",
        "RAY_gcs_pull_resource_loads_period_milliseconds": "10000",
        "REPORTER_UPDATE_INTERVAL_MS": "600000",
        "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.3",
        "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "60000",
        "PYTHONWARNINGS": "ignore::DeprecationWarning",  # Serve's warnings about its own calls
        # What RAY_SERVE_THROUGHPUT_OPTIMIZED sets, without its gRPC transport and its banner.
        "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
        "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
        "RAY_SERVE_REQUEST_PATH_LOG_BUFFER_SIZE": "1000",
        "RAY_SERVE_LOG_TO_STDERR": "0",
        "RAY_SERVE_FREEZE_GC_ON_STARTUP": "1",
        "RAY_SERVE_ENABLE_DIRECT_INGRESS": "1",
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "0.2",
        "RAY_SERVE_ENABLE_HA_PROXY": "1" if sys.platform == "linux" else "0",
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",  # on a busy machine, Serve would kill it as it starts
        "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",  # a hung one would hold its GPU for a whole drain
        "RAY_SERVE_HAPROXY_NBTHREAD": "1",
        "RAY_SERVE_HAPROXY_METRICS_ENABLED": "0",
    }
    # HAProxy's defaults are fixed, and a second server on the machine would share them.
    settings |= {f"RAY_SERVE_{name}": str(scratch / file) for name, file in _FILE_SETTINGS.items()}
    ports = zip(_PORT_SETTINGS, free_ports(len(_PORT_SETTINGS)), strict=True)
    settings |= {f"RAY_SERVE_{name}": str(port) for name, port in ports}
    for name, value in settings.items():
        os.environ.setdefault(name, value)
    # Every process inherits this: one that wakes does not push a kernel's thread aside, stalling the others.
    with suppress(AttributeError, OSError):  # a system without it
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@contextmanager
def without_helpers() -> Iterator[None]:
    """Even when it is turned off, Ray's dashboard process starts and asks the cloud metadata addresses
    which cloud this is. Nothing that we use needs it, nor the autoscaler, nor its agent's modules."""
    with (
        patch("ray._private.node.Node.start_api_server"),
        patch("ray._private.node.Node.start_monitor"),
        patch("ray._private.utils.get_dashboard_dependency_error", ImportError),
    ):
        yield


@contextmanager
def without_waiting_for_proxies() -> Iterator[None]:
    """Around `serve.start`, so that they start beside the deployments."""
    with patch("ray.serve._private.api.HTTP_PROXY_TIMEOUT", 0), suppress(TimeoutError):
        yield


def free_ports(count: int) -> list[int]:
    """Distinct, since each is held until all are found."""
    with ExitStack() as held:
        listeners = [
            held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in listeners]
