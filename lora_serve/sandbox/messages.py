"""The messages between a sandbox process and its parent, and their framing."""

import pickle
import socket
from typing import Any, BinaryIO, NamedTuple

_LENGTH_BYTES = 8


class Call(NamedTuple):
    """Asks the process to run a function within these caps."""

    payload: bytes
    """The pickle of a function and its arguments."""
    cpu_seconds: float
    memory_bytes: int


class Reply(NamedTuple):
    """Tells the parent what the function returned or raised, and what that cost."""

    value: Any
    error: BaseException | None
    cpu_seconds: float
    peak_bytes: int
    """The most by which the process has ever grown."""


class Death(NamedTuple):
    """Tells the parent that the process has ended. The fork server sends it."""

    exit_code: int
    """Negative for a signal, as in `subprocess`."""


def send(connection: socket.socket, message: Call | Reply | Death) -> None:
    """Write one message: its length, then its pickle."""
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
