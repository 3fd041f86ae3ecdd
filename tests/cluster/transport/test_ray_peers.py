"""Which of Ray's errors mean that a peer is lost."""

from types import SimpleNamespace

import pytest
from ray.exceptions import ActorDiedError, RayTaskError
from ray.serve.exceptions import DeploymentUnavailableError

from lora_serve.cluster.transport import ray_peers
from lora_serve.cluster.transport.peer import PeerLostError
from tests.asyncio_helpers import in_loop


def raised_in_a_task(error):
    return RayTaskError("method", "a traceback", error).as_instanceof_cause()


@pytest.mark.parametrize("peer_class", [ray_peers.DeploymentPeer, ray_peers.ActorPeer])
@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (ActorDiedError(), PeerLostError),
        (raised_in_a_task(DeploymentUnavailableError("Replica")), PeerLostError),
        (raised_in_a_task(KeyError("a bug")), KeyError),
    ],
)
@in_loop
async def test_a_bug_in_a_method_does_not_lose_the_peer(peer_class, error, expected, monkeypatch):
    async def remote():
        raise error

    monkeypatch.setattr(ray_peers, "by_reference", lambda handle: handle)
    peer = peer_class(SimpleNamespace(method=SimpleNamespace(remote=remote)))
    with pytest.raises(expected):
        await peer.call("method")
