"""Waits out a fault of the Hub or of storage while an application starts.

Serve tries a build or a constructor a few times, with no pause, and then gives up for good. KubeRay
does not submit an unchanged config again.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from lora_serve.errors import is_outage

T = TypeVar("T")

logger = logging.getLogger(__name__)

OUTAGE_SECONDS = 600
"""How long a step of the start is tried again."""
FIRST_PAUSE_SECONDS = 1.0
LONGEST_PAUSE_SECONDS = 15.0


async def wait_out_outage(step: Callable[[], Awaitable[T]], patience_seconds: float) -> T:
    """Run `step`, and again after growing pauses while an outage makes it fail.

    The patience counts from the first failure, since a download may run long before it fails.
    """
    deadline: float | None = None
    pause = FIRST_PAUSE_SECONDS
    while True:
        try:
            return await step()
        except Exception as error:
            deadline = deadline or time.monotonic() + patience_seconds
            if not is_outage(error) or time.monotonic() >= deadline:
                raise
            logger.warning("cannot start yet, and will try again in %.0f s: %s", pause, error)
        await asyncio.sleep(pause)
        pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
