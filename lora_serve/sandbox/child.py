"""The code that runs outside the parent: a fork server, and the sandbox processes that it forks.

The fork server pays for slow imports once, so a killed process is replaced in milliseconds. It has
one thread, which makes forking safe. It ends when its parent does, and so do all its children.
"""

import gc
import importlib
import os
import pickle
import resource
import select
import signal
import socket
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NoReturn

import psutil

from lora_serve.sandbox.messages import Call, Death, Reply, receive, send

_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024


def serve_forks(preload: Sequence[str]) -> NoReturn:
    """Fork a child for each socket that arrives on standard input, until the parent has gone.

    The child serves calls on that socket, and the fork server reports the child's death on it.
    """
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _import_for_children(preload)

    parent = socket.socket(fileno=sys.stdin.fileno())
    wakeups, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    children: dict[int, socket.socket] = {}
    while True:
        events = _wait(readable=[parent, wakeups], closed=children.values())
        abandoned = [pid for pid, connection in children.items() if connection.fileno() in events]
        for pid in abandoned:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            children.pop(pid).close()
        if wakeups.fileno() in events:
            wakeups.recv(4096)
        _report_deaths(children)
        if parent.fileno() in events:
            _, descriptors, _, _ = socket.recv_fds(parent, 1, 1)
            if not descriptors:
                break
            connection = socket.socket(fileno=descriptors[0])
            pid = os.fork()
            if pid == 0:
                _become_child(connection, inherited=[parent, wakeups, waker, *children.values()])
            children[pid] = connection

    for pid in children:
        os.kill(pid, signal.SIGKILL)
    os._exit(0)


def _import_for_children(modules: Sequence[str]) -> None:
    # transformers would spend seconds on importing torch, which no child needs.
    sys.modules["torch"] = None  # type: ignore[assignment]
    gc.disable()
    for name in modules:
        importlib.import_module(name)
    gc.freeze()  # A child's first collection would otherwise copy every page.
    gc.enable()


def _wait(readable: Iterable[socket.socket], closed: Iterable[socket.socket]) -> set[int]:
    """Wait for data on one of `readable`, or for the other end of one of `closed` to close."""
    poller = select.poll()
    for connection in readable:
        poller.register(connection, select.POLLIN)
    for connection in closed:
        poller.register(connection, select.POLLHUP)
    return {descriptor for descriptor, _ in poller.poll()}


def _report_deaths(children: dict[int, socket.socket]) -> None:
    """Send a `Death` on the socket of each child that has ended, and forget that child."""
    while children:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == 0:
            return
        with children.pop(pid) as connection, suppress(OSError):
            connection.setblocking(False)
            send(connection, Death(os.waitstatus_to_exitcode(status)))


def _become_child(connection: socket.socket, inherited: Sequence[socket.socket]) -> NoReturn:
    """Let go of the fork server's sockets and signal handlers, then serve calls."""
    try:
        signal.set_wakeup_fd(-1)
        for other in inherited:
            other.close()
        # Native libraries print their panics, which may quote a prompt.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        # The default action ends the process, even in the middle of C code.
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        _serve_calls(connection)
    finally:
        os._exit(1)


def _serve_calls(connection: socket.socket) -> None:
    """Run one call after another within its caps, and reply to each."""
    stream = connection.makefile("rb")
    address_space = psutil.Process().memory_info().vms
    first_peak = _peak_bytes()
    while True:
        call: Call = receive(stream)
        started = time.process_time()
        value = error = None
        try:
            with _capped(call.cpu_seconds, address_space + call.memory_bytes):
                function, arguments = pickle.loads(call.payload)
                value = function(*arguments)
        except Exception as raised:
            error = raised.with_traceback(None)
        cpu_seconds = time.process_time() - started
        peak_bytes = _peak_bytes() - first_peak
        send(connection, Reply(value, error, cpu_seconds, peak_bytes))


@contextmanager
def _capped(cpu_seconds: float, address_space: int) -> Iterator[None]:
    """Cap the block's time and memory. The timer counts CPU time, so that load fails nothing."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    with suppress(ValueError):  # macOS has no such limit, and a lower one may be in force already
        resource.setrlimit(resource.RLIMIT_AS, (address_space, hard_limit))
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, (soft_limit, hard_limit))


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _MAXRSS_UNIT
