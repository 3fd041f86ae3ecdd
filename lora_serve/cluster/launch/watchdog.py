"""Ends the launcher when its cluster has died, so that its supervisor can start it again."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil

from lora_serve.cluster.launch import reaper
from lora_serve.cluster.ray_compat import GCS_PROCESS, RAYLET_PROCESS

_CHECK_SECONDS = 0.5
_STATUS_SECONDS = 5
_SILENT_SECONDS = 45

FindFailure = Callable[[], str | None]
"""Returns at once, with what has died or with None."""


@contextmanager
def exiting_on(find_failure: FindFailure) -> Iterator[None]:
    """Within the block, a failure ends this process and its descendants, with status 1.

    It is done from a thread, because calls into a dead cluster hang and do not heed signals.
    """
    stopped = threading.Event()

    def watch() -> None:
        while not stopped.wait(_CHECK_SECONDS):
            failure = find_failure()
            if failure and not stopped.is_set():
                print(f"lora-serve: {failure}", file=sys.stderr, flush=True)
                reaper.end_descendants()
                os._exit(1)

    threading.Thread(target=watch, name="watchdog", daemon=True).start()
    try:
        yield
    finally:
        stopped.set()


def watch_embedded_cluster() -> FindFailure:
    """Watch the processes of Ray that nothing restarts."""
    processes = reaper.descendants_named(RAYLET_PROCESS, GCS_PROCESS)
    vital = {process.name(): process for process in processes}

    def find_failure() -> str | None:
        dead = [name for name, process in vital.items() if not _is_alive(process)]
        return f"Ray's {dead[0]} has died, and the cluster with it" if dead else None

    return find_failure


def watch_application(name: str) -> FindFailure:
    """Watch our application on a cluster that is not ours, by asking Serve for its status."""
    from ray import serve

    last_seen = time.monotonic()
    is_deleted = False

    def keep_asking() -> None:
        nonlocal last_seen, is_deleted
        while not is_deleted:
            time.sleep(_STATUS_SECONDS)
            with suppress(Exception):  # Ray has many ways to say that it is gone
                is_deleted = name not in serve.status().applications
                last_seen = time.monotonic()

    def find_failure() -> str | None:
        if is_deleted:
            return f"the application {name} is no longer on the Ray cluster"
        if time.monotonic() - last_seen > _SILENT_SECONDS:
            return f"the Ray cluster has not answered for {_SILENT_SECONDS} s"
        return None

    threading.Thread(target=keep_asking, name="serve-status", daemon=True).start()
    return find_failure


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
