"""The TCP connections on which a replica sends its outputs, one to each ingress.

A Serve stream would cost milliseconds of CPU for each step's message. The replica reads nothing but a key.
"""

import asyncio
import hmac
import os
import pickle
from collections.abc import AsyncIterator
from contextlib import closing, suppress
from typing import NamedTuple

from lora_serve.engine.request import Output

KEY_BYTES = 32
HANDSHAKE_SECONDS = 30
_LENGTH_BYTES = 8


class Address(NamedTuple):
    host: str
    port: int
    key: bytes


class Outlets:
    """The replica's end. An ingress names its connection with a random id of KEY_BYTES."""

    def __init__(self) -> None:
        self._key = os.urandom(KEY_BYTES)
        self._writers: dict[bytes, asyncio.StreamWriter] = {}

    def __contains__(self, outlet: bytes) -> bool:
        return outlet in self._writers

    async def listen(self, host: str) -> Address:
        self._server = await asyncio.start_server(self._hold, host, 0)
        return Address(host, self._server.sockets[0].getsockname()[1], self._key)

    def send(self, outlet: bytes, outputs: list[Output]) -> None:
        """Never waits. What can pile up for a slow ingress is at most its requests' tokens."""
        message = pickle.dumps(outputs, pickle.HIGHEST_PROTOCOL)
        self._writers[outlet].write(len(message).to_bytes(_LENGTH_BYTES) + message)

    async def _hold(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError):
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                key, outlet = await reader.readexactly(KEY_BYTES), await reader.readexactly(KEY_BYTES)
            if hmac.compare_digest(key, self._key):
                self._writers[outlet] = writer
                try:
                    self.send(outlet, [])
                    await reader.read(1)  # returns when the ingress leaves
                finally:
                    del self._writers[outlet]


async def receive(address: Address, outlet: bytes) -> AsyncIterator[list[Output]]:
    """The ingress's end. The first list is empty, and the end is an OSError or an EOFError."""
    async with asyncio.timeout(HANDSHAKE_SECONDS):
        reader, writer = await asyncio.open_connection(address.host, address.port)
    with closing(writer):
        writer.write(address.key + outlet)
        while True:
            length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
            yield pickle.loads(await reader.readexactly(length))
