"""Carries a `Peer`'s calls through Ray: to a Serve deployment, or to a plain actor."""

import asyncio
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from lora_serve.cluster.ray_compat import by_reference
from lora_serve.cluster.transport.peer import PeerLostError, raise_if_error


class DeploymentPeer:
    """Calls a Serve deployment. Cancelling the caller cancels the call."""

    def __init__(self, handle: DeploymentHandle) -> None:
        self._handle = by_reference(handle)

    async def call(self, method: str, *args: object) -> Any:
        response = getattr(self._handle, method).remote(*args)
        try:
            return raise_if_error(await response)
        except (RayError, RayServeException) as error:
            if _is_bug_in_method(error):
                raise
            raise PeerLostError(type(error).__name__) from error
        except asyncio.CancelledError:
            response.cancel()
            raise


class ActorPeer:
    """Calls a Ray actor that the caller owns."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    async def call(self, method: str, *args: object) -> Any:
        try:
            return raise_if_error(await getattr(self._actor, method).remote(*args))
        except RayError as error:
            if _is_bug_in_method(error):
                raise
            raise PeerLostError(type(error).__name__) from error

    def kill(self) -> None:
        ray.kill(self._actor)


def _is_bug_in_method(error: Exception) -> bool:
    """Whether the method itself raised, which the peer has survived."""
    if not isinstance(error, RayTaskError):
        return False
    is_rays_own = isinstance(error.cause, RayError | RayServeException)
    return not is_rays_own
