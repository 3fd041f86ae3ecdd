"""A call to another actor, as the code without Ray sees it. `ray_peers.py` has the real thing."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from lora_serve.errors import LoraServeError

RETRY_SECONDS = 1.0


class PeerLostError(Exception):
    """The other actor died or could not be reached, so the call has no answer."""


class Peer(Protocol):
    """Another actor, or a deployment of them."""

    async def call(self, method: str, *args: object) -> Any:
        """Call a method of the peer, and raise its `LoraServeError` or a `PeerLostError`."""


async def call_until_answered(peer: Peer, method: str, *args: object) -> Any:
    """Make a call that is safe to repeat, and repeat it whenever the peer is lost under it."""
    while True:
        try:
            return await peer.call(method, *args)
        except PeerLostError:
            await asyncio.sleep(RETRY_SECONDS)


def remote_method(method: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    """Mark a method that is called through a `Peer`, and may refuse with a `LoraServeError`.

    The method runs to its end even if the caller leaves. Its refusal travels as the result, since
    Ray would wrap and log one that is raised.
    """

    async def result_or_refusal(*args: Any) -> Any:
        try:
            return await method(*args)
        except LoraServeError as error:
            return error

    @functools.wraps(method)
    async def call(*args: Any) -> Any:
        return await asyncio.shield(result_or_refusal(*args))

    return call


def raise_if_error(result: Any) -> Any:
    """Undo `remote_method` on the caller's side."""
    if isinstance(result, LoraServeError):
        raise result
    return result
