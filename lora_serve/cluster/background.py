"""Runs an actor's periodic work on its event loop."""

import asyncio
import contextvars
import logging
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from lora_serve.errors import LoraServeError

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 1

_tasks: set[asyncio.Task[None]] = set()
"""The event loop holds a task only weakly."""


def in_background(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Start a task that belongs to no request.

    It gets a context of its own, or Serve would cancel its calls along with the current request.
    """
    task = asyncio.get_running_loop().create_task(work, context=contextvars.Context())
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


def start_event_loop() -> asyncio.AbstractEventLoop:
    """Run a new event loop in a thread, for as long as the process lives.

    With Serve's fast settings a handle needs an event loop, and keeps calling into it.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def stop_background() -> None:
    for task in _tasks:
        task.cancel()


async def repeat(work: Callable[[], Awaitable[object]], pause_seconds: float = 0) -> None:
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
            await asyncio.sleep(_RETRY_SECONDS)
        except Exception:
            logger.exception("%s failed, and will be tried again", work.__name__)
            await asyncio.sleep(_RETRY_SECONDS)
        await asyncio.sleep(pause_seconds)
