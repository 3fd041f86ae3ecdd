"""The controller outlives its validators, and blames only the adapter that ends two of them."""

import asyncio

import pytest

from lora_serve.cluster.control.validator_client import ValidatorClient
from lora_serve.cluster.transport.peer import PeerLostError
from lora_serve.errors import AdapterError
from tests.asyncio_helpers import in_loop


class Process:
    """Returns the source that it is given. It refuses "broken", and "huge" ends it."""

    def __init__(self, processes):
        self.is_dead = False
        processes.append(self)

    async def call(self, method, source, room):
        self.is_dead |= source == "huge"
        await asyncio.sleep(0)  # so that the calls that came together are in it together
        if self.is_dead:
            raise PeerLostError("OutOfMemoryError")
        if source == "broken":
            raise AdapterError("it is broken")
        return source

    def kill(self):
        self.is_dead = True


@pytest.fixture
def processes():
    return []


@pytest.fixture
def client(processes):
    return ValidatorClient(lambda: Process(processes))


@in_loop
async def test_calls_share_one_process_which_a_refusal_does_not_end(client, processes):
    with pytest.raises(AdapterError, match="it is broken"):
        await client.add("broken", None)
    assert await client.add("fine", None) == "fine"
    assert len(processes) == 1


@in_loop
async def test_an_adapter_that_ends_the_process_fails_alone(client, processes):
    calls = [client.add(source, None) for source in ("before", "huge", "after")]
    before, huge, after = await asyncio.gather(*calls, return_exceptions=True)
    assert (before, after) == ("before", "after")
    assert isinstance(huge, AdapterError)
    assert "died twice while it read 'huge'" in str(huge)

    assert await client.add("later", None) == "later"
    assert [process for process in processes if not process.is_dead] == processes[-1:]
