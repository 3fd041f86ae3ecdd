"""A worker's end of the socket to its replica."""

import logging
import os
import pickle
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, Listener, answer_challenge, deliver_challenge
from typing import TYPE_CHECKING, TypeVar, assert_never

from lora_serve.cluster.workers.calls import Call, CopyAdapter, DropAdapter, Ping, ReadAdapter, Step
from lora_serve.errors import LoraServeError

if TYPE_CHECKING:
    from lora_serve.worker.worker import Worker

logger = logging.getLogger(__name__)

T = TypeVar("T")

HANDSHAKE_SECONDS = 30
"""A caller that has not shown the key by then is hung up on."""
_SMALL_REPLY_BYTES = 2048
"""A socket's buffer holds the replies of all steps in flight, if each is at most this large."""


class WorkerServer:
    """Answers a replica's calls to one worker, on a Unix socket that asks for a key.

    Each of the replica's threads has a connection, and each connection has a thread here. So a
    slow read of an adapter never delays a step.
    """

    def __init__(self, worker: "Worker", key: bytes) -> None:
        self._worker = worker
        self._key = key
        # On Linux the name is abstract, so that a killed worker leaves no file.
        folder = "\0" if sys.platform == "linux" else "/tmp/"
        self.address = f"{folder}lora-serve-{os.urandom(8).hex()}"
        self._listener = Listener(self.address, "AF_UNIX", backlog=16)
        threading.Thread(target=self._accept, name="accept", daemon=True).start()

    def _accept(self) -> None:
        """Give each connection a thread before the handshake, so a silent one blocks no other."""
        while True:
            with suppress(OSError, RuntimeError):  # out of descriptors or threads, for now
                connection = self._listener.accept()
                threading.Thread(target=self._answer, args=[connection], daemon=True).start()

    def _answer(self, connection: Connection) -> None:
        with connection, suppress(EOFError, OSError, AuthenticationError):
            _authenticate(connection, self._key)
            with closing(_ReplySender(connection)) as replies:
                while True:
                    self._handle(connection.recv(), replies)

    def _handle(self, call: Call, replies: "_ReplySender") -> None:
        """Make a call. Where steps overlap, only launch a step, and go on to take the next."""
        if not isinstance(call, Step) or self._worker.capacity.max_in_flight == 1:
            replies.send(_result_or_error(call, partial(self._run, call)))
            return
        launched = _result_or_error(call, partial(self._worker.launch, call.plan))
        if isinstance(launched, Exception):
            replies.send(launched)
        else:
            replies.send_when_ready(partial(_result_or_error, call, launched))

    def _run(self, call: Call) -> object:
        match call:
            case Step(plan):
                return self._worker.step(plan)
            case ReadAdapter(info):
                return self._worker.read_adapter(info)
            case CopyAdapter(info, pages, handle):
                self._worker.copy_adapter(info, pages, handle)
            case DropAdapter(handle, host_copy):
                self._worker.drop_adapter(handle, host_copy)
            case Ping():
                pass
            case _:
                assert_never(call)
        return None


def _result_or_error(call: Call, work: Callable[[], T]) -> T | Exception:
    try:
        return work()
    except LoraServeError as error:
        return error
    except Exception as error:
        logger.exception("%s failed", type(call).__name__)
        # The replica could not unpickle one of torch's errors without importing torch.
        return RuntimeError(f"{type(error).__name__}: {error}")


class _ReplySender:
    """Sends one connection's replies in order, without waiting for the replica to read them.

    An `Executor` lets its caller submit a step before it has taken the last one's result. The
    replica would then be writing a plan while the worker writes a result, and if both waited for
    room in the socket, neither would read. So a large reply goes out from another thread, as does
    one that must wait for the device. A small one is spared the time that a thread takes.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._thread = ThreadPoolExecutor(1, "reply")
        self._last_queued: Future[None] | None = None

    def send(self, reply: object) -> None:
        data = pickle.dumps(reply, pickle.HIGHEST_PROTOCOL)
        is_next = self._last_queued is None or self._last_queued.done()
        if is_next and len(data) <= _SMALL_REPLY_BYTES:
            self._connection.send_bytes(data)
        else:
            self._last_queued = self._thread.submit(self._connection.send_bytes, data)

    def send_when_ready(self, wait_for_reply: Callable[[], object]) -> None:
        def wait_and_send() -> None:
            self._connection.send_bytes(pickle.dumps(wait_for_reply(), pickle.HIGHEST_PROTOCOL))

        self._last_queued = self._thread.submit(wait_and_send)

    def close(self) -> None:
        self._thread.shutdown()


def _authenticate(connection: Connection, key: bytes) -> None:
    """Do the handshake that a `Listener` with a key does, but within a time limit."""
    with socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as duplicate:
        hang_up = threading.Timer(HANDSHAKE_SECONDS, duplicate.shutdown, [socket.SHUT_RDWR])
        hang_up.start()
        try:
            deliver_challenge(connection, key)
            answer_challenge(connection, key)
        finally:
            hang_up.cancel()
