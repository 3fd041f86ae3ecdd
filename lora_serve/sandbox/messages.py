"""What a sandbox worker and its parent send each other."""

import pickle
import socket
from typing import Any, BinaryIO, NamedTuple

_LENGTH_BYTES = 8


class Call(NamedTuple):
    """To the worker: run a function."""

    payload: bytes
    """The pickle of a function and its arguments."""
    cpu_seconds: float
    memory_bytes: int


class Reply(NamedTuple):
    """From the worker: the function returned or raised."""

    value: Any
    error: BaseException | None
    cpu_seconds: float
    peak_bytes: int
    """The most by which the worker has ever grown."""


class Death(NamedTuple):
    """From the fork server: the worker has ended."""

    exit_code: int
    """Negative for a signal, as in `subprocess`."""


def send(connection: socket.socket, message: Call | Reply | Death) -> None:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    connection.sendall(len(data).to_bytes(_LENGTH_BYTES) + data)


def receive(stream: BinaryIO) -> Any:
    """Read one message. Raises `EOFError` if the other side has gone."""
    length = int.from_bytes(_read_exactly(stream, _LENGTH_BYTES))
    return pickle.loads(_read_exactly(stream, length))


def _read_exactly(stream: BinaryIO, num_bytes: int) -> bytes:
    data = stream.read(num_bytes)
    if len(data) < num_bytes:
        raise EOFError
    return data
