"""An ingress's or a replica's line to the controller."""

import asyncio
import logging
import time
from typing import Any

from lora_serve.cluster.transport.connection import (
    CONNECTION_ERRORS,
    Connection,
    ProtocolError,
    connect,
)
from lora_serve.cluster.transport.messages import IngressReport, Poll, ReplicaReport, SyncResponse
from lora_serve.cluster.transport.peer import Peer, PeerLostError
from lora_serve.errors import UnavailableError
from lora_serve.placement.table import PlacementTable

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 5
"""How long a call waits for a controller that has fallen silent."""
POLL_TIMEOUT_SECONDS = 20
"""When a poll is given up. A node that is lost closes no connection."""
_RECONNECT_SECONDS = 0.2


class ControllerClient:
    """Keeps a copy of the placement table by long polls, and makes calls to the controller."""

    def __init__(self, controller: Peer, member_id: str, model_id: str) -> None:
        self.member_id = member_id
        self.table = PlacementTable()
        self._controller = controller
        self._model_id = model_id
        self._connection: Connection | None = None
        self._last_answered = time.monotonic()

    @property
    def is_connected(self) -> bool:
        """Whether the controller has answered a poll lately."""
        return time.monotonic() - self._last_answered < PATIENCE_SECONDS

    async def sync(self, report: IngressReport | ReplicaReport) -> SyncResponse:
        """Acknowledge the table and wait a moment for the next, once some controller answers."""
        while True:
            try:
                response = await self._poll(report)
                break
            except ProtocolError as error:
                raise UnavailableError(f"cannot follow the controller: {error}") from None
            except (PeerLostError, *CONNECTION_ERRORS) as error:
                logger.debug("the controller did not answer: %s", error)
                await asyncio.sleep(_RECONNECT_SECONDS)
        self._last_answered = time.monotonic()
        for update in response.updates:
            self.table = self.table.apply(update)
        return response

    async def call(self, method: str, *args: object) -> Any:
        """Call the controller, and wait for as long as its answers to polls show that it lives.

        A fixed timeout would not do, since a call may take as long as a download.
        """
        started = time.monotonic()
        answer = asyncio.ensure_future(self._controller.call(method, *args))
        try:
            while not answer.done():
                if time.monotonic() - max(self._last_answered, started) > PATIENCE_SECONDS:
                    raise UnavailableError("the controller is restarting; try again shortly")
                await asyncio.wait([answer], timeout=PATIENCE_SECONDS / 10)
            return answer.result()
        except PeerLostError as error:
            raise UnavailableError(
                "the controller stopped before it answered; try again shortly"
            ) from error
        finally:
            answer.cancel()

    async def _poll(self, report: IngressReport | ReplicaReport) -> SyncResponse:
        if self._connection is None:
            address = await self._controller.call("address")
            self._connection = await connect(address, self._model_id, receives=SyncResponse)
        try:
            self._connection.send(Poll(self.member_id, self.table.version, report))
            async with asyncio.timeout(POLL_TIMEOUT_SECONDS):
                return await self._connection.receive()
        except BaseException:
            self._connection.close()  # or the next poll would get this one's answer
            self._connection = None
            raise
