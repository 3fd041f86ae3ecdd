import asyncio
from contextlib import closing

import pytest

from lora_serve.cluster.transport import connection as wire


def test_only_a_peer_with_the_key_is_heard():
    heard = []

    async def echo(connection):
        while True:
            heard.append(await connection.receive())
            connection.send(heard[-1])

    async def call(address, message):
        with closing(await wire.connect(address)) as connection:
            connection.send(message)
            return await connection.receive()

    async def main():
        server, address = await wire.listen("127.0.0.1", echo)
        with closing(server):
            with pytest.raises(wire.BROKEN):
                await call(address._replace(key=bytes(len(address.key))), "stranger")
            assert await call(address, large) == large

    large = {"table": "x" * 5_000_000}
    asyncio.run(main())
    assert heard == [large]
