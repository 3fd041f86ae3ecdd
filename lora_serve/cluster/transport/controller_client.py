"""An ingress's or a replica's line to the controller."""

import asyncio
import contextvars
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from lora_serve.cluster.ray_compat import by_reference
from lora_serve.cluster.transport import connection as wire
from lora_serve.cluster.transport.messages import IngressReport, ReplicaReport, SyncResponse
from lora_serve.errors import LoraServeError, UnavailableError
from lora_serve.placement.table import PlacementTable

logger = logging.getLogger(__name__)

PEER_FAILURES = (RayError, RayServeException)
PATIENCE_SECONDS = 5
"""How long a call waits for a controller that has fallen silent."""
POLL_TIMEOUT_SECONDS = 20
"""A node that is lost closes no connection."""

_tasks: set[asyncio.Task[None]] = set()


def in_background(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """With a context of its own, or Serve would cancel its calls along with the request that started it."""
    task = asyncio.get_running_loop().create_task(work, context=contextvars.Context())
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


def stop_background() -> None:
    for task in _tasks:
        task.cancel()


class ControllerClient:
    def __init__(self, controller: DeploymentHandle) -> None:
        self.id = serve.get_replica_context().replica_id.unique_id
        self.table = PlacementTable()
        self._controller = by_reference(controller)
        self._wire: wire.Connection | None = None
        self._heard = time.monotonic()

    @property
    def is_connected(self) -> bool:
        """Whether the controller has answered a poll lately."""
        return time.monotonic() - self._heard < PATIENCE_SECONDS

    async def sync(self, report: IngressReport | ReplicaReport) -> SyncResponse:
        """Acknowledge the table, and wait a moment for the next. Tries until a controller answers."""
        while True:
            try:
                news = await self._poll(report)
                break
            except (*PEER_FAILURES, *wire.BROKEN) as error:
                logger.debug("the controller did not answer: %s", error)
                await asyncio.sleep(0.2)
        self._heard = time.monotonic()
        for update in news.updates:
            self.table = self.table.apply(update)
        return news

    async def call(self, method: str, *args: object) -> Any:
        """May take as long as a download does, but only while the controller shows that it lives."""
        started, response = time.monotonic(), getattr(self._controller, method).remote(*args)
        answer = asyncio.ensure_future(response)
        try:
            while not (await asyncio.wait([answer], timeout=0.5))[0]:
                if time.monotonic() - max(self._heard, started) > PATIENCE_SECONDS:
                    response.cancel()
                    raise UnavailableError("the controller is restarting; try again shortly")
            result = answer.result()
        except PEER_FAILURES as error:
            raise UnavailableError(
                "the controller stopped before it answered; try again shortly"
            ) from error
        finally:
            answer.cancel()
        if isinstance(result, LoraServeError):
            raise result
        return result

    async def _poll(self, report: IngressReport | ReplicaReport) -> SyncResponse:
        connection = self._wire or await wire.connect(await self._controller.address.remote())
        self._wire = None
        try:
            connection.send((self.id, self.table.version, report))
            async with asyncio.timeout(POLL_TIMEOUT_SECONDS):
                news: SyncResponse = await connection.receive()
        except BaseException:
            connection.close()  # or the next poll would get this one's answer
            raise
        self._wire = connection
        return news


async def repeat(work: Callable[[], Awaitable[object]], seconds: float = 0) -> None:
    """Run `work` again and again, whatever it raises."""
    last_failure = ""
    while True:
        try:
            await work()
            last_failure = ""
        except LoraServeError as error:  # an outage, which is expected to pass
            if str(error) != last_failure:
                logger.warning("%s failed, and will be tried again: %s", work.__name__, error)
            last_failure = str(error)
            await asyncio.sleep(1)
        except Exception:
            logger.exception("%s failed, and will be tried again", work.__name__)
            await asyncio.sleep(1)
        await asyncio.sleep(seconds)
