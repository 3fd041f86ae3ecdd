"""Pickled messages over TCP, for what is sent so often that a Serve call's milliseconds of CPU would show.

A listener reads nothing but a key until that has matched. Peers get the key through a Serve call.
"""

import asyncio
import hmac
import os
import pickle
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from typing import Any, NamedTuple

BROKEN = (OSError, EOFError)
"""How a connection ends. A timeout is an OSError."""
HANDSHAKE_SECONDS = 30
_KEY_BYTES, _LENGTH_BYTES = 32, 8


class Address(NamedTuple):
    host: str
    port: int
    key: bytes


class Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    def send(self, message: object) -> None:
        """Never waits, so the sender must bound what can pile up."""
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._writer.write(len(data).to_bytes(_LENGTH_BYTES) + data)

    async def receive(self) -> Any:
        length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
        return pickle.loads(await self._reader.readexactly(length))

    def close(self) -> None:
        self._writer.close()


async def listen(
    host: str, talk: Callable[[Connection], Awaitable[None]]
) -> tuple[asyncio.Server, Address]:
    """Runs `talk` with each peer that has the key, for as long as the server is kept."""
    key = os.urandom(_KEY_BYTES)

    async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(*BROKEN):
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                offered = await reader.readexactly(_KEY_BYTES)
            if hmac.compare_digest(offered, key):
                await talk(Connection(reader, writer))

    server = await asyncio.start_server(accept, host, 0)
    return server, Address(host, server.sockets[0].getsockname()[1], key)


async def connect(address: Address) -> Connection:
    async with asyncio.timeout(HANDSHAKE_SECONDS):
        reader, writer = await asyncio.open_connection(address.host, address.port)
    writer.write(address.key)
    return Connection(reader, writer)
