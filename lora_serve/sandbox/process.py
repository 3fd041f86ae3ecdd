"""The parent's handles on a fork server and on the sandbox processes that it forks."""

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
    # Threads would make forking unsafe, and their stacks and arenas count against the memory cap.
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
    """The process ended for a reason that says nothing of the work, such as an outside kill."""


class ForkServer:
    """Forks sandbox processes that have the modules in `preload` imported already.

    Its own process starts on first use, and again if it has died.
    """

    def __init__(self, *preload: str) -> None:
        self._preload = preload
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._control: socket.socket | None = None

    def fork(self) -> socket.socket:
        """Return a connection to a new process. It can be written to before the process exists."""
        ours, theirs = socket.socketpair()
        with self._lock, theirs:
            socket.send_fds(self._control_socket(), [b"."], [theirs.fileno()])
        return ours

    def _control_socket(self) -> socket.socket:
        """Return the socket to the fork server, which is started first unless it is running."""
        if self._control and self._process and self._process.poll() is None:
            return self._control
        if self._control:
            self._control.close()
        self._control, theirs = socket.socketpair()
        import_path = json.dumps(sys.path, default=str)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, import_path, *self._preload],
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
        """Run the call and wait for its reply. After an exception the process is of no more use."""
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
