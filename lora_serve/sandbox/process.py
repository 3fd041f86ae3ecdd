"""The parent's side of a fork server and of its workers."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress

from lora_serve.errors import RequestError, UnavailableError
from lora_serve.sandbox.messages import Call, Death, Reply, receive, send

_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from lora_serve.sandbox.child import serve_forks; serve_forks(sys.argv[2:])"
)
_ENVIRONMENT = {
    # Threads would make forking unsafe, and their stacks and arenas count against the cap on memory.
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "MALLOC_ARENA_MAX": "1",
    "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",
    "RUST_BACKTRACE": "0",
}
# Native code ends with one of these when it overflows its stack or cannot allocate.
_CRASH_SIGNALS = (signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGSEGV)


class LimitError(RequestError):
    """The work went past a cap. The same work would do so again."""


class TimeLimitError(LimitError):
    """The work used up its CPU time."""


class MemoryLimitError(LimitError):
    """The work used up its memory or its stack."""


class ProcessLostError(UnavailableError):
    """The worker ended for a reason that says nothing about the work, such as a kill from outside."""


class ForkServer:
    """Starts on first use, and again if it has died. `preload` names the modules that its workers need."""

    def __init__(self, *preload: str) -> None:
        self._preload = preload
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._control: socket.socket | None = None

    def fork(self) -> socket.socket:
        """A connection to a new worker. It can be written to before the worker exists."""
        ours, theirs = socket.socketpair()
        with self._lock, theirs:
            socket.send_fds(self._running(), [b"."], [theirs.fileno()])
        return ours

    def _running(self) -> socket.socket:
        if self._control and self._process and self._process.poll() is None:
            return self._control
        if self._control:
            self._control.close()
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-c",
                    _START,
                    json.dumps(sys.path, default=str),
                    *self._preload,
                ],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | _ENVIRONMENT,
                start_new_session=True,  # out of the reach of Ctrl-C
            )
        return self._control


class SandboxProcess:
    """One child process, which runs one call at a time."""

    def __init__(self, server: ForkServer) -> None:
        try:
            self._connection = server.fork()
        except OSError as error:
            raise ProcessLostError(f"a sandbox process could not be started: {error}") from error
        self._stream = self._connection.makefile("rb")

    def call(self, call: Call) -> Reply:
        """Block until the call has ended. After an exception the worker is of no more use."""
        with suppress(OSError):  # if it has died, the report of that is waiting to be read
            send(self._connection, call)
        try:
            message: Reply | Death = receive(self._stream)
        except (OSError, EOFError):
            raise ProcessLostError(
                "a sandbox process was lost; try again, or see the server's log"
            ) from None

        out_of_memory = f"needs more than {call.memory_bytes >> 20} MiB of memory"
        if isinstance(message, Reply):
            if isinstance(message.error, MemoryError):
                raise MemoryLimitError(out_of_memory)
            return message
        if -message.exit_code == signal.SIGPROF:
            raise TimeLimitError(f"takes more than {call.cpu_seconds:g} s of CPU time")
        if -message.exit_code in _CRASH_SIGNALS:
            raise MemoryLimitError(f"{out_of_memory}, or is too deeply nested")
        raise ProcessLostError(
            f"a sandbox process ended with status {message.exit_code}; try again"
        )

    def interrupt(self) -> None:
        """End the process, and with it a `call` that another thread waits in."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._stream.close()
        self._connection.close()
