"""Ends what an embedded cluster leaves behind, even if the launcher was killed outright.

Ray's own processes die with the launcher. HAProxy does not, and would keep the port.
"""

import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def removing_at_exit(*folders: str) -> Iterator[None]:
    """Remove `folders`, and end an HAProxy whose config is in one, however this process ends.

    The work is done by the reaper: this file, run as a script in a process of its own.
    """
    command = [sys.executable, "-P", __file__, *folders]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield


@contextmanager
def ending_descendants() -> Iterator[None]:
    """Kill, after the block, the descendants that this process had before it.

    Ray's shutdown returns while some of its processes are still on their way out.
    """
    descendants = _descendants()
    try:
        yield
    finally:
        _end(descendants)


def end_descendants() -> None:
    _end(_descendants())


def close_proxies() -> None:
    """Have our HAProxy stop listening, and give it a moment to send what it still holds."""
    proxies = descendants_named("haproxy")
    for proxy in proxies:
        with suppress(psutil.Error):
            proxy.send_signal(signal.SIGUSR1)
    psutil.wait_procs(proxies, timeout=1)


def descendants_named(*names: str) -> list[psutil.Process]:
    named = []
    for process in _descendants():
        with suppress(psutil.Error):
            if process.name() in names:
                named.append(process)
    return named


def _descendants() -> list[psutil.Process]:
    """List the descendants of this process, except the reaper."""
    children = psutil.Process().children(recursive=True)
    return [child for child in children if not _mentions(child, __file__)]


def _mentions(process: psutil.Process, text: str) -> bool:
    with suppress(psutil.Error):
        return any(argument.startswith(text) for argument in process.cmdline())
    return False


def _end(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(processes, timeout=0.5)


def _reap(folders: list[str]) -> None:
    """Wait for the launcher to end, and then clean up after it."""
    sys.stdin.read()  # returns when the launcher's end of the pipe closes
    processes = psutil.process_iter(["name"])
    proxies = [process for process in processes if process.info["name"] == "haproxy"]
    for folder in folders:
        _end([proxy for proxy in proxies if _mentions(proxy, f"{folder}/")])
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _reap(sys.argv[1:])
