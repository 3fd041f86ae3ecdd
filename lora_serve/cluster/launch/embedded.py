"""Starts a one-node Ray cluster that belongs to this process and contacts nothing."""

import logging
import os
import random
import secrets
import socket
import sys
from contextlib import suppress
from itertools import islice
from pathlib import Path

from lora_serve.cluster import ray_compat

_OBJECT_STORE_BYTES = 256 * 2**20
_UNASSIGNED_PORTS = range(20_000, 30_000)
"""Ray's workers get lower ports. The system hands out higher ones, to any socket that asks."""


def configure(socket_folder: Path) -> None:
    """Set the environment for the cluster. Call this before Ray is imported.

    Whatever the environment already sets is left alone.
    """
    settings = {
        "RAY_USAGE_STATS_ENABLED": "0",
        # Some of Serve's ports listen on every interface whatever the host is.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_SERVE_ENABLE_HA_PROXY": "1" if sys.platform == "linux" else "0",
        # Serve warns about its own calls.
        "PYTHONWARNINGS": "ignore::DeprecationWarning",
    }
    settings |= ray_compat.QUIET_CORE_SETTINGS
    settings |= ray_compat.PYTHON_SETTINGS
    settings |= ray_compat.proxy_settings(socket_folder, free_ports(ray_compat.NUM_PROXY_PORTS))
    for name, value in settings.items():
        os.environ.setdefault(name, value)
    _use_batch_scheduling()


def start(min_cpus: int) -> None:
    """Start the cluster, with at least `min_cpus` for Ray's scheduler to hand out."""
    import ray

    has_enough_cpus = min_cpus <= (os.cpu_count() or 1)
    with ray_compat.without_dashboard(), ray_compat.without_autoscaler():
        ray.init(
            "local",
            num_cpus=None if has_enough_cpus else min_cpus,
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            logging_level=logging.WARNING,
        )


def free_ports(count: int) -> list[int]:
    """Find distinct free ports, among those that the system gives to no outgoing connection."""
    candidates = list(_UNASSIGNED_PORTS)
    random.Random().shuffle(candidates)  # So servers that start together rarely choose alike.
    return list(islice(filter(_is_free, candidates), count))


def _is_free(port: int) -> bool:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def _use_batch_scheduling() -> None:
    """Put this process, and so every process of the cluster, under Linux's `SCHED_BATCH`.

    A process that wakes then does not push a kernel's thread aside, which would stall the others.
    """
    with suppress(AttributeError, OSError):  # a system without it
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
