"""The handshake and the framing, between real sockets on loopback."""

import asyncio
import os
import pickle
from contextlib import asynccontextmanager, closing

import pytest

from lora_serve.cluster.transport import connection
from lora_serve.cluster.transport.connection import (
    CONNECTION_ERRORS,
    Address,
    ProtocolError,
    connect,
    listen,
)
from lora_serve.cluster.transport.messages import Heartbeat, OpenStream
from tests.asyncio_helpers import in_loop

MODEL = "a model"


@asynccontextmanager
async def echo_server():
    """Yield a listener's address, and the list of the messages that it has heard."""
    heard = []

    async def echo(peer):
        while True:
            heard.append(await peer.receive())
            peer.send(heard[-1])

    server, address = await listen("127.0.0.1", MODEL, OpenStream, echo)
    with closing(server):
        yield address, heard


@asynccontextmanager
async def plain_server(talk):
    """Yield the address of a server that is not ours, and does not have the address's key."""
    with closing(await asyncio.start_server(talk, "127.0.0.1", 0)) as server:
        yield Address("127.0.0.1", server.sockets[0].getsockname()[1], os.urandom(32))


async def call(address, message, model=MODEL):
    with closing(await connect(address, model, OpenStream)) as peer:
        peer.send(message)
        return await peer.receive()


@in_loop
async def test_only_a_caller_with_the_key_is_heard():
    large = OpenStream("x" * 5_000_000)
    async with echo_server() as (address, heard):
        with pytest.raises(CONNECTION_ERRORS):
            await call(address._replace(key=bytes(32)), OpenStream("stranger"))
        assert await call(address, large) == large
    assert heard == [large]


@in_loop
async def test_a_listener_without_the_key_is_refused_and_does_not_learn_it():
    received = bytearray()

    async def send_the_callers_proof_back(reader, writer):
        with closing(writer):
            writer.write(os.urandom(32))
            received.extend(await reader.readexactly(96))
            writer.write(received[32:])

    async with plain_server(send_the_callers_proof_back) as address:
        with pytest.raises(ProtocolError, match="does not have the key"):
            await connect(address, MODEL, OpenStream)
    assert address.key not in received


@in_loop
async def test_a_proof_is_good_for_one_connection_only():
    async with echo_server() as (address, _):

        async def open_socket():
            reader, writer = await asyncio.open_connection(address.host, address.port)
            return reader, writer, await reader.readexactly(32)

        reader, writer, challenge = await open_socket()
        own_challenge = bytes(32)
        context = b"caller" + challenge + own_challenge
        proof = connection._make_proof(address.key, context, connection._hash(MODEL))
        with closing(writer):
            writer.write(own_challenge + proof)
            assert await reader.readexactly(64)

        reader, writer, _ = await open_socket()
        with closing(writer):
            writer.write(own_challenge + proof)
            assert await reader.read() == b""


@in_loop
async def test_a_caller_of_another_base_model_is_told_so():
    async with echo_server() as (address, heard):
        with pytest.raises(ProtocolError, match="another base model"):
            await call(address, OpenStream("hello"), model="another model")
    assert heard == []


@in_loop
async def test_a_silent_caller_is_hung_up_on_but_an_idle_peer_is_not(monkeypatch):
    monkeypatch.setattr(connection, "HANDSHAKE_SECONDS", 0.5)
    async with echo_server() as (address, _):
        idle = await connect(address, MODEL, OpenStream)
        reader, writer = await asyncio.open_connection(address.host, address.port)
        with closing(idle), closing(writer):
            assert len(await reader.read()) == 32  # the challenge, and then the end
            idle.send(OpenStream("still here"))
            assert await idle.receive() == OpenStream("still here")


@in_loop
async def test_a_silent_listener_is_given_up_on(monkeypatch):
    monkeypatch.setattr(connection, "HANDSHAKE_SECONDS", 0.05)

    async def say_nothing(reader, writer):
        with closing(writer):
            await reader.read()

    async with plain_server(say_nothing) as address:
        with pytest.raises(TimeoutError):
            await connect(address, MODEL, OpenStream)


@pytest.mark.parametrize("encode", [connection.codec.encode, pickle.dumps])
@in_loop
async def test_a_message_of_another_type_or_format_ends_the_connection(encode, monkeypatch, caplog):
    monkeypatch.setattr(connection.codec, "encode", encode)
    async with echo_server() as (address, heard):
        with pytest.raises(CONNECTION_ERRORS):
            await call(address, Heartbeat())
    assert heard == []
    assert "unexpected message" in caplog.text
