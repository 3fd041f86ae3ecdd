"""What `remote_method` promises to the callers of an actor."""

import asyncio

import pytest

from lora_serve.cluster.transport import peer
from lora_serve.cluster.transport.peer import PeerLostError, raise_if_error, remote_method
from lora_serve.errors import ConflictError
from tests.asyncio_helpers import in_loop
from tests.cluster.without_ray import LocalPeer


@in_loop
async def test_a_refusal_travels_as_a_result_but_a_bug_is_raised():
    @remote_method
    async def fail(error):
        raise error

    result = await fail(ConflictError("taken"))
    with pytest.raises(ConflictError, match="taken"):
        raise_if_error(result)
    with pytest.raises(KeyError):
        await fail(KeyError())


@in_loop
async def test_a_method_runs_to_its_end_after_its_caller_has_left():
    has_started = asyncio.Event()
    may_end = asyncio.Event()
    has_ended = asyncio.Event()

    @remote_method
    async def change():
        has_started.set()
        await may_end.wait()
        has_ended.set()

    caller = asyncio.create_task(change())
    await has_started.wait()
    caller.cancel()
    await asyncio.wait([caller])
    may_end.set()
    assert await has_ended.wait()


@in_loop
async def test_a_call_is_repeated_after_a_lost_peer_but_not_after_a_refusal(monkeypatch):
    monkeypatch.setattr(peer, "RETRY_SECONDS", 0)
    failures = [PeerLostError(), PeerLostError(), ConflictError("taken")]

    async def fail():
        raise failures.pop(0)

    with pytest.raises(ConflictError):
        await peer.call_until_answered(LocalPeer(fail=fail), "fail")
