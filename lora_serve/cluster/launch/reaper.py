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
def sweeping(*folders: str) -> Iterator[None]:
    """However this process ends, `folders` go, and so does an HAProxy whose config is in one."""
    command = [sys.executable, "-P", __file__, *folders]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield


@contextmanager
def ending_descendants() -> Iterator[None]:
    """Ray's shutdown returns while some of its processes are still on their way out."""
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
    """All but the process that sweeps up after us."""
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


if __name__ == "__main__":
    sys.stdin.read()  # returns when the launcher's end of the pipe closes
    proxies = [
        process for process in psutil.process_iter(["name"]) if process.info["name"] == "haproxy"
    ]
    for folder in sys.argv[1:]:
        _end([proxy for proxy in proxies if _mentions(proxy, f"{folder}/")])
        shutil.rmtree(folder, ignore_errors=True)
