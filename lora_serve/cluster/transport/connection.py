"""Typed messages over TCP, for what is sent so often that a Serve call's cost would show.

A listener makes up a key, which its peers get through a Serve call. The key never crosses the
connection. Each end proves that it has it, and names its base model, before any message is read:

    listener -> caller    challenge
    caller -> listener    challenge, model, HMAC(key, "caller" + both challenges + model)
    listener -> caller    model, HMAC(key, "listener" + both challenges + model)

The models can differ while Serve rolls out a new config. Messages then follow, each after its
length. They are not encrypted.
"""

import asyncio
import hashlib
import hmac
import logging
import os
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from typing import Any, NamedTuple

import msgspec

from lora_serve.cluster.transport import codec

logger = logging.getLogger(__name__)

CONNECTION_ERRORS = (OSError, EOFError)
"""How a connection ends. A timeout is an `OSError`, and so is a `ProtocolError`."""
HANDSHAKE_SECONDS = 30
_FIELD_BYTES = 32
"""The size of the key, and of each field of the handshake."""
_LENGTH_BYTES = 8


class ProtocolError(ConnectionError):
    """The other end lacks the key, serves another base model, or sent an unexpected message."""


class Address(NamedTuple):
    """All that a caller needs to reach a listener."""

    host: str
    port: int
    key: bytes


class Connection:
    """One end of a connection, after the handshake. It receives only one type of message."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, receives: Any
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._decoder = codec.make_decoder(receives)

    def send(self, message: msgspec.Struct) -> None:
        """Queue a message. This never waits, so the sender must bound what can pile up."""
        data = codec.encode(message)
        self._writer.write(len(data).to_bytes(_LENGTH_BYTES) + data)

    async def receive(self) -> Any:
        """Wait for the next message. Raises one of `CONNECTION_ERRORS` if there will be none."""
        length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
        data = await self._reader.readexactly(length)
        try:
            return self._decoder.decode(data)
        except msgspec.DecodeError as error:
            logger.warning("a peer sent an unexpected message, and is hung up on: %s", error)
            raise ProtocolError(f"the other end sent an unexpected message: {error}") from None

    def close(self) -> None:
        """Close the connection, once the queued messages have gone out."""
        self._writer.close()

    async def wait_closed(self) -> None:
        with suppress(*CONNECTION_ERRORS):
            await self._writer.wait_closed()


async def listen(
    host: str, model_id: str, receives: Any, talk: Callable[[Connection], Awaitable[None]]
) -> tuple[asyncio.Server, Address]:
    """Run `talk` with each caller that passes the handshake, for as long as the server is kept."""
    key = os.urandom(_FIELD_BYTES)

    async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(*CONNECTION_ERRORS):
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                await _shake_as_listener(reader, writer, key, _hash(model_id))
            await talk(Connection(reader, writer, receives))

    server = await asyncio.start_server(accept, host, 0)
    port = server.sockets[0].getsockname()[1]
    return server, Address(host, port, key)


async def connect(address: Address, model_id: str, receives: Any) -> Connection:
    """Connect to a listener, and pass the handshake."""
    async with asyncio.timeout(HANDSHAKE_SECONDS):
        reader, writer = await asyncio.open_connection(address.host, address.port)
        try:
            await _shake_as_caller(reader, writer, address.key, _hash(model_id))
        except BaseException:
            writer.close()
            raise
    return Connection(reader, writer, receives)


async def _shake_as_listener(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, key: bytes, model: bytes
) -> None:
    own_challenge = os.urandom(_FIELD_BYTES)
    writer.write(own_challenge)
    challenges = own_challenge + await reader.readexactly(_FIELD_BYTES)
    other_model = await _read_proof(reader, key, b"caller" + challenges)
    # A caller of another model is answered too, so that it can say what is wrong.
    writer.write(_make_proof(key, b"listener" + challenges, model))
    _require_same_model(model, other_model)


async def _shake_as_caller(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, key: bytes, model: bytes
) -> None:
    own_challenge = os.urandom(_FIELD_BYTES)
    challenges = await reader.readexactly(_FIELD_BYTES) + own_challenge
    writer.write(own_challenge + _make_proof(key, b"caller" + challenges, model))
    other_model = await _read_proof(reader, key, b"listener" + challenges)
    _require_same_model(model, other_model)


def _make_proof(key: bytes, context: bytes, model: bytes) -> bytes:
    return model + hmac.digest(key, context + model, "sha256")


async def _read_proof(reader: asyncio.StreamReader, key: bytes, context: bytes) -> bytes:
    """Check the other end's proof, and return the model that it names."""
    proof = await reader.readexactly(2 * _FIELD_BYTES)
    model = proof[:_FIELD_BYTES]
    if not hmac.compare_digest(proof, _make_proof(key, context, model)):
        raise ProtocolError("the other end does not have the key")
    return model


def _require_same_model(model: bytes, other_model: bytes) -> None:
    if model != other_model:
        raise ProtocolError("the other end serves another base model")


def _hash(model_id: str) -> bytes:
    return hashlib.sha256(os.fsencode(model_id)).digest()
